"""Compilation, its caches, quotas and thread limits."""

import jax
import numpy as np
import pytest
import threadpoolctl

import moejax
from moejax.core.numerics import sigmoid
from moejax.execution import compilation, runtime


def test_xla_knows_our_options_and_an_unknown_one_costs_no_other(monkeypatch):
    options = compilation.CPU_OPTIONS | compilation.FAST_COMPILE_OPTIONS
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setitem(compilation.CPU_OPTIONS, "xla_cpu_withdrawn", True)
    assert compilation.get_compiler_options(fast_compile=True) == options


def test_the_number_of_executables_in_memory_is_bounded(monkeypatch, compilations):
    monkeypatch.setattr(compilation, "MAX_EXECUTABLES", 3)
    monkeypatch.setattr(compilation, "_entries", type(compilation._entries)())
    for size in (1, 2, 3, 4, 4, 1):
        compilation.compile_function(sigmoid)(np.zeros(size, np.float32))
    assert len(compilation._entries) == 3 and sum("sigmoid" in name for name in compilations) == 5


def test_the_disk_cache_is_private_and_survives_damage(monkeypatch, compilations, tmp_path):
    def count_compilations():
        monkeypatch.setattr(compilation, "_entries", type(compilation._entries)())
        jax.clear_caches()
        compilations.clear()
        assert compilation.compile_function(sigmoid)(np.zeros(1, np.float32)) == 0.5
        return sum("sigmoid" in name for name in compilations)

    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path))
    assert count_compilations() == 1 and not list(tmp_path.iterdir())
    monkeypatch.delenv("MOEJAX_NO_CACHE")
    assert [count_compilations(), count_compilations()] == [1, 0]
    (path,) = (tmp_path / "executables").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert [count_compilations(), count_compilations()] == [1, 0]
    assert path.parent.stat().st_mode & 0o777 == 0o700


def test_a_containers_quotas_limit_cores_and_memory(monkeypatch, tmp_path):
    (tmp_path / "job").mkdir()
    for name, text in {"membership": "0::/job", "job/cpu.max": "50000 100000", "memory.max": "123456789"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(runtime, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(runtime, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (runtime.count_cores.__wrapped__(), runtime.get_host_memory.__wrapped__()) == (1, 123456789)


def test_overlapping_fits_restore_the_blas_threads():
    def get_thread_counts():
        return {pool["num_threads"] for pool in runtime._get_blas_controller().select(user_api="blas").info()}

    get_thread_counts()
    with threadpoolctl.threadpool_limits(2, "blas"):
        first, second = runtime.limit_blas_threads(), runtime.limit_blas_threads()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}


def test_connect_binds_only_the_jobs_address(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: calls.append(options))
    moejax.connect("127.0.0.1:1234", 2, 0, certificate="c", private_key="k", authority="a")
    assert (calls[0]["coordinator_bind_address"], calls[0]["mtls_ca_file"]) == ("127.0.0.1:1234", "a")
    with pytest.raises(ValueError, match="every interface"):
        moejax.connect(":1234", 2, 0)
    with pytest.raises(ValueError, match="all three"):
        moejax.connect("127.0.0.1:1234", 2, 0, certificate="c")
