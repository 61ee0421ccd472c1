"""Prove that a rescaling's factor is not infinite, as in an online softmax.

Only such a factor may be applied to each part of a sum alone: an empty part times infinity is NaN.
"""

from __future__ import annotations

import functools
import math

from memhammer.frontend import Nest
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, var
from memhammer.ir.rewrite import transform
from memhammer.ir.stmt import Body, buffers_written, statements


def finite_factors(body: Body) -> set[Nest]:
    """The nests whose value is a product with a factor that is finite or NaN."""
    found: set[Nest] = set()
    # For each tile, what any one element holds, in terms of those in the same place of other tiles.
    held: dict[Buffer, Expr] = {}

    def in_terms_of_held(nest: Nest, expr: Expr) -> Expr:
        def replace(part: Expr) -> Expr:
            if part.op != "load":
                return part
            if not part.value.in_registers or _place(part.args) != _place(nest.indices):
                return var("unknown", part.dtype)
            return held.setdefault(part.value, var(part.value.name, part.dtype))

        def vary(part: Expr) -> Expr:
            return var("unknown", part.dtype) if part in nest.axes else part

        loaded = transform(expr, replace, lambda part: part.buffers)
        return transform(loaded, vary, lambda part: not part.vars.isdisjoint(nest.axes))

    for stmt in body:
        for inner in stmt.bodies():
            found |= finite_factors(inner)
        value = None
        if isinstance(stmt, Nest) and _sets_whole_tile(stmt):
            if stmt.reduce == "max":
                more = var("unknown", stmt.buffer.dtype)
                value = ops.binary("max", in_terms_of_held(stmt, stmt.target), more)
            elif not stmt.reduce and stmt.guard is ops.TRUE:
                value = in_terms_of_held(stmt, stmt.value)
        if isinstance(stmt, Nest) and stmt.value.op == "mul" and stmt.buffer.in_registers:
            factors = (arg for arg in stmt.value.args if arg is not stmt.target)
            if any(_is_bounded(in_terms_of_held(stmt, factor)) for factor in factors):
                found.add(stmt)
        for tile in buffers_written(*statements([stmt])):
            held[tile] = value or var(tile.name, tile.dtype)
    return found


def _place(indices: tuple[Expr, ...]) -> list[Expr | None]:
    """An axis of one element may be named, or written as 0."""
    return [None if index.lo == index.hi == 0 else index for index in indices]


def _sets_whole_tile(nest: Nest) -> bool:
    in_rows = nest.buffer.in_registers and nest.buffer.dtype.startswith("float")
    return in_rows and tuple(index.extent for index in nest.indices) == nest.buffer.extents


def _is_bounded(factor: Expr) -> bool:
    if factor.op == "select":
        return all(map(_is_bounded, factor.args[1:]))
    if factor.op == "call" and factor.value in ("exp", "exp2"):
        return _is_never_positive(factor.args[0])
    return factor.is_const and math.isfinite(factor.value)


def _is_never_positive(value: Expr) -> bool:
    if value.op == "mul":
        orders = (value.args, value.args[::-1])
        return any(_is_never_positive(a) and _is_never_negative(b) for a, b in orders)
    return value.op == "sub" and _is_at_least(value.args[1], value.args[0])


def _is_never_negative(value: Expr) -> bool:
    if value.op == "mul":
        return all(map(_is_never_negative, value.args))
    return (value.is_const and value.value >= 0) or (value.op, value.value) == ("call", "fabs")


@functools.lru_cache(maxsize=256)
def _is_at_least(a: Expr, b: Expr) -> bool:
    if a.op == "max" and any(_is_at_least(arg, b) for arg in a.args):
        return True
    return a is b or (a.op == "select" and all(_is_at_least(arg, b) for arg in a.args[1:]))
