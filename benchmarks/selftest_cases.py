"""What `selftest` runs: a small problem for each path through the kernels, and a few large ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from memhammer import kernels
from memhammer.benchmarks import workloads
from memhammer.benchmarks.judging import Inputs, Trial, matching
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.trials import make_trial
from memhammer.benchmarks.workloads import Attention, Convolution, Gemm, Permute, Workload

_HEADS, _QUERIES, _KEYS, _SIZE = 2, 40, 96, 64


@dataclass(frozen=True)
class _Fixed(Workload):
    @property
    def elements(self) -> int:
        return 2 * _HEADS * (_QUERIES + _KEYS) * _SIZE

    def operands(self, inputs: Inputs) -> list[torch.Tensor]:
        return [inputs.random(self, 1, _HEADS, n, _SIZE) for n in (_QUERIES, _KEYS, _KEYS)]


class _Merged(_Fixed):
    """Dense, masked attention over two halves of the keys."""


class _Quantized(_Fixed):
    """Attention over one page of an fp8 cache."""


class _Gradients(_Fixed):
    """The backward pass of causal attention."""


@make_trial.register
def _gradients(workload: _Gradients, inputs: Inputs) -> Trial:
    operands = workload.operands(inputs)

    def gradients(attend: Callable[..., Any], dtype: torch.dtype) -> torch.Tensor:
        leaves = [x.detach().to(dtype).requires_grad_() for x in operands]
        with torch.enable_grad():
            found = torch.autograd.grad(attend(*leaves, is_causal=True), leaves, leaves[0].detach())
        return torch.cat(found, 2).flatten(2)  # a head at a time, as a row's may be 0

    expected = gradients(functional.scaled_dot_product_attention, torch.float32)
    return Trial(
        {OURS: lambda _: gradients(kernels.attention, operands[0].dtype)},
        matching(lambda: expected),
    )


@make_trial.register
def _merged(workload: _Merged, inputs: Inputs) -> Trial:
    q, k, v = workload.operands(inputs)
    mask = torch.rand(_QUERIES, _KEYS, device=inputs.device) < 0.7

    def ours(_: int) -> torch.Tensor:
        halves = zip(k.chunk(2, -2), v.chunk(2, -2), mask.chunk(2, -1), strict=True)
        parts = [kernels.attention(q, *half, return_lse=True) for half in halves]
        return kernels.merge_attention(*zip(*parts, strict=True))[0]

    exact = (x.float() for x in (q, k, v))
    expected = functional.scaled_dot_product_attention(next(exact), next(exact), next(exact), mask)
    return Trial({OURS: ours}, matching(lambda: expected))


@make_trial.register
def _quantized(workload: _Quantized, inputs: Inputs) -> Trial:
    q, *cache = workload.operands(inputs)
    k, v = (x.cpu().to(torch.float8_e4m3fn) for x in cache)
    expected = functional.scaled_dot_product_attention(q.float().cpu(), k.float() / 2, v.float())
    batch = (torch.tensor(x, dtype=torch.int32) for x in ([0, _QUERIES], [_KEYS], [[0]]))
    given = [q[0].transpose(0, 1), k.transpose(1, 2), v.transpose(1, 2), *batch]
    given = [tensor.to(inputs.device) for tensor in given]
    return Trial(
        {OURS: lambda _: kernels.paged_attention(*given, causal=False, k_scale=0.5)},  # type: ignore[dict-item, return-value]
        matching(lambda: expected[0].transpose(0, 1).to(inputs.device)),
    )


class _Prefixed(_Fixed):
    """Causal attention over one page, but for a range of tokens that see each other."""


@make_trial.register
def _prefixed(workload: _Prefixed, inputs: Inputs) -> Trial:
    q, k, v = workload.operands(inputs)
    first, last, keys = _KEYS - 30, _KEYS - 9, torch.arange(_KEYS, device=inputs.device)
    inside = (first <= keys) & (keys <= last)
    seen = (keys <= keys[-_QUERIES:, None]) | (inside & inside[-_QUERIES:, None])
    expected = functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), seen)
    starts, lengths, table, ranges = (
        torch.tensor(x, dtype=torch.int32, device=inputs.device)
        for x in ([0, _QUERIES], [_KEYS], [[0]], [[[first, last]]])
    )
    q, k, v = q[0].transpose(0, 1), k.transpose(1, 2), v.transpose(1, 2)

    def ours(_: int) -> torch.Tensor:
        out, batch = torch.empty_like(q), (starts, _QUERIES, lengths, _KEYS)
        options = _SIZE**-0.5, True, (-1, -1), table, 0.0, None, None, None
        attend: Callable[..., None] = kernels.unified_attention
        attend(q, k, v, out, *batch, *options, mm_prefix_range=ranges)
        return out

    return Trial({OURS: ours}, matching(lambda: expected[0].transpose(0, 1)))


class _Depthwise(_Fixed):
    """A convolution with a filter for each channel."""


@make_trial.register
def _depthwise(workload: _Depthwise, inputs: Inputs) -> Trial:
    x, weight = (inputs.random(workload, *shape) for shape in ((1, 16, 12, 12), (16, 1, 3, 3)))
    expected = functional.conv2d(x.float(), weight.float(), padding=1, groups=16)
    return Trial(
        {OURS: lambda _: kernels.conv2d(x, weight, padding=1, groups=16)},
        matching(lambda: expected),
    )


class _Scaled(_Fixed):
    """A product of 8-bit factors, with a scale for each row."""


@make_trial.register
def _scaled(workload: _Scaled, inputs: Inputs) -> Trial:
    kind = torch.int8 if workload.name == "int8" else torch.float8_e4m3fn
    a, b = (torch.randint(-7, 8, (rows, 2 * _SIZE)).to(kind) for rows in (_QUERIES, _KEYS))
    scale = torch.rand(_QUERIES, 1)
    expected = (a.float() @ b.float().T * scale).to(inputs.device)
    a, b, scale = (tensor.to(inputs.device) for tensor in (a, b, scale))
    return Trial({OURS: lambda _: kernels.gemm(a, b.T, a_scale=scale)}, matching(lambda: expected))


SMALL = (
    Permute("permute", "transpose", "float32", (70, 132), (1, 0)),
    Permute("permute", "odd", "float16", (3, 33, 65), (2, 0, 1)),
    Permute("permute", "short", "float16", (3, 22001), (1, 0)),
    Gemm("gemm", "float16", "float16", 100, 136, 72),
    Gemm("gemm", "bfloat16-transposed", "bfloat16", 128, 128, 128, b_transposed=True),
    Gemm("gemm", "float32", "float32", 40, 48, 56),
    Gemm("gemm", "split-k", "float16", 3, 32, 4096, b_transposed=True),
    _Scaled("gemm", "fp8", "bfloat16"),
    _Scaled("gemm", "int8", "bfloat16"),
    Convolution("conv", "3x3", "float16", 1, 16, 9, 32, 3, padding=1),
    _Depthwise("conv", "depthwise", "float16"),
    Attention("prefill", "ragged", "bfloat16", 4, 1, 128, [(1, 40, 150), (1, 1, 70)]),
    Attention("prefill", "window", "float16", 1, 1, 64, [(1, 70, 200)], window=48, softcap=5.0),
    _Quantized("prefill", "fp8-cache", "float16"),
    _Prefixed("prefill", "image-prefix", "float16"),
    _Merged("dense", "masked-and-merged", "float16"),
    _Gradients("training", "gradients", "float16"),
    Attention("mla", "latent", "bfloat16", 16, 1, 576, [(1, 1, 200), (1, 2, 40)], value_size=512),
    Attention(
        "decode", "fp8-cache", "bfloat16", 4, 1, 128, [(1, 1, 300)], cache_dtype="float8_e4m3fn"
    ),
    Attention("decode", "single", "float16", 2, 2, 128, [(1, 1, 2200)]),
    Attention("decode", "grouped", "bfloat16", 8, 2, 128, [(1, 1, 700), (1, 3, 50)]),
)
# Each moves half a gigabyte or more, which no card's cache holds.
LARGE = (
    replace(workloads.READ, size=1 << 27),
    replace(workloads.COPY, size=1 << 27),
    Attention("decode", "16x8192", "bfloat16", 32, 8, 128, [(16, 1, 8192)]),
    Permute("permute", "8192x8192", "float32", (8192, 8192), (1, 0)),
)
