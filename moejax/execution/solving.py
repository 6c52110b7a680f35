"""`solve_many`, the fast implementation of `vmap(solve)`."""

import hashlib
from functools import lru_cache, partial
from typing import Any, Literal

import jax
import numpy as np

from moejax.core.batch import Batch
from moejax.core.blocks import Blocks, iterate_chunks
from moejax.core.solver import Solution, Solver, SolverState, cast_hyperparameters
from moejax.core.solving import DEFAULT_HISTORY_LENGTH, get_key_data
from moejax.core.stepping import step
from moejax.core.tree import AnyArray, PyTree, count_bytes, get_float_dtype, tree_stack, tree_take
from moejax.execution import distributed, runtime
from moejax.execution.batching import Batches, collect_segments, get_segment_batch, pack_for_solver
from moejax.execution.checkpoint import get_current_store
from moejax.execution.packing import PackedData, Segments
from moejax.execution.planning import JobShape, Plan, choose_plan
from moejax.execution.scheduler import Job
from moejax.execution.slots import SlotInputs
from moejax.execution.workers import create_workers


def _count_runs(params: PyTree) -> int:
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(params)}
    if len(sizes) != 1 or sizes <= {(), (0,)}:
        raise ValueError(f"Every array in params must have the same leading run axis; got leading sizes {sizes}.")
    return sizes.pop()[0]


