"""Summing a function over equal blocks of samples, which keeps intermediate values in cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax.core.batch import Batch
from moejax.core.tree import AnyArray, PyTree, get_leading_size, pytree_dataclass, static_field, tree_where

#: The memory budget for one block's intermediate values on a CPU: a core's cache.
CPU_BLOCK_BYTES = 512 << 10
#: The same for all the blocks that an accelerator processes at once.
ACCELERATOR_BYTES = 512 << 20
#: An accelerator processes many short blocks at once, which spreads a sum over samples across all of its cores.
ACCELERATOR_BLOCK_SIZE = 1024


@pytree_dataclass
class Blocks:
    """Equal blocks of samples: all of the data, or the part that one chunk or device holds.

    Attributes:
        storage: A `Batch` whose arrays are feature-major, `(capacity, ..., block_size)`.
        start: The index, in the whole data, of the first block held here.
        stop: One past the index of the last. Capacity beyond it is never read, so data sets of similar size share
            one compiled program.
        blocks_per_iteration: How many blocks are processed at once: 1 on a CPU, many on an accelerator.
    """

    storage: Batch
    start: AnyArray
    stop: AnyArray
    blocks_per_iteration: int = static_field(default=1)

    def get_block(self, index: AnyArray) -> Batch:
        """Return a samples-first view of one block. XLA cancels this transpose against that of the kernels."""
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index - self.start].T, self.storage)


def round_up_to_power_of_two(value: float) -> int:
    return 1 << int(np.ceil(np.log2(max(value, 1))))


def iterate_chunks(stop: int, chunk_size: float, start: int = 0) -> Iterator[slice]:
    """Yield consecutive slices of at most `chunk_size` (and at least 1) that cover `range(start, stop)`."""
    size = max(1, int(chunk_size))
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def get_cpu_block_limit(sample_bytes: int) -> int:
    """Return the longest efficient block on a CPU. Samples too wide for the cache need long matrix products."""
    return max(256 if sample_bytes < 4096 else 512, round_up_to_power_of_two(CPU_BLOCK_BYTES / sample_bytes / 2))


def choose_block_size(segment_sizes: Sequence[int] | np.ndarray, sample_bytes: int) -> int:
    """Return the samples per block for segments of these sizes. Few values occur, so few programs are compiled."""
    mean_size, max_size = float(np.mean(segment_sizes)), int(np.max(segment_sizes))
    if not is_cpu_backend():
        return min(ACCELERATOR_BLOCK_SIZE, max(256, round_up_to_power_of_two(mean_size / 8)))
    limit = get_cpu_block_limit(sample_bytes)
    if len(segment_sizes) >= 128 and np.min(segment_sizes) >= 0.9 * max_size and max_size <= 8 * limit:
        return _choose_tight_block_size(max_size, limit)  # Many similar segments repay a program of their own.
    if len(segment_sizes) == 1:
        return min(limit, 256 if max_size <= 256 else round_up_to_power_of_two(max_size**0.5) ** 2)
    return min(limit, max(64, round_up_to_power_of_two(mean_size)))


def _choose_tight_block_size(n_samples: int, limit: int) -> int:
    """Return a multiple of 16 near `limit` that divides `n_samples` with almost no padding."""
    n_blocks = max(1, round(n_samples / limit))
    return max(1, -(-n_samples // (16 * n_blocks))) * 16


def get_shuffle_order(n_samples: int) -> np.ndarray:
    """Return the fixed permutation in which samples are assigned to minibatches."""
    return np.random.default_rng(0).permutation(n_samples)


def split_batch(batch: Batch, sample_bytes: int, batch_size: int | None = None) -> Blocks:
    """Cut a canonical batch into blocks, padding the last with zero-weight samples. Traceable.

    Args:
        batch: The samples.
        sample_bytes: The size of one sample's intermediate values.
        batch_size: If given, the samples are shuffled into minibatches of this size.
    """
    if batch.group_index is not None:
        if batch_size is not None:
            raise ValueError("batch_size cannot be combined with group_index in solve; use solve_many.")
        # Traced group boundaries cannot be aligned with those of blocks.
        return Blocks(jax.tree.map(lambda leaf: jnp.asarray(leaf).T[None], batch), 0, 1)
    if batch_size is not None:
        batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[get_shuffle_order(batch.n_samples)], batch)
    limit = get_cpu_block_limit(sample_bytes) if is_cpu_backend() else ACCELERATOR_BLOCK_SIZE
    block_size = batch_size or _choose_tight_block_size(batch.n_samples, limit)
    n_blocks = max(1, -(-batch.n_samples // block_size))

    def split(leaf: AnyArray) -> AnyArray:
        padded = jnp.pad(leaf, [(0, n_blocks * block_size - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))
        return jnp.moveaxis(padded.reshape(n_blocks, block_size, *leaf.shape[1:]), 1, -1)

    at_once = 1 if is_cpu_backend() else max(1, ACCELERATOR_BYTES // (block_size * sample_bytes))
    return Blocks(jax.tree.map(split, batch), 0, n_blocks, at_once)


def reduce_blocks(
    function: Callable[[Batch], PyTree],
    blocks: Blocks,
    span: tuple[Any, Any] | None = None,
    axis_name: str | None = None,
) -> PyTree:
    """Sum `function(block)` over the blocks held here whose indices lie in `span`, and over the devices of `axis_name`.

    Differentiate inside `function`, not around this loop: memory then stays that of one block.
    """
    start, stop = blocks.start, blocks.stop
    if span is not None:
        start, stop = jnp.maximum(span[0], start), jnp.minimum(span[1], stop)
    capacity = get_leading_size(blocks.storage)
    stride = min(blocks.blocks_per_iteration, capacity)

    @jax.jit  # One trace serves both the shape inference and the loop.
    def evaluate_block(index: AnyArray) -> PyTree:
        return function(blocks.get_block(index))

    def evaluate_blocks(first_index: AnyArray) -> PyTree:
        if stride == 1:
            return evaluate_block(first_index)
        indices = first_index + jnp.arange(stride, dtype=jnp.int32)
        values = jax.vmap(evaluate_block)(jnp.minimum(indices, stop - 1))
        values = tree_where(indices < stop, values, jax.tree.map(jnp.zeros_like, values))
        return jax.tree.map(lambda leaf: leaf.sum(0, dtype=leaf.dtype), values)

    def add_iteration(iteration: AnyArray, totals: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, totals, evaluate_blocks(jnp.asarray(start + iteration * stride, jnp.int32)))

    shapes = jax.eval_shape(evaluate_block, jnp.asarray(start, jnp.int32))
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    if capacity == stride:
        totals = tree_where(start < stop, add_iteration(0, zeros), zeros)
    else:
        totals = jax.lax.fori_loop(0, -((start - stop) // stride), add_iteration, zeros)
    return totals if axis_name is None else jax.lax.psum(totals, axis_name)
