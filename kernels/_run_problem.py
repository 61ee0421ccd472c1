"""Run a problem on random operands, and check the result against PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from memhammer import kernels
from memhammer.layout import Layout
from memhammer.problems import ConvProblem, GemmProblem, PermuteProblem, Problem
from memhammer.views import View

_SUMMING = 2**-18  # error that a float32 sum may have, as a share of its terms' magnitudes


def operands(problem: Problem, device: str = "cpu", filled: bool = True) -> list[View]:
    """The inputs and then the output. If `filled`, inputs are random and the output is NaN."""
    layouts, types = list(problem.layouts), [problem.dtype] * len(problem.layouts)
    if isinstance(problem, PermuteProblem):
        layouts.append(Layout.ordered(problem.input.shape))
        types.append(problem.dtype)
    else:
        types[-1] = problem.out_dtype
    try:
        buffers = [
            torch.empty(layout.span, dtype=getattr(torch, dtype), device=device)
            for layout, dtype in zip(layouts, types, strict=True)
        ]
    except (RuntimeError, TypeError):  # PyTorch's errors for sizes that are too large
        count = sum(layout.span for layout in layouts)
        raise MemoryError(f"there is no memory for its {count:,} elements") from None
    generator = torch.Generator(device).manual_seed(0)
    if filled and isinstance(problem, PermuteProblem):
        for buffer in buffers:
            buffer.view(torch.uint8).random_(
                2 if buffer.dtype is torch.bool else 256, generator=generator
            )
    elif filled:
        for buffer in buffers[:-1]:
            buffer.normal_(generator=generator)
        buffers[-1].fill_(math.nan)
    return list(map(View, buffers, layouts))


def launch(problem: Problem, views: Sequence[View]) -> None:
    *inputs, out = views
    if isinstance(problem, GemmProblem):
        kernels.gemm(*inputs, out=out)
    elif isinstance(problem, ConvProblem):
        window = problem.stride, problem.padding, problem.dilation, problem.groups
        kernels.conv2d(inputs[0], inputs[1], None, *window, out=out)
    else:
        kernels.permute(inputs[0], [0], out=out)


def check(problem: Problem, views: Sequence[View]) -> None:
    """After `launch` on filled `operands`. Raises ValueError if the output is wrong."""
    *inputs, out = map(_dense, views)
    if isinstance(problem, PermuteProblem):
        wrong = (out.view(torch.uint8) != inputs[0].view(torch.uint8)).view(-1, out.itemsize).any(1)
    else:
        product = _reference(problem)
        a, b = (tensor.double() for tensor in inputs)
        exact, rounding = product(a, b), torch.finfo(out.dtype)
        allowed = rounding.eps * (exact.abs() + rounding.tiny) + _SUMMING * product(
            a.abs(), b.abs()
        )
        wrong = ~((out.double() - exact).abs() <= allowed)
    if wrong.any():
        raise ValueError(f"{int(wrong.sum()):,} of {wrong.numel():,} results differ from PyTorch's")
    if out.numel() < len(views[-1].memory) and (~views[-1].memory.isnan()).sum() > out.numel():
        raise ValueError("the kernel wrote between the output's elements")


def _reference(
    problem: GemmProblem | ConvProblem,
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    if isinstance(problem, GemmProblem):
        return torch.matmul
    if not (problem.input.span and problem.filter.span):  # which PyTorch's conv2d refuses
        return lambda x, _: x.new_zeros(problem.output.shape)
    window = problem.stride, problem.padding, problem.dilation, problem.groups
    return lambda x, weight: torch.conv2d(x, weight, None, *window)


def _dense(view: View) -> torch.Tensor:
    """By PyTorch alone, which has no negative strides."""
    sizes, strides = view.layout.flattened
    forwards: torch.Tensor = view.memory.as_strided(sizes, [abs(stride) for stride in strides])
    if backwards := [dim for dim, stride in enumerate(strides) if stride < 0]:
        forwards = forwards.flip(backwards)
    return forwards.clone(memory_format=torch.contiguous_format).view(view.shape)
