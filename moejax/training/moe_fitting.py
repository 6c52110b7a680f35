"""Whole fits of mixtures of experts for the estimators: batching similar problems and choosing each one's best run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax.core.batch import Batch
from moejax.core.block_sum import BlockSum
from moejax.core.numerics import normalize_log_joint
from moejax.core.solver import Solution, Status
from moejax.core.tree import PyTree, tree_repeat, tree_stack, tree_take
from moejax.execution.solving import solve_many
from moejax.moe.model import MixtureOfExperts, MoEParams, broadcast_to_samples, get_gate_inputs
from moejax.training.model_selection import find_best_runs
from moejax.training.moe_stages import Stage, train_in_stages


class Problem(NamedTuple):
    """One fit: standardized samples of positive weight, and a seed for each initialization.

    `initial_params` replaces the random initialization.
    """

    stages: tuple[Stage, ...]
    batch: Batch
    seeds: np.ndarray
    dtype: np.dtype
    initial_params: MoEParams | None = None

    @property
    def solver(self) -> Any:
        """The solver of the last stage, whose model is the one that is fitted."""
        return self.stages[-1].solver


class MoEFit(NamedTuple):
    """The best run, its total log-likelihood, each expert's mean mixing proportion, and the status of every run."""

    best: Solution
    log_likelihood: float
    usage: np.ndarray
    statuses: np.ndarray


def sum_over_batches(
    function: Callable[..., tuple],
    output_shapes: tuple,
    model: MixtureOfExperts,
    params: MoEParams,
    batches: Sequence[Batch],
    batch_index: Any = None,
) -> list[np.ndarray]:
    """Sum `function((model, params), block)` over each run's batch. `params` has a leading run axis."""
    models = tree_repeat(model, len(jax.tree.leaves(params)[0]))
    models = jax.tree.map(lambda leaf: leaf.astype(jax.tree.leaves(params)[0].dtype), models)
    solver = BlockSum(function, (), output_shapes, model.count_sample_values(batches[0]), fast_compile=True)
    return solve_many(
        solver, (models, params), batches, batch_index=batch_index, history_length=0, label="scoring"
    ).params


def _summarize_block(model_and_params: tuple[MixtureOfExperts, MoEParams], block: Batch) -> tuple[jax.Array, ...]:
    """Return the log-likelihood, and each expert's total responsibility and total mixing proportion."""
    model, params = model_and_params
    log_joint, weight = model.compute_log_joint(params, block)
    log_density, responsibilities = normalize_log_joint(log_joint)
    counts = broadcast_to_samples(responsibilities, block) @ block.sample_weight
    return log_density @ weight, counts, jnp.exp(model.compute_log_gate(params, get_gate_inputs(block)[0])) @ weight


def _stack_stages(problems: Sequence[Problem], problem_index: np.ndarray) -> list[Stage]:
    """Return stages whose hyperparameters have one value for each run."""
    solvers = tree_take(tree_stack([[stage.solver for stage in problem.stages] for problem in problems]), problem_index)
    return [stage._replace(solver=solver) for stage, solver in zip(problems[0].stages, solvers, strict=True)]


def _solve_similar(problems: Sequence[Problem]) -> list[MoEFit]:
    first, batches = problems[0], [problem.batch for problem in problems]
    model, n_init = first.solver.model, len(first.seeds)
    problem_index = np.repeat(np.arange(len(problems)), n_init)
    seeds = np.concatenate([problem.seeds for problem in problems])
    initial_params: PyTree = first.initial_params and tree_stack([problem.initial_params for problem in problems])
    stages = _stack_stages(problems, problem_index)
    solutions = train_in_stages(stages, batches, problem_index, seeds, first.dtype, initial_params)

    shapes = ((), (model.n_experts,), (model.n_experts,))
    log_likelihood, counts, usage = sum_over_batches(
        _summarize_block, shapes, model, solutions.params, batches, problem_index
    )
    is_collapsed = model.family.is_collapsed(solutions.params["family"], counts, 1 + first.batch.n_features)
    has_failed = ~np.isfinite(log_likelihood + solutions.loss)
    status = np.where(has_failed, Status.NON_FINITE, np.where(is_collapsed, Status.COLLAPSED, solutions.status))
    solutions = solutions._replace(status=status)
    # The loss of a minibatch run is only a moving average.
    ranked = solutions if first.solver.batch_size is None else solutions._replace(loss=-log_likelihood)
    return [
        MoEFit(
            jax.tree.map(np.array, tree_take(solutions, run)),
            float(log_likelihood[run]),
            usage[run] / usage[run].sum(),
            statuses,
        )
        for run, statuses in zip(find_best_runs(ranked, n_init), status.reshape(-1, n_init), strict=True)
    ]


def solve_problems(problems: Sequence[Problem]) -> list[MoEFit]:
    """Solve every problem, in one batch for each architecture and shape."""
    similar: dict[Any, list[int]] = defaultdict(list)
    for index, problem in enumerate(problems):
        shapes = tuple(None if field is None else field.shape[1:] for field in problem.batch)
        similar[jax.tree.structure(problem.stages), shapes, len(problem.seeds), problem.dtype].append(index)
    fits: dict[int, MoEFit] = {}
    for indices in similar.values():
        fits.update(zip(indices, _solve_similar([problems[index] for index in indices]), strict=True))
    return [fits[index] for index in range(len(problems))]
