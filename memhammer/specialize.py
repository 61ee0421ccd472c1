"""Programs that are written and compiled on first use, once for each configuration and chip."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from memhammer.runtime import gpu, tensors
from memhammer.runtime.program import EXECUTOR, ON_THE_CPU, Program


def current_arch(tensor: Any, name: str = "tensor") -> str:
    """The architecture that would run a kernel on this tensor: its GPU's, or the simulated one."""
    if executor := EXECUTOR.get():
        return executor.arch
    device = tensors.describe(tensor, name)[0].device
    if device == tensors.CPU:
        raise ValueError(f"'{name}' {ON_THE_CPU}")
    return gpu.arch_of(device)


def jit(write: Callable[..., Any]) -> Callable[..., Program]:
    """Turn `write(arch, *config) -> PrimFunc` into a cached `(arch, *config) -> Program`.

    The configuration must be hashable. Import TVM inside `write`, so that cached calls don't.
    """
    programs: dict[Hashable, Program] = {}
    lock = threading.Lock()

    @functools.wraps(write)
    def specialize(arch: str, *config: Hashable) -> Program:
        key = (arch, *config)
        if key not in programs:
            from memhammer.compiler import start_build

            with lock:
                if key not in programs:
                    programs[key] = Program(start_build(write(arch, *config), arch))
        return programs[key]

    return specialize
