"""Packing, slots, plans and checkpoints."""

import sqlite3
from contextlib import closing

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax import Batch, Solver, moe, optimize, resumable, solve_many
from moejax.core.tree import pytree_dataclass, tree_stack, tree_take
from moejax.execution import Plan, Segments, checkpoint, packing, planning, runtime
from moejax.execution.grouping import pack_groups
from moejax.execution.planning import JobShape, choose_plan
from moejax.execution.progress import report_progress
from moejax.execution.scheduler import Job

SEGMENTS = Segments(Batch(np.arange(1000.0)[:, None]), [100, 900], block_size=64)
BATCH = Batch(np.arange(100.0)[:, None])


@pytree_dataclass
class Adder(Solver):
    """Adds its batch's total at each step, so that any lost or repeated step shows."""

    max_steps: float

    def accumulate(self, prepared, block):
        return block.x[:, 0] @ block.sample_weight

    def update(self, state, totals):
        return state._replace(params=state.params + totals, loss=state.params)


def pack_zeros(sample_bytes):
    return packing.pack_segments(
        Segments(Batch(np.zeros((100_000, 1)), None, np.ones(100_000)), [100_000]), sample_bytes, np.float32
    )


@pytest.mark.parametrize(
    "plan",
    [
        *(Plan("runs", 1), Plan("runs", 8), Plan("runs", 4, True), Plan("runs", 8, False, 6, 256)),
        *(Plan("chunks", 1), Plan("stream", 4), Plan("stream", 4, blocks_per_iteration=4)),
        *(Plan("devices", 2), Plan("devices", 2, blocks_per_iteration=32)),
    ],
)
def test_every_plan_gives_each_run_its_own_steps_and_samples(plan):
    steps, batch_index, fractions = np.r_[300, 1:20], np.arange(20) % 2, []
    with report_progress(lambda label, done, total: fractions.append(done / total)):
        runs = solve_many(Adder(steps), np.arange(20.0), SEGMENTS, batch_index=batch_index, plan=plan)
    totals = np.where(batch_index, sum(range(100, 1000)), sum(range(100)))
    np.testing.assert_array_equal(runs.params, np.arange(20) + steps * totals)
    np.testing.assert_array_equal(runs.n_evaluations, steps)
    np.testing.assert_array_equal(runs.loss_history[0, :300], totals[0] * np.arange(300))
    assert fractions[0] < fractions[-1] == 1


def test_short_runs_do_not_pay_for_a_long_one(monkeypatch):
    slot_steps, run_worker = [], Job.run_worker

    def run_counting_worker(job, worker, plan, *options):
        def advance(inputs, states, *limits):
            next_states, history = worker(inputs, states, *limits)
            slot_steps.append(plan.slot_count * (np.asarray(next_states.n_evaluations) - states.n_evaluations).max())
            return next_states, history

        run_worker(job, advance, plan, *options)

    monkeypatch.setattr(Job, "run_worker", run_counting_worker)
    steps = np.r_[1000, [10] * 31]
    assert (solve_many(Adder(steps), np.zeros(32), BATCH, plan=Plan("runs", 4)).n_evaluations == steps).all()
    assert sum(slot_steps) < 4 * 1000 + 31 * 10 + 100


def test_a_run_depends_on_its_own_inputs_and_a_sweep_compiles_once(compilations, rng):
    batch, model = (
        Batch(rng.normal(size=(200, 2)), rng.integers(3, size=200)),
        moe.MixtureOfExperts(2, moe.MLP(3, (4,))),
    )
    params = tree_stack([model.init(np.random.default_rng(seed), batch) for seed in range(50)])

    def fit(runs):
        solver = optimize.ConjugateGradient(model, tol=1e-9 * runs, max_steps=30 + runs, penalty=0.1 * runs)
        return solve_many(solver, tree_take(params, runs), batch, plan=Plan("runs", 8)).params

    together = fit(np.arange(50))
    assert sum("advance_slots" in name for name in compilations) == 1
    compilations.clear()
    chex.assert_trees_all_close(tree_take(together, slice(None, None, -1)), fit(np.arange(50)[::-1]), atol=1e-6)
    chex.assert_trees_all_close(tree_take(together, [3]), fit(np.array([3])), atol=1e-6)
    assert not compilations


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6))
def test_packing_puts_each_sample_once_in_its_own_segment(sizes):
    segment_index = np.repeat(np.arange(len(sizes)), sizes)
    batch = Batch(np.arange(sum(sizes))[:, None] + 1.0, None, np.ones(sum(sizes)))
    data = packing.pack_segments(Segments(batch, sizes), 4, np.float32)
    for segment, span in enumerate(data.spans):
        blocks = data.read_blocks(*span)
        np.testing.assert_array_equal(
            blocks.x[:, 0][blocks.sample_weight > 0] - 1, np.flatnonzero(segment_index == segment)
        )
        assert not blocks.x[:, 0][blocks.sample_weight == 0].any()


