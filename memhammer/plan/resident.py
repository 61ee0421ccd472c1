"""Keep workgroups resident, and let each take one of the grid's workgroups after another.

Where only one fits a multiprocessor, nothing else hides its start, its first loads and its last
stores. A resident one's producers load the next task while its consumers finish this one. Tasks are
handed out by a counter, in the grid's order, so the load is as even as the hardware would make it.

A wave of its own draws a task, runs the scalar code by which the program finds its work, and posts
what it found to all waves.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from memhammer.frontend import Kernel, Phase, Team
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, terms, var
from memhammer.ir.probes import ProbeBuffer
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Effect,
    For,
    If,
    Jump,
    Let,
    Stmt,
    While,
    leaves,
    rewrite,
    statements,
)
from memhammer.plan.boxes import FEW_BYTES, bytes_by_lanes
from memhammer.plan.effects import effects
from memhammer.plan.steps import (
    Draw,
    Message,
    Plan,
    Post,
    Product,
    Receive,
    Reread,
    RunningCount,
    Sync,
    Work,
)
from memhammer.plan.threads import Threads
from memhammer.plan.works import Dealer

_WORDS = {"bool": 1, "int32": 1, "uint32": 1, "float32": 1, "int64": 2}  # in a message


def would_gain(plan: Plan) -> bool:
    """Whether workgroups run alone, have work beside their products, and do just one task.
    TMA must make each step's large copies, as fewer waves are left to copy."""
    if not plan.roles or plan.roles.resident > 1 or not plan.kernel.grid:
        return False
    steps = list(statements(plan.body))
    repeats = any(isinstance(step, RunningCount) for step in steps)
    take_turns = any(isinstance(s, Sync) and s.name == intrinsics.TURN_WAIT for s in steps)
    return take_turns and not repeats and bytes_by_lanes(plan.body) <= FEW_BYTES


def as_tasks(kernel: Kernel, body: Body, dealer: Dealer) -> tuple[Kernel, Body] | None:
    """The program as a loop over tasks, if it is a search for its work and then one phase."""
    phase = _last_phase(body)
    loops = [stmt for stmt in statements(body) if _is_pipelined(stmt)]
    if phase is None or leaves([phase]) or len(loops) > 1 or loops[0] not in phase.body:
        return None
    inside = [*statements([phase])]
    outside = [stmt for stmt in statements(body) if stmt not in inside]
    if not _can_search(outside, inside, dealer.threads):
        return None
    used = {buffer for buffer, _ in effects(*inside)}
    tiles = [stmt for stmt in outside if isinstance(stmt, Alloc) and stmt.buffer in used]
    axes = [kernel.grid[thread] for thread in sorted(kernel.grid)]
    names = [*(index for index, _ in axes), *(s.var for s in outside if isinstance(s, Let))]
    read = {name for stmt in inside for expr in _exprs(stmt) for name in expr.vars}
    found = {buffer for buffer, writes in effects(*outside) if writes}
    carried = [stmt.buffer for stmt in tiles if stmt.buffer in found]
    scalars = (
        *(name for name in dict.fromkeys(names) if name in read),
        *(ops.load(tile, [const(0)] * len(tile.shape)) for tile in carried),
    )
    if any(tile.count > 1 for tile in carried) or any(e.dtype not in _WORDS for e in scalars):
        return None
    message = Message(
        round=var("round", "int32", 0),
        found=var("found", "int32", 0, 1),
        scalars=scalars,
        tile=Buffer(
            "task", "int32", (const(2), const(1 + sum(_WORDS[e.dtype] for e in scalars))), "shared"
        ),
        mbarriers=Buffer("task_mbarriers", "uint64", (const(4),), "shared"),
    )
    one_wave = dataclasses.replace(dealer.threads, indices={"threadIdx.x": dealer.threads.lane})

    def searching(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Phase):
            return [Post(message, found=True), Jump("break")]
        if isinstance(stmt, Work) and not stmt.nest.buffer.in_registers:
            work = dataclasses.replace(dealer, threads=one_wave).work(stmt.nest, False, True)
            return [work, Sync(intrinsics.WAVE_SYNC)]
        if isinstance(stmt, Alloc) and stmt.buffer not in found:
            return []
        return [Jump("continue") if isinstance(stmt, Jump) and stmt.kind == "exit" else stmt]

    count = ops.fold("mul", (ops.binary("max", ops.cast(n, "int64"), 0) for _, n in axes))
    tasks = ops.cast(count, "int32")  # a launch refuses a larger grid
    draws, task = var("draws", "int32", 0, (1 << 30) - 1), var("task", "int32", 0)
    search = (
        RunningCount(draws, const(1)),
        Draw(task, draws, tasks),
        If(ops.le(tasks, task), body=(Post(message, found=False), Jump("exit"))),
        *_indices(task, axes),
        *rewrite(body, searching),
    )
    receive = Receive(message, (While(ops.TRUE, body=search),))
    end = phase.body.index(loops[0]) + 1
    work = dataclasses.replace(phase, body=(*phase.body[:end], Reread(message), *phase.body[end:]))
    steps = (*tiles, receive, If(ops.eq(message.found, 0), body=(Jump("break"),)), work)
    resident = dataclasses.replace(kernel, grid={"blockIdx.x": (var("first", "int32", 0), count)})
    return resident, (For(message.round, const(message.round.hi), body=steps),)


