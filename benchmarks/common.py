"""Timing, peak memory and data that the benchmarks share."""

import os
import subprocess
import sys
import time
import warnings

# A forced OpenBLAS kernel would slow the peers. This must happen before NumPy is imported.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)
# Otherwise JAX takes most of a GPU's memory, and leaves too little for peers and child processes.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A cold timing must not find the executables of an earlier run.
os.environ.setdefault("MOEJAX_NO_CACHE", "1")
warnings.simplefilter("ignore")

import numpy as np  # noqa: E402


def measure_time(work, repeats=3):
    """The least wall time of `work()`, and its last result. The pause lets other libraries' threads sleep."""
    best = np.inf
    time.sleep(0.3)
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - started)
    return best, result


# On Linux a child's peak memory is at least its parent's, so a small intermediate process starts and measures it.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print("\\n", time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def run_in_new_process(*arguments, **environment):
    """Run Python with these arguments: wall seconds, peak memory in MB, and its standard output."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    output = subprocess.check_output(command, text=True, env=os.environ | environment)
    stdout, _, measurements = output.rstrip().rpartition("\n")
    return *map(float, measurements.split()), stdout.strip()


def get_peak_megabytes():
    """This process's own peak resident memory."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def create_clusters(rows, columns, components, dtype=np.float32, seed=0):
    """Overlapping clusters with random covariances."""
    rng = np.random.default_rng(seed)
    x, labels = np.empty((rows, columns), dtype), rng.integers(components, size=rows)
    for k in range(components):
        mixing = np.eye(columns) + rng.normal(size=(columns, columns)) * 0.5 / columns**0.5
        center = rng.normal(size=columns) * 6 / columns**0.5
        x[labels == k] = center + rng.normal(size=((labels == k).sum(), columns)) @ mixing
    return x


def get_start(x, k, covariance_type):
    """Equal weights, the first rows as means, and identity covariances."""
    unit = np.eye(x.shape[1]) if covariance_type == "full" else np.ones(x.shape[1])
    return np.full(k, 1 / k, x.dtype), x[:k].copy(), np.array([unit] * k, x.dtype)


def run_sections(sections):
    """Run the sections named on the command line, or all of them."""
    if sys.argv[1:2] == ["--child"]:
        return sections[sys.argv[2]](*sys.argv[3:])
    for name in sys.argv[1:] or [name for name in sections if not name.startswith("_")]:
        print(f"\n## {name}: {sections[name].__doc__}", flush=True)
        sections[name]()
