"""Find the grid and the loops over waves or threads."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from memhammer.errors import CompileWarning
from memhammer.frontend.checks import check_header, check_unit_count, is_known_at_launch
from memhammer.frontend.kernel import Kernel, Phase
from memhammer.ir import ops
from memhammer.ir.expr import Expr, const, var
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    Function,
    If,
    Jump,
    Let,
    Stmt,
    While,
    rewrite,
    statements,
    substituted,
    with_bodies,
)

GRID_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
UNIT_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


def find_grid(function: Function) -> Kernel:
    grid, body = _workgroup(function)
    if any(isinstance(s, Alloc) and s.buffer.scope.startswith("wmma") for s in statements(body)):
        body = rewrite(body, _drop_idle_lanes)
    units = _units(itertools.chain(*_phases(body)))
    warnings = tuple(_early_returns(function.body, False))[:1]
    return Kernel(function, grid, units, _bind_units(body, units), warnings=warnings)


def find_threads(function: Function) -> Kernel:
    """For one of TVM's own GPU programs. The kernel's body is that of one thread."""
    grid, body = _workgroup(function)
    units = _units(s for s in statements(body) if isinstance(s, For) and _is_unit(s))
    return Kernel(function, grid, units, rewrite(body, lambda s: _as_thread_index(s, units)))


def _workgroup(function: Function) -> tuple[dict[str, tuple[Expr, Expr]], Body]:
    check_header(function)
    grid: dict[str, tuple[Expr, Expr]] = {}
    return grid, _lift_grid(function.body, grid)


def _units(loops: Iterable[For]) -> dict[str, Expr]:
    extents: dict[str, int] = {}
    for loop in loops:
        if not loop.extent.is_const or loop.extent.value < 1:
            cause = f"the extent of {loop.thread} is {loop.extent}"
            raise loop.site.error(cause, "make it a positive constant")
        extents[loop.thread] = max(extents.get(loop.thread, 1), loop.extent.value)
    check_unit_count(extents)
    return {t: var("t" + t[-1], "int32", 0, extents[t] - 1) for t in UNIT_AXES if t in extents}


def _early_returns(body: Body, parallel: bool) -> Iterator[CompileWarning]:
    for stmt in body:
        if isinstance(stmt, Jump) and stmt.kind == "exit" and parallel:
            yield stmt.site.warning(
                "'return' ends only the workgroup or wave that reaches it, and not the later ones",
                "to say just that, use 'continue' in the blockIdx or threadIdx loop",
            )
        several = isinstance(stmt, For) and bool(stmt.thread) and stmt.extent.hi > 1
        for inner in stmt.bodies():
            yield from _early_returns(inner, parallel or several)


def _as_thread_index(stmt: Stmt, units: dict[str, Expr]) -> Body:
    """On a GPU, every loop over one thread axis has the same index: the thread's own."""
    if not (isinstance(stmt, For) and _is_unit(stmt)):
        return _as_plain_loop(stmt)
    unit, body = units[stmt.thread], without_continue(_leave(stmt.body, stmt, "continue"))
    body = substituted(body, {stmt.var: ops.cast(unit, stmt.var.dtype)})
    takes_part = ops.lt(unit, stmt.extent.value)
    return body if takes_part is ops.TRUE else (If(takes_part, body=body, site=stmt.site),)


