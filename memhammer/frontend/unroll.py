"""Unroll the loops that walk through register tiles, since registers have no run-time index."""

from __future__ import annotations

from collections.abc import Iterator

from memhammer.frontend.kernel import Nest
from memhammer.ir.expr import const
from memhammer.ir.rewrite import loads
from memhammer.ir.stmt import (
    Body,
    For,
    Jump,
    Stmt,
    copied,
    rewrite,
    statements,
)

MOST_STATEMENTS = 256  # that one loop may unroll to; past it, registers are picked by comparisons


def unroll_register_loops(body: Body) -> Body:
    def change(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, For) and _should_unroll(stmt):
            for step in range(stmt.extent.value):
                yield from copied(stmt.body, {stmt.var: const(step, stmt.var.dtype)})
        else:
            yield stmt

    return rewrite(body, change)


def _should_unroll(loop: For) -> bool:
    inner = list(statements(loop.body))
    if not loop.extent.is_const or loop.extent.value * len(inner) > MOST_STATEMENTS:
        return False
    if loop.stages > 1 or any(isinstance(stmt, Jump) for stmt in inner):
        return False
    accesses = loads(*(expr for stmt in inner for expr in stmt.exprs()))
    accesses += [stmt.target for stmt in inner if isinstance(stmt, Nest)]
    return any(access.value.in_registers and loop.var in access.vars for access in accesses)