def _last_phase(body: Body) -> Phase | None:
    """The phase that ends the program, perhaps under some conditions."""
    last = body[-1] if body else None
    if isinstance(last, If):
        return _last_phase(last.body) or _last_phase(last.otherwise)
    return last if isinstance(last, Phase) else None


def _is_pipelined(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.stages > 1


def _exprs(stmt: Stmt) -> tuple[Expr, ...]:
    return stmt.nest.exprs() if isinstance(stmt, Work) else stmt.exprs()


def _can_search(outside: list[Stmt], inside: list[Stmt], threads: Threads) -> bool:
    """Whether one wave can do all that comes before the phase, and hand on only registers."""
    before, after = (
        {effect for effect in effects(*part) if not effect[0].in_registers}
        for part in (outside, inside)
    )
    shares = any(b.scope == "shared" or (b, True) in after for b, _ in before)
    shares |= any((buffer, True) in before for buffer, _ in after)
    reports = any(isinstance(buffer, ProbeBuffer) for buffer, _ in before | after)
    names = {name for stmt in outside for expr in _exprs(stmt) for name in expr.vars}
    loops = (stmt for stmt in outside if isinstance(stmt, For | While))
    together = any(isinstance(stmt, Phase | Product | Effect) for stmt in outside)
    exits = any(leaves([loop], ("exit",)) for loop in loops)
    return not (shares or reports or together or exits or names & {*threads.units})


def _indices(task: Expr, axes: list[tuple[Expr, Expr]]) -> Iterator[Let]:
    for index, extent in axes[:-1]:
        size = ops.binary("max", ops.cast(extent, "int32"), 1)
        yield Let(index, ops.cast(task % size, index.dtype))
        task //= size
    yield Let(axes[-1][0], ops.cast(task, axes[-1][0].dtype))


def divided_tiles(body: Body, threads: Threads) -> set[Buffer]:
    """The shared tiles of which each wave only ever touches one part, the same in every task."""
    parts: dict[Buffer, set[tuple[tuple[int, int] | None, ...]]] = {}
    for work in (stmt for stmt in statements(body) if isinstance(stmt, Work)):
        for element in (work.nest.target, *work.nest.sources):
            if element.value.scope == "shared":
                own = work.nest.team is Team.EACH
                part = tuple(
                    _part(element, unit) if own else None for unit in threads.units if unit.hi
                )
                parts.setdefault(element.value, set()).add(part)
    return {tile for tile, (part, *others) in parts.items() if part and all(part) and not others}


def _part(element: Expr, unit: Expr) -> tuple[int, int] | None:
    """(dim, size), if the wave's index is `index // size` along that dimension."""
    for dim, index in enumerate(element.args):
        size = terms(index)[0].get(unit, 0)
        if size > 0 and index // size is unit:
            return dim, size
    return None
