"""Packing samples into equal feature-major blocks on the host. A segment owns whole blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax.core.batch import Batch
from moejax.core.blocks import choose_block_size, is_cpu_backend, iterate_chunks
from moejax.core.tree import count_bytes, tree_put
from moejax.execution import runtime
from moejax.execution.compilation import compile_function
from moejax.execution.storage import is_large_map


class Segments(NamedTuple):
    """Several data sets, such as speakers or classes, stored in one batch. `solve_many` reads them without a copy.

    Attributes:
        batch: The samples, in NumPy arrays or memory maps.
        sizes: The number of samples in each consecutive segment.
        order: If given, the segments consist of `batch[order]`. An index may recur, and -1 is padding.
        block_size: The samples per block, where a kernel requires alignment.
    """

    batch: Batch
    sizes: Sequence[int] | np.ndarray
    order: np.ndarray | None = None
    block_size: int | None = None


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate an array that a CPU device adopts without a copy, so that pages never written cost no memory."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + size].view(dtype).reshape(shape)


def _concatenate_on_device(pieces: list[Batch]) -> Batch:
    return jax.tree.map(lambda *leaves: jnp.moveaxis(jnp.concatenate(leaves), 1, -1), *pieces)


@dataclass(frozen=True)
class PackedData:
    """Blocks that are read from the user's arrays only on request.

    Attributes:
        read_blocks: Returns blocks `start` to `stop`, as a `Batch` of arrays `(n_blocks, ..., block_size)`.
        spans: Each segment's first block and one past its last, `(n_segments, 2)`.
        sample_bytes: The size of one sample's intermediate values.
        is_on_disk: Whether the samples are a large memory map, to be read again on each pass.
    """

    read_blocks: Callable[[int, int], Batch]
    spans: np.ndarray
    sample_bytes: int
    is_on_disk: bool = False

    @cached_property
    def n_blocks(self) -> int:
        return int(self.spans[:, 1].max())

    @cached_property
    def block_shapes(self) -> Batch:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self.read_blocks(0, 0))

    @cached_property
    def block_bytes(self) -> int:
        return count_bytes(self.block_shapes)

    @property
    def work_bytes(self) -> int:
        """The size of one run's intermediate values for one block."""
        return self.sample_bytes * self.block_shapes.x.shape[-1]

    def load_blocks(self, start: int, stop: int, capacity: int) -> Batch:
        """Copy blocks `start` to `stop` into NumPy arrays that can hold `capacity`."""
        storage = jax.tree.map(lambda leaf: _allocate_aligned((capacity, *leaf.shape), leaf.dtype), self.block_shapes)
        for chunk in iterate_chunks(stop, (1 << 20) // self.block_bytes, start):
            tree_put(storage, slice(chunk.start - start, chunk.stop - start), self.read_blocks(chunk.start, chunk.stop))
        return storage

    def transfer_blocks(self, start: int, stop: int, capacity: int, device: jax.Device) -> Batch:
        """Return `load_blocks` on a device."""
        if is_cpu_backend() or capacity * self.block_bytes < 2 << 20 or stop <= start:
            return jax.device_put(self.load_blocks(start, stop, capacity), device)
        # Transposing on the host would outlast most fits, so pieces are sent in the layout of the user's arrays.
        n_pieces = math.gcd(capacity, 16)
        piece_size = capacity // n_pieces

        def transfer(chunk: slice) -> Batch:
            is_whole = chunk.stop - chunk.start == piece_size
            piece = (
                self.read_blocks(chunk.start, chunk.stop)
                if is_whole
                else self.load_blocks(chunk.start, stop, piece_size)
            )
            return jax.device_put(jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 1), piece), device)

        pieces = runtime.map_in_threads(transfer, list(iterate_chunks(stop, piece_size, start)))
        return compile_function(_concatenate_on_device)(pieces + pieces[:1] * (n_pieces - len(pieces)))


def align_segments(sizes: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Give consecutive segments whole blocks. Return each sample's position in the blocks, and the spans."""
    n_blocks = -(-sizes // block_size)
    stops = np.cumsum(n_blocks)
    starts = stops - n_blocks
    positions = np.arange(sizes.sum()) + np.repeat(starts * block_size - (np.cumsum(sizes) - sizes), sizes)
    return positions, np.stack([starts, stops], 1)


def scatter_indices(positions: np.ndarray, indices: np.ndarray, length: int) -> np.ndarray:
    """Return an array of `length` with `indices` at `positions`, and -1 for padding."""
    scattered = np.full(length, -1)
    scattered[positions] = indices
    return scattered


def gather_blocks(batch: Batch, indices: np.ndarray | slice, block_size: int, dtype: Any) -> Batch:
    """Return the samples at `indices` as blocks. Padding and zero-weight samples hold zeros, so cannot overflow."""
    weight = batch.sample_weight[indices]
    excluded = np.flatnonzero(weight == 0 if isinstance(indices, slice) else (weight == 0) | (indices < 0))
    padding = -len(weight) % block_size

    def gather(field: np.ndarray, field_dtype: Any = dtype) -> np.ndarray:
        values = np.asarray(field[indices])
        if len(excluded) or padding:
            values = np.concatenate([values, np.zeros((padding, *values.shape[1:]), values.dtype)])
            values[excluded] = 0
        values = values.astype(field_dtype, copy=False)
        return np.moveaxis(values.reshape(len(values) // block_size, block_size, *values.shape[1:]), 1, -1)

    blocks = jax.tree.map(gather, batch._replace(group_index=None))
    return blocks._replace(group_index=None if batch.group_index is None else gather(batch.group_index, np.int32))


def pack_segments(segments: Segments, sample_bytes: int, dtype: Any) -> PackedData:
    """Pack the segments of a canonical batch without groups."""
    batch, sizes, order = segments.batch, np.asarray(segments.sizes), segments.order
    block_size = segments.block_size or choose_block_size(sizes, sample_bytes)
    indices = None
    if order is None and not (sizes[:-1] % block_size).any():
        stops = -(-np.cumsum(sizes) // block_size)
        spans = np.stack([np.r_[0, stops[:-1]], stops], 1)
    else:
        positions, spans = align_segments(sizes, block_size)
        order = np.arange(len(positions)) if order is None else order
        indices = scatter_indices(positions, order, spans.max() * block_size)

    def read_blocks(start: int, stop: int) -> Batch:
        chunk = slice(start * block_size, stop * block_size)
        return gather_blocks(batch, chunk if indices is None else indices[chunk], block_size, dtype)

    return PackedData(read_blocks, spans, sample_bytes, is_large_map(batch.x))
