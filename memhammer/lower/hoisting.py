"""Take divisions by run-time values out of the loops that do not change them.

Each is some twenty instructions, and LLVM leaves it in place because a division may trap. Ours
cannot: the back end divides by 1 in place of 0.
"""

from __future__ import annotations

import dataclasses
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
        if isinstance(stmt, For | While):
            lets, inner = name_divisions(stmt.body, *[stmt.var] if isinstance(stmt, For) else [])
            yield from lets
            stmt = dataclasses.replace(stmt, body=inner)
        yield with_bodies(stmt, hoist_divisions)


def name_divisions(body: Body, *counters: Expr) -> tuple[list[Stmt], Body]:
    """Names for the divisions that can stand in front of the body, and the body with those."""
    inner = list(statements(body))
    changing = {*counters, *(stmt.var for stmt in inner if isinstance(stmt, For | Let))}
    parts = list(walk(*(expr for stmt in inner for expr in stmt.exprs())))
    steady = [e for e in parts if _is_division(e) and not e.buffers and changing.isdisjoint(e.vars)]
    if not (steady := [e for e in steady if all(part.op != "call" for part in walk(e))]):
        return [], body
    names: dict[Expr, Expr] = {}
    replaced = functools.cache(lambda expr: transform(expr, lambda e: names.get(e, e)))
    lets: list[Stmt] = []
    for division in steady:  # the inner ones first
        value = transform(division, lambda e: names.get(e, e))
        if value.args:
            lets.append(Let(names.setdefault(value, var_like("quotient", value)), value))
    return lets, rewrite(body, lambda stmt: [with_exprs(stmt, replaced)])


def _is_division(expr: Expr) -> bool:
    return expr.op in _DIVISIONS and not dtypes.is_float(expr.dtype) and not expr.args[1].is_const
