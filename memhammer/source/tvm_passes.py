"""TVM's own passes say what a schedule means on a GPU: who reduces, and where each tile lives.

We stop before those that pick instructions, place barriers or flatten buffers.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from memhammer.errors import CompileError


def lower_schedule(func: tirx.PrimFunc) -> tirx.PrimFunc:
    steps = s_tir.transform
    passes = [
        steps.LowerCrossThreadReduction(),
        steps.LowerInitBlock(),
        steps.PlanAndUpdateBufferAllocationLocation(),
        steps.ConvertBlocksToOpaque(),
        *([steps.LiftThreadBinding()] if _axes_agree(func) else []),
        steps.CompactBufferAllocation(),
    ]
    module = tvm.IRModule({"main": func})
    try:
        for lower in passes:
            module = lower(module)
    except (RuntimeError, ValueError) as error:
        cause = f"TVM's {lower.info.name} refuses the schedule: {str(error).strip().rstrip('.')}"
        raise CompileError(cause, "change it so that TVM's own pipeline builds it") from error
    return module["main"]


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
