"""Nested sizes and strides: where an element lies in memory.

Each dimension has one or more components, outermost first. An 8-channel dimension stored as two
groups of four, 36 elements apart, has sizes (2, 4) and strides (36, 1): channel 6 is digit 1 of
the first component and digit 2 of the second, at offset 1 * 36 + 2 * 1.

Offsets count from the lowest element, which is the first one unless a stride is negative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Component = tuple[int, int]  # a size and a stride


@dataclass(frozen=True)
class Layout:
    sizes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(dims: Iterable[Iterable[Component]]) -> Layout:
        """From each dimension's components, merging those that continue one another."""
        merged = [_merged(list(dim)) for dim in dims]
        return Layout(
            tuple(tuple(size for size, _ in dim) for dim in merged),
            tuple(tuple(stride for _, stride in dim) for dim in merged),
        )

    @staticmethod
    def strided(shape: Sequence[int], strides: Sequence[int]) -> Layout:
        return _strided(tuple(shape), tuple(strides))

    @staticmethod
    def ordered(shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
        """Without gaps, the dimensions stored in `order`, outermost first. Row-major by default."""
        return _ordered(tuple(shape), None if order is None else tuple(order))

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

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.sizes))

    @property
    def dims(self) -> list[list[Component]]:
        pairs = zip(self.sizes, self.strides, strict=True)
        return [list(zip(sizes, strides, strict=True)) for sizes, strides in pairs]

    @property
    def components(self) -> list[Component]:
        return [component for dim in self.dims for component in dim]

    @functools.cached_property
    def flattened(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The sizes and the strides of all components."""
        return sum(self.sizes, ()), sum(self.strides, ())

    @property
    def is_nested(self) -> bool:
        return any(len(sizes) > 1 for sizes in self.sizes)

    @functools.cached_property
    def span(self) -> int:
        """Elements from the lowest to the highest."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * abs(stride) for size, stride in self.components)

    @functools.cached_property
    def origin(self) -> int:
        """The offset of the first element."""
        if 0 in self.shape:
            return 0
        return sum((size - 1) * -stride for size, stride in self.components if stride < 0)

    def offset(self, indices: Sequence[Any]) -> Any:
        """Of one element. Indices may be integers, arrays or symbolic."""
        offset = self.origin
        for index, sizes, strides in zip(indices, self.sizes, self.strides, strict=True):
            offset = offset + nested_offset(index, sizes, strides)
        return offset

    def canonical(self) -> Layout:
        """The one spelling of this map from indices to offsets: unused strides become 0."""
        if 0 in self.shape:
            return Layout.strided(self.shape, [0] * len(self.sizes))
        return Layout.of([(n, s if n > 1 else 0) for n, s in dim] for dim in self.dims)

    def collapse(self, groups: Iterable[Iterable[int]]) -> Layout:
        """One dimension for each group of dimensions. Groups of one permute."""
        dims = self.dims
        return Layout.of([part for dim in group for part in dims[dim]] for group in groups)

    def reshape(self, shape: Sequence[int]) -> Layout:
        """The same elements in the same row-major order."""
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"cannot reshape {self.shape} to {tuple(shape)}: the sizes differ")
        if 0 in shape:
            return Layout.ordered(shape)
        left = _merged(self.components)
        dims: list[list[Component]] = []
        above = left[-1][1]  # the stride that a dimension of size 1 gets
        for wanted in reversed(shape):
            dim: list[Component] = []
            while wanted > 1:
                size, stride = left.pop()
                taken = min(size, wanted)
                if size % taken or wanted % taken:
                    raise ValueError(
                        f"no strides can express the reshape of {self.shape} to {tuple(shape)}: "
                        f"it would cut a run of {size} elements, {stride} apart, "
                        f"into pieces of {wanted}; copy it first"
                    )
                dim.insert(0, (taken, stride))
                wanted, above = wanted // taken, taken * stride
                if size > taken:
                    left.append((size // taken, above))
            dims.insert(0, dim or [(1, above)])
        return Layout.of(dims)

    def select(self, dim: int, indices: range) -> tuple[Layout, int]:
        """Those indices of one dimension, and how far the lowest element moves."""
        dims = self.dims
        line = Layout.of([dims[dim]])
        dims[dim] = _selected(line, indices)
        result = Layout.of(dims)
        if not result.span:
            return result, 0
        return result, line.offset([indices[0]]) - Layout.of([dims[dim]]).origin

    def broadcast(self, shape: Sequence[int]) -> Layout:
        """By NumPy's rule: new dimensions come first, and those of size 1 repeat."""
        new = len(shape) - len(self.sizes)
        if new < 0 or any(n not in (1, m) for n, m in zip(self.shape, shape[new:], strict=True)):
            raise ValueError(f"cannot broadcast {self.shape} to {tuple(shape)}")
        old = zip(self.dims, self.shape, shape[new:], strict=True)
        return Layout.of(
            [[(size, 0)] for size in shape[:new]]
            + [dim if size == wanted else [(wanted, 0)] for dim, size, wanted in old]
        )

    def overlaps_itself(self) -> bool:
        """Whether two indices have the same offset."""
        return self._overlaps

    @functools.cached_property
    def _overlaps(self) -> bool:
        if not self.span:
            return False
        parts = sorted((abs(stride), size) for size, stride in self.components if size > 1)
        while parts and parts[-1][0] > sum(stride * (size - 1) for stride, size in parts[:-1]):
            parts.pop()  # it steps over all the others
        count = math.prod(size for _, size in parts)
        if count > 1 + sum(stride * (size - 1) for stride, size in parts):
            return True
        reached = 1  # a bit for each offset
        for stride, size in parts:
            done = 1
            while done < size:
                step = min(done, size - done)
                reached, done = reached | reached << step * stride, done + step
        return reached.bit_count() < count


# Every call of a kernel builds these again, and a shared instance keeps its cached properties.
@functools.lru_cache(maxsize=4096)
def _strided(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    return Layout(tuple((size,) for size in shape), tuple((stride,) for stride in strides))


@functools.lru_cache(maxsize=4096)
def _ordered(shape: tuple[int, ...], order: tuple[int, ...] | None) -> Layout:
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return Layout.strided(shape, strides)


def nested_offset(index: Any, sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Along one dimension, from its first element. Sizes and strides may be symbolic too."""
    offset = 0
    for size, stride in zip(sizes[:0:-1], strides[:0:-1], strict=True):
        offset, index = offset + index % size * stride, index // size
    return offset + index * strides[0] if strides else offset


def _merged(parts: list[Component]) -> list[Component]:
    if any(size == 0 for size, _ in parts):
        return [(0, parts[-1][1])]
    merged: list[Component] = []
    for size, stride in parts:
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return merged or parts[-1:] or [(1, 1)]


def _selected(line: Layout, indices: range) -> list[Component]:
    """The components of some indices of a one-dimensional layout."""
    (size, stride), *inner = line.components
    if not inner or len(indices) < 2:
        return [(len(indices), line.components[-1][1] * indices.step)]
    run = line.shape[0] // size
    if indices.step == 1 and indices.start % run == 0 and len(indices) % run == 0:
        return [(len(indices) // run, stride), *inner]
    offsets = line.offset([np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)])
    parts: list[Component] = []
    while len(offsets) > 1:
        steps = np.diff(offsets)
        run = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else len(offsets)
        if len(offsets) % run or (np.diff(offsets.reshape(-1, run)) != steps[0]).any():
            raise ValueError(
                f"no strides can express the slice {indices.start}:{indices.stop}:{indices.step} "
                f"of a dimension with sizes {list(line.sizes[0])} and strides "
                f"{list(line.strides[0])}; copy it first"
            )
        parts.insert(0, (run, int(steps[0])))
        offsets = offsets[::run]
    return parts
