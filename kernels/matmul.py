"""Batched matrix multiplication, over any strides."""

from __future__ import annotations

from typing import Any

import memhammer as mh
from memhammer.kernels._product import (
    Epilogue,
    Launch,
    Matrix,
    bias_view,
    check_epilogue,
    prepare_product,
    remembered,
)
from memhammer.layout import Layout
from memhammer.problems import GemmProblem


def gemm(a: Any, b: Any, *, bias: Any = None, epilogue: Epilogue = None, out: Any = None) -> Any:
    """`epilogue(a @ b + bias)`, summed in float32.

    `a` is [..., M, K] and `b` is [..., K, N]: tensors or views of float16, bfloat16 or float32,
    with any strides. Leading dimensions are batches. They broadcast, and so does `bias`.
    `epilogue` is "relu", "gelu", "silu", or a function of one float32 TensorIR expression.
    Returns `out`, which may have any of the three types, or else a new tensor of `a`'s type.
    """
    check_epilogue(epilogue)
    left, right = mh.as_view(a, "a"), mh.as_view(b, "b")
    shape = GemmProblem.result_shape(left, right)
    result = left.new_empty(Layout.ordered(shape)) if out is None else mh.as_view(out, "out")
    views = [left, right, result] + ([] if bias is None else [bias_view(bias, shape, left.dtype)])
    if out is not None:
        result.check_writable()

    def prepare(arch: str) -> Launch:
        problem = GemmProblem.of(left, right, result)
        groups = [range(len(shape) - 2), [-2], [-1]]
        layouts = [*problem.layouts, *(v.layout.collapse(groups).canonical() for v in views[3:])]
        batch, m, n = problem.c.shape
        matrices = list(map(Matrix, views, layouts))
        sizes = batch, m, n, left.shape[-1]
        return prepare_product("gemm", sizes, matrices, epilogue, arch, problem.key)

    remembered(prepare, views, "a", epilogue)(views)
    return result.tensor() if out is None else out
