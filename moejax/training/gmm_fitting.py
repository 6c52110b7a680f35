"""Whole fits of Gaussian mixtures, for many initializations, sizes and data sets at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from moejax.core.batch import Batch
from moejax.core.blocks import choose_block_size, iterate_chunks, round_up_to_power_of_two
from moejax.core.solver import Solution, Status
from moejax.core.tree import tree_concatenate, tree_put, tree_repeat, tree_take
from moejax.execution.mapping import map_runs
from moejax.execution.packing import Segments
from moejax.execution.solving import solve_many
from moejax.gmm import initialization
from moejax.gmm.distribution import GMMParams
from moejax.gmm.em import EM, PRIOR_INIT_VARIANCE, count_collapsed_directions
from moejax.gmm.kernels import MarginalKernel, WhitenedKernel
from moejax.gmm.kmeans import cluster_samples
from moejax.gmm.scaling import compute_variance_floor
from moejax.training.gmm_inference import choose_fastest_kernel
from moejax.training.histories import chain_solutions, pad_history
from moejax.training.missing_values import tile_by_missing_pattern
from moejax.training.model_selection import find_best_runs
from moejax.training.subsampling import Subsamples, draw_subsamples

NO_INITIAL_PARAMS = GMMParams(None, None, None)
#: A job of up to `MAX_PADDED_WORK` values times components is padded with inactive components to one of these sizes.
COMPONENT_CAPACITIES, MAX_PADDED_WORK = (3, 6, 12, 24, 48), 200_000


@dataclass(frozen=True)
class GMMConfig:
    """The solver, the initialization method, and the least number of samples on which it runs."""

    solver: EM
    init_method: str = "kmeans"
    min_subsample_size: int = 2048


class Datasets(NamedTuple):
    """Consecutive data sets of `sizes` samples, to be fitted in `dtype`."""

    x: np.ndarray
    weight: np.ndarray
    sizes: np.ndarray
    dtype: np.dtype
    has_missing: bool = False


class GMMFits(NamedTuple):
    """The best run of each fit, and the status of all its runs, `(n_fits, n_init)`."""

    best: Solution
    statuses: np.ndarray


def _choose_capacity(n_components: int, n_values: int) -> int:
    """Round the number of components up in a job that takes less time to run than to compile."""
    capacity = next((size for size in COMPONENT_CAPACITIES if size >= n_components), n_components)
    return capacity if capacity * n_values <= MAX_PADDED_WORK else n_components


def _draw_uniforms(seed: int, n_components: int, max_components: int) -> np.ndarray:
    """Draw for one run. Repeats pad the draws, so that a run does not depend on the largest in its batch."""
    shape, padded_shape = map(initialization.get_draw_shape, (n_components, max_components))
    uniforms = np.random.default_rng(seed).uniform(*initialization.UNIFORM_RANGE, shape)
    return np.pad(uniforms, [(0, padded - size) for size, padded in zip(shape, padded_shape, strict=True)], "edge")


def _initialize_runs(
    subsamples: Subsamples,
    config: GMMConfig,
    dataset_index: np.ndarray,
    n_components: np.ndarray,
    seeds: np.ndarray,
    floor_variance: np.ndarray,
    capacity: int,
) -> GMMParams:
    """Do what `gmm.init_params` does for each run, with room for `capacity` components, compiling only k-means."""
    pairs, pair_index = np.unique(np.stack([seeds, n_components], 1), axis=0, return_inverse=True)
    uniforms = np.array([_draw_uniforms(seed, size, capacity) for seed, size in pairs])[pair_index]
    z, weight = initialization.sort_samples(subsamples.z, subsamples.weight)
    method_options = tree_repeat(initialization.INIT_METHODS[config.init_method], len(seeds))
    clusterings = []
    for chunk in iterate_chunks(len(seeds), max(128, (32 << 20) // z[0].nbytes)):
        options = tree_take((uniforms, n_components, *method_options), chunk)
        arguments = z[dataset_index[chunk]], weight[dataset_index[chunk]], *options
        clusterings.append(map_runs(cluster_samples, (), arguments, floor_variance.dtype))
    return initialization.convert_clustering(
        tree_concatenate(clusterings),
        tree_take(subsamples.feature_scale, dataset_index),
        floor_variance + PRIOR_INIT_VARIANCE * (config.solver.covariance_prior > 0),
        n_components,
        np.count_nonzero(weight, axis=1)[dataset_index],
        config.solver.covariance_type,
        config.init_method,
    )


def _run_em(data: Datasets, solvers: EM, params: GMMParams, dataset_index: np.ndarray) -> Solution:
    """Run EM with the fastest kernel. Runs for which it becomes imprecise continue with the exact one."""
    segments = Segments(Batch(data.x, sample_weight=data.weight), data.sizes)
    kernel = MarginalKernel() if data.has_missing else choose_fastest_kernel(params, data.sizes[dataset_index].sum())
    if data.has_missing and params.is_full:
        tile_size, order, sizes = tile_by_missing_pattern(data.x, data.weight, data.sizes)
        block_size = choose_block_size(sizes, kernel.count_sample_values(params) * data.dtype.itemsize)
        kernel = MarginalKernel(tile_size)
        segments = Segments(segments.batch, sizes, order, max(tile_size, round_up_to_power_of_two(block_size)))

    def solve(solvers: EM, params: GMMParams, batch_index: np.ndarray) -> Solution:
        return solve_many(solvers, params, segments, batch_index=batch_index, history_length=None, label="EM")

    solutions = solve(replace(solvers, kernel=kernel), params, dataset_index)
    imprecise = np.flatnonzero(solutions.status == Status.IMPRECISE)
    if len(imprecise):
        first, solvers = tree_take((solutions, solvers), imprecise)
        first = first._replace(n_evaluations=first.n_iterations)  # The imprecise step is repeated.
        remaining_steps = solvers.max_steps - first.n_iterations
        solvers = replace(solvers, kernel=WhitenedKernel(), max_steps=remaining_steps, initial_loss=first.loss)
        continued = chain_solutions(first, solve(solvers, first.params, dataset_index[imprecise]))
        solutions = pad_history(solutions, continued.loss_history.shape[1])
        tree_put(solutions, imprecise, pad_history(continued, solutions.loss_history.shape[1]))
    return solutions


def fit_mixtures(
    data: Datasets,
    config: GMMConfig,
    n_components: Sequence[int] | np.ndarray,
    dataset_index: Sequence[int] | np.ndarray,
    seeds: np.ndarray,
    initial_params: GMMParams = NO_INITIAL_PARAMS,
) -> GMMFits:
    """Fit `n_components[i]` Gaussians to data set `dataset_index[i]`. Smaller mixtures have inactive components.

    Args:
        data: The data sets.
        config: The solver and the initialization.
        n_components: The size of each fit.
        dataset_index: The data set of each fit.
        seeds: One for each initialization, `(n_init,)` or `(n_fits, n_init)`.
        initial_params: Fields that are not `None` replace the initial values. If all are given, one run is made.
    """
    solver, is_initialized = config.solver, all(field is not None for field in initial_params)
    seeds = np.broadcast_to(seeds, (len(dataset_index), seeds.shape[-1]))[:, : 1 if is_initialized else None]
    n_init, n_runs = seeds.shape[1], seeds.size
    dataset_index, n_components = np.repeat(dataset_index, n_init), np.repeat(n_components, n_init)

    max_size = (
        1024 if is_initialized else initialization.get_subsample_size(n_components.max(), config.min_subsample_size)
    )
    # A data set that overflows gets its own status.
    with np.errstate(all="ignore"):
        subsamples = draw_subsamples(data.x, data.weight, data.sizes, max_size, as_coresets=not is_initialized)
        floor = compute_variance_floor(*subsamples, solver.covariance_type, solver.reg_covar, data.dtype)
        floor, params = tree_take(floor, dataset_index), tree_repeat(initial_params, n_runs)
        if not is_initialized:
            capacity = int(n_components.max())
            if all(field is None for field in initial_params):
                capacity = _choose_capacity(capacity, data.sizes[dataset_index].sum() * data.x.shape[1])
            drawn = _initialize_runs(
                subsamples, config, dataset_index, n_components, seeds.ravel(), floor.variance, capacity
            )
            params = GMMParams(
                *(default if given is None else given for given, default in zip(params, drawn, strict=True))
            )
        params = jax.tree.map(lambda leaf: np.asarray(leaf, data.dtype), params)

    if solver.max_steps == 0:
        zeros, status = np.zeros(n_runs, int), np.full(n_runs, Status.STEP_LIMIT)
        solutions = Solution(params, np.full(n_runs, np.inf), status, zeros, zeros, np.zeros((n_runs, 0)))
    else:
        solvers = replace(tree_repeat(replace(solver, reg_covar=None), n_runs), variance_floor=floor)
        solutions = _run_em(data, solvers, params, dataset_index)
    with np.errstate(all="ignore"):
        collapse_count = count_collapsed_directions(solutions.params, floor.collapse_variance).sum(1)
    best = find_best_runs(solutions, n_init, np.nan_to_num(collapse_count))
    params = jax.tree.map(lambda leaf: leaf[:, : n_components.max()], solutions.params)
    return GMMFits(tree_take(solutions._replace(params=params), best), solutions.status.reshape(-1, n_init))
