"""Copies from global to shared memory on chips whose lanes fill consecutive places."""

from __future__ import annotations

from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Expr, const
from memhammer.ir.stmt import Effect, If
from memhammer.lower.addresses import slot_offset
from memhammer.lower.context import Context
from memhammer.lower.evaluate import Evaluator
from memhammer.lower.stores import vectors
from memhammer.plan.direct import lane_part
from memhammer.plan.steps import Variant
from memhammer.plan.threads import Batch


def copy_in_lane_order(
    context: Context, variant: Variant, source: Expr, evaluator: Evaluator
) -> None:
    """Each lane fills the unswizzled place, with the vector that the swizzle puts there."""
    read, write = variant.reads[source], variant.write
    assert write and write.axis
    tile = context.plan.shared[write.buffer]
    for batch, first in vectors(write):
        flat, _, guard = evaluator.place(write, batch, first)
        if guard is ops.FALSE:
            continue
        place = tile.layout.offset([evaluator.value(i, batch, first) for i in write.element.args])
        flips = (place // (1 << position) % 2 * mask for position, mask in tile.swizzle.flips)
        column = ops.fold("xor", [batch.start[write.axis], *flips])
        moved = Batch({**batch.start, write.axis: column}, batch.guard)
        memory, offset, present = evaluator.place(read, moved, first)
        step = lane_part(offset, context.threads)
        if present is ops.FALSE:
            memory, offset, step = context.flat[read.buffer], const(0), const(0)
        target = ops.address(flat, place + slot_offset(tile, evaluator.bindings))
        args = (target, ops.address(memory, offset - step), ops.as_index(step), present)
        call = Effect(ops.call(intrinsics.COPY_IN_ORDER, "void", *args))
        context.emitter.emit(call if guard is ops.TRUE else If(guard, body=(call,)))
