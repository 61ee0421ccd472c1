"""Attention as servers and models bring it, drawn at random. Sizes are even on a log scale."""

from __future__ import annotations

import math
import random

from memhammer.benchmarks.workloads import MASKS, Attention, DenseAttention, Workload

GROUPS = ("serving", "dense")
_HEADS = ((32, 8), (8, 1), (64, 8), (28, 4), (40, 8), (16, 2))  # of queries, and of the cache
_BATCHES = ("decode", "speculative", "chunk", "prompts", "mixed")
_DENSE_TOKENS = 12_000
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
    """40 paged batches, a quarter of them with an fp8 cache, and 12 dense ones."""
    draw, drawn = _Draw(seed), list[Workload]()
    for i, kind in enumerate(_BATCHES * 8):
        heads, page = draw.choice(_HEADS), draw.choice((1, 16, 16, 64))
        name, cache = (f"{i}-{kind}-fp8", "float8_e4m3fn") if i % 4 == 3 else (f"{i}-{kind}", "")
        shape = *heads, 128, draw.batch(kind), page
        drawn.append(Attention("serving", name, "bfloat16", *shape, cache_dtype=cache))
    for i, mask in enumerate(MASKS * 3):
        length = draw.between(3000 if mask == "documents" else 200, _DENSE_TOKENS)
        size, count = draw.choice((64, 96, 128, 128, 256)), draw.choice((8, 12, 16, 24))
        sizes = _DENSE_TOKENS // length, count, length, size
        drawn.append(
            DenseAttention("dense", f"{i}-{mask}-{length}x{size}", "bfloat16", *sizes, mask)
        )
    return drawn
