"""How wide an access can be proven to be."""

from __future__ import annotations

import dataclasses
import functools
import graphlib
from collections.abc import Mapping, Sequence

from memhammer.arch import CollectiveLoad
from memhammer.frontend import Nest
from memhammer.ir import dtypes, ops, sample
from memhammer.ir.expr import Buffer, Expr, const, total, var
from memhammer.ir.offsets import global_offset, is_multiple
from memhammer.ir.rewrite import guarded_loads, is_inside, loads, replace_load, substitute
from memhammer.layout import LaneLayout
from memhammer.plan.steps import Access, AxisBit, Collective
from memhammer.plan.threads import Batch, ThreadMap, Threads

WIDEST = 16  # bytes
_FAR = 1 << 40  # the stride of an axis that steps through a table
InnerDims = Mapping[Buffer, int]


def stride_along(element: Expr, axis: Expr, inner: InnerDims) -> int:
    """Roughly how far one step along the axis moves in memory; 0 for not at all."""
    buffer, steps = element.value, {axis: sample.grid([axis], 2)[axis]}

    def unknown(variable: Expr) -> int:
        return 1 << 20 if variable.hi > 1 << 24 else variable.lo

    if axis not in element.vars or axis.extent == 1:
        return 0
    entries = (sample.evaluate(entry, steps, unknown) for entry in loads(*element.args))
    if any(entry[0] != entry[-1] for entry in entries):
        return _FAR
    if buffer.scope == "global":
        offsets = sample.evaluate(global_offset(buffer, element.args), steps, unknown)
    else:
        dims = sorted(range(len(element.args)), key=lambda dim: dim != inner.get(buffer))
        weights = [1, *(1 << 10 + len(dims) - dim for dim in dims[1:])]
        pairs = zip((element.args[d] for d in dims), weights, strict=False)
        offsets = sample.evaluate(total(pairs), steps, unknown)
    return max(abs(int(offsets[-1]) - int(offsets[0])), 1)


def fastest_axis(element: Expr, axes: Sequence[Expr], inner: InnerDims) -> Expr | None:
    strides = {
        axis: stride for axis in reversed(axes) if (stride := stride_along(element, axis, inner))
    }
    return min(strides, key=strides.__getitem__, default=None)


def guarded_reads(nest: Nest) -> dict[Expr, Expr]:
    """Each load of memory with the condition under which the nest makes it, inner loads first."""
    found = guarded_loads(nest.guard, (*nest.indices, nest.value))
    guards = {x: _before_read(x, guard) for x, guard in found.items() if not x.value.in_registers}
    while cycle := _guarding_each_other(guards):
        free = next((load for load in cycle if is_inside(load)), None)
        if free is None:
            raise nest.site.error(
                f"the reads {' and '.join(map(str, dict.fromkeys(cycle)))} each guard the other",
                "read one of them into a scalar first",
                cycle[0].value,
            )
        guards[free] = ops.TRUE
    return guards


def _before_read(load: Expr, guard: Expr) -> Expr:
    """The load's guard without the load. Wherever that asks for its value, it holds anyway."""
    if load.value not in guard.buffers or any(load in loads(*x.args) for x in loads(guard)):
        return guard
    return replace_load(guard, load, const(0, load.dtype))


def _guarding_each_other(guards: Mapping[Expr, Expr]) -> list[Expr]:
    """Loads of which none can be made first, as in `(x and y) if c else (y and x)`."""
    if not any(guard.buffers for guard in guards.values()):
        return []
    needs = {load: loads(guard, *load.args) for load, guard in guards.items()}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return [load for load in error.args[1] if guards.get(load, ops.TRUE) is not ops.TRUE]
    return []


def provable_width(
    element: Expr, guard: Expr, axis: Expr, most: int, inner: InnerDims
) -> tuple[int, bool, str]:
    """(elements, backwards, what stopped it) for vectors along the axis of at most `most`."""
    width, limit = 1 << most.bit_length() - 1, ""
    while width > 1:
        limit, backwards = _obstacle(element, guard, axis, width, inner.get(element.value, 0))
        if not limit:
            wider = width < 1 << most.bit_length() - 1
            reason = _obstacle(element, guard, axis, 2 * width, inner.get(element.value, 0))
            return width, backwards, reason[0] if wider else ""
        width //= 2
    return 1, False, limit


