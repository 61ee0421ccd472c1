"""Arithmetic on NumPy arrays with one row for each thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from memhammer.arch import Arch
from memhammer.ir import dtypes, fp8, intrinsics, ops
from memhammer.ir.expr import Expr

Array = NDArray[Any]
Mask = NDArray[np.bool_]


def numpy_type(dtype: str) -> np.dtype[Any]:
    element = dtypes.split(dtype)[0]
    return np.dtype(getattr(ml_dtypes, element, element))


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b  # type: ignore[no-any-return]


def _count_bits(a: Array, leading_zeros: bool) -> Array:
    bits = a[..., None] >> np.arange(8 * a.itemsize, dtype=a.dtype) & 1
    counted = np.cumsum(bits[..., ::-1], -1) == 0 if leading_zeros else bits
    return counted.sum(-1).astype(a.dtype)  # type: ignore[no-any-return]


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float64:  # the product is exact in float64
        return (a.astype(np.float64) * b + c).astype(a.dtype)
    # The high parts have 26 bits, so each partial product is exact in a long double.
    a_high, b_high = ((x.view(np.int64) & -(1 << 27)).view(np.float64) for x in (a, b))
    a_low, b_low = (a - a_high).astype(np.longdouble), (b - b_high).astype(np.longdouble)
    total = a_high.astype(np.longdouble) * b_high + c + (a_high * b_low + a_low * b_high)
    ordinary = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    return np.where(ordinary, total + a_low * b_low, a * b + c).astype(np.float64)  # type: ignore[no-any-return]


def flushed(x: Array) -> Array:
    """With zeros of the same sign for subnormals."""
    return np.where(abs(x) < ml_dtypes.finfo(x.dtype).tiny, x * x.dtype.type(0), x)


def _dot2(a: Array, b: Array, c: Array) -> Array:
    return (a.astype(np.float32) * b.astype(np.float32)).sum(-1) + c  # type: ignore[no-any-return]


def _round_ties_up(x: Array) -> Array:
    rounded = x.view(np.uint32) + np.uint32(0x8000) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(x), x, rounded.view(np.float32))


_BINARY: dict[str, Callable[..., Any]] = {
    **ops.INTEGER_FOLDS,
    **{"min": np.fmin, "max": np.fmax, "div": _divide, "mod": np.fmod, "not": np.logical_not},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ["exp2", "log2", "sqrt", "sin", "cos", "fabs", "floor", "ceil", "trunc"]
    },
    "nearbyint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": _fma,
    "popcount": lambda x: _count_bits(x, False),
    "clz": lambda x: _count_bits(x, True),
    intrinsics.RECIPROCAL: lambda x: 1 / x,
    intrinsics.DOT2: _dot2,
    intrinsics.ROUND_TIES_UP: _round_ties_up,
}


def call(name: str, args: list[Array], arch: Arch) -> Array:
    """One of `FUNCTIONS`, with the errors that the chip adds to its instruction's own."""
    if name in arch.flushing_functions or (name == intrinsics.DOT2 and arch.products_flush):
        return flushed(FUNCTIONS[name](*map(flushed, args)))
    if name in ("sin", "cos") and arch.platform == "rocm":  # the instructions take turns
        turns = args[0] * np.float32(0.5 / np.pi)
        radians = (turns - np.floor(turns)).astype(np.float64) * (2 * np.pi)
        return FUNCTIONS[name](radians).astype(np.float32)  # type: ignore[no-any-return]
    return FUNCTIONS[name](*args)  # type: ignore[no-any-return]


def where(mask: Array, a: Array, b: Array) -> Array:
    return np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b)


def _to_fp8(x: Array, dtype: str) -> Array:
    ceiling = fp8.FORMATS[dtype].ceiling
    return np.clip(x, -ceiling, ceiling).astype(numpy_type(dtype))


def apply(expr: Expr, args: list[Array]) -> Array:
    """A value that all threads share has a single row."""
    kind = numpy_type(expr.dtype)
    match expr.op:
        case "const":
            return np.array([expr.value]).astype(kind)
        case "sum":
            result = np.array([expr.value[1]]).astype(kind)
            for arg, c in zip(args, expr.value[0], strict=True):
                result = result + (arg if c == 1 else arg * np.array(c).astype(kind))
            return result
        case "cast" if expr.dtype in fp8.FORMATS:
            return _to_fp8(args[0].astype(np.float32), expr.dtype)
        case "add" | "sub" | "mul" | "div" if expr.dtype in fp8.FORMATS:
            return _to_fp8(_BINARY[expr.op](*(x.astype(np.float32) for x in args)), expr.dtype)
        case "cast":
            odd = "V" in (args[0].dtype.kind, kind.kind)  # ml_dtypes lacks some direct casts
            return (args[0].astype(np.float32) if odd else args[0]).astype(kind)
        case "reinterpret":
            rows = np.ascontiguousarray(args[0]).reshape(len(args[0]), -1).view(kind)
            return rows if dtypes.split(expr.dtype)[1] > 1 else rows[:, 0]
        case "pack":
            return np.stack(np.broadcast_arrays(*args), -1)
        case "extract":
            return args[0][:, expr.value]
    return _BINARY[expr.op](*args).astype(kind, copy=False)  # type: ignore[no-any-return]
