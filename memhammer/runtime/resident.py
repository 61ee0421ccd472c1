"""Launch a kernel whose workgroups stay resident, and take their tasks from a counter.

The counters lie in the kernel's module, and each launch leaves its own at zero again. Launches that
may run at the same time need different ones: so each stream has one, and so has each launch that is
captured in a graph. Without a counter, the whole grid is launched, with one task for each.
"""

from __future__ import annotations

import ctypes
import functools
import itertools

from memhammer.runtime import drivers

COUNTERS = 8192  # as in backend/nvptx.py
NONE = -1
_PER_THREAD_STREAM = 2  # one handle for a stream of each thread


class Counters:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._of_stream = {_PER_THREAD_STREAM: NONE}

    def unused(self) -> int:
        number = next(self._numbers)
        return number if number < COUNTERS else NONE

    def of_stream(self, stream: int) -> int:
        if stream not in self._of_stream:
            self._of_stream[stream] = self.unused()
        return self._of_stream[stream]


@functools.cache
def counters_of(function: int | None) -> Counters:
    """By the loaded function's handle."""
    return Counters()


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    drivers.driver().call("StreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status.value)
