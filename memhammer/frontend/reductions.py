"""Recognize updates whose order does not matter."""

from __future__ import annotations

import math

from memhammer.frontend.kernel import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, const, terms

_COMBINERS = ("add", "mul", "min", "max", "bitand", "bitor", "xor", "and", "or")


def as_reduction(nest: Nest) -> tuple[str, Expr] | None:
    """(operation, contribution) if the nest is `x = x op contribution`."""
    target, value = nest.target, nest.value
    if value.op == "sum":
        found = ("add", value - target) if terms(value)[0].get(target) == 1 else None
    else:
        op = "add" if value.op == "sub" else value.op
        rest = _without(value, target, op) if op in _COMBINERS else None
        found = ({"and": "bitand", "or": "bitor"}.get(op, op), rest) if rest else None
    others = [nest.guard, *nest.indices, found[1]] if found else []
    return None if any(nest.buffer in expr.buffers for expr in others) else found


def _without(value: Expr, target: Expr, op: str) -> Expr | None:
    """`rest`, such that `value` is `target op rest`."""
    if target.value not in value.buffers:
        return None
    if value.op == "sub" and op == "add":
        if value.args[0] is target:
            return ops.binary("mul", value.args[1], -1)
        rest = _without(value.args[0], target, op)
        return rest and ops.binary("sub", rest, value.args[1])
    for position, arg in enumerate(value.args if value.op == op else ()):
        others = value.args[:position] + value.args[position + 1 :]
        if arg is target:
            return others[0] if len(others) == 1 else ops.rebuild(value, others)
        if rest := _without(arg, target, op):
            return ops.rebuild(value, (rest, *others))
    return None


def identity(op: str, dtype: str) -> Expr:
    """The value that a reduction starts from. Of floats, `min` and `max` ignore only NaN."""
    least, greatest = (math.nan, math.nan) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    return const({"mul": 1, "min": greatest, "max": least, "bitand": -1}.get(op, 0), dtype)
