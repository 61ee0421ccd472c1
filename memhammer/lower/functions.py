"""Mathematical functions in terms of the few that GPUs have."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from memhammer.ir import cross_thread, dtypes, intrinsics, ops
from memhammer.ir.expr import Expr, like
from memhammer.ir.stmt import Site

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


def _bits(x: Expr) -> Expr:
    return ops.reinterpret(x, f"int{dtypes.BITS[x.dtype]}")


def _has_sign_bit(x: Expr) -> Expr:
    return ops.lt(_bits(x), 0)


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


def _minus(x: Expr | float, term: Expr) -> Expr:
    return ops.binary("sub", like(x, term), term)


def _over(x: Expr | float, divisor: Expr) -> Expr:
    return ops.binary("div", like(x, divisor), divisor)


def _half_exp(x: Expr) -> Expr:
    """Halved in the exponent, as `exp` overflows a little before `cosh` does."""
    return _call("exp2", _plus(_times(x, math.log2(math.e)), -1))


def _cosh(x: Expr) -> Expr:
    return _plus(_half_exp(x), _half_exp(_times(x, -1)))


def _sinh(x: Expr) -> Expr:
    series = _odd_series(x, *(1 / math.factorial(n) for n in (1, 3, 5, 7)))
    return _near_zero(x, 0.5, series, _minus(_half_exp(x), _half_exp(_times(x, -1))))


def _angle(rise: Expr, run: Expr) -> Expr:
    """Of a slope whose parts are not negative. Mirrors bring it below tan(pi / 8), for a series."""
    steep = ops.lt(run, rise)
    slope = _over(ops.select(steep, run, rise), ops.select(steep, rise, run))
    slope = ops.select(ops.eq(rise, run), ops.select(ops.eq(rise, 0), rise, like(1, rise)), slope)
    far = ops.lt(like(math.sqrt(2) - 1, slope), slope)
    small = ops.select(far, _over(_plus(slope, -1), _plus(slope, 1)), slope)
    angle = _odd_series(small, *((-1) ** n / (2 * n + 1) for n in range(8)))
    angle = ops.select(far, _plus(angle, math.pi / 4), angle)
    return ops.select(steep, _minus(math.pi / 2, angle), angle)


def _atan2(y: Expr, x: Expr) -> Expr:
    angle = _angle(_call("fabs", y), _call("fabs", x))
    return _copysign(ops.select(_has_sign_bit(x), _minus(math.pi, angle), angle), y)


def _other_leg(x: Expr) -> Expr:
    """sqrt(1 - x * x), without cancelling near 1."""
    return _call("sqrt", _times(_minus(1, x), _plus(x, 1)))


def _for_large(x: Expr, moderate: Expr) -> Expr:
    """`asinh` and `acosh` become log(2 * x) long before a square would overflow."""
    return ops.select(ops.lt(like(1e4, x), x), _plus(_log(x), math.log(2)), moderate)


def _asinh(x: Expr) -> Expr:
    size, square = _call("fabs", x), _times(x, x)
    excess = _plus(size, _over(square, _plus(_call("sqrt", _plus(square, 1)), 1)))
    return _copysign(_for_large(size, _log1p(excess)), x)


def _acosh(x: Expr) -> Expr:
    above = _plus(x, -1)
    root = _times(_call("sqrt", above), _call("sqrt", _plus(x, 1)))
    return _for_large(x, _log1p(_plus(above, root)))


def _atanh(x: Expr) -> Expr:
    size = _call("fabs", x)
    return _copysign(_times(_log1p(_over(_times(size, 2), _minus(1, size))), 0.5), x)


def _hypot(x: Expr, y: Expr) -> Expr:
    a, b = _call("fabs", x), _call("fabs", y)
    long, short = ops.select(ops.lt(a, b), b, a), ops.select(ops.lt(a, b), a, b)
    ratio = ops.select(ops.eq(short, 0), short, _over(short, long))
    infinite = ops.any_of(ops.eq(side, math.inf) for side in (a, b))  # even beside NaN
    size = _times(long, _call("sqrt", _plus(_times(ratio, ratio), 1)))
    return ops.select(infinite, like(math.inf, x), size)


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """In three steps, each a power of two that float32 holds."""
    rest = ops.cast(ops.binary("min", ops.binary("max", exponent, -300), 300), "int32")
    for steps in (3, 2, 1):
        step = ops.binary("div", rest, steps)
        x, rest = _times(x, ops.reinterpret((step + 127) * (1 << 23), "float32")), rest - step
    return x


def _nextafter(x: Expr, towards: Expr) -> Expr:
    bits, sign = _bits(x), -(1 << dtypes.BITS[x.dtype] - 1)
    outwards = ops.select(ops.lt(x, 0), ops.lt(towards, x), ops.lt(x, towards))
    step = ops.select(outwards, like(1, bits), like(-1, bits))
    least = ops.select(_has_sign_bit(towards), like(sign + 1, bits), like(1, bits))
    moved = ops.reinterpret(ops.select(ops.eq(x, 0), least, _plus(bits, step)), x.dtype)
    apart = ops.any_of([ops.lt(x, towards), ops.lt(towards, x)])
    return ops.select(apart, moved, ops.select(ops.eq(x, x), towards, x))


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
    "sinh": _sinh,
    "cosh": _cosh,
    "asin": lambda x: _copysign(_angle(_call("fabs", x), _other_leg(x)), x),
    "acos": lambda x: _atan2(_other_leg(x), x),
    "atan": lambda x: _copysign(_angle(_call("fabs", x), like(1, x)), x),
    "atan2": _atan2,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "hypot": _hypot,
    "ldexp": _ldexp,
    "fmod": lambda x, y: ops.binary("mod", x, y),
    "erf": _erf,
    "pow": _power,
    "copysign": _copysign,
    "round": lambda x: _call("nearbyint", x),
    "isnan": lambda x: ops.negate(ops.eq(x, x)),
    "isinf": lambda x: ops.eq(_call("fabs", x), math.inf),
    "isfinite": lambda x: ops.lt(_call("fabs", x), math.inf),
}
KNOWN = tuple(dict.fromkeys((*intrinsics.MATH, *_DERIVED, "nextafter")))


def expand(name: str, dtype: str, args: Sequence[Expr], site: Site) -> Expr:
    """Narrow floats are computed in float32."""
    if name == cross_thread.INVARIANT:
        return args[0]
    if name in ("popcount", "clz"):
        return ops.cast(_call(name, *args), dtype)
    if name in KNOWN and dtypes.is_float(args[0].dtype):
        if name == "nextafter":  # its step is that of the type itself
            return _nextafter(args[0], ops.cast(args[1], dtype))
        if args[0].dtype != "float64":
            wide = [ops.cast(arg, "float32") for arg in args]
            value = _DERIVED[name](*wide) if name in _DERIVED else _call(name, *wide)
            return ops.cast(value, dtype)
        if name in _FLOAT64:
            return _call(name, *args)
        if name in ("round", "copysign", "isnan", "isinf", "isfinite"):
            return _DERIVED[name](*args)
    cause = f"the function '{name}' is not available for {dtype}"
    raise site.error(cause, f"in float32 and narrower there are {', '.join(KNOWN)}")
