"""A kernel for samples that are unobserved along directions of their own, as a projection of missing values is."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.numerics import HALF_LOG_2PI, sum_squares
from moejax.core.tree import PyTree
from moejax.gmm.distribution import GMMParams, whiten, whiten_samples
from moejax.gmm.kernels import WhitenedKernel
from moejax.gmm.statistics import compute_moments


@dataclass(frozen=True)
class SubspaceKernel(WhitenedKernel):
    """Integrate each density along a sample's unobserved directions.

    A sample is `1 + n_directions` consecutive vectors: any point of its subspace, and then the directions. A direction
    that is zero, or that the earlier ones span, has no effect.
    """

    n_directions: int = 1

    def count_input_features(self, params: GMMParams) -> int:
        return (1 + self.n_directions) * params.means.shape[-1]

    def evaluate(self, prepared: PyTree, x: Array) -> tuple[Array, PyTree]:
        (params, log_coefficients), (point, *directions) = prepared, jnp.split(x, 1 + self.n_directions)
        z, log_joint = whiten_samples(params, point), log_coefficients[:, None]
        basis: list[Array] = []
        for direction in directions:  # Gram-Schmidt, in each component's whitened coordinates.
            axis = original = whiten(params, jnp.broadcast_to(direction[None], z.shape))
            for earlier in basis:
                axis -= earlier * (earlier * axis).sum(1, keepdims=True)
            is_new = sum_squares(axis) > 1e3 * jnp.finfo(z.dtype).eps * sum_squares(original)
            squared_norm = jnp.where(is_new, sum_squares(axis), 1)
            basis.append(axis * (is_new * jax.lax.rsqrt(squared_norm))[:, None])
            z -= basis[-1] * (basis[-1] * z).sum(1, keepdims=True)
            log_joint += is_new * (HALF_LOG_2PI - 0.5 * jnp.log(squared_norm))
        return log_joint - 0.5 * sum_squares(z), (z, basis)

    def accumulate(self, prepared: PyTree, intermediates: PyTree, responsibilities: Array) -> PyTree:
        (z, basis), is_full = intermediates, prepared[0].is_full
        statistics = compute_moments(z, responsibilities, is_full)
        conditional = sum(compute_moments(axis, responsibilities, is_full).second_moment for axis in basis)
        return statistics._replace(second_moment=statistics.second_moment + conditional)

    def count_sample_values(self, params: GMMParams) -> int:
        return (1 + self.n_directions) * super().count_sample_values(params)
