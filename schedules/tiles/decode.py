"""Decode attention's tile sizes, for each family of chips."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from memhammer.arch import lookup
from memhammer.schedules.tiles.segments import Grain

MOST_QUERIES = 8  # in a sequence for which a caller may insist on the decode kernel


@dataclass(frozen=True)
class DecodeTiles:
    """A workgroup's waves share out the keys, then bands of rows, then slices of the output."""

    waves: int = 4
    rows: int = 16  # for each wave; a row is one token of one query head
    keys: int = 16  # for each wave, in each step
    stages: int = 2
    heads: int = 1  # adjacent kv heads that each wave takes
    bands: int = 1
    slices: int = 1
    shared_keys: bool = False  # K and V pass through shared memory, not straight to registers
    shared_queries: bool = False
    dot_keys: int = 0  # `keys` for sequences of one query, which then use dot products
    resident: int = 2  # workgroups that keep one compute unit busy
    shortest: int = 128  # keys in a segment
    float16_products: bool = False  # for an fp8 cache and bfloat16, where widening to it is cheaper

    def __post_init__(self) -> None:
        if self.waves % (self.bands * self.slices):
            raise ValueError(f"{self.waves} waves are no multiple of 'bands' times 'slices'")
        if self.float16_products and self.shared_queries:
            raise ValueError("'float16_products' needs Q in registers, not 'shared_queries'")

    @property
    def key_splits(self) -> int:
        """Waves, or sets of waves, that see different keys."""
        return self.waves // (self.bands * self.slices)

    @property
    def block(self) -> int:
        """A workgroup's rows."""
        return self.bands * self.rows

    @property
    def chunk(self) -> int:
        """Segments start at multiples of this many keys."""
        return max(self.key_splits * self.keys, self.waves * self.dot_keys)

    def grain(self, compute_units: int, kv_heads: int) -> Grain:
        resident = compute_units * self.resident * self.heads / kv_heads
        return Grain(self.block, self.chunk, self.shortest, self.shortest // 2, resident, rounds=2)

    def for_dots(self, group: int) -> DecodeTiles:
        """The tiles for a single query: no row is padding, and every wave has its own keys."""
        return DecodeTiles(self.waves, group, self.dot_keys, min(self.stages, 2), self.heads)

    def candidates(self, arch: str) -> Iterator[DecodeTiles]:
        """Variations for the tuner."""
        residents = (self.resident, self.resident * 2, max(self.resident // 2, 1))
        for shared, keys, stages, resident in itertools.product(
            (self.shared_keys, not self.shared_keys), (self.keys, self.keys * 2), (2, 3), residents
        ):
            if shared or (stages == 2 and self.slices == self.bands == 1):
                yield replace(self, shared_keys=shared, keys=keys, stages=stages, resident=resident)


_DIRECT, _SHARED = DecodeTiles(), DecodeTiles(shared_keys=True)
_WIDE = replace(_SHARED, slices=4, shared_queries=True)
_RING = replace(_SHARED, stages=3, shared_queries=True)
_CDNA = (
    replace(_DIRECT, heads=2, dot_keys=32, shortest=1024),
    replace(_DIRECT, dot_keys=32, shortest=1024),
    replace(_SHARED, slices=2, dot_keys=16, shortest=512),
    replace(_WIDE, dot_keys=8),
)
_RDNA3 = (
    replace(_WIDE, slices=2, heads=2, dot_keys=16),
    replace(_SHARED, shared_queries=True, dot_keys=16),
    replace(_WIDE, dot_keys=8),
    replace(_WIDE, stages=1, dot_keys=4),
)
# Without matrix units a row of padding costs as much as a real one.
_RDNA2 = tuple(replace(tiles, rows=8) for tiles in _RDNA3)
_GCN5 = (_RDNA3[0], replace(_WIDE, slices=2, dot_keys=16), *_RDNA3[2:])
_RDNA4 = (replace(_DIRECT, heads=2, dot_keys=16), replace(_DIRECT, dot_keys=16), *_RDNA3[2:])
_AMPERE = (replace(_DIRECT, keys=32), _DIRECT, replace(_SHARED, slices=2), _WIDE)
_HOPPER = (
    replace(_RING, keys=32),
    _RING,
    replace(_RING, stages=2, resident=1),
    replace(_WIDE, slices=2, resident=1, shortest=32),
)
_HOPPER_UNGROUPED = (
    _RING,
    _RING,
    replace(_RING, resident=1),
    replace(_RING, waves=2, slices=2, shortest=16),
)
_HEAD_SIZES = (64, 128, 256, 512)


class _Family(NamedTuple):
    tiles: tuple[DecodeTiles, ...]  # for heads up to each of those sizes
    compute_units: int  # of a simulated chip
    ungrouped: tuple[DecodeTiles, ...] = ()  # where a group of one does better with other tiles
    few_registers: bool = False


_FAMILIES = {
    "gcn5": _Family(_GCN5, 60, few_registers=True),
    "cdna2": _Family(_CDNA, 104),
    "cdna3": _Family(_CDNA, 304),
    "cdna4": _Family(_CDNA, 256),
    "rdna2": _Family(_RDNA2, 40, few_registers=True),
    "rdna3": _Family(_RDNA3, 40, few_registers=True),
    "rdna4": _Family(_RDNA4, 64, few_registers=True),
    "ampere": _Family(_AMPERE, 108),
    "hopper": _Family(_HOPPER, 132, _HOPPER_UNGROUPED),
    "hopper_wgmma": _Family(_HOPPER, 132, _HOPPER_UNGROUPED),
}
_LARGEST_FP8_HEAD = 128  # whose queries fit the registers
_MOST_DOT_ROWS, _MOST_DOT_ELEMENTS = 2, 512


def decode_tiles(
    arch: str,
    head_size: int,
    group: int,
    even_kv_heads: bool,
    heavy: bool = False,
    fp8: bool = False,
) -> DecodeTiles:
    """`heavy` says that options or the cache's layout need registers of their own."""
    chip = lookup(arch)
    family = chip.pick(_FAMILIES)
    table = family.ungrouped if group == 1 and family.ungrouped else family.tiles
    tiles = table[bisect.bisect_left(_HEAD_SIZES, head_size)]
    if heavy and family.few_registers:
        tiles = replace(
            _WIDE, slices=max(tiles.slices, 2), stages=tiles.stages, dot_keys=tiles.dot_keys // 2
        )
    if fp8 and chip.platform == "cuda" and head_size <= _LARGEST_FP8_HEAD:
        # Twice the keys make the same bytes, and the chip widens fp8 only to float16.
        tiles = replace(_RING, keys=tiles.keys * 2, shared_queries=False, float16_products=True)
    dots = group <= _MOST_DOT_ROWS and group * head_size <= _MOST_DOT_ELEMENTS
    fewest_rows = min(instruction.size("n") for instruction in chip.matrix)
    rows = fewest_rows if group * MOST_QUERIES <= fewest_rows else tiles.rows
    bands = 1
    while bands * rows < group and bands < tiles.key_splits:  # so that a group reads its keys once
        bands *= 2
    return replace(
        tiles,
        rows=rows,
        bands=bands,
        shared_keys=tiles.shared_keys or bands > 1,
        heads=tiles.heads if even_kv_heads else 1,
        dot_keys=tiles.dot_keys if dots else 0,
    )


def simulated_compute_units(arch: str) -> int:
    return lookup(arch).pick(_FAMILIES).compute_units
