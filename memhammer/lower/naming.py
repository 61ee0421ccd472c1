"""Name what is computed more than once, so that the output is a list of short statements."""

from __future__ import annotations

import dataclasses
from collections import ChainMap, Counter
from collections.abc import Iterator

from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Expr, fits, from_terms, node, terms, var
from memhammer.ir.rewrite import join_digits, walk
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Let,
    Stmt,
    Store,
    While,
    statements,
    with_bodies,
    with_exprs,
)


def _is_pure(expr: Expr) -> bool:
    return not expr.buffers and (expr.op != "call" or expr.value in intrinsics.MATH)


def _parts(expr: Expr, is_offset: bool) -> tuple[Expr, ...]:
    """A sum's varying part is one value, so that the constant can become an immediate offset."""
    if expr.op == "sum" and expr.value[1]:
        # An offset into a buffer is far from its type's limits.
        apart = is_offset or fits(terms(expr)[0], 0, expr)
        return (from_terms(terms(expr)[0], 0, expr.dtype),) if apart else expr.args
    if expr.op == "sum" and (joined := join_digits(expr, deep=False)) is not expr:
        return (joined,)
    return expr.args


def name_common_values(body: Body) -> Body:
    uses: Counter[Expr] = Counter()
    parts: dict[Expr, tuple[Expr, ...]] = {}
    stack = [expr for stmt in statements(body) for expr in stmt.exprs()]
    offsets = {e.args[0] for e in walk(*stack) if e.op in ("load", "address")}
    offsets |= {stmt.indices[0] for stmt in statements(body) if isinstance(stmt, Store)}
    while stack:
        expr = stack.pop()
        uses[expr] += 1
        if uses[expr] == 1:
            parts[expr] = _parts(expr, expr in offsets)
            stack += parts[expr]

    def block(stmts: Body, outer: ChainMap[Expr, Expr]) -> Iterator[Stmt]:
        names = outer.new_child()
        lets: list[Stmt] = []

        def visit(expr: Expr, root: bool = False) -> Expr:
            if expr in names or not expr.args:
                return names.get(expr, expr)
            args = tuple(map(visit, parts[expr]))
            if expr.op == "sum" and len(set(args)) < len(args):  # a term, and its name
                new = ops.rebuild(expr, args)
            elif parts[expr] is expr.args:
                new = node(expr.op, expr.dtype, args, expr.value)
            else:
                new = (
                    node("sum", expr.dtype, args, ((1,), expr.value[1]))
                    if expr.value[1]
                    else args[0]
                )
            cheap = new.op in ("var", "const", "extract") or (
                new.op == "sum" and new.value[0] == (1,)
            )
            if uses[expr] < 2 or cheap or root or not _is_pure(expr):
                return new
            names[expr] = var("t", expr.dtype)
            lets.append(Let(names[expr], new))
            return names[expr]

        for stmt in stmts:
            if isinstance(stmt, Let):
                changed: Stmt = dataclasses.replace(stmt, value=visit(stmt.value, root=True))
                if _is_pure(stmt.value) and stmt.value.args:
                    names[stmt.value] = stmt.var
            else:
                changed = stmt if isinstance(stmt, While) else with_exprs(stmt, visit)
            yield from lets
            lets.clear()
            yield with_bodies(changed, lambda inner: block(inner, names))

    return tuple(block(body, ChainMap()))


def without_unused(body: Body) -> Body:
    """Drop the names and register tiles that nothing reads."""
    needed: set[object] = set()

    def visit(block: Body) -> Iterator[Stmt]:
        kept = []
        for stmt in reversed(block):
            if isinstance(stmt, Let) and stmt.var not in needed:
                continue
            if isinstance(stmt, Alloc) and stmt.buffer not in needed:
                continue
            kept.append(with_bodies(stmt, visit))
            needed.update(n for expr in stmt.exprs() for n in (*expr.vars, *expr.buffers))
            needed.add(getattr(stmt, "buffer", None))
        return reversed(kept)

    return tuple(visit(body))