@functools.lru_cache(maxsize=1024)
def _obstacle(element: Expr, guard: Expr, axis: Expr, width: int, inner: int) -> tuple[str, bool]:
    buffer = element.value
    within = var("within", "int32", 0, width - 1)
    values = {axis: var("vector", "int32", axis.lo // width, axis.hi // width) * width + within}
    indices = [substitute(index, values) for index in element.args]
    offset = global_offset(buffer, indices) if buffer.scope == "global" else indices.pop(inner)
    step = ops.cast(within, offset.dtype)
    backwards = within in (offset - step).vars
    first = offset + step - (width - 1) if backwards else offset - step
    if any(within in e.vars for e in [first, *(indices if buffer.scope == "shared" else ())]):
        return "the elements are not adjacent", False
    if axis.lo % width or axis.extent % width:
        return f"the extent {axis.extent} is no multiple of {width}", False
    if buffer.align < width * dtypes.size(buffer.dtype) and buffer.scope == "global":
        return f"the buffer is declared with align={buffer.align}", False
    if not is_multiple(first, width):
        return f"the offset is not known to be a multiple of {width}", False
    if within in substitute(guard, values).vars:
        return "the guard can change inside a vector", False
    return "", backwards


def widest(buffer: Buffer, nest: Nest) -> int:
    return max(min(nest.site.vector_bytes, WIDEST) // dtypes.size(buffer.dtype), 1)


def plan_access(
    element: Expr, writes: bool, guard: Expr, nest: Nest, dealt: ThreadMap, inner: InnerDims
) -> Access:
    access = Access(element, writes, guard, dealt)
    axis = fastest_axis(element, list(dealt.offsets), inner)
    if axis is None:
        return dataclasses.replace(access, limit="all threads want one element")
    most = widest(element.value, nest)
    width, backwards, limit = provable_width(element, guard, axis, most, inner)
    if dealt.runs[axis] < width:
        width, limit = dealt.runs[axis], f"a thread holds runs of {dealt.runs[axis]}"
    elif not limit and nest.site.vector_bytes < WIDEST:
        limit = f"vector_bytes is {nest.site.vector_bytes}"
    return dataclasses.replace(access, axis=axis, width=width, backwards=backwards, limit=limit)


def with_collective(
    access: Access, nest: Nest, loads: Sequence[CollectiveLoad], threads: Threads, inner: InnerDims
) -> Access:
    """The access as a collective load, if one fits its layout and brings more at a time."""
    layout, axis = access.map.layout, access.axis
    fits = access.buffer.scope == "shared"
    if threads.wave_mask or not (
        fits and layout and axis and access.guard is ops.TRUE and not access.writes
    ):
        return access
    for load in (x for x in loads if x.element_bytes == dtypes.size(access.buffer.dtype)):
        run = 1 << len(load.element)
        if load.count > access.width and run <= widest(access.buffer, nest):
            if provable_width(access.element, ops.TRUE, axis, run, inner)[:2] == (run, False):
                if collective := _match(load, access, layout, axis, threads):
                    return dataclasses.replace(access, width=run, limit="", collective=collective)
    return access


def _match(
    load: CollectiveLoad, access: Access, layout: LaneLayout, axis: Expr, threads: Threads
) -> Collective | None:
    axes = list(access.map.offsets)
    lanes = [(axes[bit[0]], bit[1]) if bit else None for bit in layout.bits]
    whole = {a: (a.lo | a.extent) & -(a.lo | a.extent) for a in axes}
    if any(bit and 2 << bit[1] > whole[bit[0]] for bit in lanes):
        return None
    used = [a for a in axes if a in access.element.vars]
    free = [(a, b) for a in used for b in range(whole[a].bit_length() - 1) if (a, b) not in lanes]
    slots: dict[int, AxisBit] = {}
    for position, (kind, bit) in enumerate(load.element):
        if kind == "s" and (axis, position) in free:
            slots[bit] = free.pop(free.index((axis, position)))
        elif kind == "s" or lanes[bit] != (axis, position):
            return None
    # The lowest bits first, since one instruction's operand is what is needed soonest.
    free.sort(key=lambda bit: (bit[1], bit[0] is axis))
    for kind, bit in sorted(load.source):
        if kind == "s" and not free:
            return None
        if kind == "s":
            slots[bit] = free.pop(0)
    named = [slots[bit] if kind == "s" else lanes[bit] for kind, bit in load.source]
    pairs = list(zip(threads.lane_bits, named, strict=True))
    start = {a: total((x, 1 << bit[1]) for x, bit in pairs if bit and bit[0] is a) for a in axes}
    return Collective(load, tuple(slots[bit] for bit in sorted(slots)), Batch(start))
