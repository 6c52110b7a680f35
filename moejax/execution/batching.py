"""Bringing the forms of data that `solve_many` accepts into packed segments."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from moejax.core.batch import Batch, as_array
from moejax.core.blocks import get_shuffle_order
from moejax.core.solver import Solver
from moejax.core.tree import PyTree, tree_concatenate, tree_take
from moejax.execution.grouping import pack_groups
from moejax.execution.packing import PackedData, Segments, pack_segments
from moejax.execution.storage import build_rows

type Batches = Batch | Sequence[Batch] | Segments


def _move_to_host(batch: PyTree) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"batches must be a moejax.Batch or a sequence of them; got {type(batch).__name__}.")
    return Batch(*(np.asarray(field) if isinstance(field, jax.Array) else as_array(field) for field in batch))


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate canonical batches, renumbering their groups so that they stay distinct."""
    if len({jax.tree.structure(batch) for batch in batches}) > 1:
        raise ValueError("Every batch must have the same fields.")
    if batches[0].group_index is not None:
        offsets = np.cumsum([0] + [len(batch.group_weight) for batch in batches[:-1]])
        batches = [b._replace(group_index=b.group_index + offset) for b, offset in zip(batches, offsets, strict=True)]
    return tree_concatenate(batches)


def collect_segments(solver: Solver, params: PyTree, batches: Batches) -> Segments:
    """Validate `batches` against one run's `solver` and `params`, and return them as segments of a canonical batch."""
    if isinstance(batches, Segments):
        segments = batches._replace(batch=solver.validate(params, _move_to_host(batches.batch)))
    else:
        if isinstance(batches, Batch):
            batch = _move_to_host(batches)
            batches = [tree_take(batch, index) for index in range(len(batch.x))] if np.ndim(batch.x) == 3 else [batch]
        canonical = [solver.validate(params, _move_to_host(batch)) for batch in batches]
        segments = Segments(_concatenate_batches(canonical), [batch.n_samples for batch in canonical])
    if segments.batch.sample_weight.min(initial=0) < 0:
        raise ValueError(f"sample_weight is negative at sample {np.argmax(segments.batch.sample_weight < 0)}.")
    return segments._replace(sizes=np.asarray(segments.sizes))


def get_segment_batch(segments: Segments, index: int, dtype: Any) -> Batch:
    """Return the features and weights of one segment, for `Solver.resolve_defaults`."""
    stop = int(np.sum(segments.sizes[: index + 1]))
    samples: Any = slice(stop - segments.sizes[index], stop)
    if segments.order is not None:
        samples = segments.order[samples][segments.order[samples] >= 0]
    batch = Batch(segments.batch.x[samples], sample_weight=segments.batch.sample_weight[samples])
    return batch._replace(x=build_rows(lambda chunk: np.asarray(batch.x[chunk], dtype), batch.x))


def pack_for_solver(solver: Solver, params: PyTree, segments: Segments, dtype: np.dtype) -> PackedData:
    """Pack `segments` in blocks that suit one run's `solver`: whole groups, or shuffled minibatches."""
    sample_bytes = solver.count_sample_values(params, segments.batch) * dtype.itemsize
    if solver.batch_size is not None:
        starts = np.cumsum(segments.sizes) - segments.sizes
        order = np.concatenate(
            [start + get_shuffle_order(size) for start, size in zip(starts, segments.sizes, strict=True)]
        )
        order = order if segments.order is None else segments.order[order]
        segments = segments._replace(order=order, block_size=solver.batch_size)
    pack = pack_segments if segments.batch.group_index is None else pack_groups
    return pack(segments, sample_bytes, dtype)
