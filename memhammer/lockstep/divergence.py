"""Find where threads take different paths, and the copies that all of them can share."""

from __future__ import annotations

import dataclasses
import math

from memhammer.frontend import Kernel
from memhammer.ir import cross_thread, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.stmt import (
    Body,
    Control,
    Effect,
    For,
    If,
    Jump,
    Let,
    Stmt,
    Store,
    buffers_read,
    buffers_written,
    statements,
    substituted,
    with_bodies,
)


def is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Effect) and stmt.value.value == intrinsics.BARRIER


def lets_threads_exit(stmt: Stmt) -> bool:
    """Whether some threads may end in the statement while others go on."""
    apart = (s for s in statements([stmt]) if isinstance(s, Control) and s.divergent)
    return any(isinstance(s, Jump) and s.kind == "exit" for s in statements(apart))


def mark_divergence(body: Body, kernel: Kernel) -> Body:
    return _Divergence(body, kernel).marked(body)


class _Divergence:
    """Memory looks the same to all threads. Their indices differ, and what they make of those."""

    def __init__(self, body: Body, kernel: Kernel) -> None:
        self.axes = {axis for axis, index in kernel.units.items() if index.hi}
        self.varying: set[Expr | Buffer | Stmt] = {kernel.units[axis] for axis in self.axes}
        count = None
        while count != (count := len(self.varying)):
            self._known: dict[Expr, bool] = {}
            self._visit(body, apart=False, loops=())

    def _varies(self, expr: Expr) -> bool:
        if expr not in self._known:
            if expr.op == "call" and isinstance(expr.value, cross_thread.Reduced):
                varies = not self.axes.issubset(expr.value.reduction.axes)
            elif expr.op == "call" and expr.value == cross_thread.INVARIANT:
                varies = False
            else:
                named = expr.value if expr.op == "load" else expr
                varies = named in self.varying or any(map(self._varies, expr.args))
            self._known[expr] = varies
        return self._known[expr]

    def _visit(self, body: Body, apart: bool, loops: tuple[Stmt, ...]) -> None:
        for stmt in body:
            varies = stmt in self.varying or any(map(self._varies, stmt.exprs()))
            if isinstance(stmt, Let) and varies:
                self.varying.add(stmt.var)
            elif isinstance(stmt, Store) and stmt.buffer.in_registers and (varies or apart):
                self.varying.add(stmt.buffer)
            elif isinstance(stmt, Jump) and apart:
                self.varying.update(loops if stmt.kind == "exit" else loops[-1:])
            elif isinstance(stmt, Control):
                # With a barrier, the program promises that all threads come this way.
                together = any(map(is_barrier, statements([stmt])))
                if together:
                    self.varying.discard(stmt)
                elif varies:
                    self.varying.add(stmt)
                inside = loops if isinstance(stmt, If) or together else (*loops, stmt)
                for inner in stmt.bodies():
                    self._visit(inner, (apart or varies) and not together, inside)

    def marked(self, body: Body) -> Body:
        return tuple(
            dataclasses.replace(with_bodies(stmt, self.marked), divergent=stmt in self.varying)
            if isinstance(stmt, Control)
            else stmt
            for stmt in body
        )


def share_copies(body: Body, kernel: Kernel) -> Body:
    """Deal out the elements of each `auto_copy` block that every thread would copy whole."""
    result: list[Stmt] = []
    for position, stmt in enumerate(body):
        if lets_threads_exit(stmt):
            return (*result, *body[position:])
        if isinstance(stmt, Control) and not stmt.divergent:
            stmt = _shared(stmt, kernel) or with_bodies(stmt, lambda b: share_copies(b, kernel))
        result.append(stmt)
    return tuple(result)


def _shared(first: Control, kernel: Kernel) -> Stmt | None:
    loops: list[For] = []
    body: Body = (first,)
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.extent.is_const:
        loops.append(loop)
        body = loop.body
    inner = list(statements(body))
    if not loops or not all(s.site.auto_copy for s in [first, *inner]):
        return None
    stores = [stmt for stmt in inner if isinstance(stmt, Store)]
    read, written = buffers_read(*inner), buffers_written(*inner)
    own = {stmt.var for stmt in inner if isinstance(stmt, Let)} | {loop.var for loop in loops}
    used = {name for stmt in inner for expr in stmt.exprs() for name in expr.vars}
    may_differ = {*kernel.units.values(), *(kernel.scalars - kernel.launch_scalars - own)}
    if (
        not all(isinstance(stmt, Store | Let | If) for stmt in inner)
        or any(buffer.in_registers for buffer in read | written)
        or not read.isdisjoint(written)
        or not used.isdisjoint(may_differ)
        or not all(loop.var in ops.load(s.buffer, s.indices).vars for s in stores for loop in loops)
    ):
        return None
    count = math.prod(loop.extent.value for loop in loops)
    step = var("step", "int32", 0, (count - 1) // kernel.unit_count)
    point = rest = step * kernel.unit_count + kernel.unit_number
    indices = {}
    for loop in reversed(loops):
        indices[loop.var], rest = rest % loop.extent.value, rest // loop.extent.value
    copy = If(ops.lt(point, count), body=substituted(body, indices), site=first.site)
    return For(step, const(step.extent), body=(copy,), divergent=True, site=first.site)
