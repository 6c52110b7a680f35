"""Compiling functions with moejax's options, and keeping a bounded number of executables in memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.core.tree import PyTree
from moejax.execution import executable_cache, runtime

# Wide vectors, and the matrix library for products only: its fused reductions are slow, and at times wrong.
CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# This saves about a fifth of the compile time, and gives slower code.
FAST_COMPILE_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
# Autotuning takes most of the compile time. It and atomic scatter sums let rounding differ from one call to the next.
GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_exclude_nondeterministic_ops": True,
}
#: Each executable holds dozens of memory maps, and the operating system limits those.
MAX_EXECUTABLES = 64


class CompileKey(NamedTuple):
    """Everything that distinguishes one executable from another within a process."""

    function: Callable[..., PyTree]
    static_arguments: tuple
    structure: Any
    shapes: tuple
    fast_compile: bool
    is_x64: bool


@dataclass
class _CacheEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    executable: Any = None
    output_structure: Any = None


_entries: OrderedDict[CompileKey, _CacheEntry] = OrderedDict()
_entries_lock = threading.Lock()


@cache
def _is_option_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: (), compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA renames its options between releases.
        return False
    return True


def _get_requested_options(fast_compile: bool) -> dict[str, Any]:
    if jax.default_backend() == "cpu":
        return CPU_OPTIONS | FAST_COMPILE_OPTIONS if fast_compile else CPU_OPTIONS
    return GPU_OPTIONS if jax.default_backend() == "gpu" else {}


def get_compiler_options(fast_compile: bool = False) -> dict[str, Any]:
    """Return those of moejax's options for this backend that the installed XLA knows."""
    return {
        name: value for name, value in _get_requested_options(fast_compile).items() if _is_option_known(name, value)
    }


def _compile(key: CompileKey, leaves: list) -> tuple[Any, Any]:
    """Compile a function from flat arguments to flat outputs. Return it and the structure of the outputs."""
    output_structures = []

    def call_flat(*leaves: jax.Array) -> list:
        outputs, structure = jax.tree.flatten(key.function(*key.static_arguments, *key.structure.unflatten(leaves)))
        output_structures.append(structure)
        return outputs

    call_flat.__name__ = key.function.__name__
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(call_flat, compiler_options=get_compiler_options(key.fast_compile)).lower(*leaves)
    return lowered.compile(), output_structures[0]


def _call_compiled(
    function: Callable[..., PyTree], static_arguments: tuple, fast_compile: bool, *arguments: PyTree
) -> PyTree:
    leaves, structure = jax.tree.flatten(arguments)
    shapes = []
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, np.ndarray | jax.Array):
            leaves[index] = leaf = np.asarray(leaf)
        shapes.append((leaf.shape, leaf.dtype, None if isinstance(leaf, np.ndarray) else leaf.sharding))
    key = CompileKey(function, static_arguments, structure, tuple(shapes), fast_compile, jax.config.jax_enable_x64)
    with _entries_lock:
        entry = _entries.setdefault(key, _CacheEntry())
        _entries.move_to_end(key)
        if len(_entries) > MAX_EXECUTABLES:
            _entries.popitem(last=False)
    with entry.lock:
        if entry.executable is None:
            description = (*key, _get_requested_options(fast_compile))
            entry.executable, entry.output_structure = executable_cache.load_or_compile(
                description, partial(_compile, key, leaves)
            )
    return entry.output_structure.unflatten(entry.executable(*leaves))


def compile_function(function: Callable[..., PyTree], *static_arguments: Any, fast_compile: bool = False) -> Callable:
    """Return the equivalent of `jit(partial(function, *static_arguments))`, sharing executables among equal calls.

    `fast_compile` is for a program that runs for less time than it takes to compile.
    """
    return partial(_call_compiled, function, static_arguments, fast_compile)


@contextmanager
def precompile_programs(jobs: Sequence[Callable[[], Any]]) -> Iterator[None]:
    """During this block, run brief versions of later `jobs` on other cores, so that their programs are compiled.

    Compiling occupies only one core. The processes of a distributed job must act alike, so they do not precompile.
    """
    pool = ThreadPoolExecutor(min(max(runtime.count_cores() - 1, 1), 4), "moejax-precompile")
    try:
        for job in jobs if runtime.count_cores() > 1 and jax.process_count() == 1 else ():
            pool.submit(job)
        yield
    finally:
        pool.shutdown(cancel_futures=True)
