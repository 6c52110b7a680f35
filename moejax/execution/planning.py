"""Deciding how a job runs, from its shapes and the machine alone."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import numpy as np

from moejax.core.blocks import ACCELERATOR_BYTES, CPU_BLOCK_BYTES, is_cpu_backend, round_up_to_power_of_two
from moejax.execution import runtime
from moejax.execution.packing import PackedData

#: The most steps in one call to the device.
MAX_STEPS_PER_CALL = 256
#: Below this much work in one pass, dividing a run's samples among workers costs more than it saves.
MIN_DIVIDED_PASS_BYTES = 8 << 20
#: For a run of up to this many steps, a call of its own can cost as much as its work.
MAX_SHORT_RUN_STEPS = 100
#: The work in a first call. On a CPU, XLA's matrix products fragment the heap for as long as a call lasts, so a long
#: call costs gigabytes.
CPU_CALL_BYTES = 1 << 30
ACCELERATOR_CALL_BYTES = 32 << 30

type Strategy = Literal["runs", "devices", "chunks", "stream"]


@dataclass(frozen=True)
class Plan:
    """How `solve_many` distributes a job. Results do not depend on it beyond rounding.

    Attributes:
        strategy: `"runs"` gives each core or device its own runs. `"devices"` divides each run's samples among
            devices, `"chunks"` divides them among cores, and `"stream"` also reads them again on each pass.
        slot_count: The number of runs that one call advances.
        sequential: Whether a call advances them one after another, and not together under `vmap`.
        blocks_per_iteration: The number of blocks that each run processes at once.
        initial_steps: The steps in the first call; later calls are sized by the clock.
    """

    strategy: Strategy
    slot_count: int
    sequential: bool = False
    blocks_per_iteration: int = 1
    initial_steps: int = 16


class JobShape(NamedTuple):
    """What the planner needs to know of a solver and its runs."""

    n_runs: int
    state_bytes: int
    result_bytes: int
    max_steps: float
    reads_one_block: bool = False
    is_single_pass: bool = True


def _count_steps_within(budget_bytes: int, block_bytes: int, job: JobShape, data: PackedData) -> int:
    """Return how many steps on the longest segment process `budget_bytes`; at least one."""
    n_blocks = 1 if job.reads_one_block else int(np.diff(data.spans).max(initial=1))
    return max(1, budget_bytes // (block_bytes * n_blocks))


def _check_memory(job: JobShape, slot_bytes: int) -> None:
    requirements = (
        ("One run needs", slot_bytes, runtime.get_device_memory()),
        (f"The results of {job.n_runs:,} runs need", job.n_runs * job.result_bytes, runtime.get_host_memory()),
    )
    for subject, required, available in requirements:
        if required > available:
            raise MemoryError(f"{subject} {required / 1e9:,.1f} GB, but only {available / 1e9:,.1f} GB are available.")


def _choose_strategy(job: JobShape, data: PackedData, n_workers: int) -> Strategy:
    memory, n_devices, is_cpu = runtime.get_device_memory(), jax.device_count(), is_cpu_backend()
    data_bytes = data.n_blocks * data.block_bytes
    if data_bytes > memory // 4 or (data.is_on_disk and is_cpu):
        return "devices" if not is_cpu and data_bytes <= n_devices * memory // 4 else "stream"
    has_idle_workers = job.n_runs < n_workers * jax.process_count() + (n_devices > 1)
    is_divisible = len(data.spans) == 1 and data.n_blocks > 1 and not job.reads_one_block
    if has_idle_workers and is_divisible and data.n_blocks * data.work_bytes >= MIN_DIVIDED_PASS_BYTES:
        return "devices" if n_devices > 1 else "chunks" if is_cpu and job.is_single_pass else "runs"
    return "runs"


def _plan_accelerator(strategy: Strategy, job: JobShape, data: PackedData, n_workers: int) -> Plan:
    """Process a whole pass at once if it fits, and then as many of a device's runs as its memory holds."""
    n_runs = -(-job.n_runs // (n_workers * jax.process_count())) if strategy == "runs" else job.n_runs
    memory, lengths = runtime.get_device_memory(), np.diff(data.spans)[:, 0]
    # Powers of two let jobs share programs, but many runs repay a program without idle blocks.
    is_exact = n_runs >= 16 and lengths.max() <= 16
    pass_blocks = max(1, int(lengths.max())) if is_exact else round_up_to_power_of_two(lengths.mean())
    block_bytes = 2 * data.work_bytes + job.state_bytes
    max_blocks = round_up_to_power_of_two(min(ACCELERATOR_BYTES, memory // 16) / block_bytes / 2)
    blocks_per_iteration = 1 if job.reads_one_block else min(pass_blocks, max_blocks)
    max_slots = max(1, memory // 4 // (3 * job.state_bytes + blocks_per_iteration * block_bytes))
    slot_count = (
        min(max_slots, n_runs, 16) if strategy == "stream" else min(max_slots, round_up_to_power_of_two(n_runs))
    )
    steps = _count_steps_within(ACCELERATOR_CALL_BYTES, slot_count * block_bytes, job, data)
    return Plan(strategy, slot_count, False, blocks_per_iteration, min(steps, MAX_STEPS_PER_CALL))


def _plan_cpu(strategy: Strategy, job: JobShape, data: PackedData, n_workers: int, slot_bytes: int) -> Plan:
    max_slots = max(1, runtime.get_device_memory() // 4 // slot_bytes)
    if strategy == "stream":
        return Plan(strategy, min(max_slots, job.n_runs, 16))
    # Slots must fit in cache, and be few beside the runs, or one slow run would keep idle slots stepping.
    vmap_limit = min(4 * CPU_BLOCK_BYTES // slot_bytes, job.n_runs // (4 * n_workers))
    has_many_short_runs = job.n_runs >= 8 * n_workers and job.max_steps <= MAX_SHORT_RUN_STEPS and len(data.spans) > 1
    sequential = bool(vmap_limit < 8 and has_many_short_runs)
    slot_count = min(max_slots, 4) if sequential else max(count for count in (1, 8, 32) if count <= max(vmap_limit, 1))
    steps = _count_steps_within(CPU_CALL_BYTES, slot_count * data.work_bytes, job, data)
    return Plan(strategy, slot_count, sequential, initial_steps=min(steps, Plan.initial_steps))


def choose_plan(job: JobShape, data: PackedData) -> Plan:
    """Plan a job, or raise `MemoryError` with the size that it needs."""
    n_workers, slot_bytes = len(runtime.get_worker_devices()), 3 * job.state_bytes + 2 * data.work_bytes
    _check_memory(job, slot_bytes)
    strategy = _choose_strategy(job, data, n_workers)
    if is_cpu_backend():
        return _plan_cpu(strategy, job, data, n_workers, slot_bytes)
    return _plan_accelerator(strategy, job, data, n_workers)
