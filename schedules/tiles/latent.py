"""Tile sizes of attention with a head of up to 576 (MLA), for each family of chips."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from memhammer.arch import lookup
from memhammer.schedules.tiles.segments import Grain

ROWS = 16  # in a band
_SHORTEST = 128  # keys in a segment of a cut tile


@dataclass(frozen=True)
class LatentTiles:
    bands: int  # of rows
    slices: int  # of the head; there is a wave for each band and slice
    keys: int  # in each step
    stages: int
    shared_queries: bool = False  # keep Q in shared memory, not in registers
    resident: int = 1  # workgroups that keep one compute unit busy

    def __post_init__(self) -> None:
        if self.slices not in (1, 2, 4):
            raise ValueError(f"'slices' must be 1, 2 or 4, not {self.slices}")

    @property
    def block(self) -> int:
        return self.bands * ROWS

    @property
    def chunk(self) -> int:
        return self.keys

    def grain(self, compute_units: int, kv_heads: int) -> Grain:
        resident = compute_units * self.resident / kv_heads
        return Grain(self.block, self.chunk, _SHORTEST, _SHORTEST // 2 + self.block, resident, 2)

    def candidates(self, arch: str) -> Iterator[LatentTiles]:
        """Variations for the tuner. Some may not fit."""
        for keys, stages, shared in itertools.product((16, 32, 64), (2, 3, 4), (False, True)):
            yield replace(self, keys=keys, stages=stages, shared_queries=shared)


# For few rows, and for many.
_RDNA = tuple(LatentTiles(bands, 4, 16, 2, shared_queries=True) for bands in (1, 2))
_CDNA = (LatentTiles(1, 4, 16, 2, resident=2), LatentTiles(4, 2, 32, 2))
_MMA_SYNC = (LatentTiles(1, 4, 32, 2, shared_queries=True, resident=2), LatentTiles(2, 4, 32, 3))
_TABLES = {
    "gcn5": _RDNA,
    "cdna1": (_CDNA[0], LatentTiles(2, 2, 32, 2)),  # eight waves would have 128 VGPRs each
    "cdna2": _CDNA,
    "cdna3": _CDNA,
    "cdna4": _CDNA,
    "rdna3": _RDNA,
    "rdna4": _RDNA,
    "ampere": _MMA_SYNC,
    "hopper": _MMA_SYNC,
    "hopper_wgmma": (_MMA_SYNC[0], LatentTiles(4, 2, 48, 2, shared_queries=True)),
}


def latent_tiles(arch: str, few_rows: bool) -> LatentTiles:
    return lookup(arch).pick(_TABLES)[0 if few_rows else 1]
