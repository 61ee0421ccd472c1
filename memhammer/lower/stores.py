"""Copies and elementwise work: one result for each point."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from memhammer.frontend import Nest, Team
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.stmt import Effect, If, Stmt, Store
from memhammer.ir.updates import ATOMIC_OPS
from memhammer.lower.context import Context
from memhammer.lower.evaluate import Evaluator, inside
from memhammer.plan.partial_sums import is_rescaling
from memhammer.plan.steps import Access, Variant, Work
from memhammer.plan.threads import Batch

_IN_FLIGHT = 16  # vectors that are loaded before the first is stored


def partial_axes(nest: Nest) -> list[Expr]:
    """The axes on which spare lanes matter. Past a register tile's own edge, nothing is read."""
    whole = zip(nest.axes, nest.buffer.extents, strict=False)
    covered = [axis for axis, size in whole if axis.extent == size]
    return [axis for axis in nest.axes if axis not in covered]


def store_registers(context: Context, work: Work, nest: Nest, evaluator: Evaluator) -> None:
    target, (batch,) = context.registers[nest.buffer], work.map.batches
    scales_parts = bool(target.partial) and is_rescaling(nest)
    source = (
        next(arg for arg in nest.value.args if arg is not nest.target)
        if scales_parts
        else nest.value
    )
    get, put = (target.part, target.set_part) if scales_parts else (target.get, target.set)
    results = {}
    for offsets in work.map.points():
        name = tuple(offsets.values())
        guard = ops.all_of(
            [
                inside(partial_axes(nest), batch, offsets),
                evaluator.value(nest.guard, batch, offsets),
            ]
        )
        if guard is not ops.FALSE:
            value = evaluator.value(source, batch, offsets)
            value = ops.binary("mul", get(name), value) if scales_parts else value
            results[name] = value if guard is ops.TRUE else ops.select(guard, value, get(name))
    for name, value in results.items():
        put(name, value)


def vectors(access: Access) -> Iterator[tuple[Batch, dict[Expr, int]]]:
    return (
        (batch, first) for batch in access.map.batches for first in access.map.points(access.steps)
    )


def _writers(context: Context, work: Work) -> Expr:
    """Of the threads that hold the same result, the one that stores it."""
    return context.threads.zero_in(work.map.layout.copies if work.map.layout else 0)


def _emit_guarded(context: Context, guarded: list[tuple[Expr, Stmt]]) -> None:
    for guard, group in itertools.groupby(guarded, key=lambda pair: pair[0]):
        body = tuple(stmt for _, stmt in group)
        context.emitter.body += body if guard is ops.TRUE else [If(guard, body=body)]
    guarded.clear()


def store_memory(context: Context, work: Work, variant: Variant, evaluator: Evaluator) -> None:
    store = functools.partial(_store_vectors, context, work, variant, evaluator)
    first_unit = ops.eq(context.threads.unit, 0) if work.nest.team is Team.FIRST else ops.TRUE
    if first_unit is ops.TRUE:
        store()
    else:
        context.emitter.emit(If(first_unit, body=context.emitter.branches(store)[0]))


def _store_vectors(context: Context, work: Work, variant: Variant, evaluator: Evaluator) -> None:
    write, writers = variant.write, _writers(context, work)
    assert write
    pending: list[tuple[Expr, Stmt]] = []
    for batch, first in vectors(write):
        buffer, offset, guard = evaluator.place(write, batch, first)
        if guard is ops.FALSE:
            continue
        if guard is not ops.TRUE and _gathers_from_shared(work, variant):
            _store_gathered(evaluator, batch, first, guard, buffer, offset)
            continue
        vector = _vector(evaluator, batch, first)
        store: Stmt = Store(buffer, (offset,), vector)
        if work.atomic:
            args = ops.address(buffer, offset), vector, ATOMIC_OPS.index(work.atomic)
            store = Effect(ops.call(intrinsics.ATOMIC, "void", *args))
        pending.append((ops.all_of([writers, guard]), store))
        if len(pending) == _IN_FLIGHT:
            _emit_guarded(context, pending)
    _emit_guarded(context, pending)


def _vector(evaluator: Evaluator, batch: Batch, first: dict[Expr, int]) -> Expr:
    write = evaluator.variant.write
    assert write
    along = (
        [{**first, write.axis: first[write.axis] + i} for i in range(write.width)]
        if write.axis
        else [first]
    )
    values = [evaluator.value(evaluator.variant.nest.value, batch, point) for point in along]
    return ops.pack(values[::-1] if write.backwards else values)


def _gathers_from_shared(work: Work, variant: Variant) -> bool:
    """Whether each stored vector is put together from single elements of another tile."""
    assert variant.write
    reads, target = variant.reads.values(), variant.write.buffer
    singles = all(a.buffer.scope == "shared" and a.width == 1 for a in reads)
    return (
        singles
        and bool(reads)
        and target.scope == "global"
        and variant.write.width > 1
        and not (work.map.layout or work.atomic)
    )


def _store_gathered(
    evaluator: Evaluator,
    batch: Batch,
    first: dict[Expr, int],
    guard: Expr,
    buffer: Buffer,
    offset: Expr,
) -> None:
    """One branch for the vector, in place of one for each element's read."""
    variant, emitter = evaluator.variant, evaluator.context.emitter
    known = ops.conjuncts(variant.nest.guard)
    reads = {
        element: dataclasses.replace(
            a, guard=ops.all_of(g for g in ops.conjuncts(a.guard) if g not in known)
        )
        for element, a in variant.reads.items()
    }
    within = Evaluator(
        evaluator.context,
        evaluator.site,
        dataclasses.replace(variant, reads=reads),
        evaluator.work,
        evaluator.bindings,
    )

    def store() -> None:
        emitter.emit(Store(buffer, (offset,), _vector(within, Batch(batch.start), first)))

    emitter.emit(If(guard, body=emitter.branches(store)[0]))


def copy_directly(context: Context, variant: Variant, source: Expr, evaluator: Evaluator) -> None:
    """From global to shared memory in the background, past the registers."""
    read, write = variant.reads[source], variant.write
    assert write
    pending: list[tuple[Expr, Stmt]] = []
    for batch, first in vectors(write):
        tile, offset, guard = evaluator.place(write, batch, first)
        if guard is not ops.FALSE:
            buffer, start, present = evaluator.place(read, batch, first)
            flat: Buffer = context.flat[read.buffer]
            origin = ops.address(flat, start if buffer is flat else const(0))
            call = ops.call(
                intrinsics.COPY_ASYNC, "void", ops.address(tile, offset), origin, read.size, present
            )
            pending.append((guard, Effect(call)))
    _emit_guarded(context, pending)
