"""Several devices, several hosts, interruption, and start-up. Each test runs real processes."""

import json
import socket
import time
from functools import partial

import jax
import numpy as np
import pytest

import moejax
from moejax.core.blocks import Blocks
from moejax.execution import checkpoint, slots, solving
from moejax.execution.distributed import HEARTBEAT_TIMEOUT_SECONDS

FITS = """
import json, sys, numpy as np, moejax
if len(sys.argv) > 1:
    moejax.connect(sys.argv[1], 2, int(sys.argv[2]))
from moejax.execution import compilation, packing, planning, solving
compilation.CPU_OPTIONS |= compilation.FAST_COMPILE_OPTIONS
planning.MIN_DIVIDED_PASS_BYTES = 1 << 20
strategies, loaded, create, load = [], [], solving.create_workers, packing.PackedData.load_blocks
solving.create_workers = lambda data, plan, fast: strategies.append(plan.strategy) or create(data, plan, fast)
def record_load(data, start, stop, capacity):
    loaded.append(max(stop - start, 0) / data.n_blocks)
    return load(data, start, stop, capacity)
packing.PackedData.load_blocks = record_load
rng = np.random.default_rng(0)
label = np.arange(30_001) % 3
x = rng.normal(size=(len(label), 2)) + 3 * np.eye(3)[label, :2]
results = {"em": moejax.GaussianMixture(3, random_state=0).fit(x).means_}
loaded_fraction = sum(loaded)
results["runs"] = [m.means_ for m in moejax.GaussianMixture(3, random_state=0).fit_many(np.split(x[1:1401], 7))]
results["gradient"] = moejax.MixtureOfExpertsClassifier(n_init=1, max_iter=12, random_state=0).fit(x, label).loss_curve_
network = moejax.GaussianNetworkClassifier(readout="least_squares", calibrate=False, random_state=0).fit(x, label)
results["readout"] = network.predict_proba(x[:9])
regressor = moejax.MixtureOfExpertsRegressor(n_init=1, max_iter=8, random_state=0).fit(x[:, :1], x[:, 1])
results["regression"] = regressor.loss_curve_
results["normalized"] = moejax.SpeakerNormaliser(group_column=2).fit(np.c_[x, label]).transform(np.c_[x, label][:9])
mixture = moejax.GaussianMixture(2).fit(x[:99])
if sys.argv[2:] != ["1"]:  # One process alone predicts and samples, without waiting for the other.
    mixture.sample(3), mixture.predict(x), network.predict(x), regressor.set_params(random_state=None).sample(x[:, :1])
print(json.dumps([{name: np.ravel(value).tolist() for name, value in results.items()}, strategies, loaded_fraction]))
"""
CPU = {"JAX_PLATFORMS": "cpu"}


def wait_for_output(child, seconds=240):
    stdout, error = child.communicate(timeout=seconds)
    assert child.returncode == 0, error
    return stdout.splitlines()[-1]


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_three_devices_and_two_hosts_agree_with_one_device(start_python):
    address = find_free_address()
    alone, devices = (
        json.loads(wait_for_output(start_python(FITS, JAX_NUM_CPU_DEVICES=count, **CPU))) for count in "13"
    )
    hosts = [
        json.loads(wait_for_output(child)) for child in [start_python(FITS, address, index, **CPU) for index in (0, 1)]
    ]
    for results, strategies, _ in (devices, *hosts):
        assert strategies[:3] == ["devices", "runs", "devices"]
        for name, values in alone[0].items():
            np.testing.assert_allclose(results[name], values, 1e-6, 1e-8, err_msg=name)
    assert [loaded_fraction for *_, loaded_fraction in hosts] == pytest.approx([0.5, 0.5], abs=0.05)


COMMAND = "import sys; from moejax.cli.main import main; sys.exit(main(sys.argv[1:]))"
TABLE = ["reproduce", "nowlan", "--table", "3", "--recipe", "paper", "--steps", "200"]


def wait_for_runs(directory, child):
    """Wait until the checkpoint holds a few finished runs."""
    path, deadline = directory / checkpoint.FILE_NAME, time.monotonic() + 200
    while not (path.exists() and path.stat().st_size > 40_000):
        assert child.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_a_killed_command_resumes_to_the_uninterrupted_result(start_python, tmp_path):
    whole, killed = ([*TABLE, "--runs", 24, "--out", tmp_path / name] for name in ("whole", "killed"))
    wait_for_output(start_python(COMMAND, *whole))
    child = start_python(COMMAND, *killed)
    wait_for_runs(tmp_path / "killed", child)
    child.kill()
    child.wait()
    assert not (tmp_path / "killed/runs.csv").exists()
    wait_for_output(start_python(COMMAND, *killed))
    assert (tmp_path / "killed/runs.csv").read_text() == (tmp_path / "whole/runs.csv").read_text()


