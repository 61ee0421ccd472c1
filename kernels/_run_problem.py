"""Run a problem on random operands, and check the result against PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memhammer import kernels
from memhammer.layout import Layout
from memhammer.problems import AttentionProblem, ConvProblem, GemmProblem, PermuteProblem, Problem
from memhammer.views import View

_SUMMING = 2**-18  # error that a float32 sum may have, as a share of its terms' magnitudes
_SUMMING_FP8 = 2**-11  # wgmma keeps fewer bits of such a sum
_UNWRITTEN = 0xFF  # in each byte, which makes a NaN of most floats


def operands(problem: Problem, device: str = "cpu", filled: bool = True) -> list[View]:
    """The inputs and then the output. If `filled`, inputs are random and the output is marked."""
    layouts, types = list(problem.layouts), list(problem.dtypes)
    if isinstance(problem, PermuteProblem):
        layouts.append(Layout.ordered(problem.input.shape))
        types.append(problem.dtype)
    if isinstance(problem, AttentionProblem):
        if problem.dtype not in ("float16", "bfloat16"):
            raise ValueError(f"the attention kernels take float16 or bfloat16, not {problem.dtype}")
        scores = Layout.ordered((*problem.q.shape[:2], problem.k.shape[1]))
        layouts[3:3] = [scores] * (problem.with_scale + problem.with_bias)
        types = [problem.dtype] * len(layouts)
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
            values = torch.randn(len(buffer), generator=generator, device=device)
            buffer.copy_(values if buffer.is_floating_point() else (values * 40).clamp(-128, 127))
        if isinstance(problem, AttentionProblem):  # its scores have no scale of their own
            buffers[0].mul_(max(problem.q.shape[2], 1) ** -0.5)
        buffers[-1].view(torch.uint8).fill_(_UNWRITTEN)
    return list(map(View, buffers, layouts))


def launch(problem: Problem, views: Sequence[View]) -> None:
    *inputs, out = views
    if isinstance(problem, GemmProblem):
        kernels.gemm(*inputs, out=out)
    elif isinstance(problem, ConvProblem):
        window = problem.stride, problem.padding, problem.dilation, problem.groups
        kernels.conv2d(inputs[0], inputs[1], None, *window, out=out)
    elif isinstance(problem, AttentionProblem):
        _attend(problem, inputs, out)
    else:
        kernels.permute(inputs[0], [0], out=out)


def check(problem: Problem, views: Sequence[View]) -> None:
    """After `launch` on filled `operands`. Raises ValueError if the output is wrong."""
    *inputs, out = map(_dense, views)
    if isinstance(problem, PermuteProblem):
        wrong = (out.view(torch.uint8) != inputs[0].view(torch.uint8)).view(-1, out.itemsize).any(1)
    elif isinstance(problem, AttentionProblem):
        wrong = _wrong_in_attention(problem, inputs, out)
    else:
        wrong = _wrong_in_product(problem, inputs, out)
    if wrong.any():
        raise ValueError(f"{int(wrong.sum()):,} of {wrong.numel():,} results differ from PyTorch's")
    if out.numel() < len(memory := views[-1].memory):
        written = (memory.view(torch.uint8) != _UNWRITTEN).view(-1, out.itemsize).any(1)
        if written.sum() > out.numel():
            raise ValueError("the kernel wrote between the output's elements")


def _attend(problem: AttentionProblem, inputs: Sequence[View], out: View) -> None:
    q, k, v, *tables = (_rows_contiguous(view) for view in inputs)

    def modified(score: Any, head: Any, query: Any, key: Any) -> Any:
        score = score * tables[0][head, query, key] if problem.with_scale else score
        return score + tables[-1][head, query, key] if problem.with_bias else score

    result = kernels.attention(
        q[None],
        k[None],
        v[None],
        is_causal=problem.causal,
        scale=1.0,
        score_mod=modified if tables else None,
        return_lse=problem.return_lse,
    )
    kernels.permute((result[0] if problem.return_lse else result)[0], [0, 1, 2], out=out)


def _rows_contiguous(view: View) -> Any:
    is_plain = not view.layout.is_nested and not view.layout.origin
    if is_plain and view.layout.strides[2] == (1,):
        return view.tensor()
    return kernels.permute(view, [0, 1, 2])


def _wrong_in_attention(
    problem: AttentionProblem, inputs: Sequence[torch.Tensor], out: torch.Tensor
) -> torch.Tensor:
    """One head at a time, since all their scores may not fit in memory."""
    wrong, group = torch.empty_like(out, dtype=torch.bool), len(out) // len(inputs[1])
    for head in range(len(out)):
        q, *tables = (x[head].double() for x in (inputs[0], *inputs[3:]))
        k, v = (x[head // group].double() for x in inputs[1:3])
        scores = q @ k.T * (tables[0] if problem.with_scale else 1)
        scores += tables[-1] if problem.with_bias else 0
        if problem.causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        weights = scores.softmax(-1)  # the kernel rounds these, and the result
        allowed = 2 * torch.finfo(out.dtype).eps * (weights @ v.abs())
        wrong[head] = ~((out[head].double() - weights @ v).abs() <= allowed)
    return wrong


def _wrong_in_product(
    problem: GemmProblem | ConvProblem, inputs: Sequence[torch.Tensor], out: torch.Tensor
) -> torch.Tensor:
    product = _reference(problem)
    a, b = (tensor.double() for tensor in inputs)
    exact = product(a, b)
    if not out.is_floating_point():
        return out != exact.clamp(torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max)
    rounding, summing = (
        torch.finfo(out.dtype),
        _SUMMING_FP8 if "float8" in problem.dtype else _SUMMING,
    )
    allowed = rounding.eps * (exact.abs() + rounding.tiny) + summing * product(a.abs(), b.abs())
    in_range = exact.abs() + allowed <= rounding.max
    return in_range & ~((out.double() - exact).abs() <= allowed)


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
