import os
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile

import moejax
from moejax.cli.main import main


@pytest.fixture(scope="session")
def real_data():
    if "MOEJAX_TEST_DATA" not in os.environ:
        pytest.skip("MOEJAX_TEST_DATA does not name the directory of real data")
    return Path(os.environ["MOEJAX_TEST_DATA"])


@pytest.fixture(scope="session")
def vowels():
    return moejax.datasets.peterson_barney()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def strict():
    """Float64, with silent broadcasting between ranks made an error."""
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def compilations(monkeypatch):
    """A list that gains the name of each program that is compiled. The disk cache is off."""
    monkeypatch.setenv("MOEJAX_NO_CACHE", "1")
    names = []

    def record_event(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture
def run_command(capsys):
    """Run `moejax` in this process: the exit status, standard output and standard error."""

    def run(*arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def start_python():
    """Start a script in a process of its own."""
    children = []

    def start(script, *arguments, **environment):
        command_line = [sys.executable, "-c", script, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        children.append(subprocess.Popen(command_line, text=True, env=os.environ | environment, **pipes))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Four synthetic speakers in TIMIT's layout, whose phones are tones and noise."""
    root, rng, time = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0), np.arange(2400) / 16000
    tones = {"iy": 2200, "aa": 900, "m": 250, "s": 0, "h#": 0}
    for index, speaker in enumerate(["DR1/MAAA0", "DR2/MBBB0", "DR2/FCCC0", "DR3/MDDD0"]):
        (root / "TRAIN" / speaker).mkdir(parents=True)
        for name in ("SA1", "SX1", "SX2", "SI1"):
            phones = rng.permutation(list(tones) * 2)
            sounds = [
                0.2 * np.sin(2 * np.pi * tones[phone] * (1 + 0.03 * index) * time)
                + rng.normal(size=2400) * (0.1 if phone == "s" else 0.002)
                for phone in phones
            ]
            soundfile.write(root / "TRAIN" / speaker / f"{name}.WAV", np.concatenate(sounds), 16000, format="NIST")
            lines = [f"{2400 * i} {2400 * (i + 1)} {phone}\n" for i, phone in enumerate(phones)]
            (root / "TRAIN" / speaker / f"{name}.PHN").write_text("".join(lines))
    return root
