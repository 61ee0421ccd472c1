"""`compile` and `jit`: programs that are known by their text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

from memhammer._lock import compiler_lock
from memhammer.definition import keys
from memhammer.definition.images import CachedImage, start_build
from memhammer.runtime.program import DRY_RUN, EXECUTOR, NO_PROGRAM, Program
from memhammer.runtime.sequence import ProgramSequence
from memhammer.runtime.tensors import is_compiling, outside_graph


def _program(source: Any, arch: Any) -> Program:
    build = start_build(source, arch)
    parts = build.launched()
    images = [
        CachedImage(build.arch, functools.partial(parts.__getitem__, i)) for i in range(len(parts))
    ]
    if parts == [build]:
        return Program(images[0])
    # It is called as a program is.
    return cast(Program, ProgramSequence(build.source_name, build.host, images))


def compile(func: Any, arch: Any) -> Program:
    """Compile a PrimFunc, an IRModule of one function, or a Schedule."""
    program = _program(func, arch)
    _ = program.assembly  # so that errors and warnings show here, and not at the first launch
    return program


def jit(write: Callable[..., Any]) -> Callable[..., Program]:
    """Turn `write(arch, *config) -> PrimFunc` into a cached `(arch, *config) -> Program`.

    The configuration must be hashable. `write` runs at most once for each in a process, and the
    binary is kept in the disk cache.
    """
    programs: dict[Hashable, Program] = {}

    @functools.wraps(write)
    def specialize(arch: Any, *config: Hashable) -> Program:
        if is_compiling():
            return cast(Program, outside_graph(specialize)(arch, *config))
        if EXECUTOR.get() is DRY_RUN:
            return NO_PROGRAM
        key = arch, keys.exact(config)
        if key not in programs:
            with compiler_lock():  # one thread writes, and the others then find its result
                if key not in programs:
                    programs[key] = _program(write(arch, *config), arch)
        return programs[key]

    return specialize
