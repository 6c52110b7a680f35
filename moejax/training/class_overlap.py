"""The overlap of many pairs of cells with bootstrap intervals. A cell is one class of one speaker."""

import jax
import jax.numpy as jnp
import numpy as np

from moejax.core.blocks import iterate_chunks, round_up_to_power_of_two
from moejax.core.tree import tree_concatenate, tree_take
from moejax.execution.mapping import map_runs
from moejax.phonetics.overlap import Moments, bootstrap_moments, compute_affinity, compute_moments, compute_pillai

#: The values of resampled moments that are in memory together.
CHUNK_VALUES = 16 << 20


def _resample_cell(n_resamples: int, x: jax.Array, length: jax.Array, key_data: jax.Array) -> Moments:
    """Return the cell's own moments, followed by those of its resamples."""
    resampled = bootstrap_moments(jax.random.wrap_key_data(key_data), x, n_resamples, length)
    return jax.tree.map(lambda own, other: jnp.concatenate([own[None], other]), compute_moments(x, length), resampled)


def _measure_pair(first: Moments, second: Moments) -> jax.Array:
    return jnp.stack([compute_pillai(first, second), compute_affinity(first, second)])


def _bootstrap_cells(cells: list[np.ndarray], key_data: np.ndarray, n_resamples: int) -> Moments:
    """Resample cells in one batch for each padded length."""
    lengths = np.array([len(cell) for cell in cells])
    capacities = np.array([max(64, round_up_to_power_of_two(length**0.5) ** 2) for length in lengths])
    parts = []
    for capacity in np.unique(capacities):
        members = np.flatnonzero(capacities == capacity)
        x = np.stack([np.pad(cells[index], [(0, int(capacity) - len(cells[index])), (0, 0)]) for index in members])
        batched = x, lengths[members], key_data[members]
        parts.append(map_runs(_resample_cell, (), batched, float, static_arguments=(n_resamples,)))
    return tree_take(tree_concatenate(parts), np.argsort(np.argsort(capacities, kind="stable")))


def measure_overlap(
    cells: list[np.ndarray], pairs: np.ndarray, n_resamples: int, coverage: float, seed: int
) -> np.ndarray:
    """Return `(n_pairs, 2, 3)`: Pillai's trace and the affinity, each with the ends of its percentile interval."""
    results, levels = np.empty((len(pairs), 2, 3)), [(1 - coverage) / 2, (1 + coverage) / 2]
    for chunk in iterate_chunks(len(pairs), CHUNK_VALUES / (2 * n_resamples * (1 + cells[0].shape[1]) ** 2)):
        used, pair_index = np.unique(pairs[chunk], return_inverse=True)
        key_data = np.c_[np.full(len(used), seed), used].astype(np.uint32)
        moments = _bootstrap_cells([cells[index] for index in used], key_data, n_resamples)
        values = map_runs(_measure_pair, (), tuple(tree_take(moments, side) for side in pair_index.T), float)
        # A resample with too few distinct tokens has a singular scatter, which separates the classes.
        intervals = np.quantile(np.nan_to_num(values[..., 1:], nan=1.0), levels, axis=2)
        results[chunk] = np.stack([values[..., 0], *intervals], 2)
    return results
