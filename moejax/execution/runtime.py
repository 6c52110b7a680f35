"""The machine's cores and memory, the working precision, and the thread pool."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from threadpoolctl import ThreadpoolController
lazy import scipy.linalg

from moejax.core.blocks import is_cpu_backend
from moejax.core.tree import PyTree

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def _read_cgroup_values(name: str) -> list[list[str]]:
    """Return the fields of the control file `name` in this process's cgroup and in each of its ancestors."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    own_group = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    paths = [CGROUP_ROOT / group / name for group in (own_group, *own_group.parents)]
    return [path.read_text().split() for path in paths if os.access(path, os.R_OK)]


@cache
def count_cores() -> int:
    """Return the number of cores that this process may use, within any container's CPU quota."""
    v1_quotas = zip(
        _read_cgroup_values("cpu/cpu.cfs_quota_us"), _read_cgroup_values("cpu/cpu.cfs_period_us"), strict=False
    )
    quotas = [*_read_cgroup_values("cpu.max"), *(quota + period for quota, period in v1_quotas)]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([os.process_cpu_count() or 1, *limits])


@cache
def get_host_memory() -> int:
    """Return the bytes of main memory, within any container's limit."""
    limits = [*_read_cgroup_values("memory.max"), *_read_cgroup_values("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for (limit,) in limits if limit.isdigit())])


def get_device_memory() -> int:
    """Return the bytes that one device has; on a CPU, the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or get_host_memory()


def get_worker_devices() -> list[jax.Device]:
    """Return a device for each worker thread. Threads that share one CPU device run in parallel."""
    devices = jax.local_devices()
    return devices * count_cores() if is_cpu_backend() and len(devices) == 1 else devices


@contextmanager
def use_precision(dtype: Any) -> Iterator[None]:
    """Work in `dtype` on this thread, with matrix products that keep that precision."""
    with jax.enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield


def copy_to_host(tree: PyTree) -> PyTree:
    """Return writable NumPy copies. An accelerator's transfers all start before any is awaited."""
    return jax.tree.map(np.array, tree if is_cpu_backend() else jax.device_get(tree))


class _BlasLimiter:
    """Holds BLAS at one thread while any thread is inside `limit_blas_threads`, and restores it after the last."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder_count = 0
        self.restore = ExitStack()


_blas_limiter = _BlasLimiter()


@cache
def _get_blas_controller() -> ThreadpoolController:
    _ = scipy.linalg.lapack  # JAX uses SciPy's LAPACK, which must be loaded to be found.
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep LAPACK from starting threads, which spin after each call on cores that the workers need."""
    with _blas_limiter.lock:
        if _blas_limiter.holder_count == 0:
            _blas_limiter.restore.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
        _blas_limiter.holder_count += 1
    try:
        yield
    finally:
        with _blas_limiter.lock:
            _blas_limiter.holder_count -= 1
            if _blas_limiter.holder_count == 0:
                _blas_limiter.restore.close()


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(count_cores(), jax.local_device_count()), "moejax")


def run_in_threads[T](tasks: Sequence[Callable[[], T]], on_error: Callable[[], None] = lambda: None) -> list[T]:
    """Run the tasks in parallel, in this thread's precision. `on_error` lets the others stop early."""
    dtype = np.float64 if jax.config.jax_enable_x64 else np.float32

    def run(task: Callable[[], T]) -> T:
        try:
            with use_precision(dtype):
                return task()
        except BaseException:
            on_error()
            raise

    futures = [_get_thread_pool().submit(run, task) for task in tasks[1:]]
    try:
        first_result = run(tasks[0])
        # A task that has not started runs here, so that nested calls cannot exhaust the pool.
        pairs = zip(futures, tasks[1:], strict=True)
        return [first_result, *(run(task) if future.cancel() else future.result() for future, task in pairs)]
    except BaseException:
        on_error()
        wait([future for future in futures if not future.cancel()])
        raise


def map_in_threads[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Return `list(map(function, items))`, computed on every core."""
    if len(items) == 1:
        return [function(items[0])]
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))

    def work() -> None:
        for index in pending:
            results[index] = function(items[index])

    def discard_pending() -> None:
        list(pending)

    run_in_threads([work] * max(1, min(count_cores(), len(items))), discard_pending)
    return results
