"""Updates whose order does not matter: `x = x op contribution`."""

from __future__ import annotations

import math

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, const

# `if y > x: x = y` is not quite `max`, since it keeps an `x` that is NaN.
COMPARING = {"greater": "max", "less": "min"}
ATOMIC_OPS = ("add", "min", "max", "bitand", "bitor", "xor", *COMPARING)  # calls hold the position


def identity(op: str, dtype: str) -> Expr:
    """The value that a reduction starts from. Of floats, `min` and `max` ignore only NaN."""
    least, greatest = (math.nan, math.nan) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    known = {"mul": 1, "min": greatest, "max": least, "bitand": -1}
    return const(known.get(among_contributions(op), 0), dtype)


def among_contributions(op: str) -> str:
    """What combines several contributions into one."""
    return COMPARING.get(op, op)


def updated(op: str, old: Expr, contribution: Expr) -> Expr:
    """A wider contribution is applied in its own type."""
    if op in COMPARING:
        wins = ops.lt(old, contribution) if op == "greater" else ops.lt(contribution, old)
        return ops.select(wins, contribution, old)
    return ops.cast(ops.binary(op, ops.cast(old, contribution.dtype), contribution), old.dtype)
