"""Sorting samples by their pattern of missing features, as `MarginalKernel` requires for full covariances."""

from typing import NamedTuple

import numpy as np

from moejax.core.blocks import iterate_chunks
from moejax.execution.packing import align_segments, scatter_indices


class PatternTiles(NamedTuple):
    """The samples per tile, the sample at each position (-1 for padding), and the padded sizes of the data sets."""

    tile_size: int
    order: np.ndarray
    sizes: np.ndarray


def tile_by_missing_pattern(x: np.ndarray, weight: np.ndarray, sizes: np.ndarray) -> PatternTiles:
    """Sort each consecutive data set into tiles whose samples lack the same features."""
    patterns = np.concatenate([np.packbits(np.isnan(x[chunk]), 1) for chunk in iterate_chunks(len(x), 1 << 16)])
    dataset_index = np.repeat(np.arange(len(sizes)), sizes)
    order = np.lexsort((*patterns.T, dataset_index))
    order = order[weight[order] > 0]
    is_boundary = (patterns[order[1:]] != patterns[order[:-1]]).any(1) | (np.diff(dataset_index[order]) != 0)
    starts = np.flatnonzero(np.r_[True, is_boundary])
    counts = np.diff(np.r_[starts, len(order)])
    # A tile's factorization costs about as much as 32 + n_features samples.
    tile_size = min((4, 32, 256), key=lambda size: (-(-counts // size)).sum() * (size + 32 + x.shape[1]))
    positions, spans = align_segments(counts, tile_size)
    padded_sizes = np.bincount(dataset_index[order[starts]], np.diff(spans)[:, 0] * tile_size, len(sizes)).astype(int)
    return PatternTiles(tile_size, scatter_indices(positions, order, padded_sizes.sum()), padded_sizes)
