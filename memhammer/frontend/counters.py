"""Read a `while` loop that only counts as the `for` loop that it is."""

from __future__ import annotations

from collections.abc import Sequence

from memhammer.frontend.scalars import is_scalar
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, like, var
from memhammer.ir.rewrite import replace_load
from memhammer.ir.stmt import (
    Body,
    For,
    Stmt,
    Store,
    While,
    buffers_written,
    leaves,
    rewrite,
    statements,
    with_bodies,
    with_exprs,
)


def with_counted_loops(body: Body) -> Body:
    result: list[Stmt] = []
    for original in body:
        stmt = with_bodies(original, with_counted_loops)
        result += (isinstance(stmt, While) and _counted(stmt, result)) or [stmt]
    return tuple(result)


def _counted(loop: While, before: Sequence[Stmt]) -> Body | None:
    """`j = 0`, and then `while j < n: ...; j += 1`."""
    if loop.condition.op != "lt" or not loop.body or leaves(loop.body):
        return None
    (counter, bound), (*work, last) = loop.condition.args, loop.body
    if not (counter.dtype in dtypes.INDEX_TYPES and _sets(last, counter)):
        return None
    assert isinstance(last, Store)
    step, start = last.value - counter, _start(counter, before)
    changing = buffers_written(*statements(work))
    if not (start and step.is_const and step.value > 0 and is_scalar(counter.value)):
        return None
    if counter.value in changing | bound.buffers or not bound.buffers.isdisjoint(changing):
        return None
    index = var(counter.value.name, counter.dtype, 0)
    count = (ops.binary("max", bound, start) - start - 1) // step + 1

    def numbered(expr: Expr) -> Expr:
        return replace_load(expr, counter, start + index * step)

    inner = rewrite(work, lambda stmt: [with_exprs(stmt, numbered)])
    end = Store(last.buffer, last.indices, start + count * step, site=last.site)
    return For(index, count, body=inner, site=loop.site), end


def _sets(stmt: Stmt, element: Expr) -> bool:
    return isinstance(stmt, Store) and ops.load(stmt.buffer, stmt.indices) is element


def _start(counter: Expr, before: Sequence[Stmt]) -> Expr | None:
    """A start that is not negative keeps the count from overflowing."""
    for stmt in reversed(before):
        if counter.value in buffers_written(*statements([stmt])):
            value = (
                stmt.value
                if isinstance(stmt, Store) and _sets(stmt, counter)
                else like(-1, counter)
            )
            return value if value.is_const and value.value >= 0 else None
    return None
