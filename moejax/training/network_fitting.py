"""Training the Gaussian network: transform, nodes, output weights, speaker population and calibration."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from moejax.core.batch import Batch
from moejax.core.block_sum import BlockSum
from moejax.core.blocks import iterate_chunks
from moejax.core.solver import Solution, Status
from moejax.core.tree import tree_repeat, tree_take
from moejax.execution import runtime
from moejax.execution.packing import Segments
from moejax.execution.solving import solve_many
from moejax.execution.storage import build_rows, take_rows
from moejax.gaussian_network.network import count_active_components, get_default_covariance_prior, merge_class_mixtures
from moejax.gaussian_network.readout import accumulate_normal_equations, solve_readout
from moejax.gaussian_network.transform import FeatureTransform
from moejax.gmm.distribution import GMMParams
from moejax.gmm.em import EM
from moejax.gmm.scaling import VarianceFloor
from moejax.training.duplicates import index_distinct_samples
from moejax.training.gmm_batching import FitRequest, PendingFit
from moejax.training.gmm_fitting import Datasets, GMMConfig
from moejax.training.network_adaptation import DEFAULT_STRENGTHS
from moejax.training.network_missing import append_directions, get_input_kernel, has_missing, impute_features
from moejax.training.network_prediction import compute_class_scores, fit_sharpness
from moejax.training.network_state import FittedNetwork, Layers, UnitClasses, choose_node_kernel
from moejax.training.network_transform import fit_transform, project_samples
from moejax.training.node_adaptation import (
    CHUNK_SAMPLES,
    MAX_LOW_DIMENSIONS,
    AdaptationTask,
    adapt_nodes,
    create_method,
    iterate_speaker_chunks,
)
from moejax.training.speaker_population import create_default_population, fit_population

#: The normal equations grow with the square of the nodes. Output weights that only back-propagation would use are
#: solved up to the first size, and those that decide the class up to the second.
MAX_OPTIONAL_READOUT_NODES, MAX_READOUT_NODES = 768, 4096
#: The calibration trains on at most the first number of samples, and scores at most the second.
MAX_CALIBRATION_SAMPLES, MAX_CALIBRATION_SCORES = 100_000, 10_000


@dataclass(frozen=True)
class NetworkConfig:
    """The parameters of `GaussianNetworkClassifier`, which documents them."""

    n_components: int
    dimensions: int
    covariance_prior: float | None
    log_columns: bool
    readout: str
    adapt_in_training: str | None
    calibrate: bool
    max_iter: int
    tol: float


class TrainingData(NamedTuple):
    """Samples of positive weight. `speaker_index` may be `None`; units and speakers are numbered without gaps.

    `is_missing`, if it is not `None`, marks the values of `x` that were imputed.
    """

    x: np.ndarray
    weight: np.ndarray
    class_index: np.ndarray
    unit_index: np.ndarray
    speaker_index: Any
    is_missing: Any = None


def uses_readout(config: NetworkConfig, transform: FeatureTransform, unit_classes: UnitClasses) -> bool:
    """Return whether output weights decide the class. By default they do if they know more than Bayes' rule."""
    has_finer_units, has_context = (
        len(unit_classes.labels) > unit_classes.n_classes,
        not transform.projection.any(0)[transform.std != 1].all(),
    )
    return config.readout == "least_squares" or (config.readout == "auto" and (has_finer_units or has_context))


def _merge_repeated_samples(data: TrainingData) -> TrainingData:
    """Replace repeats by weights, so that both ways of writing them give the same fit."""
    sample_index, first = index_distinct_samples(data.x, data.class_index, data.unit_index, data.speaker_index)
    if len(first) == len(data.x):
        return data
    merged = TrainingData(*(take_rows(values, first) for values in data))
    return merged._replace(weight=np.bincount(sample_index, data.weight))


def _find_unit_classes(data: TrainingData, n_classes: int, dtype: np.dtype) -> UnitClasses:
    n_units = data.unit_index.max() + 1
    labels = np.zeros(n_units, np.int32)
    labels[data.unit_index] = data.class_index
    if (labels[data.unit_index] == data.class_index).all():
        return UnitClasses(labels, n_classes)
    counts = np.bincount(data.unit_index * n_classes + data.class_index, data.weight, n_units * n_classes).reshape(
        n_units, -1
    )
    return UnitClasses(
        counts.argmax(1).astype(np.int32), n_classes, (counts / counts.sum(1, keepdims=True)).astype(dtype)
    )


