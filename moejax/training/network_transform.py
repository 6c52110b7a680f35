"""Learning the Gaussian network's feature transform: logs, standardization, and discriminant whitening."""

import numpy as np

from moejax.core.batch import Batch
from moejax.core.blocks import iterate_chunks
from moejax.core.tree import tree_take
from moejax.execution.mapping import map_samples
from moejax.execution.storage import CHUNK_VALUES
from moejax.gaussian_network.transform import FeatureTransform, project_features, standardize_features
from moejax.training.aggregation import average_by_label, sum_by_label

#: Speakers differ by factors, so a positive feature is taken in logs unless that costs this many nats a sample.
LOG_ALLOWANCE = 0.05
#: Choices that need no exact sums are made on about this many samples.
SUBSAMPLE_SIZE = 50_000


def project_samples(transform: FeatureTransform, x: np.ndarray) -> np.ndarray:
    """Return `project_features` for any number of samples."""
    return map_samples(project_features, (), transform, x, 2 * x.shape[1], transform.mean.dtype)


def _choose_log_thresholds(x_min: np.ndarray, subsample: Batch, n_units: int) -> np.ndarray | None:
    thresholds, (labels, weight) = np.maximum(x_min, 0) / 2, (subsample.y, subsample.sample_weight)
    if not thresholds.any():
        return None
    x = subsample.x[:, thresholds > 0].astype(float)

    def compute_entropy(values: np.ndarray) -> np.ndarray:
        means, counts = average_by_label(labels, weight, values, n_units)
        squares = sum_by_label(labels, weight, (values - means[labels]) ** 2, n_units)
        variances = (squares + squares.sum(0) / counts.sum()) / (counts[:, None] + 1)
        return 0.5 * counts @ np.log(variances + 1e-300) / counts.sum()

    log_entropy = compute_entropy(np.log(x)) + np.average(np.log(x), 0, weight)
    thresholds[thresholds > 0] *= log_entropy < compute_entropy(x) + LOG_ALLOWANCE
    return thresholds if thresholds.any() else None


def _compute_discriminants(
    total: np.ndarray, between: np.ndarray, max_dimensions: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best discriminant axes, scaled to whiten within units, and the variance ratio that each explains."""
    variances, axes = np.linalg.eigh(total)
    # Directions in which the data do not vary, as when one feature is the difference of two others, are dropped.
    has_variance = variances > min(1e-9 if dtype == np.float64 else 1e-7, variances[-1] / 2) - (variances[-1] == 0)
    sphering = (axes[:, has_variance] / np.sqrt(np.where(variances > 0, variances, 1)[has_variance])).T
    ratios, axes = np.linalg.eigh(sphering @ between @ sphering.T)
    best = slice(None, -max_dimensions - 1, -1)
    return (axes[:, best] / np.sqrt(np.maximum(1 - ratios[best], 1e-4))).T @ sphering, ratios[best]


def _orient_axes(axes: np.ndarray, ratios: np.ndarray, inputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Fix the rotation of axes that separate no units, and every sign, by moments of the standardized `inputs`.

    Eigenvectors leave both arbitrary, and the fit would then depend on rounding and on the order of the features.
    """
    z, is_null = inputs @ axes.T, ratios < 1e-9
    if is_null.sum() > 1:
        null_z = z[:, is_null]
        rotation = np.linalg.eigh((null_z.T * (weight * np.einsum("nd,nd->n", z, z))) @ null_z)[1]
        axes[is_null], z[:, is_null] = rotation.T @ axes[is_null], null_z @ rotation
    return axes * np.where(np.einsum("n,nd,nd,nd->d", weight, z, z, z) < 0, -1, 1)[:, None]


def fit_transform(
    batch: Batch, n_units: int, modeled_features: np.ndarray, max_dimensions: int, allows_logs: bool, dtype: np.dtype
) -> FeatureTransform:
    """Whiten `modeled_features` within the units that `batch.y` labels, keeping the best discriminants."""
    n_features, subsample = batch.n_features, tree_take(batch, slice(None, None, 1 + batch.n_samples // SUBSAMPLE_SIZE))
    thresholds = _choose_log_thresholds(batch.x.min(0), subsample, n_units) if allows_logs else None
    thresholds = None if thresholds is None else thresholds.astype(dtype)
    log_only = FeatureTransform(thresholds, np.zeros(n_features, dtype), np.ones(n_features, dtype), None)

    def take_logs(x: np.ndarray) -> np.ndarray:
        return x if thresholds is None else map_samples(standardize_features, (), log_only, x, n_features, dtype)

    subsample_x = take_logs(subsample.x)
    origin, counts = subsample_x[0].astype(float), np.bincount(batch.y, batch.sample_weight, n_units)
    sums, squares = np.zeros((n_units, n_features)), np.zeros(n_features)
    scatter = np.zeros((len(modeled_features),) * 2)
    for chunk in iterate_chunks(batch.n_samples, CHUNK_VALUES // n_features):
        x, weight = take_logs(batch.x[chunk]) - origin, batch.sample_weight[chunk]
        sums += sum_by_label(batch.y[chunk], weight, x, n_units)
        squares += np.einsum("n,nd,nd->d", weight, x, x)
        weighted = x[:, modeled_features] * np.sqrt(weight)[:, None]
        scatter += weighted.T @ weighted

    total, unit_means = counts.sum(), sums / np.maximum(counts, 1e-30)[:, None]
    mean = counts @ unit_means / total
    std = np.sqrt(np.maximum(squares / total - mean**2, 0))
    std[std == 0] = 1
    unit_offsets, modeled_mean, modeled_std = (
        ((unit_means - mean) / std)[:, modeled_features],
        mean[modeled_features],
        std[modeled_features],
    )
    correlation = (scatter / total - np.outer(modeled_mean, modeled_mean)) / np.outer(modeled_std, modeled_std)
    axes, ratios = _compute_discriminants(
        correlation, (unit_offsets.T * counts) @ unit_offsets / total, max_dimensions, dtype
    )
    stride = 1 + len(subsample_x) // 5000
    inputs = ((subsample_x[::stride] - origin - mean) / std)[:, modeled_features]
    projection = np.zeros((len(axes), n_features))
    projection[:, modeled_features] = _orient_axes(axes, ratios, inputs, subsample.sample_weight[::stride])
    return FeatureTransform(thresholds, *(np.asarray(values, dtype) for values in (mean + origin, std, projection)))
