"""Applying a function without iteration to many runs, or to many samples, in bounded memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from moejax.core.blocks import (
    ACCELERATOR_BYTES,
    choose_block_size,
    is_cpu_backend,
    iterate_chunks,
    round_up_to_power_of_two,
)
from moejax.core.solver import cast_hyperparameters
from moejax.core.tree import PyTree, get_leading_size, tree_put, tree_take
from moejax.execution import runtime
from moejax.execution.compilation import compile_function
from moejax.execution.slots import map_slots
from moejax.execution.storage import allocate_rows


def _map_chunks(call: Callable[[PyTree, Any], PyTree], inputs: PyTree, chunk_size: int, dtype: Any) -> PyTree:
    """Join the results of `call(chunk, unpadded_length)`, on every core, for chunks padded to `chunk_size`."""
    count = get_leading_size(inputs)

    def pad(leaf: np.ndarray) -> np.ndarray:
        leaf = np.asarray(leaf, dtype if leaf.dtype.kind == "f" else None)
        return leaf if len(leaf) == chunk_size else np.concatenate([leaf, leaf[-1:].repeat(chunk_size - len(leaf), 0)])

    def dispatch(chunk: slice) -> PyTree:
        return call(jax.tree.map(lambda leaf: pad(leaf[chunk]), inputs), np.int32(chunk.stop - chunk.start))

    def store(chunk: slice) -> None:
        padded = dispatch(chunk) if chunk.start else first_outputs
        tree_put(outputs, chunk, jax.tree.map(lambda leaf: np.asarray(leaf)[: chunk.stop - chunk.start], padded))

    chunks = list(iterate_chunks(count, chunk_size))
    with runtime.use_precision(dtype):
        first_outputs = dispatch(chunks[0])  # Its shapes are known before it finishes.
        source = jax.tree.leaves(inputs)[0]
        outputs = jax.tree.map(lambda leaf: allocate_rows((count, *leaf.shape[1:]), leaf.dtype, source), first_outputs)
        runtime.map_in_threads(store, chunks)
    return outputs


def _apply_to_runs(
    function: Callable[..., PyTree], static_arguments: tuple, shared: tuple, batched: tuple, _: Any
) -> PyTree:
    return map_slots(partial(function, *static_arguments, *shared), *batched)


def map_runs(
    function: Callable[..., PyTree],
    shared: tuple,
    batched: tuple,
    dtype: Any,
    static_arguments: tuple = (),
    fast_compile: bool = True,
) -> PyTree:
    """Compute `function(*static_arguments, *shared, *run_arguments)` for each run along the first axis of `batched`.

    `fast_compile` applies unless there are many small runs.
    """
    run_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(tree_take(batched, 0)))
    has_many_small_runs = get_leading_size(batched) >= 128 and run_bytes < 32 << 10
    chunk_size = 1 if is_cpu_backend() and not has_many_small_runs else min(64, max(1, (64 << 20) // run_bytes))
    apply = compile_function(
        _apply_to_runs, function, static_arguments, fast_compile=fast_compile and not has_many_small_runs
    )
    return _map_chunks(partial(apply, cast_hyperparameters(shared, dtype, np)), batched, chunk_size, dtype)


def _apply_to_blocks(
    function: Callable[..., PyTree],
    static_arguments: tuple,
    block_size: int,
    params: PyTree,
    samples: PyTree,
    length: Any,
) -> PyTree:
    """Apply `function` to each block that holds any of the first `length` samples."""
    apply, n_samples = jax.jit(partial(function, *static_arguments, params)), get_leading_size(samples)
    if n_samples == block_size:
        return apply(samples)
    blocks = jax.tree.map(lambda leaf: leaf.reshape(n_samples // block_size, block_size, *leaf.shape[1:]), samples)

    def store_block(index: Any, outputs: PyTree) -> PyTree:
        results = apply(tree_take(blocks, index))
        return jax.tree.map(
            lambda leaf, result: jax.lax.dynamic_update_index_in_dim(leaf, result, index, 0), outputs, results
        )

    shapes = jax.eval_shape(apply, tree_take(blocks, 0))
    outputs = jax.tree.map(lambda leaf: jax.lax.empty((n_samples // block_size, *leaf.shape), leaf.dtype), shapes)
    outputs = jax.lax.fori_loop(0, -(-length // block_size), store_block, outputs)
    return jax.tree.map(lambda leaf: leaf.reshape(n_samples, *leaf.shape[2:]), outputs)


def map_samples(
    function: Callable[..., PyTree],
    static_arguments: tuple,
    params: PyTree,
    samples: PyTree,
    sample_values: int,
    dtype: Any,
) -> PyTree:
    """Compute `function(*static_arguments, params, samples)` block by block, if it maps each sample independently.

    `sample_values` estimates its intermediate values for each sample.
    """
    n_samples, sample_bytes = get_leading_size(samples), sample_values * np.dtype(dtype).itemsize
    if is_cpu_backend():
        block_size = choose_block_size([max(n_samples, 256)], sample_bytes)
        chunk_size = 8 * block_size if n_samples > block_size else block_size
    else:
        chunk_size = block_size = max(
            256, round_up_to_power_of_two(min(n_samples, ACCELERATOR_BYTES / sample_bytes / 4))
        )
    apply = compile_function(_apply_to_blocks, function, static_arguments, block_size)
    return _map_chunks(partial(apply, cast_hyperparameters(params, dtype, np)), samples, chunk_size, dtype)
