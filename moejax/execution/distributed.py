"""Sharing work and results among the processes of a `jax.distributed` job."""

import io
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
lazy from jax.experimental import multihost_utils

from moejax.execution.runtime import map_in_threads

#: A process that has been silent this long is considered lost, and the others end with an error.
HEARTBEAT_TIMEOUT_SECONDS = 30


def _detect_coordinator(processes: int | None, process: int | None) -> str:
    """Return the coordinator's address as JAX derives it from Slurm, Open MPI or a cloud's environment."""
    from jax._src.clusters import ClusterEnv  # JAX has no public way to learn the address before it binds.

    address = os.environ.get("JAX_COORDINATOR_ADDRESS")
    address = address or ClusterEnv.auto_detect_unset_distributed_params(None, processes, process, None, None, 300)[0]
    if address is None:
        raise ValueError(
            "No cluster was detected. Give the coordinator as HOST:PORT, with the process count and index."
        )
    return address


def connect(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    *,
    certificate: str | Path | None = None,
    private_key: str | Path | None = None,
    authority: str | Path | None = None,
) -> None:
    """Join a job on several hosts, before any other use of JAX. Under Slurm no argument is needed.

    The coordinator listens only at the job's own address. Without certificates it has no authentication.

    Args:
        coordinator: `HOST:PORT` of process 0.
        processes: The number of processes in the job.
        process: This process's index.
        certificate: This process's PEM certificate, for mutual TLS with the coordinator.
        private_key: The certificate's PEM key.
        authority: The PEM certificate of the authority that signed every process's.
    """
    files = {"mtls_cert_file": certificate, "mtls_key_file": private_key, "mtls_ca_file": authority}
    tls_options: dict[str, Any] = {name: str(path) for name, path in files.items() if path is not None}
    if 0 < len(tls_options) < len(files):
        raise ValueError("Mutual TLS needs all three of a certificate, its private key and the authority.")
    coordinator = coordinator or _detect_coordinator(processes, process)
    host = coordinator.rpartition(":")[0].strip("[]")
    if not host or any(entry[4][0] in ("0.0.0.0", "::") for entry in socket.getaddrinfo(host, None)):
        raise ValueError(f"The coordinator must be HOST:PORT for one host, not every interface; got {coordinator!r}.")
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        **tls_options,
    )


def is_writer() -> bool:
    """Return whether this is the one process of the job that writes files."""
    return jax.process_index() == 0


def get_local_range(count: int) -> range:
    """Return this process's consecutive part of `range(count)`."""
    index, process_count = jax.process_index(), jax.process_count()
    return range(count * index // process_count, count * (index + 1) // process_count)


def encode_arrays(arrays: Sequence[np.ndarray]) -> bytes:
    """Serialize arrays without pickle."""
    stream = io.BytesIO()
    for array in arrays:
        np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
    return stream.getvalue()


def decode_arrays(message: bytes) -> list[np.ndarray]:
    stream, arrays = io.BytesIO(message), []
    while stream.tell() < len(message):
        arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
    return arrays


def gather_records(records: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
    """Return every process's records, in process order. A record is a list of arrays."""
    if jax.process_count() == 1:
        return [list(record) for record in records]
    encoded = encode_arrays([np.frombuffer(encode_arrays(record), np.uint8) for record in records])
    message = np.frombuffer(encoded, np.uint8)
    lengths = np.ravel(multihost_utils.process_allgather(np.int32(len(message))))
    # The length is rounded up, because each length compiles its own gather.
    padded = np.pad(message, (0, (1 << int(lengths.max()).bit_length()) - len(message)))
    messages = [row[:length] for row, length in zip(multihost_utils.process_allgather(padded), lengths, strict=True)]
    return [decode_arrays(record.tobytes()) for message in messages for record in decode_arrays(message.tobytes())]


def map_across_processes(
    function: Callable[[Any], Sequence[np.ndarray]], items: Sequence[Any]
) -> list[list[np.ndarray]]:
    """Map on every core of every process. Every process must call it, and each receives all the results."""
    return gather_records(map_in_threads(function, [items[index] for index in get_local_range(len(items))]))


def broadcast_seed(seed: int) -> int:
    """Return the first process's seed, so that the processes of an unseeded job agree."""
    return int(gather_records([[np.array(seed)]])[0][0])
