"""Simplify and invert the indices of loops that count from 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from memhammer.schedules.softmax import algebra
from memhammer.schedules.softmax.algebra import Axes, Expr


def is_within(index: Expr, extent: Expr, axes: Axes) -> bool:
    analyzer, strength = _analyzer(axes), tvm.sym.ProofStrength.SYMBOLIC_BOUND
    return all(analyzer.can_prove(claim, strength) for claim in (index >= 0, index < extent))


def same_count(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    """Whether the products of these extents are equal."""
    one = tirx.const(1, "int64")
    counts = (math.prod((algebra.cast(n, "int64") for n in side), start=one) for side in (a, b))
    return bool(tvm.sym.Analyzer().can_prove_equal(*counts))


def simplified(value: Expr, axes: Axes) -> Expr:
    """A reshape indexes by such terms as `(i * n + j) % n`, which hide what depends on what."""
    analyzer = _analyzer(axes)

    def divided(division: Expr) -> Expr:
        """TVM does this for constant divisors only."""
        dividend, divisor = analyzer.simplify(division.a), division.b
        parts = [tirx.const(0, algebra.dtype_of(dividend)), dividend]
        if isinstance(divisor, tirx.Var):
            parts = list(tvm.sym.detect_linear_equation(dividend, [divisor])) or parts
        if not is_within(parts[1], divisor, axes):
            return division
        return parts[isinstance(division, tirx.FloorMod)]

    def plain(index: Expr) -> Expr:
        return analyzer.simplify(
            tvm_ffi.structural_map(index, ((tirx.FloorDiv, tirx.FloorMod), divided))
        )

    return algebra.replace_loads(value, lambda load: load.source[tuple(map(plain, load.indices))])


def solve(axes: Axes, indices: Sequence[Expr], values: Sequence[Expr]) -> dict[Expr, Expr] | None:
    """The one point of `axes` where the indices have these values."""
    moving = [(i, v) for i, v in zip(indices, values, strict=True) if algebra.constant(i) != 0]
    if all(isinstance(index, tirx.Var) for index, _ in moving):
        point = dict(moving)
        return point if len(point) == len(moving) and point.keys() == axes.keys() else None
    try:
        forward = tirx.IndexMap(list(axes), [index for index, _ in moving], None)
        found = forward.inverse(list(axes.values())).map_indices([value for _, value in moving])
    except (RuntimeError, TypeError, ValueError):
        return None
    return dict(zip(axes, found, strict=True))


def _analyzer(axes: Axes) -> Any:
    analyzer = tvm.sym.Analyzer()
    for axis, extent in axes.items():
        analyzer.bind(axis, tvm.ir.Range(algebra.cast(extent, algebra.dtype_of(axis))))
    return analyzer
