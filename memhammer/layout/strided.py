"""Nested sizes and strides: where an element lies in memory.

Each dimension has one or more components, outermost first. An 8-channel dimension stored as two
groups of four, 36 elements apart, has sizes (2, 4) and strides (36, 1): channel 6 is digit 1 of
the first component and digit 2 of the second, at offset 1 * 36 + 2 * 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layout:
    sizes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]

    @staticmethod
    def dense(shape: Sequence[int], inner: int = -1, panel: int | None = None) -> Layout:
        """Row-major, except that dimension `inner` is innermost, in panels of `panel` elements.

        A panel holds its few columns of every row before the next panel starts.
        """
        inner %= len(shape)
        width = panel or shape[inner]
        sizes: list[tuple[int, ...]] = [(size,) for size in shape]
        strides: list[tuple[int, ...]] = [(1,)] * len(shape)
        step = width
        for dim in reversed(range(len(shape))):
            if dim != inner:
                strides[dim], step = (step,), step * shape[dim]
        if width < shape[inner]:
            sizes[inner], strides[inner] = (shape[inner] // width, width), (step, 1)
        return Layout(tuple(sizes), tuple(strides))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.sizes))

    def offset(self, indices: Sequence[Any]) -> Any:
        """Of one element. Indices may be integers, arrays or symbolic."""
        offset = 0
        for index, sizes, strides in zip(indices, self.sizes, self.strides, strict=True):
            below = 1
            for position in reversed(range(len(sizes))):
                digit = index // below if below > 1 else index
                offset += (digit % sizes[position] if position else digit) * strides[position]
                below *= sizes[position]
        return offset
