"""Keeping finished runs in a directory, so that an interrupted job resumes.

A record is stored under a hash of the solver's compiled code and of all its inputs, so it is never used for other
data, settings or code. Format 1 (`finished.sqlite`) recorded neither the data nor the solver. Its runs cannot be
verified, so they are computed again, and that file is left untouched.
"""

import hashlib
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
lazy import joblib

from moejax.execution import distributed

FILE_NAME = "checkpoint-2.sqlite"
#: Records are committed at most this often, because each commit waits for the disk.
COMMIT_INTERVAL_SECONDS = 0.5

_SCHEMA = """
CREATE TABLE IF NOT EXISTS call (fingerprint TEXT);
CREATE TABLE IF NOT EXISTS finished (job TEXT, digest BLOB, record BLOB);
CREATE INDEX IF NOT EXISTS finished_by_job ON finished (job);
"""


class CheckpointStore:
    """The finished runs in one directory. It uses SQLite's rollback journal, which works on network file systems."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection = connection
        self._path = path
        self._lock = threading.Lock()
        self._last_commit_time = 0.0

    @contextmanager
    def _access(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._connection
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot write the checkpoint {self._path}: {error}. Runs saved earlier are kept.") from error
        except sqlite3.DatabaseError as error:
            raise ValueError(
                f"The checkpoint {self._path} is damaged: {error}. Move it away to start again."
            ) from error

    def claim(self, fingerprint: str) -> bool:
        """Record that the directory belongs to the call with `fingerprint`. Return whether it was unclaimed."""
        with self._access() as connection:
            connection.executescript(_SCHEMA)
            row = connection.execute("SELECT fingerprint FROM call").fetchone()
            if row is None:
                connection.execute("INSERT INTO call VALUES (?)", (fingerprint,))
                connection.commit()
            elif row[0] != fingerprint:
                raise ValueError(
                    f"{self._path.parent} holds runs made with other data or settings; choose another directory."
                )
            return row is None

    def release(self) -> None:
        with self._access() as connection:
            connection.execute("DELETE FROM call")
            connection.commit()

    def load_runs(self, job: str) -> list[list[np.ndarray]]:
        """Return the intact records of `job` on every process."""
        with self._access() as connection:
            rows = connection.execute("SELECT digest, record FROM finished WHERE job = ?", (job,)).fetchall()
        intact = [record for digest, record in rows if hashlib.sha256(record).digest() == digest]
        return distributed.gather_records([distributed.decode_arrays(record) for record in intact])

    def save_runs(self, job: str, arrays: Sequence[np.ndarray]) -> None:
        if not distributed.is_writer():
            return
        record = distributed.encode_arrays(arrays)
        with self._access() as connection:
            connection.execute("INSERT INTO finished VALUES (?, ?, ?)", (job, hashlib.sha256(record).digest(), record))
        if time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS:
            self.commit()

    def commit(self) -> None:
        with self._access() as connection:
            connection.commit()
            self._last_commit_time = time.monotonic()


_current_store: ContextVar[CheckpointStore | None] = ContextVar("checkpoint_store", default=None)


def get_current_store() -> CheckpointStore | None:
    return _current_store.get()


@contextmanager
def resumable(folder: str | Path | None, *identity: Any) -> Iterator[None]:
    """Save the runs that finish inside this block, and reuse those already saved for the same solver and inputs.

    Args:
        folder: The directory of the checkpoint. With `None` nothing is saved.
        *identity: Any values that describe the call. A directory that was claimed with another identity is refused,
            which protects the other results in it. A call that raises an exception gives up its claim.
    """
    if folder is None:
        yield
        return
    path = Path(folder) / FILE_NAME
    if distributed.is_writer():
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        connection = sqlite3.connect(path if distributed.is_writer() else ":memory:", check_same_thread=False)
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot open the checkpoint {path}: {error}.") from error
    with closing(connection):
        store = CheckpointStore(connection, path)
        is_new_claim = store.claim(joblib.hash(identity, "sha1", coerce_mmap=True))
        token = _current_store.set(store)
        try:
            yield
        except BaseException as error:
            with suppress(OSError, ValueError):
                store.commit()
                if is_new_claim and isinstance(error, Exception):
                    store.release()
            raise
        else:
            store.commit()
        finally:
            _current_store.reset(token)
