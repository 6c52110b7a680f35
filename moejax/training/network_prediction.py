"""Predicting with a fitted Gaussian network, calibrating its probabilities, and outlining its units."""

import jax
import jax.numpy as jnp
import numpy as np
lazy import scipy.optimize
lazy import scipy.special

from moejax.execution.mapping import map_samples
from moejax.gaussian_network.readout import compute_hidden_features, compute_node_posteriors
from moejax.gaussian_network.transform import FeatureTransform
from moejax.gmm.distribution import GMMParams
from moejax.gmm.kernels import WhitenedKernel
from moejax.training.gmm_inference import compute_covariances
from moejax.training.network_missing import has_missing
from moejax.training.network_state import FittedNetwork, Layers, choose_node_kernel
from moejax.training.token_scores import score_nodes


def _score_block(kernel: WhitenedKernel, n_classes: int, as_labels: bool, params: tuple, x: jax.Array) -> jax.Array:
    transform, layers, unit_labels, unit_fractions = params
    if layers.readout is not None:
        scores = layers.readout @ compute_hidden_features(kernel, transform, layers.nodes, x)
    else:
        posteriors = (
            compute_node_posteriors(kernel, transform, layers.nodes, x).reshape(len(unit_labels), -1, len(x)).sum(1)
        )
        if unit_fractions is None:
            posteriors = jax.ops.segment_sum(posteriors, unit_labels.astype(jnp.int32), n_classes)
        scores = jnp.log((posteriors if unit_fractions is None else unit_fractions.T @ posteriors) + 1e-30)
    return scores.argmax(0) if as_labels else scores.T


def compute_class_scores(network: FittedNetwork, layers: Layers, x: np.ndarray, as_labels: bool = False) -> np.ndarray:
    """Return the outputs or, without output weights, log posteriors; with `as_labels`, only the best class's index."""
    kernel, (unit_labels, n_classes, fractions) = choose_node_kernel(layers.nodes), network.unit_classes
    params, sample_values = (
        (network.transform, layers, unit_labels, fractions),
        max(64, kernel.count_sample_values(layers.nodes)),
    )
    return map_samples(
        _score_block, (kernel, n_classes, as_labels), params, x, sample_values, network.transform.mean.dtype
    )


def convert_to_probabilities(scores: np.ndarray, is_least_squares: bool, sharpness: float) -> np.ndarray:
    """Apply a softmax. Least-squares outputs only estimate probabilities, and stray outside [0, 1]."""
    return scipy.special.softmax(sharpness * (np.arcsinh(10 * scores) if is_least_squares else scores), 1)


def _predict_incomplete(network: FittedNetwork, nodes: GMMParams, x: np.ndarray) -> np.ndarray:
    """Apply Bayes' rule to the observed features. Output weights cannot do without the others."""
    posteriors = scipy.special.softmax(score_nodes("log_joint", network.transform, nodes, x), 1)
    posteriors = network.unit_classes.sum_by_class(
        posteriors.reshape(len(x), len(network.unit_classes.labels), -1).sum(2)
    )
    return convert_to_probabilities(np.log(posteriors + 1e-30), False, float(network.sharpness[0]))


def predict_probabilities(network: FittedNetwork, layers: Layers, x: np.ndarray) -> np.ndarray:
    if has_missing(x):
        is_incomplete = np.isnan(x).any(1)
        probabilities = predict_probabilities(network, layers, np.nan_to_num(x))
        probabilities[is_incomplete] = _predict_incomplete(network, layers.nodes, x[is_incomplete])
        return probabilities
    is_least_squares = layers.readout is not None
    sharpness = float(network.sharpness[int(is_least_squares)])
    return convert_to_probabilities(compute_class_scores(network, layers, x), is_least_squares, sharpness)


def predict_labels(network: FittedNetwork, layers: Layers, x: np.ndarray) -> np.ndarray:
    if has_missing(x):
        return predict_probabilities(network, layers, x).argmax(1)
    return compute_class_scores(network, layers, x, as_labels=True)


def fit_sharpness(scores: np.ndarray, is_least_squares: bool, labels: np.ndarray, weight: np.ndarray) -> float:
    """Return the sharpness of least log loss on held-out samples, shrunk slightly towards 1 in case they are few."""

    def compute_loss(log_sharpness: float) -> float:
        probabilities = convert_to_probabilities(scores.astype(float), is_least_squares, np.exp(log_sharpness))
        return log_sharpness**2 - weight @ np.log(probabilities[np.arange(len(labels)), labels] + 1e-6)

    return float(np.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=(-4, 2), options={"xatol": 1e-3}).x))


def compute_outlines(transform: FeatureTransform, nodes: GMMParams, n_units: int) -> np.ndarray:
    """Return the two-sigma ellipse of each unit's nodes together, `(n_units, n_points, 2)`, in the user's units."""
    weights, means = nodes.weights.reshape(n_units, -1), nodes.means.reshape(n_units, -1, 2)
    weights = weights / weights.sum(1, keepdims=True)
    centers = np.einsum("uk,ukd->ud", weights, means)[:, None]
    offsets = means - centers
    second_moments = compute_covariances(nodes).reshape(n_units, -1, 2, 2) + np.einsum(
        "uki,ukj->ukij", offsets, offsets
    )
    factors = np.linalg.cholesky(np.einsum("uk,ukij->uij", weights, second_moments))
    angles = np.linspace(0, 2 * np.pi, 80)
    z = centers + 2 * np.c_[np.cos(angles), np.sin(angles)] @ factors.mT
    points = z @ np.linalg.inv(transform.projection).T * transform.std + transform.mean
    return points if transform.log_threshold is None else np.exp(points, where=transform.log_threshold > 0, out=points)
