"""Settings for the tests and the doctests."""

import os

import hypothesis
import jax
import pytest

from moejax.execution import compilation

hypothesis.settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as fully as moejax does for its users")
    parser.addoption("--accelerator-plan", action="store_true", help="plan and pack as for an accelerator, on the CPU")


def pytest_configure(config):
    # Several processes share a GPU here, and by default the first would take most of its memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if config.getoption("--accelerator-plan"):
        jax.default_backend = lambda: "simulated"
    # Most of the tests' time is compilation.
    if not config.getoption("--optimized"):
        jax.config.update("jax_disable_most_optimizations", True)
        compilation.CPU_OPTIONS |= compilation.FAST_COMPILE_OPTIONS


def pytest_runtest_logreport(report):
    """Append each failure to MOEJAX_FAILURE_LOG at once, so that a run that is cut off still names it."""
    if report.failed and "MOEJAX_FAILURE_LOG" in os.environ and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["MOEJAX_FAILURE_LOG"], "a") as log:
            log.write(f"FAILED {report.nodeid}\n{report.longreprtext}\n\n")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests must not touch the user's own cache. Parallel workers share one."""
    directory = tmp_path_factory.getbasetemp()
    os.environ["MOEJAX_CACHE"] = str((directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory) / "cache")
