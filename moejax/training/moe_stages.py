"""Training a mixture of experts from many seeds, in stages between which it may grow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.core.batch import Batch, validate_batch
from moejax.core.solver import Solution
from moejax.core.tree import PyTree, Scalar, tree_stack, tree_take
from moejax.execution import runtime
from moejax.execution.solving import solve_many
from moejax.moe import growth, initialization
from moejax.moe.model import MixtureOfExperts
from moejax.training.histories import chain_solutions


class Stage(NamedTuple):
    """One call of `solve_many`. If its model has more experts than the previous stage's, those are copied first.

    Attributes:
        solver: Holds the stage's model. A hyperparameter is a scalar, or has one value for each run.
        n_gate_features: The gate sees only this many leading features; by default all.
        jitter: The noise added to copied experts.
    """

    solver: Any
    n_gate_features: int | None = None
    jitter: Scalar = 0.05


def init_runs(
    model: Any, datasets: Sequence[Batch], dataset_index: np.ndarray, seeds: np.ndarray, dtype: Any
) -> PyTree:
    """Return initial parameters for each seed, drawn on the host so that nothing is compiled."""
    generators = map(np.random.default_rng, seeds)
    with runtime.use_precision(dtype), runtime.limit_blas_threads():
        if isinstance(model, MixtureOfExperts) and model.is_linear and model.family.is_regression:
            pooled = [initialization.fit_pooled_regression(model, validate_batch(batch)) for batch in datasets]
            # Consecutive runs on a data set alternate between the two kinds of initialization.
            ranks = np.arange(len(seeds)) - np.searchsorted(dataset_index, dataset_index)
            runs = [
                initialization.perturb_pooled_regression(generator, model, pooled[index], rank % 2 == 1)
                for generator, index, rank in zip(generators, dataset_index, ranks, strict=True)
            ]
        else:
            runs = [
                model.init(generator, initialization.take_strided(validate_batch(datasets[index])))
                for generator, index in zip(generators, dataset_index, strict=True)
            ]
        return jax.tree.map(lambda leaf: leaf.astype(dtype), tree_stack(runs))


def _grow_runs(previous: MixtureOfExperts, stage: Stage, params: PyTree, batch: Batch, seeds: np.ndarray) -> PyTree:
    n_experts = stage.solver.model.n_experts
    jitters, grown = np.broadcast_to(stage.jitter, len(seeds)), []
    for run, (seed, jitter) in enumerate(zip(seeds, jitters, strict=True)):
        generator = np.random.default_rng([seed, n_experts])
        grown.append(growth.grow(generator, previous, tree_take(params, run), batch, n_experts, jitter)[1])
    return tree_stack(grown)


def train_in_stages(
    stages: Sequence[Stage],
    datasets: Sequence[Batch],
    dataset_index: Any,
    seeds: np.ndarray,
    dtype: Any,
    initial_params: PyTree = None,
    label: str = "fitting",
) -> Solution:
    """Fit once for each seed, on the data set that `dataset_index` names. Counts and histories cover every stage."""
    dataset_index = np.broadcast_to(dataset_index, len(seeds))
    solutions: Any = None
    for position, stage in enumerate(stages):
        model, batches = stage.solver.model, datasets
        if stage.n_gate_features is not None:
            batches = [batch._replace(gate_x=batch.gate_x[:, : stage.n_gate_features]) for batch in datasets]
        if solutions is None:
            params = initial_params or init_runs(model, batches, dataset_index, seeds, dtype)
        else:
            previous, params = stages[position - 1].solver.model, solutions.params
            if model.n_experts > previous.n_experts:
                params = _grow_runs(previous, stage, params, batches[0], seeds)
        keys = np.stack([np.full_like(seeds, position), seeds], 1).astype(np.uint32)
        result = solve_many(
            stage.solver, params, batches, batch_index=dataset_index, keys=keys, history_length=None, label=label
        )
        solutions = result if solutions is None else chain_solutions(solutions, result)
    return solutions


def resize_solver(solver: Any, n_experts: int) -> Any:
    """Return `solver` for the same architecture with another number of experts."""
    return replace(solver, model=growth.resize_model(solver.model, n_experts))