@given(st.lists(st.integers(1, 400), min_size=1, max_size=12))
def test_packing_never_splits_a_group(sizes):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    batch = Batch(groups[:, None] + 1.0, None, np.ones(len(groups)), None, None, groups, np.ones(len(sizes)))
    data = pack_groups(Segments(batch, [len(groups)]), 4000, np.float32)
    blocks = data.read_blocks(0, data.n_blocks)
    is_sample = blocks.sample_weight > 0
    assert (is_sample.sum(), blocks.group_weight.sum()) == (len(groups), len(sizes))
    slots = zip(np.nonzero(is_sample)[0], blocks.group_index[is_sample], blocks.x[:, 0][is_sample], strict=True)
    assert len(set(slots)) == len(sizes)


def test_slots_do_not_grow_with_the_runs_and_oversized_jobs_are_refused(monkeypatch):
    monkeypatch.setattr(runtime, "get_device_memory", lambda: 2 << 30)
    data = pack_zeros(4)
    assert choose_plan(JobShape(10_000, 1 << 20, 100, 1000), data).slot_count <= 170
    with pytest.raises(MemoryError, match=r"One run needs 12\.0 GB, but only 2\.1 GB"):
        choose_plan(JobShape(1, 4 * 10**9, 100, 1000), data)
    with pytest.raises(MemoryError, match="results of 1,000,000,000 runs need 1,000,000"):
        choose_plan(JobShape(10**9, 100, 10**6, 1000), data)


def test_the_first_call_is_short_when_a_step_is_heavy():
    job, light, heavy = JobShape(1, 100, 100, 1000), pack_zeros(40), pack_zeros(400_000)
    assert choose_plan(job, heavy).initial_steps == 1
    assert choose_plan(job._replace(reads_one_block=True), heavy).initial_steps > 1
    assert choose_plan(job, light).initial_steps > 1


def test_an_accelerator_takes_a_whole_pass_at_once_within_its_memory(monkeypatch):
    for module in ("core.blocks", "execution.planning", "execution.runtime"):
        monkeypatch.setattr(f"moejax.{module}.is_cpu_backend", lambda: False)
    monkeypatch.setattr(runtime, "get_device_memory", lambda: 16 << 30)
    job, light, heavy = JobShape(1, 100, 100, 1000), pack_zeros(40), pack_zeros(400_000)
    assert planning.choose_plan(job, light).blocks_per_iteration >= light.n_blocks > 1
    assert planning.choose_plan(job._replace(reads_one_block=True), light).blocks_per_iteration == 1
    for data in (light, heavy):
        plan = planning.choose_plan(job._replace(n_runs=10_000), data)
        assert 1 << 30 < plan.slot_count * plan.blocks_per_iteration * data.work_bytes <= 2 << 30


@pytest.mark.parametrize(("start", "stop", "capacity"), [(0, 98, 128), (3, 98, 99), (40, 45, 96)])
def test_blocks_sent_in_pieces_arrive_whole(monkeypatch, start, stop, capacity):
    monkeypatch.setattr(packing, "is_cpu_backend", lambda: False)
    batch = Batch(np.arange(800_000.0).reshape(-1, 8), None, np.ones(100_000))
    data = packing.pack_segments(Segments(batch, [100_000], block_size=1024), 4, np.float32)
    transferred = data.transfer_blocks(start, stop, capacity, jax.devices()[0])
    assert transferred.x.shape == (capacity, 8, 1024)
    chex.assert_trees_all_equal(tree_take(transferred, slice(stop - start)), data.read_blocks(start, stop))


def run_resumably(directory, identity="a", batch=BATCH, callback=lambda *progress: None):
    with resumable(directory, identity), report_progress(callback):
        return solve_many(Adder(5), np.arange(40.0), batch, history_length=None, plan=Plan("runs", 1))


def test_an_interrupted_job_resumes_and_another_is_refused(tmp_path):
    def interrupt(label, done, total):
        if done >= 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_resumably(tmp_path, callback=interrupt)
    with pytest.raises(ValueError, match="other data or settings"):
        run_resumably(tmp_path, "b")
    counts = []
    resumed = run_resumably(tmp_path, callback=lambda label, done, total: counts.append(done))
    assert 20 < counts[0] < 40 and np.isfinite(resumed.loss_history).sum() == 200
    np.testing.assert_array_equal(resumed.params, np.arange(40) + 5 * sum(range(100)))


def test_a_checkpoint_is_not_used_for_other_data_or_when_corrupt(tmp_path):
    expected = run_resumably(tmp_path).params
    np.testing.assert_array_equal(run_resumably(tmp_path, batch=Batch(0 * BATCH.x)).params, np.arange(40))
    with closing(sqlite3.connect(tmp_path / checkpoint.FILE_NAME)) as connection, connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        connection.execute("UPDATE finished SET record = (SELECT record FROM finished ORDER BY rowid DESC)")
    np.testing.assert_array_equal(run_resumably(tmp_path).params, expected)
    (tmp_path / checkpoint.FILE_NAME).write_bytes(b"not a database" * 99)
    with pytest.raises(ValueError, match="is damaged"):
        run_resumably(tmp_path)


def test_a_call_that_fails_does_not_block_its_correction(tmp_path):
    with pytest.raises(ValueError, match="x"):
        run_resumably(tmp_path, "wrong", Batch(np.zeros(3)))
    assert run_resumably(tmp_path, "corrected").n_evaluations.sum() == 200
