"""The scheduler, which keeps every worker's slots full until all the runs of a job have finished."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from moejax.core.blocks import iterate_chunks
from moejax.core.solver import Solution, SolverState, Status
from moejax.core.tree import PyTree, tree_put, tree_take
from moejax.execution import distributed, runtime
from moejax.execution.planning import MAX_STEPS_PER_CALL, Plan
from moejax.execution.progress import get_progress_callback
from moejax.execution.slots import SlotInputs
from moejax.execution.workers import Worker

#: The intended duration of one call to the device. It bounds the wait for progress and for Ctrl-C.
CALL_SECONDS = 0.3


def _allocate(shapes: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), shapes)


class Job:
    """The queue of pending runs and the table of finished ones, shared by the worker threads.

    Args:
        inputs: Each run's solver, key and span of blocks.
        params: Each run's initial parameters.
        state_shapes: The shapes of one run's state.
        label: The name under which progress is reported.
    """

    def __init__(self, inputs: SlotInputs, params: PyTree, state_shapes: SolverState, label: str) -> None:
        self.inputs, self.params, self.state_shapes = inputs, params, state_shapes
        self.n_runs = len(inputs.spans)
        self.results: Solution = _allocate(self._extract_solution(state_shapes), self.n_runs)
        self.histories = np.full(self.n_runs, None)
        self.save_record: Callable[[list[np.ndarray]], None] | None = None
        self._pending: deque[int] = deque()
        self._finished_count = 0
        self._lock, self._is_cancelled = threading.Lock(), threading.Event()
        self.report_progress = partial(get_progress_callback(), label)

    def _extract_solution(self, state: SolverState) -> Solution:
        result = self.inputs.solver.get_result(state)
        return Solution(result, state.loss, state.status, state.n_iterations, state.n_evaluations, None)

    def _create_record(self, runs: np.ndarray) -> list[np.ndarray]:
        """Return finished runs as plain arrays, for a checkpoint or another process."""
        return [runs, np.concatenate(self.histories[runs]), *jax.tree.leaves(tree_take(self.results, runs))]

    def restore_record(self, record: Sequence[np.ndarray]) -> None:
        runs, histories, *leaves = record
        tree_put(self.results, runs, leaves)
        for run, history in zip(
            runs, np.split(histories, np.cumsum(self.results.n_evaluations[runs])[:-1]), strict=True
        ):
            self.histories[run] = history

    def get_unfinished_runs(self) -> np.ndarray:
        return np.flatnonzero(self.results.status == Status.RUNNING)

    def get_solution(self, history_length: int | None) -> Solution:
        """Return the results, with histories padded or cut to `history_length`; with `None`, to the longest."""
        length = int(self.results.n_evaluations.max()) if history_length is None else history_length
        loss_history = np.full((self.n_runs, length), np.nan, self.results.loss.dtype)
        for run, history in enumerate(self.histories if length else ()):
            loss_history[run, : len(history)] = history[:length]
        return self.results._replace(loss_history=loss_history)

    def run_worker(self, worker: Worker, plan: Plan, is_synchronized: bool, saves_records: bool) -> None:
        """Refill, advance and collect one worker's slots. If `is_synchronized`, all processes must act alike."""
        step_budget, slot_runs = plan.initial_steps, np.full(plan.slot_count, -1)
        states = _allocate(self.state_shapes, plan.slot_count)
        states.status[:] = Status.STEP_LIMIT
        inputs = tree_take(self.inputs, np.zeros(plan.slot_count, int))
        slot_histories: list[list[np.ndarray]] = [[] for _ in slot_runs]
        shares_span = plan.slot_count == 1 or bool((self.inputs.spans == self.inputs.spans[0]).all())
        while not self._is_cancelled.is_set():
            with self._lock:
                refilled = np.flatnonzero(slot_runs < 0)[: len(self._pending)]
                slot_runs[refilled] = [self._pending.popleft() for _ in refilled]
                # While runs are pending, return as soon as half of the slots could take them.
                max_running = plan.slot_count // 2 if self._pending else 0
            if (slot_runs < 0).all():
                return
            if len(refilled):
                tree_put((inputs, states.params), refilled, tree_take((self.inputs, self.params), slot_runs[refilled]))
                states.status[refilled], states.n_evaluations[refilled] = Status.RUNNING, 0

            previous_counts, start_time = states.n_evaluations, time.perf_counter()
            call_inputs = inputs._replace(spans=inputs.spans[np.argmax(slot_runs >= 0)]) if shares_span else inputs
            states, history = runtime.copy_to_host(
                worker(call_inputs, states, np.int32(step_budget), np.int32(max_running))
            )
            step_counts = states.n_evaluations - previous_counts
            if not is_synchronized:
                steps_per_second = step_counts.max() / (time.perf_counter() - start_time)
                step_budget = int(min(max(CALL_SECONDS * steps_per_second, 1), MAX_STEPS_PER_CALL))
            for slot in np.flatnonzero(step_counts):
                slot_histories[slot].append(history[: step_counts[slot], slot].copy())

            finished = np.flatnonzero((slot_runs >= 0) & (states.status != Status.RUNNING))
            for slot in finished:
                self.histories[slot_runs[slot]], slot_histories[slot] = np.concatenate(slot_histories[slot]), []
            tree_put(self.results, slot_runs[finished], tree_take(self._extract_solution(states), finished))
            with self._lock:
                self._finished_count += len(finished)
                if saves_records and self.save_record and len(finished):
                    self.save_record(self._create_record(slot_runs[finished]))
                slot_runs[finished], inputs.spans[finished] = -1, 0
                fractions = states.n_evaluations / np.maximum(inputs.solver.max_steps, 1)
                self.report_progress(self._finished_count + fractions[slot_runs >= 0].sum(), self.n_runs)

    def run(self, workers: Sequence[Worker], plan: Plan) -> None:
        """Finish every run that is not finished yet."""
        n_processes, remaining = jax.process_count(), self.get_unfinished_runs()
        self._finished_count = self.n_runs - len(remaining)
        # Longest first, so that no worker is left alone with a long run at the end.
        remaining = remaining[np.argsort(-np.diff(self.inputs.spans[remaining])[:, 0], kind="stable")]
        divides_runs = n_processes > 1 and plan.strategy == "runs"
        is_synchronized = n_processes > 1 and not divides_runs
        # Processes that hold different runs exchange them after each round, so that the writer can save them all.
        has_rounds = divides_runs and self.save_record is not None
        round_size = 4 * plan.slot_count * len(workers) * n_processes if has_rounds else len(remaining)
        for chunk in iterate_chunks(len(remaining), round_size):
            runs = remaining[chunk]
            local_runs = runs[jax.process_index() :: n_processes] if divides_runs else runs
            self._pending.extend(local_runs)
            active_workers = workers[: max(1, -(-len(local_runs) // plan.slot_count))]
            tasks = [
                partial(self.run_worker, worker, plan, is_synchronized, not divides_runs) for worker in active_workers
            ]
            runtime.run_in_threads(tasks, self._is_cancelled.set)
            if divides_runs:
                for record in distributed.gather_records([self._create_record(local_runs)] if len(local_runs) else []):
                    self.restore_record(record)
                self._finished_count += len(runs) - len(local_runs)
                if self.save_record:
                    self.save_record(self._create_record(runs))