def _refit_marginally(solver: EM, mixtures: GMMParams, z: np.ndarray, data: TrainingData) -> Solution:
    """Continue each unit's EM on samples that are followed by their unobserved directions."""
    ones, order = np.ones(mixtures.means.shape[-1]), np.argsort(data.unit_index, kind="stable")
    floor = VarianceFloor(1e-6 * ones, True, 1e-6 * ones, 0)
    solver = replace(solver, kernel=get_input_kernel(z, len(ones), solver.kernel), variance_floor=floor)
    segments = Segments(Batch(z, sample_weight=data.weight), np.bincount(data.unit_index), order)
    return solve_many(solver, mixtures, segments, solver_axes=None, history_length=0, label="EM")


def _fit_nodes(
    z: np.ndarray,
    projection: np.ndarray,
    data: TrainingData,
    config: NetworkConfig,
    seeds: np.ndarray,
    samples_per_component: float,
) -> PendingFit[tuple[GMMParams, int]]:
    """Fit every unit's mixture in one batch. Return the nodes, and the most iterations that a unit took."""
    order, counts = np.argsort(data.unit_index, kind="stable"), np.bincount(data.unit_index, data.weight)
    prior = get_default_covariance_prior(z.shape[1]) if config.covariance_prior is None else config.covariance_prior
    solver = EM(tol=config.tol, max_steps=config.max_iter, max_momentum=0.0, covariance_prior=prior)
    n_components = count_active_components(counts, config.n_components, samples_per_component).astype(int)
    datasets = Datasets(take_rows(z, order), data.weight[order], np.bincount(data.unit_index), z.dtype)
    best = (yield FitRequest(datasets, GMMConfig(solver, min_subsample_size=512), n_components, seeds)).best
    if data.is_missing is not None:
        best = _refit_marginally(solver, best.params, append_directions(z, data.is_missing, projection), data)
    if (best.status == Status.NON_FINITE).any():
        raise ValueError(
            "EM overflowed for some class. Check X for extreme values, or use a positive covariance_prior."
        )
    return merge_class_mixtures(best.params, counts), int(best.n_iterations.max())


def _sum_normal_equations(
    transform: FeatureTransform, nodes: GMMParams, segments: Segments, n_classes: int
) -> np.ndarray:
    """Return `[F F', F T']` in float64, over segments that each have their own `nodes`."""
    first_nodes = tree_take(nodes, 0)
    kernel, size = choose_node_kernel(first_nodes), 1 + 2 * len(first_nodes.weights) + len(transform.mean)
    shapes, sample_values = ((size, size), (size, n_classes)), max(1024, kernel.count_sample_values(first_nodes))
    solver = BlockSum(accumulate_normal_equations, (kernel, n_classes), shapes, sample_values)
    params = tree_repeat(transform, len(segments.sizes)), nodes
    sums = solve_many(solver, params, segments, history_length=0, label="output weights").params
    return np.hstack([values.sum(0, dtype=float) for values in sums])


