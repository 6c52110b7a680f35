"""Polynomial features and log-space reductions, laid out feature-major so that XLA vectorizes them on a CPU."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

HALF_LOG_2PI = float(0.5 * np.log(2 * np.pi))
#: Stands for log 0. It is finite, so that derivatives stay finite.
LOG_ZERO = -1e30
#: From this argument on, these terms of Stirling's series have the precision of float64.
_STIRLING_SHIFT = 8
_STIRLING_TERMS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def prepend_ones(x: Array) -> Array:
    """Turn `(n_features, n_samples)` into `(1 + n_features, n_samples)` with a first row of ones."""
    ones = jnp.ones((1, x.shape[-1]), x.dtype)
    # On a CPU, XLA can miscompile a fused product with samples that it knows to be identical.
    return jnp.concatenate([ones, x]) if len(x) else jax.lax.optimization_barrier(ones)


def get_term_pairs(n_features: int, *, with_products: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the two entries of `(1, x)` that form each quadratic term."""
    if with_products:
        left, right = np.tril_indices(n_features + 1)
        return left, right
    indices = np.arange(1, n_features + 1)
    return np.r_[0, indices, indices], np.r_[0, 0 * indices, indices]


def get_term_table(n_features: int) -> np.ndarray:
    """Return the index of the quadratic term for each entry of the symmetric matrix `(1, x)(1, x)'`."""
    left, right = get_term_pairs(n_features)
    table = np.zeros((n_features + 1, n_features + 1), int)
    table[left, right] = table[right, left] = np.arange(len(left))
    return table


def expand_quadratic(x: Array, *, with_products: bool = True) -> Array:
    """Return the constant, the features, their squares and optionally their products, `(n_terms, n_samples)`."""
    left, right = get_term_pairs(len(x), with_products=with_products)
    augmented = prepend_ones(x)
    # Two gathers fuse into one vectorized loop; concatenating slices is twice as slow.
    return augmented[left] * augmented[right]


def encode_one_hot(labels: Array, n_classes: int, axis: int = 0) -> Array:
    """Expand an axis of length 1 that holds class indices into `n_classes` indicators of the same dtype."""
    shape = [1] * labels.ndim
    shape[axis] = n_classes
    return (labels == jnp.arange(n_classes, dtype=labels.dtype).reshape(shape)).astype(labels.dtype)


def sigmoid(x: Array) -> Array:
    """The logistic function, computed through `tanh`, which XLA vectorizes better on a CPU."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def sum_squares(z: Array) -> Array:
    """Sum squares over axis 1, 32 at a time, because XLA does not fuse a longer sum."""
    parts = [(z[:, start : start + 32] ** 2).sum(1) for start in range(0, z.shape[1], 32)]
    return sum(parts[1:], parts[0])


def compute_log_gamma(z: Array) -> Array:
    """`gammaln` of positive values by Stirling's series. XLA's own costs several times as much, as does `digamma`."""
    is_small = z < _STIRLING_SHIFT
    small, shifted = jnp.where(is_small, z, 1), jnp.where(is_small, z + _STIRLING_SHIFT, z)
    rising_factorial = jnp.where(is_small, math.prod(small + offset for offset in range(_STIRLING_SHIFT)), 1)
    inverse, series = 1 / shifted, jnp.zeros_like(shifted)
    for term in reversed(_STIRLING_TERMS):
        series = series * inverse**2 + term
    return (shifted - 0.5) * jnp.log(shifted) - shifted + HALF_LOG_2PI + series * inverse - jnp.log(rising_factorial)


@jax.custom_jvp
def compute_log1p(x: Array) -> Array:
    """`log(1 + x)` from 0 to 1e38, faster than XLA's `log1p`. The second term undoes the sum's rounding."""
    total = jax.lax.optimization_barrier(1 + jnp.minimum(x, 1e38))
    return jnp.log(total) + jnp.where(x < 1, (x - (total - 1)) / total, 0)


compute_log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def logaddexp(first: Array, second: Array) -> Array:
    """`jnp.logaddexp` of finite values, in a form that XLA vectorizes together with its derivatives."""
    maximum = jax.lax.stop_gradient(jnp.maximum(first, second))
    return maximum + jnp.log(jnp.exp(first - maximum) + jnp.exp(second - maximum))


def normalize_log_joint(log_joint: Array, axis: int = 0) -> tuple[Array, Array]:
    """Return the logsumexp and the softmax over `axis`, with one `exp` for both."""
    if log_joint.shape[axis] == 1:
        return log_joint.squeeze(axis), jnp.ones_like(log_joint)
    maximum = jax.lax.stop_gradient(log_joint.max(axis, keepdims=True))
    unnormalized = jnp.exp(log_joint - maximum)
    total = unnormalized.sum(axis, keepdims=True)
    return (maximum + jnp.log(total)).squeeze(axis), unnormalized * (1 / total)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def logsumexp(values: Array, axis: int = 0) -> Array:
    """`jax.nn.logsumexp` through `normalize_log_joint`, whose softmax is reused as the derivative."""
    return normalize_log_joint(values, axis)[0]


@logsumexp.defjvp
def _logsumexp_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result, softmax = normalize_log_joint(*primals, axis)
    return result, (softmax * tangents[0]).sum(axis)
