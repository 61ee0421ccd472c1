"""Habits of the GPU programs that TVM ships, in terms that our launcher and simulator accept."""

from __future__ import annotations

import math
from collections.abc import Set

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, like, total
from memhammer.ir.rewrite import transform
from memhammer.ir.stmt import Body, If, Stmt, rewrite, with_exprs


def with_whole_logarithms(body: Body) -> Body:
    """TVM's scans and sorts count their launches by `int(ceil(log2(float(n))))`.

    In whole numbers the host can work that out, and every chip agrees with it."""

    def change(expr: Expr) -> Expr:
        inner = expr.args[0] if expr.op == "cast" and expr.dtype in dtypes.INDEX_TYPES else None
        for name in ("ceil", "log2"):
            inner = inner.args[0] if inner and inner.op == "call" and inner.value == name else None
        if inner and inner.is_const and 1 <= inner.value < math.inf:
            return const(math.ceil(math.log2(inner.value)), expr.dtype)
        if not inner or inner.op != "cast" or (count := inner.args[0]).buffers:
            return expr
        if count.dtype not in dtypes.INDEX_TYPES:
            return expr
        one, zero = const(1, expr.dtype), const(0, expr.dtype)
        powers = (const(1 << bit, count.dtype) for bit in range(count.hi.bit_length()))
        return total(((ops.select(ops.lt(p, count), one, zero), 1) for p in powers), expr.dtype)

    return rewrite(body, lambda stmt: [with_exprs(stmt, lambda expr: transform(expr, change))])


def with_guarded_tests(body: Body, views: Set[Buffer]) -> Body:
    """TVM's tree attention tests its mask for the padding rows of a tile too, past the table's end.

    It counts on the table being a view of a larger tensor, and discards the answer. So where a
    branch looks up a view through another table, what lies outside is 0 and is not read."""

    def guarded(expr: Expr) -> Expr:
        if expr.op != "load" or expr.value not in views or not any(i.buffers for i in expr.args):
            return expr
        bounds = (
            test
            for index, size in zip(expr.args, expr.value.shape, strict=True)
            for test in (ops.le(like(0, index), index), ops.lt(index, ops.cast(size, index.dtype)))
        )
        return ops.select(ops.all_of(bounds), expr, const(0, expr.dtype))

    def change(stmt: Stmt) -> list[Stmt]:
        is_test = isinstance(stmt, If) and views
        return [with_exprs(stmt, lambda test: transform(test, guarded)) if is_test else stmt]

    return rewrite(body, change)
