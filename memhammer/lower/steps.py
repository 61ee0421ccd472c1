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
    For,
    If,
    Jump,
    Let,
    Stmt,
    Store,
    While,
    statements,
)
from memhammer.lower import boxes, messages, roles, stores
from memhammer.lower.context import Context
from memhammer.lower.direct import copy_in_lane_order
from memhammer.lower.evaluate import Evaluator, moves_with, scalar
from memhammer.lower.matrix import multiply
from memhammer.lower.reductions import reduce
from memhammer.plan.direct import direct_copy
from memhammer.plan.effects import effects
from memhammer.plan.steps import (
    Ahead,
    Draw,
    Mbarrier,
    Position,
    Post,
    Product,
    Receive,
    Reread,
    Role,
    RunningCount,
    Sync,
    Variant,
    Work,
)

Chosen = Sequence[tuple[Work, Variant]]


def write_body(context: Context, body: Body) -> None:
    emitted, last_part = context.emitter.body, None
    for stmt in body:
        last_part = len(emitted) if isinstance(stmt, Reread) else last_part
        _write(context, stmt)
    if last_part is not None:
        emitted[last_part:] = roles.afresh(context, tuple(emitted[last_part:]))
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
        case Ahead() if stmt.boxes:
            _write_boxes(context, stmt)
        case Ahead() if stmt.full:
            plain = functools.partial(_write, context, dataclasses.replace(stmt, full=None))
            copies = _by_lanes(context, stmt, plain)
            emitter.body += copies
        case Ahead():
            bindings = {stmt.index: stmt.position}
            _by_variant(
                context, stmt.works, bindings, functools.partial(_write_ahead, context, stmt)
            )
        case Sync(intrinsics.BARRIER, int(in_flight)):
            emitter.effect(intrinsics.COUNTED_BARRIER, in_flight)
        case Sync(intrinsics.TURN_WAIT | intrinsics.TURN_PASS, None):
            roles.write_turn(context, stmt.name)
        case Sync(intrinsics.BARRIER | intrinsics.GLOBAL_BARRIER) if context.only_consumers:
            roles.write_consumers_barrier(context, stmt.name)
        case Sync(name, pending, buffers):
            done = [context.registers[b] for b in buffers if b.in_registers]
            if name == intrinsics.SCHEDULE_FENCE:
                emitter.save({tile.buffer for tile in done})
                emitter.forget({tile.buffer for tile in done})
            addresses = [
                ops.address(tile.buffer, r.args[0]) for tile in done for r in tile.slots.values()
            ]
            emitter.effect(name, *([] if pending is None else [pending]), *addresses)
        case Mbarrier():
            roles.write_mbarrier(context, stmt)
        case Role():
            _write_role(context, stmt)
        case Draw():
            messages.draw(context, stmt)
        case Post():
            messages.post(context, stmt)
        case Reread():
            messages.reread(context, stmt.message)
        case Receive():
            messages.receive(context, stmt.message)
        case RunningCount():
            roles.write_count(context, stmt)
        case Position(index, position):
            context.positions[index] = scalar(context, position, stmt.site, {index: index})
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
    if not context.only_consumers and any(isinstance(s, Draw | Receive) for s in stmt.body):
        body = roles.afresh(context, body)
    emitter.emit(
        For(stmt.var, test, body=body) if isinstance(stmt, For) else While(test, body=body)
    )


def _write_role(context: Context, role: Role) -> None:
    """ptxas moves registers between the roles only if they are the two sides of one branch."""
    emitter = context.emitter

    def write() -> None:
        roles.start_role(context, role)
        write_body(context, role.body)

    (body,) = emitter.branches(write)
    if role.produces:
        consumers = context.plan.threads.count // context.plan.arch.wave
        emitter.emit(If(ops.le(const(consumers), context.wave), body=body))
    else:
        branch = emitter.body.pop()
        assert isinstance(branch, If)
        emitter.emit(dataclasses.replace(branch, otherwise=body))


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


def _write_boxes(context: Context, step: Ahead) -> None:
    """TMA copies the tiles that it can, and the lanes copy those at other edges."""
    emitter, bindings = context.emitter, {step.index: step.position}
    for work in step.works:
        if work not in step.boxes:
            _write(context, dataclasses.replace(step, works=(work,), boxes={}))
            continue
        box = step.boxes[work]
        condition = box.condition if box.present else work.variants[0].condition
        inside = scalar(context, condition, work.site, bindings)
        (by_boxes,) = emitter.branches(functools.partial(boxes.copy_boxes, context, step, work))
        at_edge = functools.partial(_write_ahead, context, step, [(work, work.variants[-1])])
        by_lanes = _by_lanes(context, step, at_edge)
        if box.source.buffers and roles.producers_lack_registers(context):
            by_boxes = roles.afresh(context, by_boxes)
        emitter.emit(If(ops.all_of([boxes.can_copy(box), inside]), by_lanes, body=by_boxes))


def _by_lanes(context: Context, step: Ahead, write: Callable[[], None]) -> Body:
    """A producer's copy, perhaps in a loop of passes."""
    assert context.plan.roles
    (body,), passes = context.emitter.branches(write), context.plan.roles.passes
    if passes.hi:
        return (For(passes, const(passes.extent), body=roles.afresh(context, body)),)
    return roles.afresh(context, body) if step.boxes or step.position.is_const else body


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
