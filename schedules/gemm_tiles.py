"""Tile sizes for GEMM, and for convolution as a GEMM."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from memhammer.arch import lookup

_SMALLEST = 16  # side of a matrix instruction
_ENOUGH_WORKGROUPS = 100  # about one for each compute unit of a large chip


@dataclass(frozen=True)
class GemmTiles:
    waves: int  # along M
    rows: int  # for each wave
    columns: int  # for each wave
    depth: int  # of K in each step
    stages: int
    column_waves: int = 1  # along N
    band: int = 16  # most tiles along M that run before the next along N, and share B in the cache

    @property
    def shape(self) -> tuple[int, int, int]:
        """The M, N and K of one workgroup's step."""
        return self.waves * self.rows, self.column_waves * self.columns, self.depth


_CDNA = (GemmTiles(2, 64, 64, 64, 2, 2), GemmTiles(2, 32, 32, 64, 2, 2))
_RDNA = (GemmTiles(4, 32, 64, 32, 2, 2), GemmTiles(2, 32, 32, 32, 2, 2))
_MMA = (GemmTiles(2, 64, 64, 32, 4, 2), GemmTiles(2, 32, 32, 64, 3, 2))
# The largest first.
_HALF = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4"), _CDNA),
    **dict.fromkeys(("rdna3", "rdna4"), _RDNA),
    **dict.fromkeys(("ampere", "hopper"), _MMA),
    "hopper_wgmma": (
        GemmTiles(8, 16, 256, 64, 4),
        GemmTiles(8, 16, 128, 64, 3),
        GemmTiles(8, 16, 64, 64, 4),
        GemmTiles(4, 16, 64, 64, 4),
    ),
}
_SINGLE = (GemmTiles(4, 16, 64, 16, 2),)


def gemm_tiles(arch: str, dtype: str, batch: int, m: int, n: int) -> GemmTiles:
    """The largest tiles that fill the chip and lie mostly inside the result."""
    options = _SINGLE if dtype == "float32" else _HALF[lookup(arch).family]
    for tiles in options[:-1]:
        rows, columns, _ = tiles.shape
        count = -(-m // rows) * -(-n // columns)
        if batch * count >= _ENOUGH_WORKGROUPS and 3 * m * n >= 2 * count * rows * columns:
            return tiles
    return options[-1]


def gemm_candidates(arch: str, dtype: str) -> list[GemmTiles]:
    """What the tuner tries. Some may not fit the chip's shared memory."""
    found = [
        dataclasses.replace(tiles, rows=rows, columns=columns, depth=depth, stages=stages)
        for tiles in (_SINGLE if dtype == "float32" else _HALF[lookup(arch).family])
        for rows, columns in (
            (tiles.rows, tiles.columns),
            (tiles.rows * 2, max(tiles.columns // 2, _SMALLEST)),
        )
        for depth in (tiles.depth, tiles.depth * 2 if tiles.depth < 64 else tiles.depth // 2)
        for stages in ((3, 4) if tiles.stages > 2 else (1, 2))
    ]
    return list(dict.fromkeys(found))
