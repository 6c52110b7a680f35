"""`solve`, which runs one fit as a pure function, and `select_best`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.core.batch import Batch, cast_batch, mask_zero_weight_samples
from moejax.core.blocks import Blocks, round_up_to_power_of_two, split_batch
from moejax.core.differentiation import attach_implicit_derivatives, create_zero_tangent, replay_steps
from moejax.core.solver import Solution, Solver, Status, cast_hyperparameters
from moejax.core.stepping import run_steps, step
from moejax.core.tree import AnyArray, PyTree, get_float_dtype, get_namespace

DEFAULT_HISTORY_LENGTH = 1000
#: The range of the number of steps that reverse mode can unroll. The lower bound applies if `max_steps` is traced.
MIN_STEP_BOUND, MAX_STEP_BOUND = 1 << 10, 1 << 16


def solve(
    solver: Solver,
    params: PyTree,
    batch: Batch,
    *,
    key: Array | None = None,
    history_length: int = DEFAULT_HISTORY_LENGTH,
) -> Solution:
    """Run `solver` from `params` until it stops. Works under `jit`, `vmap`, `grad` and `jvp`.

    The result is differentiable with respect to the solver's hyperparameters and the batch. `LBFGS`,
    `ConjugateGradient` and `moe.EM` differentiate the optimum implicitly, which is accurate once they have converged.
    The other solvers differentiate their iterations. If `max_steps` is traced they can do so for 1,024 steps, and a
    longer run has NaN derivatives.

    Args:
        solver: The algorithm and its hyperparameters, such as `gmm.EM()` or `optimize.LBFGS(model)`.
        params: The initial parameters. Their dtype is the working precision.
        batch: The data.
        key: The PRNG key for minibatches and dropout; by default a fixed one.
        history_length: The length of `Solution.loss_history`.

    Returns:
        The `Solution`. A run that fails has `Status.NON_FINITE`; nothing is raised for values.

    Raises:
        ValueError: If the shapes of `params` and `batch` do not suit each other or the solver.

    Example:
        >>> import jax
        >>> from moejax import Batch, Status, gmm, solve
        >>> batch = Batch(jax.random.normal(jax.random.key(0), (200, 2)))
        >>> solution = solve(gmm.EM(), gmm.init_params(jax.random.key(1), batch, 1), batch)
        >>> Status(solution.status).label
        'converged'
    """
    params = jax.tree.map(jnp.asarray, params)
    batch = solver.validate(params, batch)
    return _solve(solver, params, batch, get_key_data(key), history_length, get_step_bound(solver))


def get_key_data(key: Array | None) -> AnyArray:
    """Return the raw uint32 data of a key or an array of keys; for `None`, that of `jax.random.key(0)`."""
    return np.zeros(2, np.uint32) if key is None else jax.random.key_data(key)


def get_step_bound(solver: Solver) -> int:
    """Return a static upper bound on the number of steps, rounded so that few values occur."""
    if isinstance(solver.max_steps, jax.core.Tracer):
        return MIN_STEP_BOUND
    return round_up_to_power_of_two(np.clip(np.max(solver.max_steps), MIN_STEP_BOUND, MAX_STEP_BOUND))


@partial(jax.jit, static_argnames=("history_length", "step_bound"))
def _solve(
    solver: Solver, params: PyTree, batch: Batch, key_data: Array, history_length: int, step_bound: int
) -> Solution:
    dtype = get_float_dtype(params)
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), params)
    batch = mask_zero_weight_samples(cast_batch(batch, dtype))
    solver = cast_hyperparameters(solver.resolve_defaults(batch), dtype)
    blocks = split_batch(batch, solver.count_sample_values(params, batch) * dtype.itemsize, solver.batch_size)
    layout = blocks.stop, blocks.blocks_per_iteration

    @jax.custom_jvp
    def run(solver: Solver, params: PyTree, storage: Batch, key_data: Array) -> Solution:
        step_fn = partial(step, solver, blocks=Blocks(storage, 0, *layout))
        state, history = run_steps(step_fn, solver.init_state(params, key_data), history_length)
        result = solver.get_result(state)
        return Solution(result, state.loss, state.status, state.n_iterations, state.n_evaluations, history)

    @run.defjvp
    def differentiate(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
        solution = run(*primals)

        def recompute(solver: Solver, params: PyTree, storage: Batch, key_data: Array) -> tuple[PyTree, Array]:
            blocks = Blocks(storage, 0, *layout)
            if solver.differentiates_implicitly:
                return attach_implicit_derivatives(solution, solver, blocks)[:2]
            return replay_steps(solver, solver.init_state(params, key_data), blocks, step_bound)

        params_tangent, loss_tangent = jax.jvp(recompute, primals, tangents)[1]
        return solution, create_zero_tangent(solution)._replace(params=params_tangent, loss=loss_tangent)

    return run(solver, params, blocks.storage, key_data)


def find_best_index(solutions: Solution, axis: int = 0, collapse_count: AnyArray = 0) -> AnyArray:
    """Return the index of the best run along `axis`: not failed, then least collapsed, then of lowest loss."""
    xp = get_namespace(solutions.loss)
    has_failed = (solutions.status == Status.NON_FINITE) | (solutions.status == Status.IMPRECISE)
    has_failed = has_failed | xp.isnan(solutions.loss)
    collapse_rank = xp.where(solutions.status == Status.COLLAPSED, 1 + collapse_count, 0)
    rank = xp.where(has_failed, xp.inf, collapse_rank)
    is_candidate = rank == rank.min(axis, keepdims=True)
    return xp.where(is_candidate, xp.minimum(xp.nan_to_num(solutions.loss, nan=1e30), 1e30), xp.inf).argmin(axis)


def select_best(solutions: Solution, axis: int = 0) -> Solution:
    """Select the run of lowest loss along `axis`. A failed or collapsed run wins only if no run is sound.

    Args:
        solutions: The result of `vmap(solve)` or `solve_many`.
        axis: The run axis to reduce. Other run axes remain.

    Returns:
        The `Solution` of the best run, without that axis.

    Example:
        >>> import jax
        >>> from moejax import Batch, gmm, select_best
        >>> batch = Batch(jax.random.normal(jax.random.key(0), (200, 2)))
        >>> fits = jax.vmap(lambda key: gmm.fit(key, batch, 3))(jax.random.split(jax.random.key(1), 4))
        >>> select_best(fits).params.means.shape
        (3, 2)
    """
    n_run_axes = np.ndim(solutions.loss)
    if not -n_run_axes <= axis < n_run_axes:
        raise ValueError(f"axis={axis} is out of range for solutions whose loss has shape {np.shape(solutions.loss)}.")
    axis %= n_run_axes
    xp = get_namespace(solutions)
    index = xp.expand_dims(find_best_index(solutions, axis), axis)

    def select(leaf: AnyArray) -> AnyArray:
        leaf_index = index.reshape(index.shape + (1,) * (leaf.ndim - n_run_axes))
        return xp.take_along_axis(leaf, leaf_index, axis).squeeze(axis)

    return jax.tree.map(select, solutions)
