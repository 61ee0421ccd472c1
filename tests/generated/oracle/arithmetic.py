"""Each type's arithmetic, on Python's own integers and floats."""

import functools
import math

import ml_dtypes
import numpy as np

# Sums of whole numbers that stay this small are exact in any order, and fused or not.
_EXACT_UP_TO = {"bfloat16": 256, "float16": 2048, "float32": 1 << 20, "float64": 1 << 48}
_ROUNDING = {
    "fabs": np.fabs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "nearbyint": np.rint,
    "copysign": np.copysign,
}
_APPROXIMATE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh")},
    "pow": np.float_power,  # np.power takes a square root for 0.5, which differs at -inf
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": math.erf,
}
FUNCTIONS = _ROUNDING | _APPROXIMATE


class Undefined(Exception):
    """The program breaks a promise, or has more than one right result."""


@functools.cache
def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def is_float(dtype):
    return "float" in dtype


@functools.cache
def limits(dtype):
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def wrapped(value, dtype):
    least, most = limits(dtype)
    return (value - least) % (most - least + 1) + least


def result(value, dtype):
    """What an operation gives whose mathematical result is `value`."""
    if dtype in _EXACT_UP_TO:
        if math.isfinite(value) and (abs(value) > _EXACT_UP_TO[dtype] or value % 1):
            raise Undefined(f"inexact: {value} in {dtype} depends on the order of rounding")
        return value
    least, most = limits(dtype)
    if least <= value <= most:
        return value
    if dtype in ("int32", "int64"):
        raise Undefined(f"overflow: {value} in {dtype}")
    return wrapped(value, dtype)


def cast(value, dtype):
    if dtype == "bool":
        return bool(value)
    if is_float(dtype):
        if abs(value) > 1 << 24 and math.isfinite(value) and float(np.float32(value)) != value:
            if dtype != "float64" and (dtype != "float32" or abs(value) > 1 << 53):
                raise Undefined("inexact: a cast that NumPy would round twice")
        return float(numpy_type(dtype).type(float(value)))
    if isinstance(value, float):
        if not math.isfinite(value) or wrapped(int(value), dtype) != int(value):
            raise Undefined(f"overflow: {value} cast to {dtype}")
    return wrapped(int(value), dtype)


def divide(name, a, b, dtype):
    if b == 0 or (b == -1 and a == limits(dtype)[0]):
        raise Undefined(f"overflow: {a} divided by {b}")
    quotient = a // b
    if name.startswith("trunc") and quotient < 0 and a % b:
        quotient += 1
    return quotient if name.endswith("div") else a - quotient * b


def shift(name, a, b, dtype):
    if not 0 <= b < 8 * numpy_type(dtype).itemsize:
        raise Undefined(f"overflow: a shift by {b}")
    return result(a << b, dtype) if name == "shift_left" else a >> b


def extreme(name, a, b):
    if a != a or b != b:
        return b if a != a else a
    return min(a, b) if name == "min" else max(a, b)


def function(name, *args):
    """The fast functions have one right result only at zero, infinity and NaN, and 1 ** y."""
    value = float(FUNCTIONS[name](*map(np.float64, args)))
    special = any(x == 0 or not math.isfinite(x) for x in args) or (name, args[0]) == ("pow", 1)
    if (
        name in _APPROXIMATE
        and value == value
        and not (special and value * value in (0, 1, math.inf))
    ):
        raise Undefined(f"inexact: {name}{args}")
    return value
