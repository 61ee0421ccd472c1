"""Run the per-thread TensorIR that the back end receives, lane by lane, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from memhammer.arch import Arch
from memhammer.ir import intrinsics
from memhammer.ir.expr import Buffer
from memhammer.ir.lowered import Frame, memory_written
from memhammer.ir.probes import probes_of
from memhammer.ir.stmt import Function
from memhammer.sim.handovers import resident_groups, run_cohorts
from memhammer.sim.machine import Machine
from memhammer.sim.memory import GlobalBuffer, SharedMemory
from memhammer.sim.probes import ProbeLog
from memhammer.sim.threads import Threads

__all__ = ["run"]

_THREADS_AT_ONCE = 1 << 13
_LDS_AT_ONCE = 1 << 22  # bytes


def run(function: Function, arch: Arch, grid: Sequence[int], args: Sequence[Any]) -> int:
    """Launch on flat arrays and NumPy scalars. Returns the LDS cycles lost to bank conflicts."""
    frame = Frame.of(function)
    written = memory_written(frame.body)
    memory, scalars = {}, {}
    for param, arg in zip(function.params, args, strict=True):
        if isinstance(param, Buffer):
            memory[param] = GlobalBuffer(arg, param in written)
        else:
            scalars[param] = np.array([arg])
    if frame.is_resident:
        grid = resident_groups(grid[0]), 1, 1
    step = max(min(_THREADS_AT_ONCE // frame.threads, _LDS_AT_ONCE // max(frame.lds_bytes, 1)), 1)
    groups, conflicts = range(math.prod(grid)), 0
    hands_over = frame.cohorts or frame.calls(intrinsics.MBARRIER_INIT)
    log = ProbeLog(probes_of(function))
    try:
        for first in groups[::step]:
            batch = groups[first : first + step]
            threads = Threads(function.name, grid, frame.block, arch.wave, batch)
            if hands_over:
                conflicts += run_cohorts(frame, arch, threads, memory, scalars, log)
            else:
                shared = SharedMemory(frame.shared, frame.lds_bytes, threads, arch)
                conflicts += Machine(frame, arch, shared, memory, scalars, log).run()
    finally:  # what was printed before a fault is what explains it
        log.print_lines()
    return conflicts
