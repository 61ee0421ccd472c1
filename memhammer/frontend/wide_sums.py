"""Hold a product's 16-bit sums in float32, as its matrix instructions do.

Otherwise each step of a loop would round them and widen them again, which is slow and inexact.
"""

from __future__ import annotations

import dataclasses

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import replace_loads
from memhammer.ir.stmt import Alloc, Body, Stmt, Store, rewrite, statements, with_exprs


def with_wide_sums(body: Body) -> Body:
    sums = (s.buffer for s in statements(body) if isinstance(s, Store) and _added_product(s))
    for tile in list(dict.fromkeys(sums)):
        body = _widened(body, tile)
    return body


def _added_product(store: Store) -> Expr | None:
    """What the store adds to its element of a 16-bit accumulator, in either type."""
    tile, value = store.buffer, store.value
    if tile.scope != "wmma.accumulator" or tile.dtype not in dtypes.HALF_TYPES:
        return None
    value = value.args[0] if value.op == "cast" and value.args[0].dtype == "float32" else value
    if value.op != "add":
        return None
    old = ops.cast(ops.load(tile, store.indices), value.dtype)
    term = value.args[value.args[0] is old]
    return term if old in value.args and term.op == "mul" and tile not in term.buffers else None


def _widened(body: Body, tile: Buffer) -> Body:
    """Every other store still rounds, and so does every load."""
    wide = dataclasses.replace(tile, dtype="float32")

    def rounded(expr: Expr) -> Expr:
        return replace_loads(expr, tile, lambda at: ops.cast(ops.load(wide, at), tile.dtype))

    def change(original: Stmt) -> list[Stmt]:
        stmt = with_exprs(original, rounded)
        if isinstance(stmt, Alloc) and stmt.buffer is tile:
            return [dataclasses.replace(stmt, buffer=wide)]
        if not (isinstance(original, Store) and isinstance(stmt, Store) and stmt.buffer is tile):
            return [stmt]
        value = ops.cast(stmt.value, "float32")
        if term := _added_product(original):
            value = ops.binary("add", ops.load(wide, stmt.indices), ops.cast(term, "float32"))
        return [dataclasses.replace(stmt, buffer=wide, value=value)]

    return rewrite(body, change)
