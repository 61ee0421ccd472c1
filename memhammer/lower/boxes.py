"""Copies by Hopper's tensor memory accelerator."""

from __future__ import annotations

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Expr, const
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import Effect, If
from memhammer.lower.addresses import slot_offset
from memhammer.lower.context import Context
from memhammer.lower.evaluate import scalar
from memhammer.plan.steps import Ahead, Box, Work
from memhammer.plan.vectors import WIDEST

# A ragged box is addressed from up to 256 rows before its start, which must not pass address 0.
_RAGGED_STRIDE_LIMIT = 1 << 24


def can_copy(box: Box) -> Expr:
    """Whether this launch has tensor maps, and a stride that one can hold."""
    limit = _RAGGED_STRIDE_LIMIT if box.present else intrinsics.BOX_STRIDE_LIMIT
    fits = ops.lt(const(0, "int64"), box.stride), ops.lt(box.stride, limit)
    return ops.all_of([ops.call(intrinsics.HAS_TENSOR_MAPS, "bool"), *fits])


def copy_boxes(context: Context, step: Ahead, work: Work) -> None:
    """The waves take the boxes in turn."""
    assert step.full and step.full.slot
    box, nest, bindings = step.boxes[work], work.variants[0].nest, {step.index: step.position}
    source, tile = nest.value.value, context.plan.shared[nest.buffer]
    context.alignment[source] = max(context.alignment.get(source, 1), WIDEST)
    shape = box.stride, box.rows, box.columns * dtypes.size(source.dtype)
    number = context.tensor_maps.setdefault(shape, len(context.tensor_maps))
    full = ops.address(context.flat[step.full.mbarriers], step.full.slot)
    panels, (wave,) = box.along.extent // box.columns, context.threads.units
    count = box.down.extent // box.rows * panels
    for first in range(0, count, wave.extent):
        which = wave + first
        corner = {box.down: which // panels * box.rows, box.along: which % panels * box.columns}

        def copy(corner: dict[Expr, Expr] = corner) -> None:
            start = substitute(box.source, corner)
            origin = ops.address(context.flat[source], scalar(context, start, work.site, bindings))
            place = tile.layout.offset([substitute(index, corner) for index in box.place])
            target = ops.address(context.flat[nest.buffer], place + slot_offset(tile, bindings))
            missing = const(0)
            if box.present:
                end = ops.cast(corner[box.down] + box.rows, "int64")
                beyond = end - scalar(context, box.present, work.site, bindings)
                missing = ops.cast(ops.binary("max", beyond, 0), "int32")
            args = number, target, origin, full, *shape, missing
            call = ops.call(intrinsics.COPY_BOX, "void", *args)
            context.emitter.emit(Effect(call))

        if (exists := ops.lt(which, count)) is ops.TRUE:
            copy()
        else:
            context.emitter.emit(If(exists, body=context.emitter.branches(copy)[0]))
