"""A problem key as a workload, for the tuner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memhammer.benchmarks.workloads import Workload, shrunk
from memhammer.layout import Layout
from memhammer.problems import AttentionProblem, ConvProblem, GemmProblem, PermuteProblem, Problem
from memhammer.runtime.tensors import item_size


@dataclass(frozen=True)
class Keyed(Workload):
    problem: Problem

    def __post_init__(self) -> None:
        """The problem has checked itself."""

    @property
    def bytes(self) -> int:
        return max(1, sum(layout.span for layout in self.problem.layouts)) * item_size(self.dtype)

    def miniature(self) -> Workload:
        problem = self.problem
        if isinstance(problem, GemmProblem):
            return replace(self, problem=_small_gemm(problem))
        if isinstance(problem, ConvProblem):
            return replace(self, problem=_small_convolution(problem))
        if isinstance(problem, AttentionProblem):
            return replace(self, problem=_small_attention(problem))
        return replace(self, problem=_small_permute(problem))


def _packed(shape: Sequence[int], like: Layout) -> Layout:
    """Dense, with the dimensions in the same order in memory."""
    outermost_first = sorted(range(len(shape)), key=lambda dim: -abs(like.strides[dim][-1]))
    return Layout.ordered(shape, outermost_first)


def _small_gemm(p: GemmProblem) -> GemmProblem:
    g = min(p.a.shape[0], 2)
    m, k, n = (shrunk(size, 256) for size in (*p.a.shape[1:], p.b.shape[2]))
    a, b, c = map(_packed, [(g, m, k), (g, k, n), (g, m, n)], p.layouts)
    return replace(p, a=a, b=b, c=c)


def _small_convolution(p: ConvProblem) -> ConvProblem:
    (n, _, *sides), (k, c, *window), groups = p.input.shape, p.filter.shape, min(p.groups, 2)
    sides = [min(s, 8 + w * d) for s, w, d in zip(sides, window, p.dilation, strict=True)]
    weight = (shrunk(k // p.groups, 128) * groups, shrunk(c, 64), *window)
    x = (min(n, 2), weight[1] * groups, *sides)
    result = p.result_shape(x, weight, p.stride, p.padding, p.dilation, groups)
    image, filters, output = map(_packed, [x, weight, result], p.layouts)
    return replace(p, input=image, filter=filters, output=output, groups=groups)


def _small_attention(p: AttentionProblem) -> AttentionProblem:
    group = p.q.shape[0] // p.k.shape[0]
    q, k, v, output = (
        _packed((heads, shrunk(layout.shape[1], 256), layout.shape[2]), layout)
        for heads, layout in zip((group, 1, 1, group), p.layouts, strict=True)
    )
    return replace(p, q=q, k=k, v=v, output=output)


def _small_permute(p: PermuteProblem) -> PermuteProblem:
    sizes, strides = p.input.sizes[0], p.input.strides[0]
    if math.prod(sizes) < 1 << 16:
        return p
    inner = (len(sizes) - 1, strides.index(min(strides, key=abs)))
    shape = [shrunk(size, 128 if dim in inner else 2) for dim, size in enumerate(sizes)]
    small = _packed(shape, Layout.strided(sizes, strides))
    return replace(p, input=small.collapse([range(len(shape))]))
