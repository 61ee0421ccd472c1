"""How a copy between two layouts is cut into tiles.

The copy's dimensions are merged and then dealt to three axes. `columns` are neighbours in the
source and `rows` are neighbours in the target; `batch` takes the rest. Where both sides have the
same innermost dimension there are only columns and batch.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memhammer.arch import lookup

_WIDEST = 16  # bytes in a vector
_SECTOR = 32  # bytes; memory is written much faster in whole, aligned pieces of this size
_BANK = 4  # bytes
_LONG = 8  # tiles along an axis that make a ragged last one harmless
_NARROW = (4, 16)  # tile sides for an axis as short as an image's colours
_SMALLEST = 32  # tile side otherwise
_SKEWED = 64  # rows that a tile needs to be worth a halo
_LARGE = 1 << 22  # elements in a copy that is worth a kernel of its own
_INT32 = 1 << 30  # the longest axis that is indexed in 32 bits, with room for its last tile
_THREADS = 256
# Rows and columns, by the bytes in an element.
_ALIGNED = {1: (128, 128), 2: (128, 128), 4: (64, 64), 8: (32, 64)}
_UNALIGNED = {1: (128, 64), 2: (128, 64), 4: (64, 64), 8: (64, 32)}
_DRIFTING = (64, 128)


class Dim(NamedTuple):
    size: int
    source: int  # strides
    target: int


class Axis(NamedTuple):
    """What a program knows about one axis. All else is a run-time value."""

    rank: int
    dense_in_source: bool = False
    dense_in_target: bool = False


@dataclass(frozen=True)
class PermuteTiles:
    waves: int
    rows: int
    columns: int

    def __post_init__(self) -> None:
        if any(size.bit_count() != 1 for size in dataclasses.astuple(self)):
            raise ValueError(f"the sizes of {self} must be powers of two")

    def candidates(self, arch: str) -> Iterator[PermuteTiles]:
        def near(size: int) -> list[int]:
            return [size, size * 2, size // 2] if size > 1 else [size]

        for waves, rows, columns in itertools.product(*map(near, dataclasses.astuple(self))):
            yield PermuteTiles(waves, rows, columns)


@dataclass(frozen=True)
class Recipe:
    """All that is compiled into a program, besides its tiles."""

    word: int  # bytes in an element
    index: str  # the type of sizes
    batch: Axis
    rows: Axis
    columns: Axis
    loads: int = 1  # elements in a vector
    stores: int = 1
    skew: int = 1  # each tile's part of a target line starts on a multiple of this many elements
    drift: int = 0  # what is left of the source's row stride after whole vectors


class Cut(NamedTuple):
    recipe: Recipe
    tiles: PermuteTiles
    dims: list[Dim]  # of batch, rows and columns, each outermost first


def cut(arch: str, dims: Sequence[Dim], word: int, alignments: tuple[int, int]) -> Cut:
    """`alignments` are those of the source's and the target's first element, in elements."""
    batch = merged(dims) or [Dim(1, 1, 1)]
    written = batch[-1]
    read = min(reversed(batch), key=lambda dim: abs(dim.source) or math.inf)
    vector = min(
        _vector(read, [dim.source for dim in batch], read.source, alignments[0]),
        _vector(written, [dim.target for dim in batch], written.target, alignments[1]),
    )
    waves = _THREADS // lookup(arch).wave
    batch.pop()
    if read is written or not written.source:
        return _straight(batch, written, word, vector if read is written else 1, waves)
    batch.remove(read)
    rows, columns = [written], [read]
    aligned = vector > 1 and vector * word >= _WIDEST // 2
    sides = (_ALIGNED if aligned else _UNALIGNED)[word]
    _grow(rows, columns, batch, sides, _LONG if aligned else 1)
    down, across = _extent(rows), _extent(columns)
    large = down * across * _extent(batch) >= _LARGE
    if large and down * across <= _THREADS:  # too few elements to keep a workgroup busy
        return _straight(merged(dims)[:-1], written, word, 1, waves)
    height, width = _narrowed(*sides, down, across, vector)
    if large and (height, width) == sides:
        height, width = _fitted(height, down), _fitted(width, across)
    tiles, axes = PermuteTiles(waves, height, width), (batch, rows, columns)
    # A few columns of wide words, turned in vectors, would meet in the same banks.
    if aligned and (word < _BANK or width not in _NARROW):
        return _cut(axes, word, tiles, loads=vector, stores=vector)
    if written.target != 1 or height < _SKEWED or height * word < 32 * _BANK:
        return _cut(axes, word, tiles)
    stores, skew = min(max(_BANK // word, 1), alignments[1]), _SECTOR // word
    # Loads of two bytes are too slow, and an odd drift spreads a column over all banks.
    loads = _WIDEST // word
    drifts = stores == word == 2 and read.source == 1 and written.source % 2 and len(rows) == 1
    starts_aligned = math.gcd(alignments[0], *(dim.source for dim in batch)) == loads
    if large and drifts and starts_aligned and across > _DRIFTING[1]:
        tiles, drift = PermuteTiles(waves, *_DRIFTING), written.source % loads
        return _cut(axes, word, tiles, loads=loads, stores=stores, skew=skew, drift=drift)
    return _cut(axes, word, tiles, stores=stores, skew=skew)


def _straight(batch: list[Dim], inner: Dim, word: int, vector: int, waves: int) -> Cut:
    """No tile is turned. A column is one vector, and each dimension in the columns costs every
    vector a division."""
    tiles = PermuteTiles(waves, 1, _THREADS * (1 if vector * word == _WIDEST else 4))
    columns = [Dim(inner.size // vector, inner.source * vector, inner.target * vector)]
    while batch and _extent(columns) < _LONG * tiles.columns:
        columns.insert(0, batch.pop())
    return _cut((batch, [], columns), word, tiles, loads=vector, stores=vector)


def _cut(axes: Sequence[list[Dim]], word: int, tiles: PermuteTiles, **accesses: int) -> Cut:
    index = "int32" if max(map(_extent, axes)) < _INT32 else "int64"
    batch, rows, columns = map(_describe, axes)
    recipe = Recipe(word, index, batch, rows, columns, **accesses)
    return Cut(recipe, tiles, list(itertools.chain(*axes)))


def merged(dims: Sequence[Dim]) -> list[Dim]:
    """In the target's order, outermost first, and joined where both sides continue."""
    joined: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim.size > 1), key=lambda dim: -abs(dim.target)):
        if joined and joined[-1][1:] == (dim.size * dim.source, dim.size * dim.target):
            dim = dim._replace(size=dim.size * joined.pop().size)
        joined.append(dim)
    return joined


