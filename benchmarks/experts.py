"""The paper's mixtures beside PyTorch, and scaling: `python benchmarks/experts.py [SECTION]`."""

import os
import tempfile
from contextlib import suppress
from dataclasses import replace

from common import run_in_new_process, np, get_peak_megabytes, run_sections, measure_time  # isort: skip
import jax
import optax

import moejax
from moejax import Batch, moe, optimize
from moejax.core.tree import tree_take
from moejax.experiments import nowlan
from moejax.experiments.nowlan import published
from moejax.experiments.nowlan.data import build_inputs, load_vowels
from moejax.experiments.nowlan.recipes import Cell, build_paper_model
from moejax.experiments.nowlan.simulation import simulate
from moejax.experiments.nowlan.tables import list_runs
from moejax.training.moe_stages import init_runs

DATA, CONFIG = load_vowels(), nowlan.Config()
CELLS = [
    Cell(2, inputs, system, "paper")
    for inputs in published.INPUTS
    for system in published.SYSTEMS
    if (inputs, system) != ("category+range", "mixture")
]


def create_problem(inputs, system, n_runs):
    model, is_training = build_paper_model(inputs, system, 10), np.ones((1, len(DATA.table)), bool)
    batch = tree_take(build_inputs(DATA, inputs, system, is_training, in_logs=False, standardizes_range=False), 0)
    batch = Batch(np.float32(batch.x), DATA.get_codes("vowel"), gate_x=np.float32(batch.gate_x))
    seeds = list_runs(CONFIG, CELLS[0]).seed.to_numpy()[:n_runs]
    return model, batch, init_runs(model, [batch], np.zeros(n_runs, int), seeds, np.float32)


def grid():
    """the paper's category mixture over 12 seeds and 2 sigmas, 1,000 evaluations each, against plain `jit(vmap)`"""
    model, batch, _ = create_problem("category", "mixture", 1)

    def run(seed, sigma):
        variant = replace(model, family=moe.SquaredError(sigma))
        solver = optimize.ConjugateGradient(tol=0.0, max_steps=CONFIG.steps)
        return {"loss": moe.fit(jax.random.key(seed), variant, batch, solver=solver).loss}

    seeds, sigmas = np.arange(12), np.float32([0.25, 0.5])
    ours, table = measure_time(lambda: moejax.run_grid(run, seed=seeds, sigma=sigmas), 1)
    plain = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))
    peer_seconds, results = measure_time(lambda: jax.block_until_ready(plain(seeds, sigmas)), 1)
    print(
        f"{ours:.1f} s, {peer_seconds / ours:.1f}x, both cold; "
        f"loss {table.loss.mean():.3f} against {results['loss'].mean():.3f}"
    )


def create_torch_loss(batch):
    """Equation 1's mean as well-written PyTorch: rows last, one product for the first layers, no copies."""
    import torch

    x, gate_x = (
        torch.tensor(np.c_[np.ones(len(part)), part].T, dtype=torch.float32).contiguous()
        for part in (batch.x, batch.gate_x)
    )
    target = torch.eye(10)[batch.y.astype(int)].T.contiguous()

    def network(inputs, first, second=None):
        h = (first.flatten(0, 1) @ inputs).unflatten(0, first.shape[:2])
        return h if second is None else torch.baddbmm(second[..., :1], second[..., 1:], torch.sigmoid(h))

    def loss(*layers):
        log_joint = -8 * (torch.sigmoid(network(x, *layers[:2])) - target).square().sum(1)
        if len(layers) == 2:
            return -log_joint.mean()
        return -torch.logsumexp(log_joint + network(gate_x, *layers[2:])[0].log_softmax(0), 0).mean()

    return loss


def gradient(runs=24, steps=100):
    """one loss and gradient of 10 experts (2-25-10) on 1,520 rows, per run"""
    import torch

    model, batch, starts = create_problem("category", "mixture", runs)
    solver = optimize.OptaxSolver(optax.sgd(0.01), model, tol=0.0, max_steps=steps)
    ours = measure_time(lambda: moejax.solve_many(solver, starts, batch), 4)[0] / runs / steps
    plain = jax.jit(jax.vmap(jax.value_and_grad(model.log_likelihood), (0, None)))
    times = {"plain vmap": measure_time(lambda: jax.block_until_ready(plain(starts, batch)), 10)[0] / runs}
    layers = [torch.tensor(leaf[0], requires_grad=True) for leaf in jax.tree.leaves(starts)]
    for name, loss in (
        ("PyTorch", create_torch_loss(batch)),
        ("torch.compile", torch.compile(create_torch_loss(batch))),
    ):
        for threads in (1, len(os.sched_getaffinity(0))):
            torch.set_num_threads(threads)
            seconds = measure_time(
                lambda loss=loss: [torch.autograd.grad(loss(*layers), layers) for _ in range(steps)], 4
            )[0]
            times[f"{name}, {threads} threads"] = seconds / steps
    print(f"{1e3 * ours:.3f} ms;", "; ".join(f"{name} {seconds / ours:.1f}x" for name, seconds in times.items()))


