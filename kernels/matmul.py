"""Batched matrix multiplication, over any strides."""

from __future__ import annotations

from typing import Any

import memhammer as mh
from memhammer.kernels._product import Epilogue, Matrix, bias_view, check_epilogue, multiply
from memhammer.layout import Layout
from memhammer.problems import GemmProblem
from memhammer.schedules.gemm_tiles import gemm_tiles
from memhammer.schedules.tuned import tuned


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
    problem = GemmProblem.of(left, right, result)
    added = None
    if bias is not None:
        view = bias_view(bias, shape, left.dtype)
        added = Matrix(view, view.layout.collapse([range(len(shape) - 2), [-2], [-1]]).canonical())
    arch = mh.current_arch(left.memory, "a")
    (batch, m, n), k = problem.c.shape, left.shape[-1]
    tiles = tuned(problem.key, arch, gemm_tiles(arch, left.dtype, batch, m, n))
    matrices = Matrix(left, problem.a), Matrix(right, problem.b), Matrix(result, problem.c)
    multiply("gemm", (batch, m, n, k), matrices, added, epilogue, arch, tiles)
    return result.tensor() if out is None else out
