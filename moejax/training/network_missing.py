"""Missing features in the Gaussian network. After the projection, each is a direction along which to integrate."""

import numpy as np

from moejax.gaussian_network.transform import FeatureTransform
from moejax.gmm.kernels import WhitenedKernel
from moejax.gmm.subspace_kernel import SubspaceKernel
from moejax.training.aggregation import average_by_label
from moejax.training.network_transform import project_samples

MAX_MISSING_FEATURES = 16
N_IMPUTATION_ROUNDS = 5


def has_missing(x: np.ndarray) -> bool:
    return bool(x.size and np.isnan(x.min()))


def impute_features(x: np.ndarray, weight: np.ndarray, unit_index: np.ndarray) -> np.ndarray:
    """Replace NaN by its regression on the sample's unit and other features. This only starts a fit."""
    is_missing, n_units = np.isnan(x), unit_index.max() + 1
    filled, limits = np.where(is_missing, np.nanmean(x, 0), x), (np.nanmin(x, 0), np.nanmax(x, 0))
    for _ in range(N_IMPUTATION_ROUNDS):
        for column in np.flatnonzero(is_missing.any(0)):
            rows, observed_weight = is_missing[:, column], weight * np.where(is_missing[:, column], 1e-9, 1)
            means = average_by_label(unit_index, observed_weight, filled, n_units)[0][unit_index]
            residuals, scale = filled - means, np.sqrt(observed_weight)
            others = np.delete(residuals, column, 1)
            slopes = np.linalg.lstsq(others * scale[:, None], residuals[:, column] * scale)[0]
            estimates = means[rows, column] + others[rows] @ slopes
            filled[rows, column] = np.clip(estimates, limits[0][column], limits[1][column])
    return filled


def append_directions(z: np.ndarray, is_missing: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """Return the input of a `SubspaceKernel`: each projected sample, and the image of each feature that it lacks."""
    counts = is_missing.sum(1)
    if counts.max() > MAX_MISSING_FEATURES:
        raise ValueError(
            f"A row may lack up to {MAX_MISSING_FEATURES} values, but row {counts.argmax()} lacks {counts.max()}."
        )
    features = np.argsort(~is_missing, 1, kind="stable")[:, : counts.max()]
    directions = projection.T[features] * np.take_along_axis(is_missing, features, 1)[..., None]
    return np.hstack([z, directions.reshape(len(z), -1)]).astype(z.dtype)


def project_incomplete(transform: FeatureTransform, x: np.ndarray) -> np.ndarray:
    """Return `project_samples` and, if `x` has any NaN, the directions after it."""
    if not has_missing(x):
        return project_samples(transform, x)
    typical = transform.mean.copy()
    if transform.log_threshold is not None:
        np.exp(typical, out=typical, where=transform.log_threshold > 0)
    z = project_samples(transform, np.where(np.isnan(x), typical, x))
    return append_directions(z, np.isnan(x), transform.projection)


def get_input_kernel(z: np.ndarray, n_dimensions: int, complete_kernel: WhitenedKernel) -> WhitenedKernel:
    """Return the kernel for a result of `project_incomplete`."""
    return complete_kernel if z.shape[1] == n_dimensions else SubspaceKernel(z.shape[1] // n_dimensions - 1)
