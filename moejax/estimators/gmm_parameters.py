"""Converting between `GMMParams` and scikit-learn's parameters and attributes."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from moejax.estimators.validation import choose_dtype
from moejax.gmm.distribution import GMMParams
from moejax.training import gmm_inference


def get_component_attributes(covariance_type: str) -> tuple[str, ...]:
    """Return the fitted attributes that have one entry for each component."""
    covariance_attributes = () if covariance_type == "tied" else ("covariances_", "precisions_", "precisions_cholesky_")
    return "weights_", "means_", *covariance_attributes


def _compact(covariance_type: str, values: np.ndarray) -> np.ndarray:
    """Convert one matrix or diagonal for each component to scikit-learn's shape for `covariance_type`."""
    if covariance_type == "tied":
        return values[..., 0, :, :]
    return values[..., 0] if covariance_type == "spherical" else values


def _expand(covariance_type: str, values: np.ndarray, n_components: int, n_features: int) -> np.ndarray:
    if covariance_type == "tied":
        return np.broadcast_to(values, (n_components, n_features, n_features))
    return np.broadcast_to(values[:, None], (n_components, n_features)) if covariance_type == "spherical" else values


def convert_to_attributes(params: GMMParams, covariance_type: str) -> dict[str, np.ndarray]:
    """Return scikit-learn's fitted arrays for mixtures with a leading run axis."""
    return {
        "weights_": params.weights,
        "means_": params.means,
        "covariances_": _compact(covariance_type, gmm_inference.compute_covariances(params).astype(params.means.dtype)),
        "precisions_": _compact(covariance_type, gmm_inference.compute_precisions(params)),
        "precisions_cholesky_": _compact(covariance_type, params.whitening.mT if params.is_full else params.whitening),
    }


def convert_from_attributes(estimator: Any) -> GMMParams:
    """Return the mixture that the estimator's attributes describe, which users may have assigned."""
    means = np.asarray(estimator.means_)
    factors = _expand(estimator.covariance_type, np.asarray(estimator.precisions_cholesky_), *means.shape)
    arrays = estimator.weights_, means, factors.mT if factors.ndim == 3 else factors
    return GMMParams(*(np.asarray(values, choose_dtype(None, means.dtype)) for values in arrays))


def _check_shape(values: Any, name: str, shape: tuple[int, ...]) -> Any:
    if values is None:
        return None
    values = check_array(values, dtype=float, ensure_2d=False, allow_nd=True, input_name=name)
    if values.shape != shape:
        raise ValueError(f"The parameter '{name}' should have the shape of {shape}, but got {values.shape}")
    return values


def _check_precisions(values: Any, covariance_type: str, k: int, d: int) -> np.ndarray | None:
    """Return the whitening for `precisions_init`."""
    shape = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}[covariance_type]
    if (precisions := _check_shape(values, f"{covariance_type} precision", shape)) is None:
        return None
    precisions = _expand(covariance_type, precisions, k, d)
    if precisions.ndim == 2:
        if precisions.min() <= 0:
            raise ValueError(f"'{covariance_type} precision' should be positive")
        return np.sqrt(precisions)
    try:
        return gmm_inference.factor_precisions(precisions)
    except np.linalg.LinAlgError:
        raise ValueError(f"'{covariance_type} precision' should be symmetric, positive-definite") from None


def check_initial_params(estimator: Any) -> GMMParams:
    """Return the user's initial values, with `None` for those not given. The messages are scikit-learn's."""
    k, d = estimator.n_components, estimator.n_features_in_
    weights, means = (
        _check_shape(estimator.weights_init, "weights", (k,)),
        _check_shape(estimator.means_init, "means", (k, d)),
    )
    if weights is None and means is not None:
        weights = np.full(k, 1 / k)
    if weights is not None and (weights.min() < 0 or weights.max() > 1):
        raise ValueError(
            "The parameter 'weights' should be in the range [0, 1], "
            f"but got max value {weights.max():.5f}, min value {weights.min():.5f}"
        )
    if weights is not None and abs(weights.sum() - 1) > 1e-5:
        raise ValueError(f"The parameter 'weights' should be normalized, but got sum(weights) = {weights.sum():.5f}")
    return GMMParams(weights, means, _check_precisions(estimator.precisions_init, estimator.covariance_type, k, d))