def is_grid(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.thread in GRID_AXES


def _is_unit(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.thread in UNIT_AXES


def is_one_grid(body: Body) -> bool:
    """Whether nothing but names and allocations stand outside the loops over workgroups."""
    if not any(map(is_grid, statements(body))):
        return True
    *before, last = body
    wraps = is_grid(last) or _is_unit(last) or (isinstance(last, If) and not last.otherwise)
    plain = all(isinstance(stmt, Alloc | Let) for stmt in before)
    return wraps and plain and (is_grid(last) or is_one_grid(last.bodies()[0]))


def _lift_grid(body: Body, grid: dict[str, tuple[Expr, Expr]]) -> Body:
    """The body of one workgroup."""
    loop = next(filter(is_grid, statements(body)), None)
    if loop is None:
        return body
    *before, last = body
    if not is_one_grid(body):
        cause = "a blockIdx loop does not enclose all the work of its launch"
        raise loop.site.error(cause, "make the loops of each grid its outermost ones")
    if not (isinstance(last, For) and is_grid(last)):
        return (*before, with_bodies(last, lambda inner: _lift_grid(inner, grid)))
    if last.thread in grid:
        raise last.site.error(f"two loops are bound to {last.thread}", "fuse them into one")
    if last.extent.buffers or any(isinstance(s, Let) and s.var in last.extent.vars for s in before):
        fix = "launch enough workgroups for the worst case, and let the others return"
        raise last.site.error(f"the extent of {last.thread} is read from memory", fix)
    if not is_known_at_launch(last.extent):
        cause = f"the extent of {last.thread} is not made of whole numbers"
        raise last.site.error(cause, "pass it in as a parameter")
    if any(index in last.extent.vars for index, _ in grid.values()):
        cause = f"the extent of {last.thread} depends on another blockIdx"
        raise last.site.error(cause, "use the largest extent and a guard")
    grid[last.thread] = last.var, last.extent
    return (*before, *_lift_grid(_leave(last.body, last, "exit"), grid))


def _leave(body: Body, loop: For, kind: str) -> Body:
    """Give the jumps that end an iteration of a bound loop this kind."""

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Jump) and stmt.kind == "break":
            cause = f"'break' cannot leave this {loop.thread} loop, which runs in parallel"
            raise stmt.site.error(cause, "use 'continue', or put the rest under an 'if'")
        if isinstance(stmt, Jump) and stmt.kind == "continue":
            return dataclasses.replace(stmt, kind=kind)
        is_loop = isinstance(stmt, For | While)
        return stmt if is_loop else with_bodies(stmt, lambda inner: map(change, inner))

    return tuple(map(change, body))


def _continues(stmt: Stmt) -> bool:
    if isinstance(stmt, If):
        return any(map(_continues, (*stmt.body, *stmt.otherwise)))
    return isinstance(stmt, Jump) and stmt.kind == "continue"


def without_continue(body: Body) -> Body:
    """A unit that skips the rest of its loop must still reach the barriers after it."""
    position = next((i for i, stmt in enumerate(body) if _continues(stmt)), len(body))
    before, rest = body[:position], body[position + 1 :]
    first = body[position] if position < len(body) else None
    if not isinstance(first, If):
        return before
    if not first.otherwise and isinstance(first.body[-1], Jump):
        skipping, staying = without_continue(first.body), without_continue(rest)
        return (*before, If(ops.negate(first.condition), skipping, body=staying, site=first.site))
    once = For(var("once", "int32", 0, 0), const(1), body=body[position:], site=first.site)
    return (*before, once)


def _drop_idle_lanes(stmt: Stmt) -> Body:
    """Fragments belong to whole waves: drop a threadIdx.x loop that only repeats their work."""
    if isinstance(stmt, For) and stmt.thread == "threadIdx.x":
        exprs = [expr for inner in statements(stmt.body) for expr in inner.exprs()]
        own = {s.buffer for s in statements(stmt.body) if isinstance(s, Alloc)}
        written = {getattr(s, "buffer", None) for s in statements(stmt.body)} - own
        if not any(stmt.var in expr.vars or expr.buffers & written for expr in exprs):
            return stmt.body
    return (stmt,)


def _nested(loop: For) -> list[For]:
    """A unit loop and those on other axes that fill it. Deeper ones are read as plain loops."""
    loops = [loop]
    while loops[-1].body:
        *before, last = loops[-1].body
        fills = (
            isinstance(last, For)
            and _is_unit(last)
            and all(isinstance(s, Alloc | Let) for s in before)
        )
        if not fills or not isinstance(last, For) or any(last.thread == x.thread for x in loops):
            break
        loops.append(last)
    return loops


def _phases(body: Body) -> Iterator[list[For]]:
    for stmt in body:
        if isinstance(stmt, For) and _is_unit(stmt):
            yield _nested(stmt)
        else:
            for inner in stmt.bodies():
                yield from _phases(inner)


def _as_plain_loop(stmt: Stmt) -> Body:
    if isinstance(stmt, For) and stmt.thread:
        if not _is_unit(stmt) and not stmt.thread.startswith("vthread"):
            fix = f"use one of {', '.join(GRID_AXES + UNIT_AXES)}"
            raise stmt.site.error(f"the thread axis '{stmt.thread}' is unknown", fix)
        return (dataclasses.replace(stmt, thread="", extent=ops.cast(stmt.extent, stmt.var.dtype)),)
    return (stmt,)


def _bind_units(body: Body, units: dict[str, Expr]) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and _is_unit(stmt):
            result += _phase(_nested(stmt), units)
        else:
            result += _as_plain_loop(with_bodies(stmt, lambda inner: _bind_units(inner, units)))
    return tuple(result)


def _phase(loops: list[For], units: dict[str, Expr]) -> Body:
    between = [stmt for loop in loops[:-1] for stmt in loop.body[:-1]]
    lets = [stmt for stmt in between if isinstance(stmt, Let)]
    body = without_continue(_leave(loops[-1].body, loops[-1], "continue"))
    indices = {loop.var: ops.cast(units[loop.thread], loop.var.dtype) for loop in loops}
    body = substituted(rewrite([*lets, *body], _as_plain_loop), indices)
    extents = {loop.thread: loop.extent.value for loop in loops}
    takes_part = ops.all_of(ops.lt(unit, extents.get(tag, 1)) for tag, unit in units.items())
    if takes_part is not ops.TRUE:
        body = (If(takes_part, body=body, site=loops[0].site),)
    order = [*(tag for tag in units if tag not in extents), *extents]
    phase = Phase(order=tuple(units[tag] for tag in order), body=body, site=loops[0].site)
    return (*(stmt for stmt in between if isinstance(stmt, Alloc)), phase)