def _vector(inner: Dim, strides: list[int], step: int, alignment: int) -> int:
    """The most elements that one side can always move at once."""
    strides.remove(step)
    return math.gcd(alignment, inner.size, *strides) if step == 1 else 1


def _extent(axis: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in axis)


def _grow(
    rows: list[Dim], columns: list[Dim], left: list[Dim], sides: tuple[int, int], enough: int
) -> None:
    """Move the dimensions that continue a short axis into it, so that its tiles are full."""
    for _ in range(len(left)):
        for axis, side, stride in ((rows, sides[0], "target"), (columns, sides[1], "source")):
            end = axis[0].size * getattr(axis[0], stride)
            follower = next((dim for dim in left if getattr(dim, stride) == end), None)
            if follower and _extent(axis) % side and _extent(axis) < enough * side:
                axis.insert(0, left.pop(left.index(follower)))


def _narrowed(height: int, width: int, rows: int, columns: int, least: int) -> tuple[int, int]:
    """A long, thin tile for a long, thin matrix."""
    for side in _NARROW:
        length = height * width // side // 4
        if least <= side >= min(rows, columns) and max(rows, columns) >= length:
            return (side, length) if rows < columns else (length, side)
    return height, width


def _fitted(side: int, extent: int) -> int:
    return min(side, max(1 << (extent - 1).bit_length(), _SMALLEST))


def _describe(axis: Sequence[Dim]) -> Axis:
    dense = [_extent(axis[place + 1 :]) for place in range(len(axis))] or None
    return Axis(
        len(axis), [dim.source for dim in axis] == dense, [dim.target for dim in axis] == dense
    )
