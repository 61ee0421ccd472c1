"""Hold a product's 16-bit sums in float32, as its matrix instructions do.

Otherwise each step of a loop would round them and widen them again, which is slow and inexact.
"""

from __future__ import annotations

import dataclasses

from memhammer.frontend import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import replace_loads
from memhammer.ir.stmt import Alloc, Body, Stmt, buffers_written, rewrite, statements, with_exprs
from memhammer.plan.products import find_factors


def with_wide_sums(body: Body) -> Body:
    stmts = list(statements(body))
    products = {s for s in stmts if isinstance(s, Nest) and find_factors(s)}
    odd = (s for s in stmts if s not in products and (not isinstance(s, Nest) or s.reduce))
    fit = buffers_written(*products) - buffers_written(*odd)
    for tile in [s.buffer for s in stmts if isinstance(s, Alloc) and s.buffer in fit]:
        if tile.in_registers and tile.dtype in dtypes.HALF_TYPES:
            body = _widened(body, tile)
    return body


def _widened(body: Body, tile: Buffer) -> Body:
    """Every other store still rounds, and so does every load."""
    wide = dataclasses.replace(tile, dtype="float32")

    def rounded(expr: Expr) -> Expr:
        return replace_loads(expr, tile, lambda at: ops.cast(ops.load(wide, at), tile.dtype))

    def change(stmt: Stmt) -> list[Stmt]:
        stmt = with_exprs(stmt, rounded)
        if isinstance(stmt, Nest) and stmt.buffer is tile:
            return [dataclasses.replace(stmt, buffer=wide, value=ops.cast(stmt.value, "float32"))]
        if isinstance(stmt, Alloc) and stmt.buffer is tile:
            return [dataclasses.replace(stmt, buffer=wide)]
        return [stmt]

    return rewrite(body, change)
