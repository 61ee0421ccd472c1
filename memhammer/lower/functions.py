"""Mathematical functions in terms of the few that GPUs have."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Expr, like

_FLOAT64 = ("sqrt", "fabs", "fma", "floor", "ceil", "trunc", "nearbyint")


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


def _tanh(x: Expr) -> Expr:
    """Near zero the usual formula cancels, and the series is exact to float32."""
    series = _times(x, _polynomial(_times(x, x), 1, -1 / 3, 2 / 15))
    return ops.select(ops.lt(_call("fabs", x), 0.125), series, _plus(_times(_sigmoid(x, 2), 2), -1))


def _copysign(x: Expr, sign: Expr) -> Expr:
    negative = ops.lt(ops.reinterpret(sign, "int32"), 0)
    return ops.select(negative, _times(_call("fabs", x), -1), _call("fabs", x))


def _erf(x: Expr) -> Expr:
    """Abramowitz and Stegun 7.1.26, with an absolute error under 2e-7 before rounding."""
    t = _call(intrinsics.RECIPROCAL, _plus(_times(_call("fabs", x), 0.3275911), 1))
    tail = _polynomial(t, 0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    return _copysign(ops.binary("sub", like(1, x), _times(tail, _exp(_times(x, x), -1))), x)


def _power(x: Expr, y: Expr) -> Expr:
    if y.is_const and y.value in (1, 2, 3, 4):
        return ops.fold("mul", [x] * int(y.value))
    size = _call("exp2", _times(y, _call("log2", _call("fabs", x))))
    half = _times(y, 0.5)
    signed = ops.select(ops.eq(_call("floor", half), half), size, _times(size, -1))
    of_negative = ops.select(ops.eq(_call("floor", y), y), signed, like(math.nan, x))
    return ops.select(ops.eq(y, 0), like(1, x), ops.select(ops.lt(x, 0), of_negative, size))


def _log1p(x: Expr) -> Expr:
    series = _times(x, _polynomial(x, 1, -1 / 2, 1 / 3, -1 / 4, 1 / 5))
    return ops.select(ops.lt(_call("fabs", x), 0.05), series, _log(_plus(x, 1)))


_DERIVED: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp10": lambda x: _exp(x, math.log(10)),
    "log": _log,
    "log10": lambda x: _times(_call("log2", x), math.log10(2)),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "tan": lambda x: ops.binary("div", _call("sin", x), _call("cos", x)),
    "erf": _erf,
    "pow": _power,
    "copysign": _copysign,
    "round": lambda x: _call("nearbyint", x),
    "isnan": lambda x: ops.negate(ops.eq(x, x)),
    "isinf": lambda x: ops.eq(_call("fabs", x), math.inf),
    "isfinite": lambda x: ops.lt(_call("fabs", x), math.inf),
}
KNOWN = (*intrinsics.MATH, *_DERIVED)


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
