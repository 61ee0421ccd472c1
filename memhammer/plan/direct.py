"""Which copies the chip can make from global to shared memory by itself, past the registers.

NVIDIA's lanes each name their own place. AMD's fill consecutive places, and read at 32-bit offsets
from one address. A swizzle is then applied to where the lanes read, in place of where they write.
"""

from __future__ import annotations

from memhammer.arch import Arch
from memhammer.frontend import Team
from memhammer.ir import dtypes
from memhammer.ir.expr import Expr, from_terms, terms
from memhammer.ir.offsets import global_offset
from memhammer.ir.rewrite import loads, substitute
from memhammer.layout import Layout
from memhammer.plan.steps import Access, Variant
from memhammer.plan.threads import Threads

_MOST_OFFSET = 1 << 31  # bytes


def direct_copy(variant: Variant, arch: Arch, threads: Threads) -> Expr | None:
    """The load, if the variant only moves whole vectors of it, or zeros, into shared memory."""
    value = variant.nest.value
    if value.op == "select" and variant.fills_itself(value):
        value = value.args[1]
    read, write = variant.reads.get(value), variant.write
    if not (read and write and read.buffer.scope == "global" and write.buffer.scope == "shared"):
        return None
    alike = (read.axis, read.width, read.backwards) == (write.axis, write.width, write.backwards)
    if not (alike or read.width == write.width == 1) or read.size not in arch.async_copy_bytes:
        return None
    return value if not arch.copies_in_lane_order or _in_lane_order(read, write, threads) else None


def lane_part(offset: Expr, threads: Threads) -> Expr:
    parts = {atom: c for atom, c in terms(offset)[0].items() if threads.lane in atom.vars}
    return from_terms(parts, 0, offset.dtype)


def _in_lane_order(read: Access, write: Access, threads: Threads) -> bool:
    tile, axis, lane = write.buffer, write.axis, threads.lane
    if threads.per_thread or write.backwards or axis not in write.element.args:
        return False
    inner = write.element.args.index(axis)
    lookups = loads(*read.element.args)
    whole_rows = axis.extent == tile.extents[inner] and axis.extent.bit_count() == 1
    if (
        not whole_rows
        or write.map.runs[axis] != write.width
        or any(axis in e.vars for e in lookups)
    ):
        return False
    places = threads.members(Team.EACH)[0] * write.width
    for batch in write.map.batches:
        for point in map(batch.at, write.map.points(write.steps)):
            indices = [substitute(index, point) for index in write.element.args]
            start = Layout.dense(tile.extents, inner).offset(indices) - places
            steady = (start, batch.guard, *(substitute(e, point) for e in (write.guard, *lookups)))
            source = substitute(global_offset(read.buffer, read.element.args), point)
            step = lane_part(source, threads)
            far = (step.hi + axis.extent) * dtypes.size(tile.dtype) >= _MOST_OFFSET
            if far or step.lo < 0 or any(lane in expr.vars for expr in steady):
                return False
    return True