def _our_table(steps):
    """Print the seconds, and the mean loss of the peer's runs after each evaluation."""
    config = replace(CONFIG, steps=int(steps))
    seconds, done = measure_time(
        lambda: [simulate(DATA, cell, list_runs(config, cell), config).solutions for cell in CELLS], 1
    )
    histories = [np.fmin.accumulate(runs.loss_history[:PEER_RUNS], 1) for runs in done]
    padded = [np.pad(history, [(0, 0), (0, config.steps - history.shape[1])], "edge") for history in histories]
    print(seconds, *np.mean(padded, (0, 1)))


PEER_RUNS = 2


def table():
    """table 2 but for its grown cell, cold, 1,000 evaluations a run; the peer's 2 runs a cell are scaled to 25"""
    import torch
    from scipy.optimize import minimize
    from threadpoolctl import threadpool_limits

    def peer(inputs, system):
        _, batch, starts = create_problem(inputs, system, PEER_RUNS)
        loss, losses = create_torch_loss(batch), []

        def fit(run):
            leaves, seen = jax.tree.leaves(tree_take(starts, run)), []

            def evaluate(flat):
                if len(seen) == CONFIG.steps:
                    raise StopIteration
                flat = torch.tensor(flat, dtype=torch.float32, requires_grad=True)
                parts = flat.split([leaf.size for leaf in leaves])
                value = loss(*(part.view(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)))
                seen.append(value.item())
                return seen[-1], torch.autograd.grad(value, flat)[0].double().numpy()

            with suppress(StopIteration), threadpool_limits(1, "blas"):
                minimize(evaluate, np.concatenate([leaf.ravel() for leaf in leaves]), jac=True, method="CG", tol=0)
            losses.append(min(seen))

        return measure_time(lambda: [fit(run) for run in range(PEER_RUNS)], 1)[0] * 25 / PEER_RUNS, np.mean(losses)

    times, losses = np.transpose([peer(cell.inputs, cell.system) for cell in CELLS])
    steps = CONFIG.steps
    for name in "equal evaluations", "equal loss":
        output = run_in_new_process(__file__, "--child", "_our_table", steps)[2]
        ours, *history = map(float, output.split())
        print(
            f"{name}, {steps} steps: {ours:.0f} s, {times.sum() / ours:.1f}x; "
            f"mean loss {history[-1]:.3f} against {losses.mean():.3f}",
            flush=True,
        )
        steps = 1 + int(np.argmax(np.array(history) <= losses.mean()))


def _runs(count, checkpoints=""):
    def work():
        with tempfile.TemporaryDirectory() as directory:
            return nowlan.reproduce([3], ["paper"], int(count), steps=200, out=directory if checkpoints else None)

    nowlan.reproduce([3], ["paper"], 2, steps=2)
    print(measure_time(work, 2 if int(count) < 100 else 1)[0], get_peak_megabytes())


def scaling():
    """table 3's runs: one core against all, ten times the runs, and keeping finished runs"""

    def measure(*arguments):
        return [*map(float, run_in_new_process(__file__, "--child", "_runs", *arguments)[2].split())]

    cores, (usual, memory), (tenfold, more), (kept, _) = (
        os.sched_getaffinity(0),
        measure(40),
        measure(400),
        measure(40, "keep"),
    )
    os.sched_setaffinity(0, [min(cores)])
    print(f"{len(cores)} cores {measure(40)[0] / usual:.2f}x one; keeping runs {100 * (kept / usual - 1):+.1f}%")
    os.sched_setaffinity(0, cores)
    print(f"ten times the runs: {tenfold / usual:.1f}x the time, {more:.0f} MB against {memory:.0f} MB")


if __name__ == "__main__":
    run_sections({f.__name__: f for f in (grid, gradient, table, _our_table, scaling, _runs)})
