"""Batched matrix multiplication, over any strides."""

from __future__ import annotations

from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._gemm.implicit_gemm import (
    Epilogue,
    Matrix,
    bias_view,
    checked_epilogue,
    prepare_product,
)
from memhammer.kernels._gemm.launch_cache import Launch, launch
from memhammer.layout import Layout
from memhammer.problems import GemmProblem

_DERIVATIVES: dict[str, Any] = {
    "relu": lambda gradient, sums: torch.ops.aten.threshold_backward(gradient, sums, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "silu": torch.ops.aten.silu_backward,
}


def _backward(
    gradient: torch.Tensor, a: Any, b: Any, *, bias: Any, epilogue: Epilogue, out: None
) -> list[torch.Tensor | None]:
    if callable(epilogue):
        raise NotImplementedError("gemm has no backward pass for an epilogue that is a function")
    if epilogue:  # the sums were never stored, so they are computed again
        sums = gemm(a, b, bias=bias, out=gradient.new_empty(gradient.shape, dtype=torch.float32))
        gradient = _DERIVATIVES[epilogue](gradient.float(), sums)
    rounded = gradient.to(getattr(torch, mh.as_view(a).dtype))

    def for_factor(x: Any, left: Any, right: Any) -> torch.Tensor | None:
        if not getattr(x, "requires_grad", False):
            return None
        product = rounded.new_empty((*rounded.shape[:-2], *x.shape[-2:]))
        summed: torch.Tensor = gemm(left, right, out=product).sum_to_size(x.shape)
        return summed

    is_learned = getattr(bias, "requires_grad", False)
    return [
        for_factor(a, rounded, _transposed(b)),
        for_factor(b, _transposed(a), rounded),
        gradient.sum_to_size(bias.shape).to(bias.dtype) if is_learned else None,
    ]


def _transposed(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.mT
    view = mh.as_view(x)
    return view.permute(*range(view.ndim - 2), -1, -2)


@mh.operator(writes=["out"], backward=_backward)
def gemm(a: Any, b: Any, *, bias: Any = None, epilogue: Epilogue = None, out: Any = None) -> Any:
    """`epilogue(a @ b + bias)`, summed in float32.

    `a` is [..., M, K] and `b` is [..., K, N]: tensors or views of float16, bfloat16 or float32,
    with any strides. Leading dimensions are batches. They broadcast, and so does `bias`.
    `epilogue` is "relu", "gelu", "silu", or a function of one float32 TensorIR expression.
    Returns `out`, which may have any of the three types, or else a new tensor of `a`'s type.
    """
    finish = checked_epilogue(epilogue)

    def prepare(arch: str) -> Launch:
        left, right = mh.as_view(a, "a"), mh.as_view(b, "b")
        result = None if out is None else mh.as_view(out, "out")
        problem, shape = GemmProblem.of(left, right, result), GemmProblem.result_shape(left, right)
        pairs = zip((left, right, result), problem.layouts, strict=True)
        matrices = [Matrix.of(view, left.dtype, layout) for view, layout in pairs]
        if bias is not None:
            view = bias_view(bias, shape, left.dtype)
            layout = view.layout.collapse([range(len(shape) - 2), [-2], [-1]]).canonical()
            matrices.append(Matrix.of(view, left.dtype, layout))
        batch, m, n = problem.c.shape
        sizes = batch, m, n, left.shape[-1]
        run = prepare_product("gemm", sizes, matrices, finish, arch, problem.key)
        return Launch(run, Layout.ordered(shape))

    return launch(prepare, ("a", "b", "out", "bias"), (a, b, out, bias), finish)
