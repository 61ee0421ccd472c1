"""The exclusive scan along an axis of a register tile, as a call that looks elementwise."""

from __future__ import annotations

from memhammer.ir import ops
from memhammer.ir.expr import Expr

_NAME = "prefix_"


def prefix(op: str, element: Expr, axis: Expr) -> Expr:
    """`op` over the tile's elements that come before this one along the axis."""
    return ops.call(_NAME + op, element.dtype, element, axis)


def scanned_by(expr: Expr) -> str:
    """The operation of such a call, and "" for anything else."""
    is_scan = expr.op == "call" and expr.value.startswith(_NAME)
    return str(expr.value.removeprefix(_NAME)) if is_scan else ""
