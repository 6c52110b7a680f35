"""Arrays with a row for each sample. What is derived from a large memory map is stored in another, not in memory."""

import math
import mmap
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from moejax.core.blocks import iterate_chunks
from moejax.execution.executable_cache import get_cache_root

#: A memory map above this size is never copied into memory: it is read again on each pass.
MAX_RESIDENT_MAP_BYTES = 256 << 20
#: The number of values that may be copied at once.
CHUNK_VALUES = 2 << 20


def is_large_map(x: Any) -> bool:
    """Return whether `x` is a memory map above `MAX_RESIDENT_MAP_BYTES`, or a view of one."""
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x, mmap.mmap) and len(x) > MAX_RESIDENT_MAP_BYTES


def allocate_rows(shape: tuple[int, ...], dtype: Any, source: Any) -> np.ndarray:
    """Return an uninitialized array for values derived from `source`; in a file if `source` is a large memory map.

    The file has no name and disappears with the array. It lies under the cache's root, because the system's temporary
    directory is often in memory.
    """
    if not is_large_map(source) or math.prod(shape) * np.dtype(dtype).itemsize <= MAX_RESIDENT_MAP_BYTES:
        return np.empty(shape, dtype)
    get_cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=get_cache_root()) as file:
        # Writing zeros makes a full disk an OSError here, and not a SIGBUS later.
        for chunk in iterate_chunks(math.prod(shape), CHUNK_VALUES):
            file.write(np.zeros(chunk.stop - chunk.start, dtype).data)
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


def iterate_row_chunks(x: Any, n_rows: int | None = None) -> list[slice]:
    """Return slices that cover the rows of `x`, or `n_rows` like them, each of about `CHUNK_VALUES` values."""
    return list(iterate_chunks(len(x) if n_rows is None else n_rows, CHUNK_VALUES // max(1, math.prod(x.shape[1:]))))


def build_rows(compute_chunk: Callable[[slice], np.ndarray], source: Any, n_rows: int | None = None) -> np.ndarray:
    """Return `compute_chunk` of all the rows; chunk by chunk if `source` is a large memory map."""
    if not is_large_map(source):
        return compute_chunk(slice(None))
    template = compute_chunk(slice(0, 1))
    rows = allocate_rows((len(source) if n_rows is None else n_rows, *template.shape[1:]), template.dtype, source)
    for chunk in iterate_row_chunks(source, len(rows)):
        rows[chunk] = compute_chunk(chunk)
    return rows


def take_rows(x: Any, indices: np.ndarray) -> Any:
    """Return `x[indices]`, for integer `indices`. `None` stays `None`."""
    return None if x is None else build_rows(lambda chunk: x[indices[chunk]], x, len(indices))
