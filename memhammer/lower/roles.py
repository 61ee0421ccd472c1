"""The steps by which groups of waves hand work to each other."""

from __future__ import annotations

import itertools
import operator

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var_like
from memhammer.ir.stmt import Body, Effect, For, If, Let, statements, substituted
from memhammer.lower.context import Context
from memhammer.lower.evaluate import scalar
from memhammer.lower.hoisting import name_divisions
from memhammer.plan import Plan, consumers, wgmma
from memhammer.plan.steps import Mbarrier, Role, RunningCount, Sync

_CONSUMERS_BARRIER, _FIRST_TURN_BARRIER = 1, 2  # the whole workgroup meets at 0


def launched_waves(plan: Plan, wave: Expr) -> list[Let]:
    """Each role's own indices. The producers come after the consumers."""
    assert plan.roles
    units = plan.threads.units
    steps = itertools.accumulate((unit.extent for unit in units), operator.mul, initial=1)
    lets = [Let(unit, wave // step % unit.extent) for unit, step in zip(units, steps, strict=False)]
    own = (*plan.roles.producers.units, plan.roles.member)
    return [*lets, *(Let(index, wave % index.extent) for index in own)]


def cohorts(plan: Plan) -> list[int]:
    """The sizes of the groups of waves that wait for each other."""
    waves, turns = plan.threads.count // plan.arch.wave, _takes_turns(plan.body)
    own = [wgmma.WAVES] * (waves // wgmma.WAVES) if turns else [waves]
    if not plan.roles:
        return own * turns
    copying = plan.roles.producers.units[0].extent
    return [*own, *filter(None, (copying, wgmma.WAVES - copying))]


def _takes_turns(body: Body) -> bool:
    return any(isinstance(s, Sync) and s.name == intrinsics.TURN_PASS for s in statements(body))


def start_role(context: Context, role: Role) -> None:
    roles, emitter = context.plan.roles, context.emitter
    assert roles
    context.threads = roles.producers if role.produces else context.plan.threads
    context.only_consumers = not role.produces
    registers = roles.producer_registers if role.produces else roles.consumer_registers
    if roles.consumer_registers > roles.launch_registers:
        emitter.effect(intrinsics.SET_REGISTERS, registers, roles.launch_registers)
    for stmt in statements(role.body):
        if isinstance(stmt, RunningCount):
            emitter.write(_counter(context, stmt), const(0))
    emitter.save()
    if _takes_turns(role.body):
        group, groups = _warpgroup(context)
        first_turn = ops.call(intrinsics.NAMED_ARRIVE, "void", _FIRST_TURN_BARRIER, _pair(context))
        emitter.emit(If(ops.eq(group, groups - 1), body=(Effect(first_turn),)))


def _counter(context: Context, step: RunningCount) -> Expr:
    holder = context.holder(step.var, Buffer(step.var.value, "int32", (), "local"), 1)
    return ops.load(holder, [const(0)])


def write_count(context: Context, step: RunningCount) -> None:
    emitter, counter, period = context.emitter, _counter(context, step), step.var.extent
    # The remainder changes nothing, but spares the loop signed divisions.
    emitter.emit(Let(step.var, emitter.read(counter) % period))
    added = ops.binary("max", scalar(context, step.step, step.site), 0) % period
    emitter.write(counter, (step.var + ops.cast(added, "int32")) % period)
    emitter.save({counter.value})


def producers_lack_registers(context: Context) -> bool:
    """For the addresses of several pages."""
    assert context.plan.roles
    return context.plan.roles.producer_registers < max(consumers.FOR_PRODUCERS)


def afresh(context: Context, body: Body) -> Body:
    """The body with its own copies of the indices that it is given. What it computes from those
    then stays inside it: hoisted out of a loop, it would take registers that no role has."""
    quotients, body = name_divisions(body)  # too dear to repeat
    lane, steps = context.threads.lane, list(statements(body))
    used = {name for stmt in steps for expr in stmt.exprs() for name in expr.vars}
    given = used - {stmt.var for stmt in steps if isinstance(stmt, Let | For)}
    indices = sorted((x for x in given if x.dtype in dtypes.INDEX_TYPES), key=lambda x: x.serial)
    values = {name: ops.call(intrinsics.AFRESH, name.dtype, name) for name in indices}
    if lane in values:  # which ptxas too would otherwise know
        values[lane] = ops.call(intrinsics.SHUFFLE, "int32", lane, lane) % lane.extent
    copies = {name: var_like(name.value, name) for name in values}
    lets = (Let(copies[name], value) for name, value in values.items())
    return *quotients, *lets, *substituted(body, copies)


def _warpgroup(context: Context) -> tuple[Expr, int]:
    """A consumer's warpgroup, and how many there are."""
    threads = context.threads
    return threads.unit // wgmma.WAVES, threads.count // (wgmma.WAVES * threads.lane.extent)


def _pair(context: Context) -> int:
    return 2 * wgmma.WAVES * context.threads.lane.extent


def write_turn(context: Context, name: str) -> None:
    """Each warpgroup waits at a barrier of its own, at which the one before it arrives."""
    group, groups = _warpgroup(context)
    if name == intrinsics.TURN_WAIT:
        context.emitter.effect(
            intrinsics.NAMED_BARRIER, group + _FIRST_TURN_BARRIER, _pair(context), 0
        )
    else:
        following = (group + 1) % groups + _FIRST_TURN_BARRIER
        context.emitter.effect(intrinsics.NAMED_ARRIVE, following, _pair(context))


def write_consumers_barrier(context: Context, name: str) -> None:
    orders = 1 + (name == intrinsics.GLOBAL_BARRIER)
    context.emitter.effect(
        intrinsics.NAMED_BARRIER, _CONSUMERS_BARRIER, context.threads.count, orders
    )


def write_mbarrier(context: Context, step: Mbarrier) -> None:
    emitter, threads, mbarriers = context.emitter, context.threads, context.flat[step.mbarriers]

    def only_if(condition: Expr, *calls: tuple[Expr | int, ...]) -> None:
        body = tuple(Effect(ops.call(step.name, "void", *args)) for args in calls)
        emitter.emit(If(condition, body=body))

    if step.slot is None:
        every = [ops.address(mbarriers, const(slot)) for slot in range(mbarriers.count)]
        counts = [count for count in step.arrivals for _ in range(mbarriers.count // 2)]
        first = ops.all_of([ops.eq(threads.lane, 0), ops.eq(context.wave, 0)])
        only_if(first, *(zip(every, counts, strict=True) if counts else zip(every)))
        return
    address = ops.address(mbarriers, scalar(context, step.slot, step.site))
    if step.name == intrinsics.MBARRIER_ARRIVE:
        emitter.effect(intrinsics.WAVE_SYNC)
        due = scalar(context, step.only_if, step.site)
        only_if(ops.all_of([due, ops.eq(threads.lane, 0)]), (address,))
    elif step.name == intrinsics.MBARRIER_WAIT and step.parity:
        emitter.effect(step.name, address, scalar(context, step.parity, step.site))
    else:
        emitter.effect(step.name, address)