def _broadcast_solver(solver: Solver, solver_axes: Any, n_runs: int) -> Solver:
    """Give every leaf of `solver` a leading run axis."""

    def broadcast(leaf: Any, axis: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        if axis is None or (axis == "auto" and leaf.ndim == 0):
            return np.broadcast_to(leaf, (n_runs, *leaf.shape))
        if leaf.shape[:1] != (n_runs,):
            raise ValueError(
                f"A hyperparameter must be a scalar or have one value for each of {n_runs} runs; got shape "
                f"{leaf.shape}. Mark arrays that the runs share with solver_axes."
            )
        return leaf

    def broadcast_subtree(axis: Any, subtree: PyTree) -> PyTree:
        return jax.tree.map(partial(broadcast, axis=axis), subtree)

    return jax.tree.map(broadcast_subtree, solver_axes, solver, is_leaf=lambda axis: axis is None)


def _resolve_batch_index(batch_index: Any, n_batches: int, n_runs: int) -> np.ndarray:
    if batch_index is None:
        if n_batches not in (1, n_runs):
            raise ValueError(f"Got {n_batches} batches for {n_runs} runs. Pass one, one for each run, or batch_index.")
        return np.arange(n_runs) % n_batches
    batch_index = np.broadcast_to(batch_index, n_runs)
    if not 0 <= batch_index.min() <= batch_index.max() < n_batches:
        raise ValueError(f"batch_index must lie in [0, {n_batches}); got {batch_index.min()} to {batch_index.max()}.")
    return batch_index


def _resolve_defaults(solvers: Solver, segments: Segments, batch_index: np.ndarray, dtype: np.dtype) -> Solver:
    """Apply `resolve_defaults` to each run's solver and data."""
    first = tree_take(solvers, 0)
    probe = Batch(np.ones((1, segments.batch.n_features), dtype), sample_weight=np.ones(1, dtype))
    if first.resolve_defaults(probe) is first:
        return solvers
    with np.errstate(all="ignore"):
        return tree_stack(
            [
                tree_take(solvers, run).resolve_defaults(get_segment_batch(segments, index, dtype))
                for run, index in enumerate(batch_index)
            ]
        )


def _get_shapes(tree: PyTree) -> PyTree:
    """Return the shapes of one run."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tree)


@lru_cache(maxsize=256)
def _infer_state_shapes(structure: Any, shapes: tuple) -> SolverState:
    return jax.eval_shape(lambda solver, params, key: solver.init_state(params, key), *structure.unflatten(shapes))


def _fingerprint_job(job: Job, data: PackedData) -> str:
    """Hash the program of a step, which covers the solver's code and structure, and every input."""
    storage = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), data.block_shapes)

    def init_and_step(inputs: SlotInputs, params: PyTree, storage: Batch) -> SolverState:
        return step(inputs.solver, inputs.solver.init_state(params, inputs.key_data), Blocks(storage, 0, 1))

    program = jax.jit(init_and_step).lower(*_get_shapes((job.inputs, job.params)), storage).as_text()
    digest = hashlib.sha256(program.encode() + distributed.encode_arrays(jax.tree.leaves((job.inputs, job.params))))
    for chunk in iterate_chunks(data.n_blocks, (8 << 20) // data.block_bytes):
        for leaf in jax.tree.leaves(data.read_blocks(chunk.start, chunk.stop)):
            digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def solve_many(
    solver: Solver,
    params: PyTree,
    batches: Batches,
    *,
    batch_index: Any = None,
    keys: AnyArray = None,
    solver_axes: PyTree | Literal["auto"] = "auto",
    history_length: int | None = DEFAULT_HISTORY_LENGTH,
    plan: Plan | None = None,
    label: str = "fitting",
) -> Solution:
    """Compute `vmap(solve)` on every core, device and host, replacing each run as soon as it finishes.

    It runs on the host, so it cannot be traced. Data may be a memory map of any size. Inside `resumable` it saves
    finished runs, and inside `show_progress` it shows a bar.

    Args:
        solver: The algorithm. A hyperparameter is a scalar, or an array with one value for each run.
        params: The initial parameters, with a leading run axis. Their dtype is the working precision.
        batches: One `Batch` for all the runs; a `Batch` with a leading axis; or a sequence of any lengths.
        batch_index: The batch that each run reads, if there is neither one batch nor one for each run.
        keys: A PRNG key for each run, for minibatches and dropout.
        solver_axes: Like `vmap`'s `in_axes`, 0 or `None` for each part of `solver`. It is needed only if the runs
            share a hyperparameter that is an array.
        history_length: The length of `loss_history`; with `None`, that of the longest run.
        plan: An `execution.Plan` that overrides the automatic one.
        label: The name under which progress is reported.

    Returns:
        A `Solution` of NumPy arrays with a leading run axis.

    Raises:
        MemoryError: If one run, or all the results, exceed the memory.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> from moejax import Batch, gmm, solve_many
        >>> batch = Batch(jax.random.normal(jax.random.key(0), (500, 2)))
        >>> params = jax.vmap(lambda key: gmm.init_params(key, batch, 3))(jax.random.split(jax.random.key(1), 2))
        >>> solve_many(gmm.EM(tol=0.0, max_steps=np.array([5, 20])), params, batch).n_iterations.tolist()
        [5, 20]
    """
    dtype = get_float_dtype(params)
    params = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), params)
    n_runs, first_params = _count_runs(params), tree_take(params, 0)
    key_data = np.broadcast_to(np.asarray(get_key_data(keys)), (n_runs, 2))
    solvers = _broadcast_solver(cast_hyperparameters(solver, dtype, np), solver_axes, n_runs)
    first_solver = tree_take(solvers, 0)
    with runtime.use_precision(dtype), runtime.limit_blas_threads():
        segments = collect_segments(first_solver, first_params, batches)
        batch_index = _resolve_batch_index(batch_index, len(segments.sizes), n_runs)
        solvers = cast_hyperparameters(_resolve_defaults(solvers, segments, batch_index, dtype), dtype, np)
        data = pack_for_solver(first_solver, first_params, segments, dtype)

        shapes, structure = jax.tree.flatten(_get_shapes((solvers, params, key_data)))
        state_shapes = _infer_state_shapes(structure, tuple(shapes))
        result_bytes = count_bytes(solver.get_result(state_shapes)) + (history_length or 0) * dtype.itemsize
        state_bytes = count_bytes((state_shapes, _get_shapes(solvers)))
        job_shape = JobShape(
            n_runs,
            state_bytes,
            result_bytes,
            solvers.max_steps.max(),
            solver.batch_size is not None,
            solver.is_single_pass,
        )
        plan = plan or choose_plan(job_shape, data)
        job = Job(SlotInputs(solvers, key_data, data.spans[batch_index].astype(np.int32)), params, state_shapes, label)

        if (store := get_current_store()) is not None:
            fingerprint = _fingerprint_job(job, data)
            job.save_record = partial(store.save_runs, fingerprint)
            for record in store.load_runs(fingerprint):
                job.restore_record(record)
        if len(job.get_unfinished_runs()):
            job.run(create_workers(data, plan, solver.fast_compile), plan)
    job.report_progress(n_runs, n_runs)
    return job.get_solution(history_length)
