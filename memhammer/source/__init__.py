"""Read a TVM function: whose meaning it has, and which launches it takes."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from tvm import tirx

from memhammer.errors import CompileError, CompileWarning
from memhammer.frontend.grid import UNIT_AXES
from memhammer.frontend.scalars import BARRIERS, inline_scalars
from memhammer.ir.read_intrinsics import SourceReader
from memhammer.ir.stmt import Alloc, Effect, For, Function, Stmt, Store, indices_used, statements
from memhammer.source.idioms import with_guarded_tests, with_whole_logarithms
from memhammer.source.intrinsics import for_whole_waves, refuse_intrinsics
from memhammer.source.launches import Launches, split_launches
from memhammer.source.tvm_passes import lower_schedule

__all__ = ["Launches", "Reading", "read_source"]


@dataclass(frozen=True)
class Reading:
    launches: Launches
    is_tvms_own: bool  # a GPU program with TVM's meaning
    warnings: tuple[CompileWarning, ...]

    def runs_in_lockstep(self, kernel: Function) -> bool:
        """A launch that names no thread has nothing to keep in step, whatever the others do."""
        loops = (stmt for stmt in statements(kernel.body) if isinstance(stmt, For))
        return self.is_tvms_own and any(loop.thread in UNIT_AXES for loop in loops)


@functools.lru_cache(maxsize=4)  # each kernel of a function asks
def read_source(func: tirx.PrimFunc, name: str) -> Reading:
    refuse_intrinsics(func)
    reader = SourceReader()
    function = reader.function(func, name)
    if reader.is_tensorized:
        function = for_whole_waves(function)
    own = None if reader.is_tensorized else _as_tvms_own(func, function, reader)
    launches = split_launches(own or function, keep_barriers=own is not None)
    return Reading(launches, own is not None, (*reader.warnings, *_unpipelined(own)))


def _as_tvms_own(func: tirx.PrimFunc, function: Function, reader: SourceReader) -> Function | None:
    """The function with its schedule lowered, if its threads run together as on a GPU."""
    everything = list(statements(function.body))
    binds_lanes = any(isinstance(s, For) and s.thread == "threadIdx.x" for s in everything)
    barrier = next(filter(_is_barrier, everything), None)
    if not (binds_lanes or reader.crosses_threads):
        return None
    is_explicit = barrier is not None or reader.crosses_threads
    if any(isinstance(s, Alloc) and s.buffer.scope.startswith("wmma") for s in everything):
        if reader.crosses_threads or (barrier and _lanes_differ(everything)):
            cause = "wmma.* tiles belong to whole waves, but this function's threads act one by one"
            raise (barrier or everything[0]).site.error(cause, "leave the lanes to the compiler")
        return None
    scheduled = any(key.endswith("is_scheduled") and on for key, on in function.attrs.items())
    if not (is_explicit or scheduled or _is_a_threads_reduction(everything, reader)):
        return None
    virtual = (s for s in everything if isinstance(s, For) and s.thread.startswith("vthread"))
    if barrier and any(loop.extent.hi > 1 for loop in virtual):
        cause = "virtual threads run one after another, so they cannot meet at this barrier"
        raise barrier.site.error(cause, "write the vthread loop as a plain loop on each side of it")
    if reader.has_scheduled_tiles or any(stmt.site.reduces_threads for stmt in everything):
        try:
            lowered, again = lower_schedule(func, reader.has_scheduled_tiles), SourceReader()
            function, reader = again.function(lowered, function.name), again
        except CompileError:
            if is_explicit or reader.has_loose_stores:
                raise
            return None  # its blocks mean the same in order
    body = with_whole_logarithms(inline_scalars(function.body, keep_barriers=True))
    return dataclasses.replace(function, body=with_guarded_tests(body, reader.offset_views))


def _is_a_threads_reduction(everything: list[Stmt], reader: SourceReader) -> bool:
    """Blocks as a schedule leaves them mean the same in order and side by side. So where one
    reduces over threads, which in order would take them one at a time, they run together."""
    stores = [stmt for stmt in everything if isinstance(stmt, Store)]
    recurs = any(at != s.indices for s in stores for at, _ in indices_used(s, s.buffer))
    return any(s.site.reduces_threads for s in stores) and not (reader.has_loose_stores or recurs)


def _lanes_differ(everything: list[Stmt]) -> bool:
    lanes = {s.var for s in everything if isinstance(s, For) and s.thread == "threadIdx.x"}
    return any(not lanes.isdisjoint(expr.vars) for stmt in everything for expr in stmt.exprs())


def _is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Effect) and stmt.value.value in BARRIERS


def _unpipelined(own: Function | None) -> list[CompileWarning]:
    cause = "num_stages has no effect in a program whose threads run together"
    fix = "leave threadIdx.x and the barriers to the compiler"
    loops = (s for s in statements(own.body if own else ()) if isinstance(s, For))
    return [loop.site.warning(cause, fix) for loop in loops if loop.stages > 1]
