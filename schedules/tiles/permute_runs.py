"""Tiles for copies whose dimensions are too short, or too odd, to be made of whole vectors.

A *run* is a part of a tile that is contiguous in the source, or in the target. It spans as many
dimensions as it needs, so it is long even if they are short, and all but its ends move as aligned
vectors. A 1000 x 6 matrix that becomes 6 x 1000 has one run in the source and six in the target.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memhammer.schedules.tiles.permute import Dim, Recipe, merged

VECTOR_BYTES = 16
SECTOR_BYTES = 32
_SHORT = 32  # elements; such a dimension leaves most of a square tile empty
_LONG = 2048  # elements; along such a dimension, few square tiles lie at an edge
# Elements in a copy that is worth a kernel of its own, with a short dimension and without.
_LARGE_IF_SHORT, _LARGE = 1 << 16, 1 << 22
_INT32 = 1 << 30
_MANY = 8  # tiles along a dimension that make a ragged last one harmless
# What a run's two ends and a tile's start cost, as bytes of a copy.
_SOURCE_ENDS, _TARGET_ENDS, _START = 32, 192, 1024


@dataclass(frozen=True)
class RunTiles:
    waves: int
    most_bytes: int  # in a tile

    def candidates(self, arch: str) -> list[RunTiles]:
        steps = (1, 2, 4)
        return [
            RunTiles(self.waves * a // 2, self.most_bytes * b // 2) for a in steps for b in steps
        ]


class Side(NamedTuple):
    """What a program knows about one dimension."""

    extent: int  # in a tile
    is_whole: bool
    pitch: int  # its stride in shared memory


@dataclass(frozen=True)
class Runs:
    """All that is compiled into a program. Dimensions are in the target's order."""

    word: int  # bytes in an element
    index: str  # the type of offsets
    sides: tuple[Side, ...]
    source_run: tuple[int, ...]  # its dimensions, innermost first
    target_run: tuple[int, ...]
    room: int  # elements of shared memory
    order: tuple[int, ...]  # of the dimensions in the grid, fastest first
    # Indices that neighbouring tiles share along the target run's last dimension. With them each
    # tile can write whole sectors, and only the tensor's own edges are written one by one.
    overlap: int


def run_tiles(arch: str) -> RunTiles:
    return RunTiles(4, 12288)


def suits(dims: Sequence[Dim], word: int, square: Recipe) -> bool:
    """Whether runs serve better than the `square` tiles of `permute.cut`."""
    dims, vector = merged(dims), VECTOR_BYTES // word
    reads = [dim for dim in dims if dim.source == 1]
    if len(dims) < 2 or not reads or dims[-1].target != 1:
        return False
    if any(dim.source < 0 or dim.target < 0 for dim in dims):
        return False
    read, written = reads[-1], dims[-1]
    if square.drift and min(read.size, written.size) >= _LONG:  # those load whole vectors too
        return False
    steps = [read.size, written.size, *(x for dim in dims for x in dim[1:] if x > 1)]
    is_short = min(read.size, written.size) < _SHORT
    if not any(step % vector for step in steps) and (read is written or not is_short):
        return False
    return math.prod(dim.size for dim in dims) >= (_LARGE_IF_SHORT if is_short else _LARGE)


def cut_into_runs(dims: Sequence[Dim], word: int, tiles: RunTiles) -> tuple[Runs, list[Dim]]:
    """Tries runs of many lengths, for the tile that wastes least."""
    dims = merged(dims)
    chains = [_chain(dims, [dim[side] for dim in dims]) for side in (1, 2)]
    lengths = [size << shift >> 1 for shift in range(4, 15) for size in (2, 3)]

    def waste(option: tuple[list[int], int]) -> float:
        extents, overlap = option
        runs = [_run(chain, extents, dims) for chain in chains]
        source, target = (math.prod(extents[d] for d in run) * word for run in runs)
        size, last = math.prod(extents) * word, runs[1][-1]
        if size > tiles.most_bytes or (overlap and not overlap < extents[last] < dims[last].size):
            return math.inf
        counts = _counts(dims, extents, last, overlap)
        covered = math.prod(
            count * n / dim.size for count, n, dim in zip(counts, extents, dims, strict=True)
        )
        with_ends = min(2 / counts[last], 1) if overlap else 1
        return (
            1 + _SOURCE_ENDS / source + with_ends * _TARGET_ENDS / target + _START / size
        ) * covered

    def overlaps(extents: list[int]) -> list[int]:
        inner = math.prod(extents[d] for d in _run(chains[1], extents, dims)[:-1])
        return [0, -(-SECTOR_BYTES // (word * inner))]

    shapes = (_extents(dims, chains, pair) for pair in itertools.product(lengths, repeat=2))
    extents, overlap = min(((shape, n) for shape in shapes for n in overlaps(shape)), key=waste)
    source_run, target_run = (_run(chain, extents, dims) for chain in chains)
    pitches, room = _pitches(dims, extents, source_run, VECTOR_BYTES // word)
    sides = (
        Side(n, n == dim.size, pitch) for dim, n, pitch in zip(dims, extents, pitches, strict=True)
    )
    span = max(sum(dim.size * dim[side] for dim in dims) for side in (1, 2))
    index = "int32" if span < _INT32 else "int64"
    # Tiles that share lines of memory, on either side, should run at about the same time.
    counts = _counts(dims, extents, target_run[-1], overlap)
    order = sorted(range(len(dims)), key=lambda d: (d not in source_run + target_run, counts[d]))
    return Runs(
        word, index, tuple(sides), source_run, target_run, room, tuple(order), overlap
    ), dims


def _counts(dims: Sequence[Dim], extents: list[int], last: int, overlap: int) -> list[int]:
    """Tiles along each dimension."""
    shared = [overlap * (d == last) for d in range(len(dims))]
    return [-(-(dim.size - x) // (n - x)) for dim, n, x in zip(dims, extents, shared, strict=True)]


def _chain(dims: Sequence[Dim], strides: list[int]) -> list[int]:
    """The dimensions that continue one another from stride 1 on."""
    chain, end = [], 1
    while end in strides:
        chain.append(strides.index(end))
        end *= dims[chain[-1]].size
    return chain


def _run(chain: list[int], extents: list[int], dims: Sequence[Dim]) -> tuple[int, ...]:
    whole = sum(1 for _ in itertools.takewhile(lambda d: extents[d] == dims[d].size, chain))
    return tuple(chain[: whole + 1])


def _extents(dims: Sequence[Dim], chains: list[list[int]], lengths: Sequence[int]) -> list[int]:
    """The least tile with runs of about these lengths."""
    extents = [1] * len(dims)
    for chain, length in zip(chains, lengths, strict=True):
        for d in chain:
            size = dims[d].size
            count = -(-size // length)
            extents[d] = max(extents[d], length if count > _MANY else -(-size // count))
            if (length := length // size) < 2:
                break
    return extents


def _pitches(
    dims: Sequence[Dim], extents: list[int], run: tuple[int, ...], vector: int
) -> tuple[list[int], int]:
    """Each source run lies as far into a vector of shared memory as it does into one of the source,
    and has room for the vectors round its ends."""
    pitches, room = [0] * len(dims), 1
    for d in run:
        pitches[d], room = room, room * extents[d]
    room += 3 * vector
    for d in reversed(range(len(dims))):
        if d not in run and extents[d] > 1:
            pitches[d] = room + (dims[d].source - room) % vector
            room = pitches[d] * extents[d]
    return pitches, -(-room // vector) * vector
