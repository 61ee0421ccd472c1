"""One thread compiles at a time, and a forked child never inherits a compile in progress."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

# A fork waits this many seconds for a compile to end, since TVM, LLVM and Python's imports have
# locks of their own. It cannot wait for good: the compiling thread may be waiting for the fork.
_FORK_PATIENCE = 5.0
_lock = threading.RLock()
_forking = threading.local()


@contextlib.contextmanager
def compiler_lock() -> Iterator[None]:
    with _lock:
        yield


def _before_fork() -> None:
    _forking.holds_lock = _lock.acquire(timeout=_FORK_PATIENCE)


def _in_parent() -> None:
    if _forking.holds_lock:
        _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
