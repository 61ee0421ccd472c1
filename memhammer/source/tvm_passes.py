"""TVM's own passes say what a schedule means on a GPU: who reduces, and where each tile lives.

We stop before those that pick instructions, place barriers or flatten buffers.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from memhammer.errors import CompileError
from memhammer.ir.read import REDUCTION_AXIS
from memhammer.ir.read_intrinsics import variables_in


def lower_schedule(func: tirx.PrimFunc, places_tiles: bool) -> tirx.PrimFunc:
    steps = s_tir.transform
    guard = tirx.transform.Apply(functools.partial(_with_guarded_results, func))
    lowered = _run(func, steps.LowerCrossThreadReduction(), guard, steps.LowerInitBlock())
    if not places_tiles:
        return lowered
    try:
        return _run(
            lowered,
            steps.PlanAndUpdateBufferAllocationLocation(),
            steps.ConvertBlocksToOpaque(),
            *([steps.LiftThreadBinding()] if _axes_agree(func) else []),
            steps.CompactBufferAllocation(),
        )
    except CompileError:  # as for a loop bound that is a variable; tiles as declared are right too
        return lowered


def _run(func: tirx.PrimFunc, *passes: Any) -> tirx.PrimFunc:
    module = tvm.IRModule({"main": func})
    for lower in passes:
        try:
            module = lower(module)
        except (RuntimeError, ValueError) as error:
            cause = (
                f"TVM's {lower.info.name} refuses the schedule: {str(error).strip().rstrip('.')}"
            )
            raise CompileError(cause, "change it so that TVM's own pipeline builds it") from error
    return module["main"]


def _with_guarded_results(original: tirx.PrimFunc, lowered: tirx.PrimFunc) -> tirx.PrimFunc:
    """LowerCrossThreadReduction stores each result whatever the block's predicate says of other
    thread axes. So 130 rows in workgroups of 8 would become 136, past the buffer's end."""
    guards: dict[tuple[str, Any], list[Any]] = {}

    def note(realize: Any) -> None:
        block, bound = realize.block, zip(realize.block.iter_vars, realize.iter_values, strict=True)
        reduced = {
            x for a, value in bound if a.iter_type == REDUCTION_AXIS for x in variables_in(value)
        }
        if reduced and block.writes:
            tests = (
                t for t in _conjuncts(realize.predicate) if reduced.isdisjoint(variables_in(t))
            )
            guards[f"{block.name_hint}_write_back", block.writes[0].source] = list(tests)

    def guarded(realize: Any) -> Any:
        block = realize.block
        tests = guards.get((block.name_hint, block.writes[0].source)) if block.writes else None
        if not tests:
            return realize
        return s_tir.SBlockRealize(realize.iter_values, tirx.all(realize.predicate, *tests), block)

    tvm_ffi.structural_walk(original.body, (s_tir.SBlockRealize, note))
    return lowered.with_body(tvm_ffi.structural_map(lowered.body, (s_tir.SBlockRealize, guarded)))


def _conjuncts(test: Any) -> Iterator[Any]:
    if isinstance(test, tirx.And):
        yield from (*_conjuncts(test.a), *_conjuncts(test.b))
    else:
        yield test


def _axes_agree(func: tirx.PrimFunc) -> bool:
    """Whether each launch gives an axis one extent. Lifting would keep just one of them."""
    agree = True

    def check_launch(outermost: Any) -> Any:
        nonlocal agree
        if outermost.thread_binding is None:
            return None
        loops: list[Any] = []
        tvm_ffi.structural_walk(outermost, (tirx.For, loops.append), order="pre")
        extents: dict[str, set[str]] = {}
        for loop in (loop for loop in loops if loop.thread_binding is not None):
            size = getattr(loop.extent, "value", loop.extent)
            extents.setdefault(loop.thread_binding.thread_tag, set()).add(str(size))
        agree &= all(len(sizes) == 1 for sizes in extents.values())
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(func.body, (tirx.For, check_launch), order="pre")
    return agree
