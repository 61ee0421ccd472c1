"""Mathematical functions in terms of the few that GPUs have."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Expr, like

_FLOAT64 = ("sqrt", "fabs", "fma", "floor", "ceil", "trunc", "nearbyint")
_TAU_IN_FLOAT32 = 6.2831854820251465


def _call(name: str, *args: Expr) -> Expr:
    return ops.call(name, args[0].dtype, *args)


def _times(x: Expr, factor: Expr | float) -> Expr:
    return ops.binary("mul", x, factor)


def _plus(x: Expr, term: Expr | float) -> Expr:
    return ops.binary("add", x, term)


def _polynomial(x: Expr, *coefficients: float) -> Expr:
    result = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = _plus(_times(result, x), coefficient)
    return result


def _exp(x: Expr, scale: float = 1) -> Expr:
    return _call("exp2", _times(x, scale * math.log2(math.e)))


def _log(x: Expr) -> Expr:
    return _times(_call("log2", x), math.log(2))


def _sigmoid(x: Expr, scale: float = 1) -> Expr:
    return _call(intrinsics.RECIPROCAL, _plus(_exp(x, -scale), 1))


def _near_zero(x: Expr, limit: float, series: Expr, elsewhere: Expr) -> Expr:
    """Formulas that cancel, and instructions with an absolute error, lose small results."""
    return ops.select(ops.lt(_call("fabs", x), limit), series, elsewhere)


def _odd_series(x: Expr, *coefficients: float) -> Expr:
    return _times(x, _polynomial(_times(x, x), *coefficients))


def _tanh(x: Expr) -> Expr:
    series = _odd_series(x, 1, -1 / 3, 2 / 15)
    return _near_zero(x, 0.125, series, _plus(_times(_sigmoid(x, 2), 2), -1))


def _log1p(x: Expr) -> Expr:
    series = _times(x, _polynomial(x, 1, -1 / 2, 1 / 3, -1 / 4, 1 / 5))
    return _near_zero(x, 0.05, series, _log(_plus(x, 1)))


def _copysign(x: Expr, sign: Expr) -> Expr:
    return ops.select(_has_sign_bit(sign), _times(_call("fabs", x), -1), _call("fabs", x))


def _has_sign_bit(x: Expr) -> Expr:
    return ops.lt(ops.reinterpret(x, "int32"), 0)


def _erf(x: Expr) -> Expr:
    """Abramowitz and Stegun 7.1.26, with an absolute error under 2e-7 before rounding."""
    t = _call(intrinsics.RECIPROCAL, _plus(_times(_call("fabs", x), 0.3275911), 1))
    tail = _polynomial(t, 0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    size = ops.binary("sub", like(1, x), _times(tail, _exp(_times(x, x), -1)))
    terms = (2 / math.sqrt(math.pi) / n for n in (1, -3, 10, -42, 216))
    return _near_zero(x, 0.5, _odd_series(x, *terms), _copysign(size, x))


def _within_a_turn(x: Expr) -> Expr:
    """The instructions lose a bit each time that the angle doubles, so whole turns go first."""
    turns = _call("nearbyint", _times(x, 1 / math.tau))
    rest = _call("fma", turns, like(-_TAU_IN_FLOAT32, x), x)
    return _call("fma", turns, like(_TAU_IN_FLOAT32 - math.tau, x), rest)


def _sin(x: Expr) -> Expr:
    series = _odd_series(x, 1, -1 / 6, 1 / 120)
    return _near_zero(x, 0.25, series, _call("sin", _within_a_turn(x)))


def _cos(x: Expr) -> Expr:
    return _call("cos", _within_a_turn(x))


def _is_whole(x: Expr) -> Expr:
    return ops.eq(_call("floor", x), x)


def _power(x: Expr, y: Expr) -> Expr:
    """With C's special cases, in which an infinite exponent counts as even."""
    if y.is_const and y.value in (1, 2, 3, 4):
        return ops.fold("mul", [x] * int(y.value))
    base = _call("fabs", x)
    is_one = ops.any_of([ops.eq(y, 0), ops.eq(base, 1)])  # where the exponent would be 0 * inf
    size = ops.select(is_one, like(1, x), _call("exp2", _times(y, _call("log2", base))))
    odd = ops.all_of([_is_whole(y), ops.negate(_is_whole(_times(y, 0.5)))])
    signed = ops.select(ops.all_of([odd, _has_sign_bit(x)]), _times(size, -1), size)
    no_root = ops.all_of([ops.lt(x, 0), ops.lt(base, math.inf), ops.negate(_is_whole(y))])
    return ops.select(no_root, like(math.nan, x), signed)


_DERIVED: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp10": lambda x: _exp(x, math.log(10)),
    "log": _log,
    "log10": lambda x: _times(_call("log2", x), math.log10(2)),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: ops.binary("div", _sin(x), _cos(x)),
    "erf": _erf,
    "pow": _power,
    "copysign": _copysign,
    "round": lambda x: _call("nearbyint", x),
    "isnan": lambda x: ops.negate(ops.eq(x, x)),
    "isinf": lambda x: ops.eq(_call("fabs", x), math.inf),
    "isfinite": lambda x: ops.lt(_call("fabs", x), math.inf),
}
KNOWN = tuple(dict.fromkeys((*intrinsics.MATH, *_DERIVED)))


def expand(name: str, dtype: str, args: Sequence[Expr]) -> Expr | None:
    """None for a function that we lack in this type. Narrow floats are computed in float32."""
    if name in ("popcount", "clz"):
        return ops.cast(_call(name, *args), dtype)
    if name not in KNOWN or not dtypes.is_float(args[0].dtype):
        return None
    if args[0].dtype == "float64":
        exact = name in ("round", "isnan", "isinf", "isfinite")
        return _call(name, *args) if name in _FLOAT64 else _DERIVED[name](*args) if exact else None
    wide = [ops.cast(arg, "float32") for arg in args]
    return ops.cast(_DERIVED[name](*wide) if name in _DERIVED else _call(name, *wide), dtype)
