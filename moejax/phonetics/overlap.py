"""How much two classes of one speaker overlap. The measures take any leading axes, such as speakers and resamples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from moejax.core.batch import check_features
from moejax.core.linalg import cholesky, einsum, solve_lower
from moejax.core.tree import AnyArray, Scalar


class Moments(NamedTuple):
    """One class's number of tokens, their mean `(..., n_features)` and their unbiased covariance."""

    count: AnyArray
    mean: AnyArray
    covariance: AnyArray


def compute_moments(x: Float[Array, "n_samples n_features"], length: Scalar = None) -> Moments:
    """Compute the moments of one class's tokens. `vmap` with `length` does so for many classes and speakers.

    Args:
        x: The tokens.
        length: The number of tokens that are not padding; by default all.

    Returns:
        The moments. With fewer than two tokens the covariance is NaN.
    """
    x = jnp.asarray(check_features(x))
    is_valid = (jnp.arange(len(x)) < (len(x) if length is None else length))[None]
    count = is_valid.sum(dtype=jnp.result_type(x, float))
    mean = jnp.where(is_valid, x.T, 0).sum(1) / count
    deviations = jnp.where(is_valid, x.T - mean[:, None], 0)
    return Moments(count, mean, (deviations[:, None] * deviations[None]).sum(2) / (count - 1))


def bootstrap_moments(
    key: Array, x: Float[Array, "n_samples n_features"], n_resamples: int, length: Scalar = None
) -> Moments:
    """Compute the moments of resamples of one class's tokens.

    Args:
        key: A PRNG key.
        x: The tokens.
        n_resamples: The number of resamples; static under `jit`.
        length: The number of tokens that are not padding; by default all.

    Returns:
        Moments with a leading axis of resamples.
    """
    x = jnp.asarray(check_features(x))
    length = len(x) if length is None else length

    def resample(key: Array) -> Moments:
        indices = (jax.random.bits(key, (len(x),), jnp.uint32) % jnp.asarray(length, jnp.uint32)).astype(jnp.int32)
        return compute_moments(x[indices], length)

    return jax.lax.map(resample, jax.random.split(key, n_resamples))


def _factorize(covariance: Array) -> tuple[Array, Array]:
    """Return the Cholesky factor and half the log determinant, which is `-inf` for a singular matrix."""
    factor = cholesky(covariance)
    diagonal, std = jnp.diagonal(factor, axis1=-2, axis2=-1), jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))
    is_regular = (diagonal > 30 * jnp.finfo(factor.dtype).eps ** 0.5 * std).all(-1)
    return factor, jnp.where(is_regular, jnp.log(diagonal).sum(-1), -jnp.inf)


def compute_pillai(first: Moments, second: Moments) -> Array:
    """Compute Pillai's trace for a one-way MANOVA of two classes.

    Args:
        first: One class.
        second: The other.

    Returns:
        From 0, where the means coincide, to 1, where the classes are separate. It is biased upwards for few tokens.

    References:
        Pillai (1955); Hay, Warren and Drager (2006).
    """
    difference = first.mean - second.mean
    between = einsum("...,...i,...j->...ij", 1 / (1 / first.count + 1 / second.count), difference, difference)
    within = sum((part.count - 1)[..., None, None] * part.covariance for part in (first, second))
    whitened = solve_lower(cholesky(between + within), difference[..., None])
    return jnp.minimum((whitened**2).sum((-2, -1)) / (1 / first.count + 1 / second.count), 1)


def compute_affinity(first: Moments, second: Moments) -> Array:
    """Compute the Bhattacharyya affinity of two Gaussians with these moments.

    Args:
        first: One class.
        second: The other.

    Returns:
        From 0, where they do not overlap, to 1, where they coincide. It is biased downwards for few tokens.

    References:
        Bhattacharyya (1943).
    """
    factor, pooled_volume = _factorize(0.5 * (first.covariance + second.covariance))
    own_volume = 0.5 * (_factorize(first.covariance)[1] + _factorize(second.covariance)[1])
    distance = (solve_lower(factor, (first.mean - second.mean)[..., None]) ** 2).sum((-2, -1))
    return jnp.where(jnp.isfinite(own_volume), jnp.exp(own_volume - pooled_volume - distance / 8), 0)
