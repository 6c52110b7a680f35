"""How far a sample lies from each class, measured so that mistracked training tokens do not widen the class."""

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.linalg import cholesky, einsum, invert_lower
from moejax.core.numerics import sum_squares
from moejax.gmm.distribution import GMMParams, get_covariances, whiten_samples

#: A node with less than this fraction of its unit's weight is part of the unit only if it lies near the others.
MIN_CORE_WEIGHT = 0.25
#: Near means within this many standard deviations more than a typical sample's distance, `sqrt(n_features)`.
MAX_CORE_EXCESS = 2.5


def merge_components(params: GMMParams, weights: Array) -> GMMParams:
    """Return one Gaussian with the mean and covariance of the full-covariance components under `weights`."""
    fractions = weights / weights.sum()
    mean = einsum("k,kd->d", fractions, params.means)[None]
    offsets = params.means - mean
    covariance = einsum("k,kij->ij", fractions, get_covariances(params) + offsets[:, :, None] * offsets[:, None])
    return GMMParams(weights.sum(keepdims=True), mean, invert_lower(cholesky(covariance[None])))


def merge_unit_nodes(n_units: int, nodes: GMMParams) -> GMMParams:
    """Return one Gaussian for each unit, without any small node that EM has devoted to distant tokens."""

    def merge_core(unit: GMMParams) -> GMMParams:
        weights, max_distance = unit.weights + 1e-30, unit.means.shape[1] ** 0.5 + MAX_CORE_EXCESS
        is_core = weights >= jnp.minimum(MIN_CORE_WEIGHT * weights.sum(), weights.max())
        for _ in range(2):
            core = merge_components(unit, weights * is_core)
            is_core |= sum_squares(whiten_samples(core, unit.means.T))[0] < max_distance**2
        return jax.tree.map(lambda leaf: leaf[0], merge_components(unit, weights * is_core))

    return jax.vmap(merge_core)(jax.tree.map(lambda leaf: leaf.reshape(n_units, -1, *leaf.shape[1:]), nodes))
