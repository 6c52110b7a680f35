"""The likelihood-ratio statistics of a bootstrap test for the number of experts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from moejax.core.blocks import iterate_chunks
from moejax.core.solver import Status
from moejax.moe.em import EM
from moejax.training.moe_fitting import Problem, solve_problems
from moejax.training.moe_stages import Stage, resize_solver

#: EM stops when the total log-likelihood changes by less. Under the null a surplus expert converges very slowly.
LOG_LIKELIHOOD_TOL = 1e-3


def compute_likelihood_ratios(
    null: Problem, n_experts: int, seeds: np.ndarray, draw_targets: Callable[[], np.ndarray], n_replicates: int
) -> np.ndarray:
    """Return twice the gain in log-likelihood from `n_experts`, for the observed targets and then for each draw.

    Every data set is treated alike: the null starts from `null.initial_params`, and the alternative from each seed.
    """
    solver, statistics = null.solver, []
    if isinstance(solver, EM):
        solver = replace(solver, tol=max(solver.tol, LOG_LIKELIHOOD_TOL / null.batch.n_samples))
    null = null._replace(stages=(Stage(solver),))
    alternative = null._replace(stages=(Stage(resize_solver(solver, n_experts)),), seeds=seeds, initial_params=None)
    for chunk in iterate_chunks(1 + n_replicates, (8 << 20) // (null.batch.x.size + null.batch.n_samples)):
        batches = [
            null.batch._replace(y=draw_targets()) if index else null.batch for index in range(chunk.start, chunk.stop)
        ]
        fits = solve_problems([problem._replace(batch=batch) for problem in (null, alternative) for batch in batches])
        for smaller, larger in zip(fits[: len(batches)], fits[len(batches) :], strict=True):
            is_artifact = larger.best.status == Status.COLLAPSED
            statistics.append(0.0 if is_artifact else 2 * (larger.log_likelihood - smaller.log_likelihood))
    return np.array(statistics)
