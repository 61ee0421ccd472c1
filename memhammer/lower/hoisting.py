"""Take divisions by run-time values out of the loops that do not change them.

Each is some twenty instructions, and LLVM leaves it in place because a division may trap. Ours
cannot: the back end divides by 1 in place of 0.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from memhammer.ir import dtypes
from memhammer.ir.expr import Expr, var_like
from memhammer.ir.rewrite import transform, walk
from memhammer.ir.stmt import (
    Body,
    For,
    Let,
    Stmt,
    While,
    rewrite,
    statements,
    with_bodies,
    with_exprs,
)

_DIVISIONS = ("floordiv", "floormod", "div", "mod")


def hoist_divisions(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        lets, rest = _out_of(stmt) if isinstance(stmt, For | While) else ([], stmt)
        yield from lets
        yield with_bodies(rest, hoist_divisions)


def _out_of(loop: For | While) -> tuple[list[Stmt], Stmt]:
    inner = list(statements([loop]))
    changing = {stmt.var for stmt in inner if isinstance(stmt, For | Let)}
    parts = list(walk(*(expr for stmt in statements(loop.body) for expr in stmt.exprs())))
    steady = [e for e in parts if _is_division(e) and not e.buffers and changing.isdisjoint(e.vars)]
    if not (steady := [e for e in steady if all(part.op != "call" for part in walk(e))]):
        return [], loop
    names: dict[Expr, Expr] = {}
    replaced = functools.cache(lambda expr: transform(expr, lambda e: names.get(e, e)))
    lets: list[Stmt] = []
    for division in steady:  # the inner ones first
        value = transform(division, lambda e: names.get(e, e))
        if value.args:
            lets.append(Let(names.setdefault(value, var_like("quotient", value)), value))
    return lets, with_bodies(loop, lambda body: rewrite(body, lambda s: [with_exprs(s, replaced)]))


def _is_division(expr: Expr) -> bool:
    return expr.op in _DIVISIONS and not dtypes.is_float(expr.dtype) and not expr.args[1].is_const
