"""Executables on disk, so that a new process neither traces nor compiles what this machine has compiled before.

Whoever can write to the directory can run code as the user, so it is used only while it is private. A cache that is
damaged or unwritable costs only time.
"""

import hashlib
import os
import pickle
import platform
import tempfile
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jaxlib import lapack

MAX_CACHE_BYTES = 256 << 20
#: Setting this environment variable to any non-empty value turns the cache off.
DISABLE_VARIABLE = "MOEJAX_NO_CACHE"
_DIGEST_SIZE = hashlib.sha256().digest_size


class _UncacheableError(Exception):
    """The program depends on code outside moejax, or on several devices, so it has no stable name."""


def get_cache_root() -> Path:
    return Path(os.environ.get("MOEJAX_CACHE") or platformdirs.user_cache_path("moejax"))


def _create_private_directory(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if os.name == "posix" and status.st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user.")
    if status.st_mode & 0o077:
        path.chmod(0o700)
    return path


@cache
def _hash_environment() -> bytes:
    """Hash moejax's source, the libraries' versions and the machine."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    device = jax.local_devices()[0]
    processor = platform.node(), platform.machine(), np.show_config("dicts")["SIMD Extensions"]
    versions = platform.python_version(), jax.__version__, jaxlib.__version__, device.client.platform_version
    digest.update(repr((versions, processor, device.device_kind, os.environ.get("XLA_FLAGS"))).encode())
    return digest.digest()


def _describe(value: Any) -> Any:
    """Return nested tuples whose `repr` identifies `value` in any process."""
    match value:
        case None | bool() | int() | float() | str() | np.dtype() | np.generic():
            return value
        case tuple() | list():
            return tuple(map(_describe, value))
        case dict():
            return _describe(sorted(value.items()))
        case jax.tree_util.PyTreeDef():
            return _describe((value.node_data(), value.children()))
        case jax.sharding.Sharding() if value.device_set == {jax.local_devices()[0]}:
            return "device"
        case type() | types.FunctionType():
            if value.__module__.partition(".")[0] in ("moejax", "builtins") and "<" not in value.__qualname__:
                return value.__module__, value.__qualname__
        case _ if is_dataclass(value):
            return _describe((type(value), [getattr(value, each.name) for each in fields(value)]))
    raise _UncacheableError


def _get_path(description: tuple) -> Path | None:
    if os.environ.get(DISABLE_VARIABLE) or jax.device_count() > 1:
        return None
    try:
        settings = sorted((name, repr(value)) for name, value in jax.config.values.items() if "cache" not in name)
        name = hashlib.sha256(_hash_environment() + repr((_describe(description), settings)).encode()).hexdigest()
        return _create_private_directory(get_cache_root() / "executables") / name
    except _UncacheableError, OSError:
        return None


def _read_executable(path: Path) -> tuple[Any, Any] | None:
    try:
        contents = path.read_bytes()
        if hashlib.sha256(contents[_DIGEST_SIZE:]).digest() != contents[:_DIGEST_SIZE]:
            return None
        if b"lapack_" in contents:
            # Lowering a factorization makes jaxlib load LAPACK, which a deserialized executable would otherwise lack.
            lapack.prepare_lapack_call("potrf_ffi", np.dtype(np.float32))
        serialized, output_structure = pickle.loads(contents[_DIGEST_SIZE:])
        executable = serialize_executable.deserialize_and_load(*serialized)
    except OSError, pickle.UnpicklingError, jax.errors.JaxRuntimeError:
        return None
    with suppress(OSError):
        path.touch()
    return executable, output_structure


def _write_executable(path: Path, executable: Any, output_structure: Any) -> None:
    contents = pickle.dumps((serialize_executable.serialize(executable), output_structure))
    with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
        file.write(hashlib.sha256(contents).digest() + contents)
        file.close()
        os.replace(file.name, path)
    total_bytes = 0
    for entry in sorted(os.scandir(path.parent), key=lambda entry: -entry.stat().st_mtime):
        total_bytes += entry.stat().st_size
        if total_bytes > MAX_CACHE_BYTES:
            os.unlink(entry)


def load_or_compile(description: tuple, compile_program: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """Return the executable and output structure stored for `description`, or compile and store them."""
    path = _get_path(description)
    if path is not None and (stored := _read_executable(path)) is not None:
        return stored
    compiled = compile_program()
    if path is not None:
        with suppress(OSError, ValueError, jax.errors.JaxRuntimeError):
            _write_executable(path, *compiled)
    return compiled


def cache_compilations(folder: str | Path | None = None, max_bytes: int = 256 << 20) -> Path:
    """Turn on JAX's own persistent cache, which also covers Flax modules, Optax optimizers and your own `jit`.

    moejax keeps its built-in programs on disk without this. The call changes JAX's global settings, so make it before
    the first fit.

    Args:
        folder: Where to create the private directory `compiled`; by default `MOEJAX_CACHE` or the user's cache.
        max_bytes: The size beyond which the oldest programs are deleted.

    Returns:
        The directory.
    """
    path = _create_private_directory(Path(folder or get_cache_root()) / "compiled")
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_compilation_cache_max_size", max_bytes)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return path
