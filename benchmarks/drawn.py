"""Work as servers and models bring it, drawn at random. Sizes are even on a log scale."""

from __future__ import annotations

import math
import random

from memhammer.benchmarks.workloads import (
    MASKS,
    Attention,
    Convolution,
    DenseAttention,
    Gemm,
    Permute,
    Workload,
)

GROUPS = ("serving", "dense", "drawn_gemm", "drawn_conv", "drawn_permute")
_HEADS = ((32, 8), (8, 1), (64, 8), (28, 4), (40, 8), (16, 2))  # of queries, and of the cache
_BATCHES = ("decode", "speculative", "chunk", "prompts", "mixed")
_WIDTHS = (768, 1024, 2048, 3584, 4096, 5120, 6144, 8192, 11008, 14336)  # of models' layers
_DENSE_TOKENS, _PIXELS, _PERMUTED_ELEMENTS = 12_000, 100_000, 40_000_000
Bounds = tuple[int, int]


class _Draw(random.Random):
    def between(self, low: int, high: int) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def sequences(self, count: int, queries: Bounds, past: Bounds) -> list[tuple[int, int, int]]:
        lengths = [(self.between(*queries), self.between(*past)) for _ in range(count)]
        return [(1, new, new + old) for new, old in lengths]

    def batch(self, kind: str) -> list[tuple[int, int, int]]:
        if kind == "decode":
            return self.sequences(self.between(1, 256), (1, 1), (200, 16_384))
        if kind == "speculative":
            count, queries = self.between(1, 32), self.between(2, 24)
            return self.sequences(count, (queries, queries), (1000, 32_768))
        if kind == "chunk":
            return self.sequences(self.between(1, 3), (16, 2048), (2000, 100_000))
        if kind == "prompts":
            return self.sequences(self.between(1, 12), (100, 6000), (1, 1))
        decodes = self.sequences(self.between(8, 128), (1, 1), (200, 16_384))
        return decodes + self.sequences(self.between(1, 3), (30, 2048), (1, 30_000))


def workloads(seed: int) -> list[Workload]:
    draw = _Draw(seed)
    return [
        *(_serving(draw, i, kind) for i, kind in enumerate(_BATCHES * 8)),
        *(_dense(draw, i, mask) for i, mask in enumerate(MASKS * 3)),
        *(_gemm(draw, i) for i in range(20)),
        *(_convolution(draw, i) for i in range(10)),
        *(_permute(draw, i) for i in range(10)),
    ]


def _serving(draw: _Draw, i: int, kind: str) -> Workload:
    heads, page = draw.choice(_HEADS), draw.choice((1, 16, 16, 64))
    name, cache = (f"{i}-{kind}-fp8", "float8_e4m3fn") if i % 4 == 3 else (f"{i}-{kind}", "")
    shape = *heads, 128, draw.batch(kind), page
    return Attention("serving", name, "bfloat16", *shape, cache_dtype=cache)


def _dense(draw: _Draw, i: int, mask: str) -> Workload:
    length = draw.between(3000 if mask == "documents" else 200, _DENSE_TOKENS)
    size, heads = draw.choice((64, 96, 128, 128, 256)), draw.choice((8, 12, 16, 24))
    sizes = _DENSE_TOKENS // length, heads, length, size
    return DenseAttention("dense", f"{i}-{mask}-{length}x{size}", "bfloat16", *sizes, mask)


def _gemm(draw: _Draw, i: int) -> Workload:
    m, n, k = draw.between(1, 8192), draw.choice(_WIDTHS), draw.choice(_WIDTHS)
    return Gemm("drawn_gemm", f"{i}-{m}x{n}x{k}", "bfloat16", m, n, k, b_transposed=True)


def _convolution(draw: _Draw, i: int) -> Workload:
    side, window = draw.choice((14, 28, 56, 64, 128)), draw.choice((1, 3, 3))
    channels, filters = (draw.choice((64, 128, 256, 320, 512)) for _ in range(2))
    layout = "nchw" if i % 2 else "nhwc"
    name = f"{i}-{layout}-{channels}to{filters}-{side}-{window}x{window}"
    shape = _PIXELS // side**2, channels, side, filters, window
    stride, padding = draw.choice((1, 1, 2)), window // 2
    return Convolution("drawn_conv", name, "float16", *shape, stride, padding, layout)


def _permute(draw: _Draw, i: int) -> Workload:
    shape = [draw.between(2, 300) for _ in range(draw.randint(1, 3))]
    shape.insert(draw.randint(0, len(shape)), max(2, _PERMUTED_ELEMENTS // math.prod(shape)))
    order = list(range(len(shape)))
    while order == sorted(order):
        draw.shuffle(order)
    name = f"{i}-{'x'.join(map(str, shape))}-{''.join(map(str, order))}"
    return Permute("drawn_permute", name, "float16", shape, order)
