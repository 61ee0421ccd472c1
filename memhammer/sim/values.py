"""Arithmetic on NumPy arrays with one row for each thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from memhammer.ir import dtypes, intrinsics, ops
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


def _dot2(a: Array, b: Array, c: Array) -> Array:
    return (a.astype(np.float32) * b.astype(np.float32)).sum(-1) + c  # type: ignore[no-any-return]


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
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
    "popcount": lambda x: _count_bits(x, False),
    "clz": lambda x: _count_bits(x, True),
    intrinsics.RECIPROCAL: lambda x: 1 / x,
    intrinsics.DOT2: _dot2,
}


def where(mask: Array, a: Array, b: Array) -> Array:
    return np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b)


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
