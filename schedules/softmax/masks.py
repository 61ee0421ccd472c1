"""Bound the keys that a mask lets a tile of queries see.

Every bound holds for all values of the sizes, scalars and tables. What is not understood is taken
to hide nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import tvm
from tvm import tirx

from memhammer.schedules._accesses import find
from memhammer.schedules.softmax import algebra
from memhammer.schedules.softmax.algebra import Expr
from memhammer.schedules.softmax.definitions import Axes

_TRUE, _FALSE = tirx.const(True), tirx.const(False)
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max)
_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)
_MOST_CASES = 4  # selects, minima and maxima in one comparison, each of which doubles the work


@dataclass(frozen=True)
class Span:
    """The least and the greatest key, in int64. None is no bound."""

    first: Expr | None = None
    last: Expr | None = None


def visible(logit: Expr) -> Expr:
    """A condition without which the logit is -inf."""
    logit = algebra.unrounded(logit)
    if algebra.constant(logit) == -math.inf:
        return _FALSE
    if choice := algebra.as_choice(logit):
        condition, then, otherwise = choice
        return _chosen(condition, visible(then), visible(otherwise))
    if (scaled := algebra.as_scaled(logit)) and scaled[1] > 0:
        return visible(scaled[0])
    if isinstance(logit, tirx.Add | tirx.Min):
        return tirx.And(visible(logit.a), visible(logit.b))
    return visible(logit.a) if isinstance(logit, tirx.Sub) else _TRUE


def _chosen(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return tirx.Or(tirx.And(condition, then), tirx.And(tirx.Not(condition), otherwise))


def key_span(condition: Expr, key: Expr, rows: Axes) -> Span:
    """Outside it, the condition fails for all values of the variables `rows`."""
    return _Solver(key, rows).span(condition, holds=True) or Span()


class _Solver:
    """Its spans are None where no key will do."""

    def __init__(self, key: Expr, rows: Axes) -> None:
        self.wide = {name: tirx.Var(name.name, "int64") for name in (key, *rows)}
        self.key = self.wide[key]
        self.moving = [*self.wide, *self.wide.values()]
        self.rows = {
            self.wide[row]: tvm.sym.IntervalSet(_int64(0), algebra.cast(extent, "int64") - 1)
            for row, extent in rows.items()
        }

    def span(self, condition: Expr, holds: bool) -> Span | None:
        if isinstance(condition, tirx.IntImm):
            return Span() if bool(condition.value) == holds else None
        if isinstance(condition, tirx.Not):
            return self.span(condition.a, not holds)
        if choice := algebra.as_choice(condition):
            return self.span(_chosen(*choice), holds)
        if isinstance(condition, tirx.And | tirx.Or):
            join = _both if isinstance(condition, tirx.And) == holds else _either
            return join(self.span(condition.a, holds), self.span(condition.b, holds))
        if isinstance(condition, tirx.EQ | tirx.NE) and _is_index(condition.a):
            equal = tirx.And(condition.a <= condition.b, condition.a >= condition.b)
            return self.span(equal, holds == isinstance(condition, tirx.EQ))
        if isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE) and _is_index(condition.a):
            a, b = self._widened(condition.a), self._widened(condition.b)
            excess = a - b if isinstance(condition, tirx.LT | tirx.LE) else b - a
            excess += int(isinstance(condition, tirx.LT | tirx.GT))
            return self._at_most_zero(excess if holds else 1 - excess)
        return Span()

    def _widened(self, index: Expr) -> Expr:
        """Moving a term to a comparison's other side must not overflow."""
        if isinstance(index, _ARITHMETIC + _DIVISIONS):
            return type(index)(self._widened(index.a), self._widened(index.b))
        if isinstance(index, tirx.Cast) and _is_index(index.value):
            return self._widened(index.value)
        if choice := algebra.as_choice(index):
            return tirx.Select(choice[0], self._widened(choice[1]), self._widened(choice[2]))
        return self.wide[index] if index in self.wide else algebra.cast(index, "int64")

    def _at_most_zero(self, excess: Expr) -> Span | None:
        cases = [x for x in _parts(excess, "Select", "Min", "Max") if self._moves(x)]
        if len(cases) > _MOST_CASES:
            return Span()
        if cases:
            case = cases[-1]
            condition, *sides = algebra.as_choice(case) or _extreme_as_choice(case)
            then, otherwise = (algebra.replace_part(excess, case, side) <= 0 for side in sides)
            return self.span(_chosen(condition, then, otherwise), holds=True)
        if line := _line(excess, self.key):
            slope, rest = line
            if slope == 0 or (least := self._least(rest)) is None:
                return Span()
            return Span(last=-least // slope) if slope > 0 else Span(first=-(least // slope))
        # As in `key // 64 <= query // 64`: solve for the quotient, and then for its dividend.
        for part in _parts(excess, "FloorDiv"):
            quotient = tirx.Var("quotient", "int64")
            line = _line(algebra.replace_part(excess, part, quotient), quotient)
            if line and line[0] and _has_plain_divisor(part) and algebra.depends(part, [self.key]):
                slope, rest = line
                if not algebra.depends(rest, [self.key]):
                    if slope > 0:
                        return self._at_most_zero(part.a - (-rest // slope + 1) * part.b + 1)
                    return self._at_most_zero(-(rest // slope) * part.b - part.a)
        return Span()

    def _moves(self, value: Expr) -> bool:
        is_select = isinstance(value, tirx.Select)
        return algebra.depends(value, self.moving if is_select else [self.key])

    def _least(self, value: Expr) -> Expr | None:
        """Over the rows, if it can be worked out before any of them is looked at."""
        opaque = _parts(value, "TensorLoad", "Call", "Cast", "Select")
        opaque += [x for x in _parts(value, "FloorDiv", "FloorMod") if not _has_plain_divisor(x)]
        if algebra.depends(opaque, self.moving):
            return None
        least = tvm.sym.Analyzer().int_set(value, self.rows).min_value
        is_bounded = algebra.dtype_of(least) == "int64" and not algebra.depends(least, self.moving)
        return least if is_bounded else None


def _both(a: Span | None, b: Span | None) -> Span | None:
    if a is None or b is None:
        return None

    def tighter(pick: type, x: Expr | None, y: Expr | None) -> Expr | None:
        return y if x is None else x if y is None else pick(x, y)

    return Span(tighter(tirx.Max, a.first, b.first), tighter(tirx.Min, a.last, b.last))


def _either(a: Span | None, b: Span | None) -> Span | None:
    if a is None or b is None:
        return a or b

    def looser(pick: type, x: Expr | None, y: Expr | None) -> Expr | None:
        return None if x is None or y is None else pick(x, y)

    return Span(looser(tirx.Min, a.first, b.first), looser(tirx.Max, a.last, b.last))


def _int64(number: int) -> Expr:
    return tirx.const(number, "int64")


def _is_index(value: Expr) -> bool:
    return algebra.dtype_of(value) in ("int32", "int64")


def _parts(value: Expr, *kinds: str) -> list[Expr]:
    return algebra.distinct(part for kind in kinds for part in find(value, kind))


def _extreme_as_choice(extreme: Expr) -> tuple[Expr, Expr, Expr]:
    a, b = extreme.a, extreme.b
    return (a <= b if isinstance(extreme, tirx.Min) else a >= b), a, b


def _has_plain_divisor(division: Expr) -> bool:
    return isinstance(division.b, tirx.IntImm) and division.b.value > 0


def _line(value: Expr, variable: Expr) -> tuple[int, Expr] | None:
    """The constant slope and the rest, if the value is linear in the variable."""
    found = tvm.sym.detect_linear_equation(value, [variable])
    if not found or algebra.depends(found[1], [variable]):
        return None
    slope = tvm.sym.Analyzer().simplify(found[0])
    return (int(slope.value), found[1]) if isinstance(slope, tirx.IntImm) else None
