"""Tile sizes of attention's backward pass, for each family of chips."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from memhammer.arch import lookup

LARGEST_HEAD = 256
# Under a mask, each block of held rows or keys has a list of the chunks of keys or tokens to visit.
LISTED_BLOCK, LISTED_CHUNK = 128, 64


@dataclass(frozen=True)
class GradientTiles:
    """A workgroup holds a block of rows and walks over keys, or the other way round."""

    waves: int
    rows: int  # that each wave holds
    step: int  # keys or rows in each step of the walk
    stages: int
    shared_operands: bool = False  # what a workgroup holds stays in shared memory
    shared_output: bool = False  # pass the gradients through shared memory, for wider stores
    apart: bool = False  # the gradients of k and of v have a workgroup each
    column_parts: int = 1  # workgroups that share a gradient's columns, and each repeat the scores

    @property
    def block(self) -> int:
        return self.waves * self.rows

    @property
    def held_scope(self) -> str:
        return "shared" if self.shared_operands else "wmma.matrix_a"

    @property
    def held_rows(self) -> int:
        return self.block if self.shared_operands else self.rows

    def padded(self, size: int) -> int:
        """A head size, rounded up to whole matrix instructions in each part."""
        return -(-size // (16 * self.column_parts)) * 16 * self.column_parts

    def first_held_row(self, wave: Any) -> Any:
        """Where a wave's own rows start in a tile that it holds."""
        return wave * self.rows if self.shared_operands else 0


def _cuda(waves: int, rows: int, step: int, stages: int, **more: Any) -> GradientTiles:
    options = {"shared_operands": True, "shared_output": True} | more
    return GradientTiles(waves, rows, step, stages, **options)


def _amd(waves: int, rows: int, step: int, stages: int = 2, **more: Any) -> GradientTiles:
    """The compiler moves the operands to shared memory where registers run out."""
    return GradientTiles(waves, rows, step, stages, **more)


# For heads up to each size: the tiles for the gradient of q, and for those of k and v.
_CDNA = {
    64: (_amd(4, 32, 32), _amd(4, 32, 32)),
    128: (_amd(8, 32, 32), _amd(8, 16, 32)),
    256: (_amd(4, 16, 16), _amd(4, 16, 16, apart=True)),
}
_RDNA = {
    64: (_amd(4, 16, 32), _amd(4, 16, 32)),
    128: (_amd(4, 16, 16), _amd(4, 16, 16)),
    256: (_amd(2, 16, 16, 1), _amd(2, 16, 16, 1, apart=True)),
}
_MMA_SYNC = {
    64: (_cuda(4, 16, 64, 2), _cuda(4, 16, 64, 2)),
    128: (_cuda(4, 16, 32, 2), _cuda(4, 16, 32, 2)),
    256: (_cuda(4, 16, 32, 2), _cuda(4, 16, 32, 2, apart=True)),
}
_TABLES = {
    "cdna2": _CDNA,
    "cdna3": _CDNA,
    "cdna4": {**_CDNA, 128: (_amd(8, 32, 32), _amd(8, 16, 64))},
    "rdna3": _RDNA,
    "rdna4": {
        **_RDNA,
        128: (_amd(4, 16, 32), _amd(4, 16, 16)),
        256: (_amd(4, 16, 16, 1), _amd(4, 16, 16, 1, apart=True)),
    },
    "ampere": _MMA_SYNC,
    "hopper": _MMA_SYNC,
    "hopper_wgmma": {
        64: (_cuda(12, 16, 64, 4), _cuda(8, 16, 64, 4)),
        128: (_cuda(8, 16, 64, 4), _cuda(8, 16, 32, 4)),
        256: (_cuda(8, 16, 32, 3), _cuda(8, 16, 32, 2, apart=True)),
    },
}


def gradient_tiles(
    arch: str, size: int, of_keys: bool, heavy: bool, listed: bool
) -> list[GradientTiles]:
    """From the fastest to the leanest, for the larger of the head sizes.

    `heavy` options load or compute much for each score. With `listed`, a mask's lists apply.
    """
    chip = lookup(arch)
    table = chip.pick(_TABLES)
    tiles = table[min(limit for limit in table if limit >= size)][of_keys]
    if listed:
        waves, step = min(tiles.waves, LISTED_BLOCK // tiles.rows), min(tiles.step, LISTED_CHUNK)
        tiles = replace(tiles, waves=waves, step=step)
    if heavy and chip.platform == "rocm" and chip.wave == 32:
        # Sums that take half of the registers leave too few for such options.
        if size > 192:
            tiles = replace(tiles, column_parts=2)
        elif size > 96 and of_keys:
            tiles = replace(tiles, apart=True)
    return list(_and_leaner(tiles, of_keys))


def _and_leaner(tiles: GradientTiles, of_keys: bool) -> Iterator[GradientTiles]:
    """Each needs fewer registers than the one before."""
    yield tiles
    if tiles.waves > 8:
        yield (tiles := replace(tiles, waves=8))
    while tiles.step > 32 or (tiles.step > 16 and tiles.rows == 16):
        yield (tiles := replace(tiles, step=tiles.step // 2))
    if tiles.rows > 16:
        yield (tiles := replace(tiles, rows=16))
    if of_keys and not tiles.apart:
        yield (tiles := replace(tiles, apart=True))
    if tiles.column_parts == 1:
        yield (tiles := replace(tiles, column_parts=2))
    yield replace(tiles, waves=2, step=16, stages=1, shared_operands=True, column_parts=4)
