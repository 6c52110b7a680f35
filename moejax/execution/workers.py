"""Workers: the data placed as a plan requires, behind a function that advances slots."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moejax.core.blocks import Blocks, is_cpu_backend, round_up_to_power_of_two
from moejax.core.solver import SolverState, Status
from moejax.core.tree import PyTree
from moejax.execution import distributed, runtime, slots
from moejax.execution.compilation import compile_function
from moejax.execution.packing import PackedData
from moejax.execution.planning import Plan
from moejax.execution.slots import AXIS_NAME, SlotInputs

#: `worker(inputs, states, step_budget, max_running)` returns the states and the loss after each step.
type Worker = Callable[[SlotInputs, SolverState, np.int32, np.int32], tuple[SolverState, Any]]

CHUNK_BYTES = 32 << 20


def _transfer(data: PackedData, start: int, stop: int, capacity: int, plan: Plan, device: jax.Device) -> Blocks:
    first, last = jax.device_put((np.int32(start), np.int32(stop)), device)
    return Blocks(data.transfer_blocks(start, stop, capacity, device), first, last, plan.blocks_per_iteration)


def _create_resident_workers(data: PackedData, plan: Plan, fast_compile: bool) -> list[Worker]:
    # Spare capacity is free on a CPU, and lets data of many sizes share one program.
    min_capacity = round_up_to_power_of_two(CHUNK_BYTES / 2 / data.block_bytes) if is_cpu_backend() else 1
    stride = plan.blocks_per_iteration
    capacity = max(min_capacity, stride * round_up_to_power_of_two(data.n_blocks / stride))
    devices = runtime.get_worker_devices()
    blocks = {device: _transfer(data, 0, data.n_blocks, capacity, plan, device) for device in set(devices)}
    if plan.sequential:
        advance = compile_function(slots.advance_slots_sequentially, fast_compile=fast_compile)
    else:
        advance = compile_function(slots.advance_slots, None, fast_compile=fast_compile)

    def run_on_device(device: jax.Device, *arguments: Any) -> tuple[SolverState, Any]:
        return advance(*arguments, blocks[device])

    return [partial(run_on_device, device) for device in devices]


def _create_sharded_worker(data: PackedData, plan: Plan) -> Worker:
    mesh = Mesh(np.array(jax.devices()), (AXIS_NAME,))
    shard_size = -(-data.n_blocks // mesh.size)
    shards = [
        data.transfer_blocks(index * shard_size, min((index + 1) * shard_size, data.n_blocks), shard_size, device)
        for index, device in enumerate(jax.devices())
        if device.process_index == jax.process_index()
    ]

    def assemble(*leaves: jax.Array) -> jax.Array:
        shape, sharding = (shard_size * mesh.size, *leaves[0].shape[1:]), NamedSharding(mesh, PartitionSpec(AXIS_NAME))
        return jax.make_array_from_single_device_arrays(shape, sharding, list(leaves))

    storage = jax.tree.map(assemble, *shards)
    advance = compile_function(slots.advance_sharded_slots, mesh, plan.blocks_per_iteration)
    return lambda *arguments: advance(*arguments, storage)


def _create_chunked_worker(data: PackedData, plan: Plan, fast_compile: bool) -> Worker:
    """Sum each step's chunks on all cores, in float64. A streaming plan reads them again on every pass."""
    capacity, devices = max(1, CHUNK_BYTES // data.block_bytes), runtime.get_worker_devices()
    local_blocks = distributed.get_local_range(data.n_blocks)
    n_chunks = len(devices) * max(1, -(-len(local_blocks) // (capacity * len(devices))))
    boundaries = np.linspace(local_blocks.start, local_blocks.stop, n_chunks + 1).round().astype(int)
    accumulate_chunk = compile_function(slots.accumulate_chunk, fast_compile=fast_compile)
    apply_update = compile_function(slots.apply_update, fast_compile=True)

    def load_chunk(index: int) -> Blocks:
        return _transfer(data, boundaries[index], boundaries[index + 1], capacity, plan, devices[index % len(devices)])

    get_chunk = (
        load_chunk if plan.strategy == "stream" else runtime.map_in_threads(load_chunk, range(n_chunks)).__getitem__
    )

    def sum_chunks(inputs: SlotInputs, states: SolverState) -> PyTree:
        def sum_on_worker(worker_index: int) -> tuple[list[np.ndarray], PyTree]:
            # The order of the sum is fixed, so that a result never depends on which thread was faster.
            sums: Any = None
            for index in range(worker_index, n_chunks, len(devices)):
                totals = accumulate_chunk(inputs, states, get_chunk(index))
                leaves = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(totals)]
                sums = leaves if sums is None else list(map(np.add, sums, leaves, strict=True))
            return sums, totals

        results = runtime.run_in_threads([partial(sum_on_worker, index) for index in range(len(devices))])
        partial_sums = distributed.gather_records([sums for sums, _ in results])
        templates, structure = jax.tree.flatten(results[0][1])
        pairs = zip(templates, *partial_sums, strict=True)
        return jax.tree.unflatten(structure, [np.asarray(sum(leaves), template.dtype) for template, *leaves in pairs])

    def advance(inputs: SlotInputs, states: SolverState, step_budget: Any, max_running: Any) -> tuple[SolverState, Any]:
        history: list[np.ndarray] = []
        while len(history) < step_budget and np.count_nonzero(states.status == Status.RUNNING) > max_running:
            states = runtime.copy_to_host(apply_update(inputs, states, sum_chunks(inputs, states)))
            history.append(states.loss)
        return states, np.array(history)

    return advance


def create_workers(data: PackedData, plan: Plan, fast_compile: bool) -> list[Worker]:
    """Place the data where `plan` requires, and return the workers that read it."""
    if plan.strategy == "runs":
        return _create_resident_workers(data, plan, fast_compile)
    if plan.strategy == "devices":
        return [_create_sharded_worker(data, plan)]
    return [_create_chunked_worker(data, plan, fast_compile)]
