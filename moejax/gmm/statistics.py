"""Sufficient statistics and the M-step.

Statistics are taken in each component's whitened coordinates, `z = P (x - mean)`. No large value is then subtracted
from another, however far apart or narrow the components are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.linalg import cholesky, einsum, invert_lower, solve_lower
from moejax.core.tree import AnyArray, Scalar
from moejax.gmm.distribution import GMMParams, check_params, unwhiten


class Statistics(NamedTuple):
    """Responsibility-weighted sums in whitened coordinates `z`. Those of separate batches add.

    Attributes:
        count: The sum of 1, `(n_components,)`.
        first_moment: The sum of `z`, `(n_components, n_features)`.
        second_moment: The sum of `z z'` or of its diagonal, shaped like `GMMParams.whitening`.
    """

    count: AnyArray
    first_moment: AnyArray
    second_moment: AnyArray


def compute_moments(z: Array, responsibilities: Array, is_full: bool) -> Statistics:
    """Sum whitened samples `(n_components, n_features, n_samples)` under weighted `responsibilities`."""
    weighted = z * responsibilities[:, None]
    second_moment = einsum("kin,kjn->kij", weighted, z) if is_full else (weighted * z).sum(2)
    return Statistics(responsibilities.sum(1), weighted.sum(2), second_moment)


def m_step(
    params: GMMParams,
    statistics: Statistics,
    covariance_type: str | None = None,
    *,
    reg_covar: Scalar = 0.0,
    covariance_prior: Scalar = 0.0,
) -> GMMParams:
    """Maximize the expected complete log-likelihood. A component without samples keeps its mean and covariance.

    Args:
        params: The mixture under which `statistics` were computed.
        statistics: The result of `e_step`, or the sum of several.
        covariance_type: `"full"`, `"tied"`, `"diag"` or `"spherical"`; by default full or diagonal, like `params`.
        reg_covar: Added to the variances: one value, or one for each feature.
        covariance_prior: The weight, in samples, of a prior that shrinks each covariance towards the identity.

    Returns:
        The updated mixture.

    References:
        Dempster, Laird and Rubin (1977); Bishop (2006), section 9.2.2.
    """
    check_params(params, covariance_type)
    has_samples = statistics.count > 1e-30
    count = jnp.where(has_samples, statistics.count, 1)
    weights = statistics.count / statistics.count.sum()
    mean_shift = statistics.first_moment / count[:, None]
    means = params.means + unwhiten(params, mean_shift[..., None])[..., 0]
    data_fraction = (count / (count + covariance_prior))[:, None]
    added_variance = jnp.broadcast_to(jnp.reshape(reg_covar, (1, -1)) + (1 - data_fraction), means.shape)
    # Rounding must not make a variance negative. The next step removes this margin again.
    margin = 4 * jnp.finfo(means.dtype).eps

    if not params.is_full:
        whitened_variances = (1 + margin) * statistics.second_moment / count[:, None] - mean_shift**2
        variances = data_fraction * whitened_variances / params.whitening**2 + added_variance
        if covariance_type == "spherical":
            variances = jnp.broadcast_to(variances.mean(1, keepdims=True), variances.shape)
        variances = jnp.where(has_samples[:, None], variances, params.whitening**-2)
        return GMMParams(weights, means, jax.lax.rsqrt(variances))

    whitening, identity = params.whitening, jnp.eye(means.shape[1], dtype=means.dtype)[None]
    scatter = statistics.second_moment / count[:, None, None] * (1 + margin * identity)
    scatter = data_fraction[..., None] * (scatter - mean_shift[:, :, None] * mean_shift[:, None])
    scatter += einsum("kil,kjl->kij", whitening * added_variance[:, None], whitening)
    if covariance_type == "tied":
        return GMMParams(weights, means, _pool_covariances(whitening, scatter, weights))
    scatter = jnp.where(has_samples[:, None, None], scatter, identity)
    return GMMParams(weights, means, solve_lower(cholesky(scatter), whitening))


def _pool_covariances(whitening: Array, scatter: Array, weights: Array) -> Array:
    """Return the whitening of the weighted mean covariance, computed in the first component's coordinates."""
    to_first = einsum("ij,kjl->kil", whitening[0], invert_lower(whitening))
    pooled = einsum("kil,kjl->ij", einsum("kij,kjl->kil", to_first, weights[:, None, None] * scatter), to_first)
    return jnp.broadcast_to(solve_lower(cholesky(pooled), whitening[0]), whitening.shape)
