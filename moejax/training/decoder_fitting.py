"""Training a phone decoder on labelled utterances, with speaker-adaptive training of its emissions."""

from typing import Any

import numpy as np
lazy import optax

from moejax.core.batch import Batch
from moejax.core.tree import PyTree, tree_stack, tree_take
from moejax.execution import runtime
from moejax.execution.solving import solve_many
from moejax.gaussian_network.hybrid import AcousticModel, stack_context
from moejax.gmm.distribution import GMMParams
from moejax.hmm.model import estimate_hmm
from moejax.optimize.optax_solver import OptaxSolver
from moejax.training.aggregation import average_by_label, sum_outer_products
from moejax.training.decoder_adaptation import MAP_TAU, accumulate_statistics, estimate_adaptation
from moejax.training.decoder_state import STATES_PER_UNIT, Decoder, Utterances, create_classifier, find_run_bounds
from moejax.training.network_transform import fit_transform, project_samples

#: The emissions are trained on utterances that total about this many frames at most; the transitions on all.
MAX_TRAINING_FRAMES = 250_000
MAX_DIMENSIONS, N_DURATIONS = 40, 6
#: The perceptron's passes over the frames, the frames in a minibatch, and the range of its number of steps.
N_EPOCHS, BATCH_SIZE, STEP_RANGE = 15, 256, (200, 6000)


def _divide_units(unit_index: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Return each frame's state, from its position within its unit."""
    first, last = find_run_bounds(is_first | (unit_index != np.roll(unit_index, 1)))
    fraction = (np.arange(len(first)) - first + 0.5) / (last - first + 1)
    return (STATES_PER_UNIT * unit_index + (STATES_PER_UNIT * fraction).astype(int)).astype(np.int32)


def _fit_gaussians(z: np.ndarray, states: np.ndarray, n_states: int) -> GMMParams:
    """Fit each state, shrunk towards its unit's mean and the pooled covariance, which is the identity."""
    weight, prior = np.ones(len(z)), 4 + z.shape[1] ** 2 / 4
    unit_means = average_by_label(states // STATES_PER_UNIT, weight, z, n_states // STATES_PER_UNIT)[0]
    means, counts = average_by_label(states, weight, z, n_states)
    means = (counts[:, None] * means + unit_means.repeat(STATES_PER_UNIT, 0)) / (counts[:, None] + 1)
    scatter = sum_outer_products(states, z - means[states], n_states) + prior * np.eye(z.shape[1])
    whitening = np.tril(np.linalg.inv(np.linalg.cholesky(scatter / (counts + prior)[:, None, None])))
    return GMMParams(*(values.astype(z.dtype) for values in ((counts + 1) / (counts + 1).sum(), means, whitening)))


def _normalize_speakers(gaussians: GMMParams, z: np.ndarray, states: np.ndarray, speaker_index: np.ndarray) -> None:
    """Apply each speaker's fMLLR transform to `z` in place."""

    def normalize(speaker: int) -> None:
        frames = np.flatnonzero(speaker_index == speaker)
        statistics = accumulate_statistics(gaussians, z[frames], states[frames])
        transform = estimate_adaptation(gaussians, statistics, MAP_TAU).feature_transform
        z[frames] = z[frames] @ transform[:, 1:].T + transform[:, 0]

    runtime.map_in_threads(normalize, np.unique(speaker_index).tolist())


def _create_optimizer(n_steps: Any) -> Any:
    return optax.adamw(lambda step: 4e-3 * (1 - step / n_steps), weight_decay=0.1)


def _fit_perceptron(batch: Batch, n_states: int, seed: int) -> PyTree:
    classifier, n_steps = create_classifier(n_states), np.clip(N_EPOCHS * batch.n_samples // BATCH_SIZE, *STEP_RANGE)
    params = classifier.network.init_copies(np.random.default_rng(seed), 1, batch.n_features, batch.x.dtype)
    solver = OptaxSolver(
        _create_optimizer, classifier, hyperparameters={"n_steps": n_steps}, max_steps=n_steps, batch_size=BATCH_SIZE
    )
    keys = np.array([[0, seed]], np.uint32)
    solutions = solve_many(solver, tree_stack([params]), batch, keys=keys, history_length=0, label="decoder")
    return tree_take(solutions.params, 0)


def fit_decoder(utterances: Utterances, unit_index: np.ndarray, seed: int) -> Decoder:
    """Train on frames whose units are numbered without gaps."""
    states, n_states = _divide_units(unit_index, utterances.is_first), STATES_PER_UNIT * (int(unit_index.max()) + 1)
    hmm, dtype = estimate_hmm(states, utterances.is_first, n_states, N_DURATIONS), utterances.x.dtype
    if len(states) > MAX_TRAINING_FRAMES:
        is_first = utterances.is_first | (np.arange(len(states)) % 1000 == 0)
        part_index = np.cumsum(is_first)
        is_kept = np.random.default_rng(0).uniform(0, len(states), part_index[-1] + 1)[part_index] < MAX_TRAINING_FRAMES
        utterances, states = tree_take((utterances._replace(is_first=is_first), states), is_kept)

    batch = Batch(utterances.x, states, np.ones(len(states), dtype))
    transform = fit_transform(batch, n_states, np.arange(batch.n_features), MAX_DIMENSIONS, False, dtype)
    z = project_samples(transform, batch.x)
    with runtime.limit_blas_threads():
        _normalize_speakers(_fit_gaussians(z, states, n_states), z, states, utterances.speaker_index)
        gaussians = _fit_gaussians(z, states, n_states)
    inputs = stack_context(z, *find_run_bounds(utterances.is_first))
    return Decoder(transform, AcousticModel(gaussians, _fit_perceptron(Batch(inputs, states), n_states, seed)), hmm)
