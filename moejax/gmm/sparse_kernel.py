"""A kernel for full covariances of many features, which skips the arithmetic whose result is zero or negligible."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.blocks import iterate_chunks
from moejax.core.linalg import matmul
from moejax.core.numerics import prepend_ones, sum_squares
from moejax.core.tree import PyTree
from moejax.gmm.distribution import GMMParams, compute_log_coefficients, whiten
from moejax.gmm.kernels import WhitenedKernel, compute_affine_maps, compute_grand_mean, is_well_conditioned
from moejax.gmm.statistics import Statistics

#: The triangular factors are multiplied in this many bands of rows, each without the zeros to its right.
N_BANDS = 8
#: The number of one component's samples in one matrix product.
TILE_SIZE = 64
#: A smaller responsibility is left out of the moments.
MIN_RESPONSIBILITY = {np.dtype(np.float32): 1e-7, np.dtype(np.float64): 1e-11}


def _sum_selected_moments(x: Array, means: Array, responsibilities: Array, is_selected: Array) -> Statistics:
    """Sum the deviations of samples-first `x` from each mean, over the selected pairs of a component and a sample."""
    (pairs,) = jnp.nonzero(is_selected.ravel(), size=is_selected.size + TILE_SIZE)
    pair_counts = is_selected.sum(1, dtype=jnp.int32)
    tile_counts = -(-pair_counts // TILE_SIZE)
    pair_stops, tile_stops = jnp.cumsum(pair_counts), jnp.cumsum(tile_counts)

    def add_tile(tile: Array, totals: Statistics) -> Statistics:
        component = (tile >= tile_stops).sum()
        start = pair_stops[component] - pair_counts[component]
        start += (tile - tile_stops[component] + tile_counts[component]) * TILE_SIZE
        tile_pairs = jax.lax.dynamic_slice_in_dim(pairs, start, TILE_SIZE)
        is_own = start + jnp.arange(TILE_SIZE) < pair_stops[component]
        weight = jnp.where(is_own, responsibilities.ravel()[tile_pairs], 0)
        deviations = x[tile_pairs % len(x)] - means[component][None]
        weighted = deviations * weight[:, None]
        # The barrier keeps the transpose, without which the product takes a slow path on a CPU.
        sums = Statistics(weight.sum(), weighted.sum(0), matmul(jax.lax.optimization_barrier(weighted.T), deviations))
        return jax.tree.map(
            lambda total, part: jax.lax.dynamic_update_index_in_dim(total, total[component] + part, component, 0),
            totals,
            sums,
        )

    shapes = means.shape[:1], means.shape, (*means.shape, means.shape[1])
    return jax.lax.fori_loop(0, tile_stops[-1], add_tile, Statistics(*(jnp.zeros(shape, x.dtype) for shape in shapes)))


@dataclass(frozen=True)
class SparseKernel(WhitenedKernel):
    """Skip the zeros of the triangular factors, and each component's samples of negligible responsibility.

    In many dimensions a sample belongs to one or two components, so this takes about a third of `WhitenedKernel`'s
    arithmetic. It is for a CPU and has no reverse-mode derivative. Where its rounding error or the omitted samples
    would matter, EM stops with `Status.IMPRECISE` before taking that step.
    """

    def prepare(self, params: GMMParams, log_offsets: Any = 0) -> PyTree:
        affine, n_features = compute_affine_maps(params), params.means.shape[1]
        bands = [
            affine[:, rows, : 1 + rows.stop].reshape(-1, 1 + rows.stop)
            for rows in iterate_chunks(n_features, -(-n_features // N_BANDS))
        ]
        return bands, compute_grand_mean(params), params.means, compute_log_coefficients(params) + log_offsets

    def evaluate(self, prepared: PyTree, x: Array) -> tuple[Array, PyTree]:
        bands, grand_mean, means, log_coefficients = prepared
        terms = prepend_ones(x - grand_mean[:, None])
        z_bands = [matmul(band, terms[: band.shape[1]]).reshape(len(means), -1, x.shape[1]) for band in bands]
        return log_coefficients[:, None] - 0.5 * sum(map(sum_squares, z_bands)), x

    def accumulate(self, prepared: PyTree, intermediates: PyTree, responsibilities: Array) -> PyTree:
        threshold = MIN_RESPONSIBILITY[responsibilities.dtype] * responsibilities.sum(0, keepdims=True)
        moments = _sum_selected_moments(intermediates.T, prepared[2], responsibilities, responsibilities > threshold)
        return moments, responsibilities.sum(1)

    def to_statistics(self, params: GMMParams, sums: PyTree) -> Statistics:
        count, first_moment, second_moment = sums[0]
        whitened_second_moment = whiten(params, whiten(params, second_moment).mT)
        return Statistics(count, whiten(params, first_moment[..., None])[..., 0], whitened_second_moment)

    def is_precise(self, params: GMMParams, next_params: GMMParams, sums: PyTree) -> Any:
        moments, exact_count = sums
        mean_squares = (
            jnp.diagonal(moments.second_moment, axis1=1, axis2=2) / jnp.maximum(moments.count, 1e-30)[:, None]
        )
        mean_squares += (params.means - compute_grand_mean(params)[None]) ** 2
        omits_little = (exact_count - moments.count <= 1e3 * MIN_RESPONSIBILITY[exact_count.dtype] * exact_count).all()
        return omits_little & is_well_conditioned(params, mean_squares) & is_well_conditioned(next_params, mean_squares)

    def count_sample_values(self, params: GMMParams) -> int:
        """Long matrix products matter more here than the cache, so this asks for the blocks of wide samples."""
        return max(1024, params.means.shape[-2] * params.means.shape[-1] // N_BANDS)
