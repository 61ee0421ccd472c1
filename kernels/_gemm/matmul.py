"""Batched matrix multiplication, over any strides."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._gemm import finishing
from memhammer.kernels._gemm.description import Matrix, Task
from memhammer.kernels._gemm.finishing import Epilogue
from memhammer.kernels._gemm.implicit_gemm import prepare_product
from memhammer.kernels._gemm.launch_cache import Launch, launch
from memhammer.layout import Layout
from memhammer.problems import GemmProblem

_DERIVATIVES: dict[str, Any] = {
    "relu": lambda gradient, sums: torch.ops.aten.threshold_backward(gradient, sums, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "silu": torch.ops.aten.silu_backward,
}


def _backward(
    gradient: torch.Tensor,
    a: Any,
    b: Any,
    *,
    bias: Any,
    epilogue: Epilogue,
    out: None,
    a_scale: Any,
    b_scale: Any,
) -> list[torch.Tensor | None]:
    if a_scale is not None or b_scale is not None or "8" in mh.as_view(a).dtype:
        raise NotImplementedError("gemm has no backward pass for scales or 8-bit factors")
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


def _as_if_more_rows(matrix: Matrix) -> Matrix:
    """A single row has no stride. With that of dense rows, it shares the kernel of a few."""
    batch, rows, columns = matrix.layout.dims
    if rows != [(1, 0)]:
        return matrix
    return dataclasses.replace(
        matrix, layout=Layout.of([batch, [(1, Layout.of([columns]).span)], columns])
    )


@mh.operator(writes=["out"], backward=_backward)
def gemm(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    epilogue: Epilogue = None,
    out: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
) -> Any:
    """`epilogue(a_scale * b_scale * (a @ b) + bias)`, summed in float32, or int32 for int8.

    `a` is [..., M, K] and `b` is [..., K, N]: tensors or views of float16, bfloat16, float32, fp8
    or int8, with any strides. Leading dimensions are batches. They broadcast, and so does `bias`.
    A scale is a number or float32: one value, or one for each row of `a` or column of `b`.
    `epilogue` is "relu", "gelu", "silu", or a function of one float32 TensorIR expression.
    Returns `out`, or else a new tensor of `a`'s type: bfloat16 for fp8, and int32 for int8, or
    float32 where those sums are scaled.
    """
    finish = finishing.checked_epilogue(epilogue)
    scales, factor = finishing.split_scales(a_scale, b_scale)

    def prepare(arch: str, compute_units: int) -> Launch:
        left, right = mh.as_view(a, "a"), mh.as_view(b, "b")
        result = None if out is None else mh.as_view(out, "out")
        shape = GemmProblem.result_shape(left, right)
        others = {} if bias is None else {"bias": finishing.bias_view(bias, shape, left.dtype)}
        for name, scale in zip(("a_scale", "b_scale"), scales, strict=True):
            if scale is not None:
                others[name] = finishing.scale_view(scale, name, shape)
        is_scaled = a_scale is not None or b_scale is not None
        in_floats = is_scaled or finishing.makes_floats(finish, others.get("bias"))
        dtype = finishing.result_type(left.dtype, result, in_floats)
        problem = GemmProblem.of(left, right, result, dtype)
        views = zip(("a", "b", "out"), (left, right, result), problem.layouts, strict=True)
        matrices = {name: Matrix.of(view, dtype, layout) for name, view, layout in views}
        for name in ("a", "out"):
            matrices[name] = _as_if_more_rows(matrices[name])
        for name, view in others.items():
            layout = view.layout.collapse([range(len(shape) - 2), [-2], [-1]]).canonical()
            matrices[name] = Matrix.of(view, dtype, layout)
        batch, m, n = problem.c.shape
        task = Task("gemm", problem.key, (batch, m, n, left.shape[-1]), matrices, finish, factor)
        return Launch(prepare_product(task, arch, compute_units), Layout.ordered(shape), dtype)

    names = "a", "b", "out", "bias", "a_scale", "b_scale"
    return launch(prepare, names, (a, b, out, bias, *scales), (finish, repr(factor)))