def _solve_normal_equations(equations: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with runtime.limit_blas_threads():
        return solve_readout(*np.hsplit(equations, [len(equations)])).astype(dtype)


def _fit_readout(transform: FeatureTransform, nodes: GMMParams, data: TrainingData, n_classes: int) -> np.ndarray:
    """Solve the output weights from one pass over the samples, divided between two runs."""
    equations: Any = 0
    for chunk in iterate_chunks(len(data.x), CHUNK_SAMPLES):
        batch = Batch(data.x[chunk], data.class_index[chunk], data.weight[chunk])
        halves = Segments(batch, [batch.n_samples // 2, (batch.n_samples + 1) // 2])
        equations = equations + _sum_normal_equations(transform, tree_repeat(nodes, 2), halves, n_classes)
    return _solve_normal_equations(equations, transform.mean.dtype)


def _fit_matched_readout(network: FittedNetwork, method: str, data: TrainingData, z: np.ndarray) -> np.ndarray:
    """Adapt to each training speaker, and solve the output weights for the adapted nodes."""
    unit_labels = np.arange(len(network.unit_classes.labels))
    equations: Any = 0
    for _, samples, sizes in iterate_speaker_chunks(data.speaker_index, data.speaker_index.max() + 1):
        chunk = tree_take(data, samples)
        batch = Batch(z[samples], chunk.unit_index, chunk.weight)
        task = AdaptationTask(network.layers.nodes, network.population, unit_labels, batch, sizes)
        nodes = adapt_nodes(task, [create_method(method, DEFAULT_STRENGTHS[method], task)]).params.params
        segments = Segments(Batch(chunk.x, chunk.class_index, chunk.weight), sizes)
        equations = equations + _sum_normal_equations(
            network.transform, nodes, segments, network.unit_classes.n_classes
        )
    return _solve_normal_equations(equations, z.dtype)


def _calibrate(
    config: NetworkConfig, data: TrainingData, n_classes: int, *fit_arguments: Any
) -> PendingFit[np.ndarray]:
    """Fit to some of the speakers, or of the samples, and return the sharpness that suits the others."""
    n_samples, groups = len(data.x), data.speaker_index
    if groups is None or groups.max() < 3:
        groups = np.arange(n_samples) // max(1, min(100, n_samples // 100))
    rank = np.random.default_rng(0).permutation(groups.max() + 1)[groups] / (groups.max() + 1)
    fraction = MAX_CALIBRATION_SAMPLES / n_samples
    is_training = (rank >= 0.25) & (rank < 0.25 + fraction)
    held_out = np.flatnonzero((rank < min(0.25, fraction)) & np.isin(data.class_index, data.class_index[is_training]))
    held_out = held_out if data.is_missing is None else held_out[~data.is_missing[held_out].any(1)]
    if len(held_out) == 0:
        return np.ones(2)
    training = tree_take(data._replace(speaker_index=None), is_training)
    training = training._replace(unit_index=np.unique(training.unit_index, return_inverse=True)[1].astype(np.int32))
    network = yield from fit_network(replace(config, calibrate=False), training, n_classes, *fit_arguments)
    max_scored = min(MAX_CALIBRATION_SCORES, (4 << 20) // n_classes)
    held = tree_take(data, held_out[:: 1 + len(held_out) // max_scored])
    return np.array(
        [
            fit_sharpness(
                compute_class_scores(network, layers, held.x), layers.readout is not None, held.class_index, held.weight
            )
            for layers in (network.layers._replace(readout=None), network.layers)
        ]
    )


def fit_network(
    config: NetworkConfig,
    data: TrainingData,
    n_classes: int,
    modeled_features: np.ndarray,
    seeds: np.ndarray,
    dtype: np.dtype,
) -> PendingFit[FittedNetwork]:
    """Train the network. Only `modeled_features` reach the Gaussians; the output weights see all."""
    if has_missing(data.x):
        data = data._replace(x=impute_features(data.x, data.weight, data.unit_index), is_missing=np.isnan(data.x))
    data = _merge_repeated_samples(data)
    unit_classes, n_units = _find_unit_classes(data, n_classes, dtype), data.unit_index.max() + 1
    unit_batch = Batch(data.x, data.unit_index, data.weight)
    transform = fit_transform(unit_batch, n_units, modeled_features, config.dimensions, config.log_columns, dtype)
    is_least_squares = uses_readout(config, transform, unit_classes)
    if is_least_squares and n_units * config.n_components > MAX_READOUT_NODES:
        raise ValueError(
            f"A least-squares readout is limited to {MAX_READOUT_NODES:,} nodes, but {n_units:,} units have "
            f"{config.n_components} components each. Use Bayes' rule as the readout, or fewer components."
        )
    z = project_samples(transform, data.x)
    n_dimensions = z.shape[1]
    nodes, n_iterations = yield from _fit_nodes(
        z, transform.projection, data, config, seeds, samples_per_component=2 * n_dimensions + 10
    )
    has_readout = is_least_squares or len(nodes.weights) <= MAX_OPTIONAL_READOUT_NODES
    layers = Layers(nodes, _fit_readout(transform, nodes, data, n_classes) if has_readout else None)
    population = create_default_population(n_units, n_dimensions)
    network = FittedNetwork(
        transform, layers, nodes, None, population, unit_classes, np.array([1.0, 1.5]), n_iterations
    )

    if data.speaker_index is not None and data.speaker_index.max() >= 2:
        population, offsets, whitening = fit_population(unit_batch._replace(x=z), data.speaker_index, n_units)
        network = network._replace(population=population)
        # Output weights belong to the pooled nodes, so only Bayes' rule can use the average speaker's.
        if not is_least_squares:
            average_z = build_rows(
                lambda rows: (z[rows] - offsets[data.speaker_index[rows], data.unit_index[rows]]) @ whitening.T, z
            )
            white_nodes, _ = yield from _fit_nodes(
                average_z, whitening @ transform.projection, data, config, seeds, samples_per_component=100
            )
            means = np.linalg.solve(whitening, white_nodes.means.T).T
            network = network._replace(
                average_nodes=GMMParams(white_nodes.weights, means, white_nodes.whitening @ whitening)
            )
    if data.speaker_index is not None and config.adapt_in_training and is_least_squares:
        network = network._replace(matched_readout=_fit_matched_readout(network, config.adapt_in_training, data, z))
    # In a few dimensions Bayes' rule is already calibrated.
    if config.calibrate and (n_dimensions > MAX_LOW_DIMENSIONS or is_least_squares) and data.weight.sum() >= 200:
        sharpness = yield from _calibrate(config, data, n_classes, modeled_features, seeds, dtype)
        network = network._replace(sharpness=sharpness)
    return network
