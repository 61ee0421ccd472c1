"""Reductions: along each lane's registers first, then across lanes."""

from __future__ import annotations

from collections.abc import Callable

from memhammer.frontend import Nest
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Expr
from memhammer.ir.updates import identity
from memhammer.layout import LaneLayout
from memhammer.lower.context import Context
from memhammer.lower.evaluate import Evaluator, inside
from memhammer.lower.registers import Registers, across_lanes, across_threads
from memhammer.lower.stores import partial_axes
from memhammer.plan.partial_sums import crossing_lanes
from memhammer.plan.products import half_factors
from memhammer.plan.steps import RegisterTile, Work
from memhammer.plan.threads import lane_map

Name = tuple[int, ...]
_CHAIN = 16  # terms in a row, past which two chains hide each other's latency


def accumulate(
    context: Context, nest: Nest, layout: LaneLayout, add_into: Callable[[Registers], None]
) -> None:
    """Let `add_into` update the target, through a tile in `layout` if the target has another."""
    target, rank = context.registers[nest.buffer], len(nest.indices)
    kept = LaneLayout(tuple(bit if bit and bit[0] < rank else None for bit in layout.bits))
    if kept == target.layout:
        add_into(target)
        return
    aside = Registers(nest.buffer, RegisterTile(kept), context.waves)
    for name in aside.slots:
        aside.set(name, identity(nest.reduce, nest.buffer.dtype))
    add_into(aside)
    dealt = lane_map(nest.axes[:rank], target.layout, context.threads)
    for offsets in dealt.points():
        name, where = tuple(offsets.values()), list(dealt.batches[0].at(offsets).values())
        target.set(name, ops.binary(nest.reduce, target.get(name), aside.element(where)))
    context.emitter.forget({aside.buffer})


def reduce(context: Context, work: Work, nest: Nest, evaluator: Evaluator) -> None:
    layout, (batch,) = work.map.layout, work.map.batches
    assert layout
    op, emitter = nest.reduce, context.emitter
    neutral, crossing = identity(op, nest.buffer.dtype), crossing_lanes(nest, layout)
    factors = half_factors(nest.value) if op == "add" and nest.buffer.dtype == "float32" else None
    dot2 = factors and factors[0].dtype == factors[1].dtype in context.plan.arch.dot2
    rows: dict[Name, list[tuple[Expr, ...]]] = {}
    for offsets in work.map.points():
        guard = ops.all_of(
            [
                inside(partial_axes(nest), batch, offsets),
                evaluator.value(nest.guard, batch, offsets),
            ]
        )
        if guard is ops.FALSE:
            continue
        term: tuple[Expr, ...]
        if factors and dot2 and guard is ops.TRUE:
            term = tuple(evaluator.value(factor, batch, offsets) for factor in factors)
        else:
            term = (ops.select(guard, evaluator.value(nest.value, batch, offsets), neutral),)
        rows.setdefault(tuple(offsets.values())[: len(nest.indices)], []).append(term)

    def chain(start: Expr | None, terms: list[tuple[Expr, ...]]) -> Expr:
        pairs = [term for term in terms if len(term) == 2]
        singles = [term[0] for term in terms if len(term) == 1]
        if len(pairs) % 2:
            singles.append(ops.binary("mul", *(ops.cast(x, "float32") for x in pairs.pop())))
        for first, second in zip(pairs[::2], pairs[1::2], strict=True):
            a, b = (ops.pack(sides) for sides in zip(first, second, strict=True))
            start = emitter.bind(ops.call(intrinsics.DOT2, "float32", a, b, start or neutral))
        for single in singles:
            start = emitter.bind(ops.binary(op, start, single) if start else single)
        return start or neutral

    def add_into(tile: Registers) -> None:
        direct, results = crossing == tile.partial, []
        for name, terms in rows.items():
            half = len(terms) // 4 * 2 if len(terms) >= _CHAIN and len(rows) <= 2 else len(terms)
            result = chain(tile.part(name) if direct else None, terms[:half])
            if terms[half:]:
                result = ops.binary(op, result, chain(None, terms[half:]))
            if direct:
                tile.set_part(name, result)
            elif crossing & context.threads.wave_mask:
                results.append(result)
            else:
                finish(tile, name, across_lanes(emitter, op, result, crossing))
        wholes = across_threads(context.waves, op, results, crossing, layout) if results else ()
        for name, whole in zip(rows, wholes, strict=False):
            finish(tile, name, whole)

    def finish(tile: Registers, name: Name, result: Expr) -> None:
        old = tile.get(name)
        if crossing and result.dtype == "int32" and not any(tile.layout.bits):
            # Integers steer branches and addresses, which are cheaper in scalar registers.
            result = ops.call(intrinsics.UNIFORM, "int32", result)
        elif crossing and result.dtype == "float32" and nest.buffer.count == 1:
            # So may one float, and all that follows from it would count as differing by lane.
            word = ops.call(intrinsics.UNIFORM, "int32", ops.reinterpret(result, "int32"))
            result = ops.reinterpret(word, "float32")
        tile.set(name, result if old is neutral else ops.binary(op, old, result))

    accumulate(context, nest, layout, add_into)
