"""Tile sizes for GEMM, and for convolution as a GEMM."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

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
    depth_waves: int = 1  # along K; each takes `depth` of a step
    transposed: bool = False  # rows run along N and columns along M
    persistent: bool = False  # a workgroup takes tile after tile

    @property
    def shape(self) -> tuple[int, int, int]:
        """The M, N and K of one workgroup's step."""
        sides = self.waves * self.rows, self.column_waves * self.columns
        m, n = sides[::-1] if self.transposed else sides
        return m, n, self.depth_waves * self.depth

    def candidates(self, arch: str) -> list[GemmTiles]:
        """What the tuner tries: the chip's table, and this entry with one thing changed."""
        changes: tuple[dict[str, Any], ...] = (
            {"stages": self.stages + 1},
            {"stages": max(self.stages - 1, 1)},
            {"depth": self.depth * 2},
            {"depth": max(self.depth // 2, _SMALLEST)},
            {"rows": self.rows * 2, "columns": max(self.columns // 2, _SMALLEST)},
            {"rows": self.rows * 2},
            {"waves": max(self.waves // 2, 1)},
            {"waves": self.waves * 2},
            {"band": max(self.band // 2, 1)},
        )
        varied = (dataclasses.replace(self, **change) for change in changes)
        return list(dict.fromkeys([self, *half_tiles(arch), *varied]))


_CDNA = (GemmTiles(2, 64, 64, 64, 2, 2), GemmTiles(2, 32, 32, 64, 2, 2))
# 256 x 256. It needs the registers that CDNA 2 brought.
_CDNA_LARGEST = GemmTiles(2, 128, 64, 64, 2, 4, band=8)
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
        GemmTiles(8, 16, 64, 64, 3),
        GemmTiles(4, 16, 64, 64, 4),
    ),
}
_SINGLE = GemmTiles(4, 16, 64, 16, 2)
_NARROW = GemmTiles(4, 16, 64, 32, 2)  # each element in flight takes a register and an address


# With few rows, the weights take the side of the matrix instruction that cannot be short.
_FEW_ROWS = (
    GemmTiles(4, 16, 16, 128, 2, transposed=True),
    GemmTiles(4, 16, 32, 128, 2, transposed=True),
)
_WGMMA = (
    GemmTiles(8, 16, 256, 64, 4, band=8, persistent=True),
    GemmTiles(12, 16, 128, 64, 5, band=8, persistent=True),
    GemmTiles(4, 32, 128, 64, 6, band=8, persistent=True),
    GemmTiles(4, 16, 128, 64, 8, persistent=True),
    GemmTiles(4, 16, 64, 128, 6, persistent=True),
    GemmTiles(8, 16, 144, 64, 6, band=8, transposed=True, persistent=True),
    GemmTiles(4, 16, 32, 128, 8, transposed=True, persistent=True),
    GemmTiles(1, 16, 16, 64, 3, depth_waves=4, transposed=True),
    GemmTiles(1, 16, 8, 64, 4, depth_waves=4, transposed=True),
)
_WGMMA_TALL = tuple(GemmTiles(8, 32, n, 64, 4, persistent=True) for n in (160, 128, 64, 32))


def tall_tiles(arch: str, n: int) -> list[GemmTiles]:
    """More to choose from where N is short, as a convolution's is."""
    return [tiles for tiles in _WGMMA_TALL if n <= 2 * tiles.columns and lookup(arch).has_wgmma]


def half_tiles(arch: str) -> tuple[GemmTiles, ...]:
    """What `kernels.gemm` chooses from, for wide 16-bit factors."""
    chip = lookup(arch)
    largest = (_CDNA_LARGEST,) if chip.family in ("cdna2", "cdna3", "cdna4") else ()
    return _WGMMA if chip.has_wgmma else (*largest, *chip.pick(_HALF), *_FEW_ROWS)


def gemm_tiles(arch: str, dtype: str, batch: int, m: int, n: int, wide: bool) -> GemmTiles:
    """The largest tiles that fill the chip and lie mostly inside the result.

    `wide` says that both operands can be loaded 16 bytes at a time.
    """
    if dtype == "float32" or not wide:
        return _SINGLE if dtype == "float32" else _NARROW
    options = lookup(arch).pick(_HALF)
    for tiles in options[:-1]:
        rows, columns, _ = tiles.shape
        count = -(-m // rows) * -(-n // columns)
        if batch * count >= _ENOUGH_WORKGROUPS and 3 * m * n >= 2 * count * rows * columns:
            return tiles
    return options[-1]
