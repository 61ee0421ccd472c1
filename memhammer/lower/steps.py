"""Walk a plan's steps and write each out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from memhammer.frontend import Phase
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Effect,
    For,
    If,
    Jump,
    Let,
    Stmt,
    Store,
    While,
    statements,
)
from memhammer.lower import stores
from memhammer.lower.context import Context
from memhammer.lower.direct import copy_in_lane_order
from memhammer.lower.evaluate import Evaluator, moves_with, scalar
from memhammer.lower.matrix import multiply
from memhammer.lower.reductions import reduce
from memhammer.plan.direct import direct_copy
from memhammer.plan.effects import effects
from memhammer.plan.steps import Ahead, Mbarrier, Product, Sync, Variant, Work

Chosen = Sequence[tuple[Work, Variant]]


def write_body(context: Context, body: Body) -> None:
    for stmt in body:
        _write(context, stmt)
    ended = [s.buffer for s in body if isinstance(s, Alloc) and s.buffer.in_registers]
    context.emitter.forget({context.registers[tile].buffer for tile in ended})


def _registers(context: Context, stmts: Sequence[Stmt], written: bool = False) -> set[Buffer]:
    found = effects(*statements(stmts))
    return {
        context.registers[b].buffer for b, writes in found if b.in_registers and writes >= written
    }


def _write(context: Context, stmt: Stmt) -> None:
    emitter = context.emitter
    match stmt:
        case Alloc(tile) if tile.in_registers:
            emitter.emit(Alloc(context.registers[tile].buffer))
            emitter.undefined(context.registers[tile].buffer)
        case Let(name, value):
            emitter.emit(Let(name, scalar(context, value, stmt.site)))
        case Phase():
            write_body(context, stmt.body)
        case Work():
            _by_variant(context, [stmt], {}, lambda chosen: _write_work(context, *chosen[0]))
        case Ahead("take"):
            _take_lookups(context, stmt)
        case Ahead():
            bindings = {stmt.index: stmt.position}
            _by_variant(
                context, stmt.works, bindings, functools.partial(_write_ahead, context, stmt)
            )
        case Sync(name, pending, buffers):
            done = [context.registers[b] for b in buffers if b.in_registers]
            addresses = [
                ops.address(tile.buffer, r.args[0]) for tile in done for r in tile.slots.values()
            ]
            emitter.effect(name, *([] if pending is None else [pending]), *addresses)
        case Mbarrier():
            _write_mbarrier(context, stmt)
        case Jump():
            emitter.save()
            emitter.emit(stmt)
        case For() | While() | If():
            _write_control(context, stmt)


def _write_control(context: Context, stmt: For | While | If) -> None:
    emitter = context.emitter
    test = scalar(context, stmt.exprs()[0], stmt.site)
    jumps = any(isinstance(inner, Jump) for inner in statements([stmt]))
    emitter.save(None if jumps else _registers(context, [stmt]))
    builders = [functools.partial(write_body, context, body) for body in stmt.bodies()]
    if isinstance(stmt, If):
        then, otherwise = emitter.branches(*builders)
        emitter.emit(If(test, otherwise, body=then))
        return
    changing = _registers(context, [stmt], written=True) | set(context.holders.values())
    (body,) = emitter.branches(*builders, changing=changing)
    emitter.emit(
        For(stmt.var, test, body=body) if isinstance(stmt, For) else While(test, body=body)
    )


def _write_mbarrier(context: Context, step: Mbarrier) -> None:
    emitter, threads, mbarriers = context.emitter, context.threads, context.flat[step.mbarriers]

    def only_if(condition: Expr, *calls: tuple[Expr | int, ...]) -> None:
        body = tuple(Effect(ops.call(step.name, "void", *args)) for args in calls)
        emitter.emit(If(condition, body=body))

    if step.slot is None:
        every = [ops.address(mbarriers, const(slot)) for slot in range(mbarriers.count)]
        half, waves = mbarriers.count // 2, threads.count // context.plan.arch.wave
        counts = [threads.count] * half + [waves] * half
        opens = step.name == intrinsics.MBARRIER_INIT
        first = ops.all_of(ops.eq(index, 0) for index in threads.indices.values())
        only_if(first, *(zip(every, counts, strict=True) if opens else zip(every)))
    elif step.name == intrinsics.MBARRIER_ARRIVE:
        emitter.effect(intrinsics.WAVE_SYNC)
        only_if(ops.eq(threads.lane, 0), (ops.address(mbarriers, step.slot),))
    else:
        parity = [step.parity] if step.parity and step.name == intrinsics.MBARRIER_WAIT else []
        emitter.effect(step.name, ops.address(mbarriers, step.slot), *parity)


def _write_rescaling(context: Context, work: Work, factor: Expr, write: Callable[[], None]) -> None:
    """Skip `tile *= factor` if every factor of the wave is exactly 1."""
    emitter, factors = context.emitter, context.registers[factor.value]
    changes = ops.any_of(ops.negate(ops.eq(factors.get(name), 1)) for name in factors.slots)
    needed = emitter.bind(ops.call(intrinsics.ANY, "bool", changes), "rescales")
    emitter.save(_registers(context, [work]))
    (body,) = emitter.branches(write)
    emitter.emit(If(needed, body=body))


def _by_variant(
    context: Context,
    works: Sequence[Work],
    bindings: Mapping[Expr, Expr],
    write: Callable[[Chosen], None],
) -> None:
    """Branch between the interior and the general variants."""
    emitter = context.emitter
    tests = (scalar(context, work.variants[0].condition, work.site, bindings) for work in works)
    interior = ops.all_of(tests)
    fast, general = ([(work, work.variants[i]) for work in works] for i in (0, -1))
    if interior.is_const:
        write(fast if interior is ops.TRUE else general)
        return
    emitter.save(_registers(context, works))
    then, otherwise = emitter.branches(lambda: write(fast), lambda: write(general))
    if any(not isinstance(stmt, Let) for stmt in then):
        emitter.emit(If(interior, otherwise, body=then))
    else:
        emitter.emit(If(ops.negate(interior), body=otherwise))


def _write_work(context: Context, work: Work, variant: Variant) -> None:
    evaluator = Evaluator(context, work.site, variant, work, held=work.held)
    nest = variant.nest
    if isinstance(work, Product):
        multiply(context, work, nest, evaluator)
    elif nest.reduce:
        reduce(context, work, nest, evaluator)
    elif nest.buffer.in_registers:
        write = functools.partial(stores.store_registers, context, work, nest, evaluator)
        if work.skipped_if_one:
            _write_rescaling(context, work, work.skipped_if_one, write)
        else:
            write()
    else:
        stores.store_memory(context, work, variant, evaluator)


def _write_ahead(context: Context, step: Ahead, chosen: Chosen) -> None:
    bindings = {step.index: step.position}
    if step.kind in ("lookup", "peek"):
        _write_lookups(context, step, chosen)
        return
    for work, variant in chosen:
        held = work.held if step.kind == "issue" else frozenset()
        evaluator = Evaluator(
            context, work.site, variant, work, bindings, held, frozenset() if held else step.lookups
        )
        if step.kind == "fetch":
            for access in (variant.reads[e] for e in variant.reads if e in work.held):
                for batch in access.map.batches:
                    for first in access.map.only(
                        moves_with(work.variants[-1].reads[access.element])
                    ).points(access.steps):
                        holder, position = evaluator.holding_place(access, batch, first)
                        context.emitter.emit(
                            Store(holder, (position,), evaluator.load(access, batch, first))
                        )
        elif not held and (source := direct_copy(variant, context.plan.arch, context.threads)):
            in_order = context.plan.arch.copies_in_lane_order
            (copy_in_lane_order if in_order else stores.copy_directly)(
                context, variant, source, evaluator
            )
        else:
            stores.store_memory(context, work, variant, evaluator)


def _write_lookups(context: Context, step: Ahead, chosen: Chosen) -> None:
    """Each distinct table entry is read once, if any of the points that use it is live."""
    entries: dict[tuple[Expr, bool], tuple[Buffer, Expr, list[Expr]]] = {}
    for work, variant in chosen:
        evaluator = Evaluator(context, work.site, variant, work, {step.index: step.position})
        for access in (variant.reads[e] for e in variant.reads if e in step.lookups):
            single = dataclasses.replace(access, axis=None, width=1, backwards=False)
            for batch in access.map.batches:
                for point in access.map.only(moves_with(access)).points():
                    key = substitute(access.element, batch.at(point)), bool(work.held)
                    context.holder(key, access.buffer, 1)
                    buffer, offset, guard = evaluator.place(single, batch, point)
                    if guard is not ops.FALSE:
                        entries.setdefault(key, (buffer, offset, []))[2].append(guard)
    for key, (buffer, offset, guards) in entries.items():
        wanted = ops.any_of(guards)
        if context.threads.lane in wanted.vars - key[0].vars and context.threads.lane_bits:
            # An entry that all lanes share is read for all of them, and so stays a scalar.
            wanted = context.emitter.bind(ops.call(intrinsics.ANY, "bool", wanted), "wanted")
        value = ops.select(wanted, ops.load(buffer, [offset]), const(0, buffer.dtype))
        holder = context.holders[key]
        if step.kind == "peek":
            holder = context.aside[key] = context.holder(holder, buffer, 1)
        register = ops.load(holder, [const(0)])
        context.emitter.write(register, context.emitter.read(value, buffer.name + "_value"))
    context.emitter.save(set(context.holders.values()))


def _take_lookups(context: Context, step: Ahead) -> None:
    emitter, kinds = context.emitter, {bool(work.held) for work in step.works}
    for (entry, held), aside in context.aside.items():
        if step.index in entry.vars and held in kinds:
            new, old = (ops.load(b, [const(0)]) for b in (aside, context.holders[entry, held]))
            emitter.write(old, emitter.read(new, aside.name))
    emitter.save(set(context.holders.values()))
