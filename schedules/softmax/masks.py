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
from memhammer.schedules.softmax.algebra import Axes, Expr

FAINT = -1e20  # a mask that sets logits to this or less stands for -inf
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max)
_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)
_MOST_CASES = 4  # selects, minima and maxima in one comparison, each of which doubles the work


@dataclass(frozen=True)
class Span:
    """The least and the greatest key, in int64. None is no bound."""

    first: Expr | None = None
    last: Expr | None = None


def key_span(logit: Expr, key: Expr, length: Expr, rows: Axes) -> Span:
    """Outside it, no key has any weight, for all values of the variables `rows`."""
    solver = _Solver(key, rows)
    span = solver.span(_above(logit, -math.inf), holds=True) or Span()
    seen = _above(logit, FAINT)
    has_bias = any(map(algebra.is_float, find(logit, "TensorLoad")))
    if has_bias or algebra.same(seen, _above(logit, -math.inf)):
        return span
    # A finite mask hides a key only from a row that sees another. Else all its keys weigh alike.
    narrow, all_see = solver.span(seen, holds=True), solver.all_rows_see(seen, length)
    if narrow is None or all_see is None:
        return span

    def chosen(tight: Expr | None, loose: Expr | None, end: Expr) -> Expr | None:
        return (
            loose if tight is None else tirx.Select(all_see, tight, end if loose is None else loose)
        )

    last = algebra.cast(length, "int64") - 1
    return Span(chosen(narrow.first, span.first, _int64(0)), chosen(narrow.last, span.last, last))


def _above(logit: Expr, floor: float) -> Expr:
    """A condition without which the logit is no more than about `floor`."""
    logit = algebra.unrounded(logit)
    if (known := algebra.constant(logit)) is not None:
        return tirx.const(not known <= floor)
    if choice := algebra.as_choice(logit):
        condition, then, otherwise = choice
        return _chosen(condition, _above(then, floor), _above(otherwise, floor))
    if (scaled := algebra.as_scaled(logit)) and scaled[1] > 0:
        return _above(scaled[0], floor / scaled[1])
    if isinstance(logit, tirx.Add | tirx.Min):
        return tirx.all(_above(logit.a, floor), _above(logit.b, floor))
    return _above(logit.a, floor) if isinstance(logit, tirx.Sub) else tirx.const(True)


def _chosen(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`tirx.all` and `tirx.any` fold constants."""
    if algebra.same(then, otherwise):
        return then
    return tirx.any(tirx.all(condition, then), tirx.all(tirx.Not(condition), otherwise))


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
        excess = self._excess(condition, holds)
        return Span() if excess is None else self._at_most_zero(excess)

    def all_rows_see(self, condition: Expr, length: Expr) -> Expr | None:
        """A test that each row has a key for which a conjunction of linear bounds holds."""
        firsts, lasts = [_int64(0)], [algebra.cast(length, "int64") - 1]
        for excess in self._conjuncts(condition, holds=True):
            line = None if excess is None else _line(excess, self.key)
            if line is None or line[0] == 0:
                return None
            slope, rest = line
            lasts += [_limit(slope, rest)] if slope > 0 else []
            firsts += [_limit(slope, rest)] if slope < 0 else []
        analyzer = tvm.sym.Analyzer()
        gaps = [self._least(analyzer.simplify(last - first)) for first in firsts for last in lasts]
        known = [gap >= 0 for gap in gaps if gap is not None]
        return tirx.all(*known) if len(known) == len(gaps) else None

    def _conjuncts(self, condition: Expr, holds: bool) -> list[Expr | None]:
        if isinstance(condition, tirx.Not):
            return self._conjuncts(condition.a, not holds)
        if isinstance(condition, tirx.And if holds else tirx.Or):
            return self._conjuncts(condition.a, holds) + self._conjuncts(condition.b, holds)
        return [self._excess(condition, holds)]

    def _excess(self, comparison: Expr, holds: bool) -> Expr | None:
        """What is at most 0 just where a comparison of indices has this outcome."""
        if not isinstance(comparison, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            return None
        if not _is_index(comparison.a):
            return None
        a, b = self._widened(comparison.a), self._widened(comparison.b)
        excess = a - b if isinstance(comparison, tirx.LT | tirx.LE) else b - a
        excess += int(isinstance(comparison, tirx.LT | tirx.GT))
        return excess if holds else 1 - excess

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
            limit = _limit(slope, least)
            return Span(last=limit) if slope > 0 else Span(first=limit)
        # As in `key // 64 <= query // 64`: solve for the quotient, and then for its dividend.
        for part in _parts(excess, "FloorDiv"):
            quotient = tirx.Var("quotient", "int64")
            line = _line(algebra.replace_part(excess, part, quotient), quotient)
            if line and line[0] and _has_plain_divisor(part) and algebra.depends(part, [self.key]):
                slope, rest = line
                if not algebra.depends(rest, [self.key]):
                    if slope > 0:
                        return self._at_most_zero(part.a - (_limit(slope, rest) + 1) * part.b + 1)
                    return self._at_most_zero(_limit(slope, rest) * part.b - part.a)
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


def _limit(slope: int, rest: Expr) -> Expr:
    """The greatest x with `slope * x + rest <= 0`, or for a negative slope the least."""
    return -rest // slope if slope > 0 else (rest - slope - 1) // -slope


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
