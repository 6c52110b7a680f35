"""Packing whole groups into blocks, so that a group's log-likelihood is summed before the logsumexp."""

from typing import Any

import numpy as np

from moejax.core.batch import Batch
from moejax.core.blocks import choose_block_size, round_up_to_power_of_two
from moejax.execution.packing import PackedData, Segments, gather_blocks, scatter_indices
from moejax.execution.storage import is_large_map


def _assign_blocks(lengths: np.ndarray, segments: np.ndarray, block_size: int) -> np.ndarray:
    """Fill blocks with consecutive groups. Return each group's block, offset in it and index among its groups."""
    placement = [(0, 0, 0)]
    for index in range(1, len(lengths)):
        block, offset, slot = placement[-1]
        offset += lengths[index - 1]
        fits = segments[index] == segments[index - 1] and offset + lengths[index] <= block_size
        placement.append((block, offset, slot + 1) if fits else (block + 1, 0, 0))
    return np.array(placement).T


def pack_groups(segments: Segments, sample_bytes: int, dtype: Any) -> PackedData:
    """Pack the segments of a canonical batch with groups. Within a block, groups are renumbered from 0."""
    batch, sizes = segments.batch, np.asarray(segments.sizes)
    if not 0 <= batch.group_index.min() <= batch.group_index.max() < len(batch.group_weight):
        raise ValueError(
            f"group_index must lie in [0, {len(batch.group_weight)}); got up to {batch.group_index.max()}."
        )
    samples = np.arange(sizes.sum()) if segments.order is None else segments.order
    is_used = (samples >= 0) & (batch.sample_weight[samples] != 0)
    samples, sample_segments = samples[is_used], np.repeat(np.arange(len(sizes)), sizes)[is_used]
    order = np.lexsort((batch.group_index[samples], sample_segments))
    samples, sample_segments = samples[order], sample_segments[order]

    starts = np.flatnonzero(np.r_[True, (np.diff(batch.group_index[samples]) != 0) | (np.diff(sample_segments) != 0)])
    lengths, group_segments = np.diff(np.r_[starts, len(samples)]), sample_segments[starts]
    block_size = max(
        segments.block_size or choose_block_size(sizes, sample_bytes), round_up_to_power_of_two(lengths.max())
    )
    block, offset, slot = _assign_blocks(lengths, group_segments, block_size)
    n_blocks, n_slots = block[-1] + 1, round_up_to_power_of_two(slot.max() + 1)

    positions = np.arange(len(samples)) + np.repeat(block * block_size + offset - starts, lengths)
    indices = scatter_indices(positions, samples, n_blocks * block_size)
    local_group_index = np.maximum(scatter_indices(positions, np.repeat(slot, lengths), n_blocks * block_size), 0)
    group_weight = np.zeros((n_blocks, n_slots), dtype)
    group_weight[block, slot] = batch.group_weight[batch.group_index[samples[starts]]]
    per_sample = batch._replace(group_index=None, group_weight=None)

    def read_blocks(start: int, stop: int) -> Batch:
        chunk = slice(start * block_size, stop * block_size)
        return gather_blocks(per_sample, indices[chunk], block_size, dtype)._replace(
            group_index=local_group_index[chunk].reshape(-1, block_size).astype(np.int32),
            group_weight=group_weight[start:stop],
        )

    boundaries = np.r_[block, n_blocks][np.searchsorted(group_segments, np.arange(len(sizes) + 1))]
    return PackedData(read_blocks, np.stack([boundaries[:-1], boundaries[1:]], 1), sample_bytes, is_large_map(batch.x))
