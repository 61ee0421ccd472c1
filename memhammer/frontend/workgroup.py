"""Choose the threads of a workgroup whose program names no wave."""

from __future__ import annotations

from memhammer.frontend.kernel import Kernel, Nest
from memhammer.ir.stmt import Body, statements

_USUAL_POINTS, _MOST_POINTS = 16, 32  # for each thread: a few vectors in flight, and no spills
_USUAL_THREADS, _MOST_THREADS = 256, 1024


def choose_threads(body: Body, kernel: Kernel) -> int:
    """A power of two, which may be less than a wave. 0 if the kernel is not wide."""
    nests = [stmt for stmt in statements(body) if isinstance(stmt, Nest)]
    if not kernel.is_wide:
        return 0
    points = max((nest.points for nest in nests), default=1)
    held = max((nest.footprint for nest in nests if nest.tiles()), default=1)
    threads = min(1 << max((points * 3 // 2 // _USUAL_POINTS).bit_length() - 1, 0), _USUAL_THREADS)
    while held > threads * _MOST_POINTS and threads < _MOST_THREADS:
        threads *= 2
    return threads
