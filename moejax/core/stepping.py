"""Stepping any solver on the device. `solve` and `solve_many` both run these functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moejax.core.blocks import Blocks, reduce_blocks
from moejax.core.solver import Solver, SolverState, Status
from moejax.core.tree import PyTree, tree_where


def accumulate_statistics(
    solver: Solver, state: SolverState, prepared: PyTree, blocks: Blocks, span: Any = None, axis_name: str | None = None
) -> PyTree:
    """Sum `solver.accumulate` over the blocks that this step reads, among those in `span`."""
    accumulate = partial(solver.accumulate, prepared)
    if solver.batch_size is None:
        return reduce_blocks(accumulate, blocks, span, axis_name)
    index = solver.select_block(state, *((blocks.start, blocks.stop) if span is None else (span[0], span[1])))
    if span is None:
        return accumulate(blocks.get_block(index))  # With static bounds this is differentiable in reverse mode.
    return reduce_blocks(accumulate, blocks, (index, index + 1), axis_name)


def finish_step(solver: Solver, previous: SolverState, state: SolverState) -> SolverState:
    """Count the evaluation, apply `max_steps`, and refine the status of a run that stops."""
    n_evaluations = state.n_evaluations + 1
    is_exhausted = (state.status == Status.RUNNING) & (n_evaluations >= solver.max_steps)
    state = state._replace(n_evaluations=n_evaluations, status=jnp.where(is_exhausted, Status.STEP_LIMIT, state.status))
    is_refinable = (state.status >= Status.CONVERGED) & (state.status <= Status.STEP_LIMIT)
    state = state._replace(status=jnp.where(is_refinable, solver.refine_status(state), state.status))
    # A loop's state must keep its dtypes, which a user's optimizer or a float64 constant may have promoted.
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, previous)


def step(
    solver: Solver, state: SolverState, blocks: Blocks, span: Any = None, axis_name: str | None = None
) -> SolverState:
    """Take one step of one run."""
    compute_totals = partial(accumulate_statistics, solver, state, blocks=blocks, span=span, axis_name=axis_name)
    with jax.default_matmul_precision("highest"):
        return finish_step(solver, state, solver.step(state, compute_totals))


def run_steps(
    step_fn: Callable[[SolverState], SolverState],
    state: SolverState,
    history_length: int,
    step_budget: Any = None,
    max_running: Any = 0,
) -> tuple[SolverState, Array]:
    """Step one run or a batch of runs until at most `max_running` are unfinished, or for `step_budget` steps.

    Returns:
        The state, in which finished runs are unchanged, and the loss after each of the first `history_length` steps.
    """

    def should_continue(carry: tuple[Array, SolverState, Array]) -> Array:
        step_count, state, _ = carry
        has_work = (state.status == Status.RUNNING).sum() > max_running
        return has_work if step_budget is None else has_work & (step_count < step_budget)

    def take_step(carry: tuple[Array, SolverState, Array]) -> tuple[Array, SolverState, Array]:
        step_count, state, history = carry
        stepped = step_fn(state)
        state = stepped if state.status.size == 1 else tree_where(state.status == Status.RUNNING, stepped, state)
        index = jnp.minimum(step_count, history_length)  # Later steps overwrite one spare entry.
        return step_count + 1, state, jax.lax.dynamic_update_index_in_dim(history, state.loss, index, 0)

    history = jnp.full((history_length + 1, *state.loss.shape), jnp.nan, state.loss.dtype)
    _, state, history = jax.lax.while_loop(should_continue, take_step, (jnp.int32(0), state, history))
    return state, history[:-1]
