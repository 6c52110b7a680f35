"""A small standardized subsample of each of several data sets of any size."""

from typing import NamedTuple

import numpy as np

from moejax.core.blocks import iterate_chunks, round_up_to_power_of_two
from moejax.execution import distributed
from moejax.execution.storage import CHUNK_VALUES
from moejax.gmm.scaling import FeatureScale, estimate_feature_scale, standardize
from moejax.gmm.subsampling import build_coreset


class Subsamples(NamedTuple):
    """Standardized samples `(n_datasets, n_features, size)` without NaN, their weights, and the scale used."""

    z: np.ndarray
    weight: np.ndarray
    feature_scale: FeatureScale


def _build_chunked_coreset(
    x: np.ndarray, weight: np.ndarray, samples: slice, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Reduce each chunk to a coreset, and then their union."""
    chunks = list(iterate_chunks(samples.stop, CHUNK_VALUES // x.shape[1], samples.start))
    chunk_size = max(64, min(size, 16 * size // len(chunks)))

    def reduce_chunk(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        return build_coreset(np.asarray(x[chunk]), np.asarray(weight[chunk], float), chunk_size)

    coresets = distributed.map_across_processes(reduce_chunk, chunks)
    union_x, union_weight = map(np.concatenate, zip(*coresets, strict=True))
    return build_coreset(union_x, union_weight, size)


def _sample_evenly(x: np.ndarray, weight: np.ndarray, samples: slice, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Take evenly spaced samples without a pass over the data, unless one of them has weight 0."""
    indices = np.linspace(samples.start, samples.stop - 1, size).astype(int)
    if not weight[indices].all():
        return _build_chunked_coreset(x, weight, samples, size)
    return x[indices], weight[indices] * ((samples.stop - samples.start) / size)


def draw_subsamples(
    x: np.ndarray, weight: np.ndarray, sizes: np.ndarray, max_size: int, as_coresets: bool
) -> Subsamples:
    """Keep up to `max_size` samples of each consecutive data set. Coresets suit k-means; the scale needs none."""
    starts, size = np.cumsum(sizes) - sizes, min(max_size, max(64, round_up_to_power_of_two(sizes.max())))
    if len(sizes) >= 128:
        size = min(max_size, -(-int(sizes.max()) // 16) * 16)
    indices = np.minimum(starts[:, None] + np.arange(size), len(x) - 1)
    samples = np.take(x, indices, 0)
    weights = np.where(np.arange(size) < sizes[:, None], weight[indices], 0.0)
    reduce = _build_chunked_coreset if as_coresets else _sample_evenly
    for index in np.flatnonzero(sizes > size):
        kept_x, kept_weight = reduce(x, weight, slice(starts[index], starts[index] + sizes[index]), size)
        weights[index] = 0
        samples[index, : len(kept_x)], weights[index, : len(kept_x)] = kept_x, kept_weight

    features = np.ascontiguousarray(samples.mT, samples.dtype if samples.dtype.kind == "f" else float)
    weights = weights.astype(features.dtype)
    feature_scale = estimate_feature_scale(features, weights)
    return Subsamples(standardize(features, weights, feature_scale), weights, feature_scale)
