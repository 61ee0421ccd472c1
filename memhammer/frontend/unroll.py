"""Unroll the loops that walk through register tiles, since registers have no run-time index."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from memhammer.frontend.kernel import Nest
from memhammer.ir.expr import Expr, const, var_like
from memhammer.ir.rewrite import loads, substitute
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    Jump,
    Let,
    Stmt,
    reindexed,
    rewrite,
    statements,
    with_bodies,
    with_exprs,
)

MOST_STATEMENTS = 256  # that one loop may unroll to; past it, registers are picked by comparisons


def unroll_register_loops(body: Body) -> Body:
    def change(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, For) and _should_unroll(stmt):
            for step in range(stmt.extent.value):
                yield from _copy(stmt.body, {stmt.var: const(step, stmt.var.dtype)})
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


def _copy(body: Body, values: dict[Expr, Expr]) -> Body:
    """The body with `values` put in, and with variables and buffers of its own."""
    result = []
    for original in body:
        stmt = with_exprs(original, lambda expr: substitute(expr, values))
        if isinstance(stmt, For | Let):
            values[stmt.var] = var_like(stmt.var.value, stmt.var)
            stmt = dataclasses.replace(stmt, var=values[stmt.var])
        result.append(with_bodies(stmt, lambda inner: _copy(inner, values)))
    copied = tuple(result)
    for buffer in [stmt.buffer for stmt in body if isinstance(stmt, Alloc)]:
        copied = reindexed(copied, buffer, dataclasses.replace(buffer), lambda indices: indices)
    return copied
