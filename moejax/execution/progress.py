"""Where long work reports its progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: `callback(label, completed, total)`. It may be called from any thread.
type ProgressCallback = Callable[[str, float, int], None]

_callback: ContextVar[ProgressCallback] = ContextVar("callback", default=lambda label, completed, total: None)


def get_progress_callback() -> ProgressCallback:
    return _callback.get()


@contextmanager
def report_progress(callback: ProgressCallback) -> Iterator[None]:
    """Send the progress of the work inside this block to `callback(label, completed, total)`."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)
