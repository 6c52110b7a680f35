"""`run_grid`, which evaluates a user's pure function over the product of labelled axes."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy import pandas as pd

from moejax.core.blocks import is_cpu_backend, round_up_to_power_of_two
from moejax.core.tree import PyTree, tree_take
from moejax.execution import distributed, runtime
from moejax.execution.compilation import get_compiler_options
from moejax.execution.progress import get_progress_callback
from moejax.execution.scheduler import CALL_SECONDS

MAX_GRID_POINTS = 100_000_000
#: The most points in one call to the device.
MAX_CHUNK_SIZE = 1024


class Axis(NamedTuple):
    """The `labels` for the table, the Python `values`, and the values `stacked` into arrays if they can be traced."""

    labels: Any
    values: Any
    stacked: PyTree = None


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Number | jax.Array) or (
        isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf"
    )


def _parse_axis(name: str, values: Any) -> Axis:
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or len(values) == 0:
        raise ValueError(f"The axis {name!r} must be a non-empty sequence, array or mapping of values; got {values!r}.")
    if isinstance(values, jax.Array | np.ndarray) and _is_numeric(values):
        is_scalar = values.ndim == 1 and not jnp.issubdtype(values.dtype, jax.dtypes.prng_key)
        return Axis(np.asarray(values) if is_scalar else np.arange(len(values)), values, jnp.asarray(values))
    labels = list(values)
    values = list(values.values()) if isinstance(values, Mapping) else labels
    leaves, structures = zip(*map(jax.tree.flatten, values), strict=True)
    has_arrays = any(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves[0])
    if values is labels and has_arrays:
        labels = list(range(len(values)))
    is_stackable = all(structure == structures[0] for structure in structures) and all(
        all(map(_is_numeric, column)) and len(set(map(np.shape, column))) == 1 for column in zip(*leaves, strict=True)
    )
    # Tuples of Python numbers, such as layer sizes, describe structure.
    if not is_stackable or not leaves[0] or (isinstance(values[0], tuple | list) and not has_arrays):
        return Axis(labels, values)

    def stack(*column: Any) -> jax.Array:
        return jnp.stack(column) if isinstance(column[0], jax.Array) else jnp.asarray(np.array(column))

    return Axis(labels, values, jax.tree.map(stack, *values))


def _evaluate_point(
    run_fn: Callable[..., Any], constants: dict[str, Any], stacked: dict[str, PyTree], index: Any
) -> dict:
    """Call `run_fn` with one value from each traced axis. `index` has one entry for each, in sorted order of name."""
    arguments = {name: tree_take(stacked[name], index[position]) for position, name in enumerate(sorted(stacked))}
    outputs = run_fn(**constants, **arguments)
    if not isinstance(outputs, Mapping) or any(np.shape(value) != () for value in outputs.values()):
        shapes = jax.tree.map(np.shape, outputs)
        raise ValueError(f"run_fn must return a dict of scalars; got shapes {shapes}.")
    return {name: jnp.asarray(value) for name, value in outputs.items()}


def _trace_point(
    run_fn: Callable[..., Any], axes: dict[str, Axis], constants: dict[str, Any]
) -> tuple[Any, dict, dict]:
    """Trace `run_fn` once. Return the jitted function of a point, the traced axes, and the shapes of its outputs."""
    stacked = {name: axis.stacked for name, axis in axes.items() if name not in constants}
    evaluate = jax.jit(partial(_evaluate_point, run_fn, constants))
    return evaluate, stacked, jax.eval_shape(evaluate, stacked, np.zeros(len(stacked), np.int32))


def _get_constants(axes: dict[str, Axis], names: Any, indices: Any) -> dict[str, Any]:
    values = {name: axes[name].values[index] for name, index in zip(names, indices, strict=True)}
    is_scalar = {name: isinstance(value, jax.Array | np.generic) and value.ndim == 0 for name, value in values.items()}
    return {name: value.item() if is_scalar[name] else value for name, value in values.items()}


def _choose_static_axes(run_fn: Callable[..., Any], axes: dict[str, Axis]) -> tuple[list[str], tuple]:
    """Return the axes that cannot be traced, and the first trace. An integer axis is static only if it must be."""
    required = [name for name, axis in axes.items() if axis.stacked is None]
    integers = [
        name
        for name, axis in axes.items()
        if isinstance(axis.stacked, jax.Array)
        and axis.stacked.ndim == 1
        and getattr(axis.stacked.dtype, "kind", "") in tuple("biu")
    ]
    subsets = [subset for size in range(len(integers) + 1) for subset in itertools.combinations(integers, size)]
    for subset in subsets:
        names = [*required, *subset]
        try:
            return names, _trace_point(run_fn, axes, _get_constants(axes, names, [0] * len(names)))
        except TypeError, ValueError, IndexError:  # What a tracer raises where a size or a branch is needed.
            if subset == subsets[-1]:
                raise
    raise AssertionError("unreachable")


def _compile_chunk(evaluate: Any, stacked: dict, output_shapes: dict, n_points: int) -> tuple[Callable, int]:
    """Return a function of `(stacked, indices, count)` that evaluates a chunk of points, and the chunk's capacity."""

    def evaluate_sequentially(stacked: dict, indices: jax.Array, count: jax.Array) -> dict:
        def store_point(position: jax.Array, outputs: dict) -> dict:
            return jax.tree.map(
                lambda column, value: column.at[position].set(value), outputs, evaluate(stacked, indices[position])
            )

        zeros = jax.tree.map(lambda shape: jnp.zeros(len(indices), shape.dtype), output_shapes)
        return jax.lax.fori_loop(0, count, store_point, zeros)

    def evaluate_together(stacked: dict, indices: jax.Array, count: jax.Array) -> dict:
        return jax.vmap(evaluate, (None, 0))(stacked, indices)

    if is_cpu_backend():
        return jax.jit(evaluate_sequentially, compiler_options=get_compiler_options()), MAX_CHUNK_SIZE
    function = jax.jit(evaluate_together, compiler_options=get_compiler_options())
    capacity = min(MAX_CHUNK_SIZE, round_up_to_power_of_two(n_points / jax.device_count()))
    while True:
        compiled = function.lower(stacked, np.zeros((capacity, len(stacked)), np.int32), np.int32(0)).compile()
        memory: Any = compiled.memory_analysis()
        excess = memory.temp_size_in_bytes / (runtime.get_device_memory() / 2)
        if excess <= 1 or capacity == 1:
            return function, capacity
        capacity = max(1, capacity // round_up_to_power_of_two(excess))


def _evaluate_points(trace: tuple, shape: tuple[int, ...], report: Callable[[int], None]) -> dict[str, np.ndarray]:
    """Evaluate every point of the traced axes, whose lengths are `shape`, on all the workers."""
    evaluate, stacked, output_shapes = trace
    points = distributed.get_local_range(math.prod(shape))
    function, capacity = _compile_chunk(evaluate, stacked, output_shapes, len(points))
    outputs = {name: np.zeros(len(points), leaf.dtype) for name, leaf in output_shapes.items()}
    devices, lock, cursor = runtime.get_worker_devices(), threading.Lock(), [0]

    def work(device: jax.Device) -> None:
        inputs, chunk_size = jax.device_put(stacked, device), 1 if is_cpu_backend() else capacity
        while True:
            with lock:
                start = cursor[0]
                stop = cursor[0] = min(start + chunk_size, len(points))
            if start >= stop:
                return
            flat_indices = points.start + np.minimum(np.arange(start, start + capacity), stop - 1)
            indices = np.array(np.unravel_index(flat_indices, (*shape, 1)), np.int32).T[:, :-1]
            start_time = time.perf_counter()
            for name, values in jax.device_get(function(inputs, indices, np.int32(stop - start))).items():
                outputs[name][start:stop] = values[: stop - start]
            if is_cpu_backend():
                timed_size = CALL_SECONDS * (stop - start) / (time.perf_counter() - start_time)
                chunk_size = int(max(1, min(timed_size, capacity, (len(points) - stop) / (2 * len(devices)))))
            with lock:
                report(stop - start)

    def cancel() -> None:
        cursor[0] = len(points)

    runtime.run_in_threads([partial(work, device) for device in devices], cancel)
    columns = zip(*distributed.gather_records([list(outputs.values())]), strict=True)
    return dict(zip(outputs, map(np.concatenate, columns), strict=True))


def run_grid(run_fn: Callable[..., Mapping[str, Any]], /, **axes: Any) -> pd.DataFrame:
    """Evaluate a pure function at every combination of the axes' values, in bounded memory on every core or device.

    Numeric axes are traced, so sweeping them compiles once. Strings, tuples, modules, and integers that `run_fn` uses
    as sizes are static, and each such value compiles again. Inside `show_progress` a bar is shown.

    Args:
        run_fn: Takes one keyword argument for each axis, and returns a dict of scalars.
        **axes: The values of each argument: a sequence, an array (of PRNG keys, for instance), or a mapping from
            labels to values.

    Returns:
        A row for each combination, with the last axis varying fastest. It has a column for each axis and for each
        output. Keys and arrays appear as their index along the axis.

    Example:
        >>> import jax
        >>> from moejax import Batch, gmm, run_grid
        >>> batch = Batch(jax.random.normal(jax.random.key(0), (200, 2)))
        >>> def run(seed, n_active):
        ...     return {"loss": gmm.fit(jax.random.key(seed), batch, 3, n_active=n_active).loss}
        >>> table = run_grid(run, seed=range(4), n_active=[1, 2, 3])
        >>> table.shape, list(table.columns)
        ((12, 3), ['seed', 'n_active', 'loss'])
    """
    n_points = math.prod(len(values) for values in axes.values() if getattr(values, "ndim", hasattr(values, "__len__")))
    if not axes or n_points > MAX_GRID_POINTS:
        raise ValueError(f"run_grid needs at least one axis and at most {MAX_GRID_POINTS:,} points; got {n_points:,}.")
    parsed = {name: _parse_axis(name, values) for name, values in axes.items()}
    lengths = {name: len(axis.labels) for name, axis in parsed.items()}
    callback, completed = get_progress_callback(), [0]

    def report(count: int) -> None:
        completed[0] += count * jax.process_count()
        callback("running the grid", min(completed[0], n_points), n_points)

    parts = []
    with jax.default_matmul_precision("highest"), runtime.limit_blas_threads():
        static_names, trace = _choose_static_axes(run_fn, parsed)
        traced_names = sorted(set(axes) - set(static_names))
        if clashes := sorted(set(trace[2]) & set(axes)):
            raise ValueError(f"run_fn's outputs {clashes} have the names of axes.")
        for position, indices in enumerate(np.ndindex(*(lengths[name] for name in static_names))):
            trace = _trace_point(run_fn, parsed, _get_constants(parsed, static_names, indices)) if position else trace
            parts.append(pd.DataFrame(_evaluate_points(trace, tuple(lengths[name] for name in traced_names), report)))

    computed_order = [*static_names, *traced_names]
    rows = np.arange(n_points).reshape([lengths[name] for name in computed_order])
    rows = rows.transpose([computed_order.index(name) for name in axes]).ravel()
    grid = np.unravel_index(np.arange(n_points), tuple(lengths.values()))
    labels = {name: pd.Series(parsed[name].labels).to_numpy()[index] for name, index in zip(axes, grid, strict=True)}
    return pd.DataFrame(labels).join(pd.concat(parts, ignore_index=True).iloc[rows].reset_index(drop=True))
