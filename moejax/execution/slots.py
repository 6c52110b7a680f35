"""The device programs that advance a batch of slots, each of which holds one run."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from moejax.core.batch import Batch
from moejax.core.blocks import Blocks
from moejax.core.solver import Solver, SolverState, Status
from moejax.core.stepping import accumulate_statistics, finish_step, run_steps, step
from moejax.core.tree import AnyArray, PyTree, get_leading_size, tree_take, tree_where
from moejax.execution.planning import MAX_STEPS_PER_CALL

AXIS_NAME = "samples"


class SlotInputs(NamedTuple):
    """What stays constant while a run occupies a slot. Every leaf has a leading slot axis.

    `spans` is `(2,)` if all the slots read the same blocks, so that they share each block and gather no copies.
    """

    solver: Solver
    key_data: AnyArray
    spans: AnyArray


def map_slots(function: Callable[..., PyTree], *batched: PyTree) -> PyTree:
    """Apply `vmap`, except to a single slot, whose plain slices and loop bounds are much faster."""
    if get_leading_size(batched) > 1:
        return jax.vmap(function)(*batched)
    return jax.tree.map(lambda leaf: leaf[None], function(*tree_take(batched, 0)))


def _map_slots_with_span(function: Callable[..., PyTree], inputs: SlotInputs, states: SolverState) -> PyTree:
    if inputs.spans.ndim == 1:
        return map_slots(partial(function, span=inputs.spans), inputs.solver, states)
    return map_slots(
        lambda solver, state, span: function(solver, state, span=span), inputs.solver, states, inputs.spans
    )


def _init_refilled_slots(inputs: SlotInputs, states: SolverState) -> SolverState:
    """Initialize the slots that were just refilled, whose state holds only the parameters."""
    is_refilled = (states.n_evaluations == 0) & (states.status == Status.RUNNING)
    initial = map_slots(
        lambda solver, params, key: solver.init_state(params, key), inputs.solver, states.params, inputs.key_data
    )
    return tree_where(is_refilled, initial, states)


def advance_slots(
    axis_name: str | None, inputs: SlotInputs, states: SolverState, step_budget: Any, max_running: Any, blocks: Blocks
) -> tuple[SolverState, Array]:
    """Step all the slots together. Return their states, and the losses `(MAX_STEPS_PER_CALL, n_slots)`."""
    step_fn = partial(_map_slots_with_span, partial(step, blocks=blocks, axis_name=axis_name), inputs)
    return run_steps(step_fn, _init_refilled_slots(inputs, states), MAX_STEPS_PER_CALL, step_budget, max_running)


def advance_slots_sequentially(
    inputs: SlotInputs, states: SolverState, step_budget: Any, max_running: Any, blocks: Blocks
) -> tuple[SolverState, Array]:
    """Like `advance_slots`, but one slot after another."""

    def advance_one(slot: tuple[SlotInputs, SolverState]) -> tuple[SolverState, Array]:
        slot_inputs, state = jax.tree.map(lambda leaf: leaf[None], slot)
        state, history = advance_slots(None, slot_inputs._replace(spans=slot[0].spans), state, step_budget, 0, blocks)
        return tree_take(state, 0), history[:, 0]

    inputs = inputs._replace(spans=jnp.broadcast_to(inputs.spans, (len(states.status), 2)))
    states, histories = jax.lax.map(advance_one, (inputs, states))
    return states, histories.T


def advance_sharded_slots(mesh: Mesh, blocks_per_iteration: int, *arguments: Any) -> tuple[SolverState, Array]:
    """Like `advance_slots`, with the blocks divided among the devices of `mesh`."""

    def advance_on_device(
        inputs: SlotInputs, states: SolverState, budget: Any, max_running: Any, storage: Batch
    ) -> Any:
        n_blocks = get_leading_size(storage)
        start = jax.lax.axis_index(AXIS_NAME) * n_blocks
        blocks = Blocks(storage, start, start + n_blocks, blocks_per_iteration)
        return advance_slots(AXIS_NAME, inputs, states, budget, max_running, blocks)

    # Unchecked, so that a gradient stays local until the one explicit sum over devices in `reduce_blocks`.
    in_specs = (*[PartitionSpec()] * 4, PartitionSpec(AXIS_NAME))
    sharded = jax.shard_map(advance_on_device, mesh=mesh, in_specs=in_specs, out_specs=PartitionSpec(), check_vma=False)
    return sharded(*arguments)


def accumulate_chunk(inputs: SlotInputs, states: SolverState, blocks: Blocks) -> PyTree:
    """Take the first half of a step: each slot's totals over one chunk of the blocks."""

    def accumulate(solver: Solver, state: SolverState, span: Array) -> PyTree:
        return accumulate_statistics(solver, state, solver.prepare(state), blocks, span)

    return _map_slots_with_span(accumulate, inputs, _init_refilled_slots(inputs, states))


def apply_update(inputs: SlotInputs, states: SolverState, totals: PyTree) -> SolverState:
    """Take the second half of a step, from the totals over all the chunks."""

    def update(solver: Solver, state: SolverState, totals: PyTree) -> SolverState:
        return finish_step(solver, state, solver.update(state, totals))

    updated = map_slots(update, inputs.solver, _init_refilled_slots(inputs, states), totals)
    return tree_where(states.status == Status.RUNNING, updated, states)
