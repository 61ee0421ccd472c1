"""Find the float products that LLVM could fuse into an addition.

TVM's LLVM targets fuse wherever they can, in every type and whatever the instructions' flags. The
lowering has already chosen which multiply-adds round once, so these products must be kept apart.
"""

from __future__ import annotations

from collections import defaultdict

from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.stmt import Body, Let, Store, statements

_SEEN_THROUGH = ("select", "cast", "reinterpret", "pack", "extract")


def added_products(body: Body) -> set[Expr]:
    sources: dict[Expr | Buffer, list[Expr]] = defaultdict(list)  # of each name and register tile
    unvisited: list[Expr] = []
    for stmt in statements(body):
        unvisited += stmt.exprs()
        if isinstance(stmt, Let):
            sources[stmt.var].append(stmt.value)
        elif isinstance(stmt, Store) and stmt.buffer.in_registers:
            sources[stmt.buffer].append(stmt.value)

    addends: list[Expr] = []
    visited: set[Expr] = set()
    while unvisited:
        if (expr := unvisited.pop()) not in visited:
            visited.add(expr)
            unvisited += expr.args
            if expr.op in ("add", "sub") and dtypes.is_float(expr.dtype):
                addends += expr.args

    products = set()
    while addends:
        expr = addends.pop()
        if expr.op == "mul" and dtypes.is_float(expr.dtype):
            products.add(expr)
        elif expr.op in _SEEN_THROUGH:
            addends += expr.args
        else:
            addends += sources.pop(expr.value if expr.op == "load" else expr, ())
    return products
