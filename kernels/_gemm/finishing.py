"""Check what is applied to a product's sums: scales, a bias and an epilogue."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import memhammer as mh
from memhammer.kernels._gemm.description import Formula

ACTIVATIONS = ("relu", "gelu", "silu")
Epilogue = str | Callable[[Any], Any] | None


def checked_epilogue(epilogue: Epilogue) -> str | Formula | None:
    if isinstance(epilogue, str) and epilogue not in ACTIVATIONS:
        raise ValueError(f"'epilogue' is {epilogue!r}; use {', '.join(ACTIVATIONS)} or a function")
    if epilogue is None or isinstance(epilogue, str):
        return epilogue
    from memhammer.kernels._gemm.elements import spell

    return Formula(spell(epilogue))


def bias_view(bias: Any, shape: Sequence[int], dtype: str) -> mh.View:
    """`bias`, broadcast to the result's shape. `dtype` is the factors'."""
    view = mh.as_view(bias, "bias")
    halves = ("float16", "bfloat16") if "8" in dtype else (dtype,)
    allowed = dict.fromkeys((*("int32",) * (dtype == "int8"), *halves, "float32"))
    if view.dtype not in allowed:
        raise TypeError(f"'bias' must be {' or '.join(allowed)}, not {view.dtype}")
    try:
        return view.broadcast(shape)
    except ValueError:
        raise ValueError(f"'bias' has shape {view.shape}, and the result {tuple(shape)}") from None


def split_scales(*scales: Any) -> tuple[list[Any], float | None]:
    """The scales with None for each plain number, and the product of those numbers."""
    plain = [float(scale) for scale in scales if isinstance(scale, numbers.Real)]
    tensors = [None if isinstance(scale, numbers.Real) else scale for scale in scales]
    return tensors, math.prod(plain) if plain else None


def scale_view(scale: Any, name: str, shape: Sequence[int]) -> mh.View:
    """`a_scale` or `b_scale`, broadcast to the result's shape."""
    view, is_left = mh.as_view(scale, name), name == "a_scale"
    if view.dtype != "float32":
        raise TypeError(f"'{name}' must be a number or float32, not {view.dtype}")
    each = (*shape[:-1], 1) if is_left else (*shape[:-2], 1, shape[-1])
    try:
        column = view.reshape([view.shape[0], 1]) if is_left and view.ndim == 1 else view
        return column.broadcast(each).broadcast(shape)
    except ValueError:
        raise ValueError(
            f"'{name}' has shape {view.shape}; it must hold one number, or one for each "
            f"{'row' if is_left else 'column'} of the result, as in shape {each}"
        ) from None


def result_type(dtype: str, out: mh.View | None, in_floats: bool) -> str:
    """`in_floats` says that scales, the bias or the epilogue make floats even of integer sums."""
    if out is None:
        return (
            ("float32" if in_floats else "int32")
            if dtype == "int8"
            else "bfloat16"
            if "8" in dtype
            else dtype
        )
    if in_floats and "int" in out.dtype:
        raise TypeError(
            f"'out' is {out.dtype}, but scales, a float bias and all epilogues but relu give floats"
        )
    return out.dtype


def makes_floats(epilogue: str | Formula | None, bias: mh.View | None) -> bool:
    return epilogue not in (None, "relu") or (bias is not None and bias.dtype != "int32")