@pytest.mark.slow
def test_one_host_writes_and_a_lost_host_ends_the_job(start_python, tmp_path):
    def start(runs, name):
        job = ["--coordinator", find_free_address(), "--processes", 2, "--process"]
        return [
            start_python(COMMAND, *job, i, *TABLE, "--runs", runs, "--out", tmp_path / f"{name}{i}", **CPU)
            for i in (0, 1)
        ]

    stdout = [child.communicate(timeout=240)[0] for child in start(5, "short")]
    assert ["Table 3" in text for text in stdout] == [True, False]
    assert [file.parent.name for file in tmp_path.glob("*/runs.csv")] == ["short0"] and not (
        tmp_path / "short1"
    ).exists()
    survivor, lost = start(5000, "long")
    wait_for_runs(tmp_path / "long0", survivor)
    lost.kill()
    survivor.communicate(timeout=2 * HEARTBEAT_TIMEOUT_SECONDS)
    assert survivor.returncode != 0


def test_help_imports_no_jax_and_the_library_changes_no_setting(start_python):
    script = """
import sys, moejax
from moejax.cli.main import main
assert main(["--help"]) == main(["fit", "--help"]) == 0 and "jax" not in sys.modules
import jax
before = dict(jax.config.values)
moejax.GaussianMixture(2).fit(moejax.datasets.peterson_barney()[["f1", "f2"]])
print({name: value for name, value in jax.config.values.items() if before.get(name, value) != value})
"""
    assert wait_for_output(start_python(script)) == "{}"


@pytest.mark.slow
def test_a_second_command_compiles_nothing(start_python, tmp_path):
    script = f"""
import jax, sys
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, seconds, **details: events.append((name, details)))
from moejax.cli.main import main
main({[*TABLE, "--runs", "2"]})
print(sum(name.endswith("backend_compile_duration") for name, _ in events))
"""
    assert [int(wait_for_output(start_python(script, MOEJAX_CACHE=str(tmp_path)))) > 0 for _ in range(2)] == [
        True,
        False,
    ]
    assert (tmp_path / "executables").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_every_solver_lowers_for_cuda_and_tpu_at_full_precision(monkeypatch, vowels):
    programs, create_workers = {}, solving.create_workers

    def create_exporting_worker(data, plan, fast_compile):
        def export_and_run(inputs, states, *limits):
            if (name := type(inputs.solver).__name__) not in programs:
                program = jax.export.export(jax.jit(partial(slots.advance_slots, None)), platforms=["cuda", "tpu"])
                two_slots = jax.tree.map(
                    lambda leaf: leaf[[0, 0]], (inputs._replace(spans=inputs.spans.reshape(-1, 2)), states)
                )
                programs[name] = program(*two_slots, *limits, Blocks(data.load_blocks(0, 1, 4), 0, 1, 2)).mlir_module()
            return worker(inputs, states, *limits)

        worker = create_workers(data, plan, fast_compile)[0]
        return [export_and_run]

    monkeypatch.setattr(solving, "create_workers", create_exporting_worker)
    X, y = vowels[["f0", "f1", "f2", "f3"]].astype("float32"), vowels.vowel
    moejax.GaussianMixture(3).fit(np.tile(X, (20, 1)))
    moejax.GaussianNetworkClassifier().fit(X, y).adapt(X[:9]).adapt(X[:9], y[:9], method="backprop")
    moejax.MixtureOfExpertsClassifier(max_iter=2).fit(X, y)
    moejax.MixtureOfExpertsClassifier(max_iter=2, solver="cg").fit(X, y)
    gaussian_program = programs.pop("EM")
    moejax.MixtureOfExpertsRegressor().fit(X[["f1"]], X.f2)
    assert set(programs) == {"EM", "BlockSum", "AdaptationEM", "OptaxSolver", "LBFGS", "ConjugateGradient"}
    for text in (gaussian_program, *programs.values()):
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)
        assert "_callback" not in text and "lapack" not in text
