"""What the rules ask about a function's blocks."""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from memhammer.schedules import _accesses
from memhammer.schedules._attempts import attempt


def all_blocks(sch: Schedule) -> list[SBlockRV]:
    return list(sch.get_child_blocks(_accesses.root_of(sch)))


def is_reduced(axis: Any) -> bool:
    return bool(axis.iter_type == tirx.IterVar.CommReduce)


def is_elementwise(sch: Schedule, block: SBlockRV) -> bool:
    return not any(map(is_reduced, sch.get(block).iter_vars))


def is_placed(sch: Schedule, block: SBlockRV) -> bool:
    """Whether it has its place in a grid."""
    return any(loop.thread_binding is not None for loop in _accesses.loops_round(sch, block))


def axis_of_each_loop(sch: Schedule, block: SBlockRV) -> list[Any] | None:
    """Outermost first, if each loop round the block is one of its axes."""
    realize = _accesses.realize_of(sch, block)
    axes = dict(zip(realize.iter_values, realize.block.iter_vars, strict=True))
    found = [axes.get(loop.loop_var) for loop in _accesses.loops_round(sch, block)]
    return None if any(axis is None for axis in found) else found


def shares_loops(sch: Schedule, block: SBlockRV) -> bool:
    loops = _accesses.loops_round(sch, block)
    return bool(loops) and len(_accesses.find(loops[0], "SBlock")) > 1


def inline_producers(sch: Schedule, block: SBlockRV) -> None:
    """Move all the elementwise work that feeds the block into it."""

    def inline(producer: SBlockRV) -> bool:
        return not is_placed(sch, producer) and attempt(sch, Schedule.compute_inline, producer)

    while any(map(inline, sch.get_producers(block))):
        pass


def inline_consumers(sch: Schedule, block: SBlockRV) -> None:
    """Move the chain of elementwise blocks that the block feeds into it."""
    while len(consumers := sch.get_consumers(block)) == 1:
        if not attempt(sch, Schedule.reverse_compute_inline, consumers[0]):
            return
