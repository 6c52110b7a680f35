"""Each feature's scale and the variance floor that follows from it. Runs both traced and in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from moejax.core.linalg import compute_eigenvalues
from moejax.core.tree import AnyArray, Scalar, get_namespace

#: The default floor as a fraction of a continuous feature's squared scale: just above each dtype's rounding error.
RELATIVE_FLOOR = {np.dtype(np.float32): 1e-6, np.dtype(np.float64): 1e-14}
#: The floor of a constant feature, and that of a discrete one as a fraction of its squared spacing.
DISCRETE_FLOOR = 1e-6
MAX_DISCRETE_VALUES = 32
N_QUANTILE_GAPS = 64


class FeatureScale(NamedTuple):
    """Robust summaries of each feature, `(..., n_features)`.

    Attributes:
        center: The median of the distinct values.
        scale: Near the standard deviation for one cluster. It ignores the empty space between several.
        spacing: The median gap between the distinct values of a discrete feature; 0 for a constant one.
        discrete_floor: The least variance that a discrete or constant feature supports; 0 for a continuous one.
    """

    center: AnyArray
    scale: AnyArray
    spacing: AnyArray
    discrete_floor: AnyArray


class VarianceFloor(NamedTuple):
    """How EM regularizes variances and recognizes a collapse.

    Attributes:
        variance: Added to each feature's variance, `(n_features,)`.
        is_smoothed: If true, samples count as convolved with noise of that variance. Adding the floor is then an
            exact M-step, and the loss cannot rise. If false, the steps are scikit-learn's.
        collapse_variance: A component has collapsed in a direction whose variance is about this, `(n_features,)`.
        null_direction_count: The number of directions in which the whole data set has no variance.
    """

    variance: AnyArray
    is_smoothed: AnyArray
    collapse_variance: AnyArray
    null_direction_count: AnyArray


def estimate_feature_scale(x: AnyArray, weight: AnyArray) -> FeatureScale:
    """Summarize feature-major `(..., n_features, n_samples)`, ignoring NaN and samples of weight 0."""
    xp = get_namespace(x, weight)
    weight = weight[..., None, :]
    values = xp.where(weight > 0, x, xp.nan)
    ordered = xp.sort(values)
    is_repeat = ordered[..., 1:] == ordered[..., :-1]
    distinct = xp.sort(xp.concatenate([ordered[..., :1], xp.where(is_repeat, xp.nan, ordered[..., 1:])], -1))
    last = xp.maximum(xp.count_nonzero(distinct == distinct, axis=-1, keepdims=True) - 1, 0)
    n_gaps = xp.clip(last, 1, N_QUANTILE_GAPS)
    positions = xp.arange(N_QUANTILE_GAPS + 1).reshape((1,) * (x.ndim - 1) + (-1,))
    quantiles = xp.take_along_axis(distinct, xp.minimum(positions, n_gaps) * last // n_gaps, -1)
    gaps = xp.sort(xp.where(positions[..., :-1] < n_gaps, xp.diff(quantiles), xp.inf))
    spacing = xp.take_along_axis(gaps, (n_gaps - 1) // 2, -1)[..., 0]
    center = xp.take_along_axis(distinct, last // 2, -1)[..., 0]
    width = spacing * (n_gaps[..., 0] / 3).astype(x.dtype)
    scale = xp.where(width == 0, xp.where(center == 0, 1, xp.abs(center)), width)

    # A component can shrink onto one value of a discrete feature. If the feature also has rare values, new samples
    # will differ from that value about once in n_samples, and the variance must allow for it.
    total = xp.maximum(weight.sum(-1), xp.count_nonzero(weight, axis=-1)).astype(x.dtype)
    extreme_counts = [((values == end) * weight).sum(-1) for end in (quantiles[..., :1], quantiles[..., -1:])]
    extreme_fractions = xp.stack(extreme_counts) / xp.maximum(weight.sum(-1), 1e-30)[None]
    is_sparse = extreme_fractions.max(0) >= 0.9
    is_discrete = (last[..., 0] < MAX_DISCRETE_VALUES) & (4 * (last[..., 0] + 1) <= total)
    has_rare_values = is_sparse | (is_discrete & (extreme_fractions.min(0) < 0.02))
    relative_floor = xp.where(has_rare_values, 1 / xp.maximum(total, 1), xp.where(is_discrete, DISCRETE_FLOOR, 0))
    discrete_floor = xp.where(spacing == 0, DISCRETE_FLOOR, relative_floor * spacing**2)
    return FeatureScale(center, scale, spacing, discrete_floor.astype(x.dtype))


def standardize(x: AnyArray, weight: AnyArray, feature_scale: FeatureScale) -> AnyArray:
    """Center and scale feature-major `x`. NaN and samples of weight 0 become 0."""
    xp = get_namespace(x, weight)
    z = (x - feature_scale.center[..., None]) / feature_scale.scale[..., None]
    return xp.where((weight[..., None, :] > 0) & (z == z), z, 0)


def _count_null_directions(z: AnyArray, weight: AnyArray, covariance_type: str, dtype: np.dtype) -> AnyArray:
    xp = get_namespace(z, weight)
    fraction = (weight / xp.maximum(weight.sum(-1, keepdims=True), 1e-30))[..., None, :]
    deviations = (z - (z * fraction).sum(-1, keepdims=True)) * xp.sqrt(fraction)
    variances = (deviations**2).sum(-1)
    if covariance_type == "spherical":
        return (variances == 0).all(-1) * z.shape[-2]
    if covariance_type == "diag":
        return (variances == 0).sum(-1)
    unit = xp.nan_to_num(deviations / xp.sqrt(xp.where(variances > 0, variances, 1))[..., None])
    correlation = unit @ unit.mT if xp is np else xp.matmul(unit, unit.mT, precision="highest")
    return (compute_eigenvalues(correlation) < 4 * RELATIVE_FLOOR[dtype]).sum(-1)


def compute_variance_floor(
    z: AnyArray, weight: AnyArray, feature_scale: FeatureScale, covariance_type: str, reg_covar: Scalar, dtype: Any
) -> VarianceFloor:
    """Return the floor for standardized feature-major samples `z`. `reg_covar=None` selects the default."""
    xp, dtype = get_namespace(z, weight, reg_covar), np.dtype(dtype)
    squared_scale = feature_scale.scale**2
    if reg_covar is None:
        continuous_floor = xp.where(feature_scale.spacing == 0, 0, RELATIVE_FLOOR[dtype] * squared_scale)
        variance = xp.maximum(continuous_floor, feature_scale.discrete_floor)
    else:
        variance = xp.broadcast_to(xp.asarray(reg_covar), squared_scale.shape)
    if covariance_type == "spherical":
        variance = xp.broadcast_to(variance.mean(-1, keepdims=True), variance.shape)
    # A large reg_covar is a choice and not a collapse.
    collapse_variance = xp.where(feature_scale.spacing == 0, variance, xp.minimum(variance, 1e-3 * squared_scale))
    return VarianceFloor(
        variance.astype(dtype),
        xp.full(variance.shape[:-1], reg_covar is None),
        collapse_variance.astype(dtype),
        _count_null_directions(z, weight, covariance_type, dtype),
    )
