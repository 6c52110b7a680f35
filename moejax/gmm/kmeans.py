"""k-means++ and k-means on one feature-major block of weighted samples.

Samples are drawn by inverting the cumulative weight, so a sample of weight 3 acts exactly like three adjacent copies.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.linalg import einsum
from moejax.core.tree import AnyArray, tree_take


class Clustering(NamedTuple):
    """The `centers`, each one's fraction of the total weight, and each feature's pooled within-cluster variance."""

    centers: AnyArray
    weights: AnyArray
    variances: AnyArray


def compute_squared_distances(centers: Array, x: Array) -> Array:
    """Return `(n_centers, n_samples)` by direct differences, which stay accurate far from the origin."""
    return ((x[:, None] - centers.T[..., None]) ** 2).sum(0)


def seed_centers(uniforms: Array, x: Array, weight: Array, is_distance_weighted: Any = True) -> Array:
    """Choose centers by greedy k-means++ (Arthur and Vassilvitskii 2007).

    Args:
        uniforms: Draws from [0, 1), `(n_centers, n_candidates)`. The best of each center's candidates is kept.
        x: `(n_features, n_samples)`.
        weight: `(n_samples,)`.
        is_distance_weighted: If false, the centers are distinct samples drawn by weight alone.
    """

    def add_center(min_distances: Array, draws: Array) -> tuple[Array, Array]:
        uses_distance = is_distance_weighted & ~jnp.isinf(min_distances[0])
        probability = weight * jnp.where(uses_distance, min_distances, min_distances > 0)
        cumulative = jnp.cumsum(jnp.where(probability.sum() > 0, probability, weight))
        indices = (cumulative[None] <= (draws * cumulative[-1])[:, None]).sum(1, dtype=jnp.int32)
        candidates = jnp.take(x, indices, 1, mode="clip").T
        distances = jnp.minimum(min_distances[None], compute_squared_distances(candidates, x))
        best = jnp.where(uses_distance, einsum("cn,n->c", distances, weight).argmin(), 0)
        return distances[best], candidates[best]

    return jax.lax.scan(add_center, jnp.full_like(weight, jnp.inf), uniforms)[1]


def run_lloyd(centers: Array, x: Array, weight: Array, is_active: Array, max_iterations: Any) -> Clustering:
    """Run Lloyd's algorithm on the active centers until the inertia falls by less than 0.1%."""

    def reassign(carry: tuple) -> tuple:
        iteration, centers, _, inertia, _ = carry
        distances = jnp.where(is_active[:, None], compute_squared_distances(centers, x), jnp.inf)
        min_distances = distances.min(0)
        # Ties are split, so that coincident centers all keep some weight.
        membership = (distances == min_distances[None]).astype(x.dtype)
        membership *= (weight / membership.sum(0))[None]
        counts = membership.sum(1)
        means = einsum("kn,dn->kd", membership, x) / jnp.maximum(counts, 1e-30)[:, None]
        centers = jnp.where((counts > 0)[:, None] & (iteration < max_iterations), means, centers)
        return iteration + 1, centers, membership, einsum("n,n", min_distances, weight), inertia

    def is_improving(carry: tuple) -> Array:
        iteration, _, _, inertia, previous_inertia = carry
        return (iteration < 2) | ((iteration < max_iterations) & (inertia < 0.999 * previous_inertia))

    membership, infinity = jnp.zeros((len(centers), len(weight)), x.dtype), jnp.full((), jnp.inf, x.dtype)
    carry = jax.lax.while_loop(is_improving, reassign, (0, centers, membership, infinity, infinity))
    centers, membership = carry[1:3]
    assigned_centers = einsum("kd,kn->dn", centers, membership / jnp.where(weight > 0, weight, 1)[None])
    variances = einsum("dn,n->d", (x - assigned_centers) ** 2, weight) / weight.sum()
    return Clustering(centers, membership.sum(1) / weight.sum(), variances)


def cluster_samples(
    x: Array, weight: Array, uniforms: Array, n_active: Any, is_distance_weighted: Any, max_iterations: Any
) -> Clustering:
    """Return the best of one k-means run for each `uniforms[i]`; with `max_iterations=0`, the first seeding."""

    def run_attempt(draws: Array) -> Clustering:
        centers = seed_centers(draws, x, weight, is_distance_weighted)
        return run_lloyd(centers, x, weight, jnp.arange(len(draws)) < n_active, max_iterations)

    attempts = jax.lax.map(run_attempt, uniforms)
    return tree_take(attempts, jnp.where(max_iterations > 0, attempts.variances.sum(1).argmin(), 0))
