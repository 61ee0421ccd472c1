"""Tile sizes of the attention kernel, for each family of chips."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from memhammer.arch import lookup
from memhammer.schedules.tiles.segments import MOST_ROUNDS, Grain

_RESIDENT_WAVES = 8  # that keep a compute unit busy
_SHORTEST = 256  # keys in a segment of a cut tile


@dataclass(frozen=True)
class AttentionTiles:
    waves: int
    rows: int  # query rows for each wave; a row is one token of one head
    keys: int  # in each step
    stages: int
    shared_queries: bool = False  # keep Q in shared memory, not in registers
    value_parts: int = 1  # workgroups that share a tile's output columns
    shared_output: bool = False  # pass the output through shared memory, for wider stores
    lazy_maximum: bool = False  # let a row's maximum lag, so that most steps rescale nothing
    fitted: bool = False  # compile to see whether these spill, and if so take leaner ones
    early_launch: bool = False
    # Leaner tiles must take the same segments, and so take them in parts.
    row_parts: int = 1  # workgroups that share a segment's rows
    key_parts: int = 1  # steps in a chunk of keys

    @property
    def block(self) -> int:
        """A segment's rows."""
        return self.waves * self.rows * self.row_parts

    @property
    def chunk(self) -> int:
        """Segments start at multiples of this many keys."""
        return self.keys * self.key_parts

    def grain(self, compute_units: int, kv_heads: int) -> Grain:
        resident = compute_units * max(_RESIDENT_WAVES // self.waves, 1)
        resident_sets = resident / (kv_heads * self.value_parts * self.row_parts)
        overhead = _SHORTEST // 4 + self.block // 2  # Q is loaded and the result stored
        rounds = MOST_ROUNDS if self.waves >= _RESIDENT_WAVES else 2
        return Grain(self.block, self.chunk, _SHORTEST, overhead, resident_sets, rounds)

    def leaner(self) -> AttentionTiles | None:
        """The next tiles that need fewer registers, at the least cost in speed."""
        if not self.fitted:
            return None
        if self.keys > 32 or (self.keys > 16 and self.rows == 16):
            return replace(self, keys=self.keys // 2, key_parts=self.key_parts * 2)
        if self.rows > 16:
            return replace(self, rows=16, row_parts=self.row_parts * self.rows // 16)
        if self.stages > 1:
            return replace(self, stages=1)
        return replace(self, value_parts=self.value_parts * 2) if self.value_parts < 8 else None

    def candidates(self, arch: str) -> Iterator[AttentionTiles]:
        """These tiles and their neighbours, nearest first. Some may not fit."""
        choices: dict[str, list[Any]] = {
            "waves": [n for n in (4, 8, 12, 16) if n * lookup(arch).wave <= 512],
            "rows": [16, 32],
            "keys": [n for n in (self.keys // 2, self.keys * 2) if 16 <= n <= 128],
            "stages": [2, 3, 4] if lookup(arch).async_copy_bytes else [1, 2],
            "shared_queries": [False, True],
        }
        changes = [(f, n) for f, some in choices.items() for n in some if n != getattr(self, f)]
        for count in range(3):
            for chosen in itertools.combinations(changes, count):
                if len(dict(chosen)) == count:
                    yield replace(self, fitted=False, **dict(chosen))


def _amd(waves: int, rows: int, keys: int, stages: int = 2, **more: Any) -> AttentionTiles:
    return AttentionTiles(waves, rows, keys, stages, lazy_maximum=True, **more)


def _cuda(waves: int, rows: int, keys: int, stages: int, **more: Any) -> AttentionTiles:
    options = {"shared_queries": True, "shared_output": True} | more
    return AttentionTiles(waves, rows, keys, stages, **options)


# For heads up to each size: the usual tiles, and then any that leave room for heavy options.
_CDNA = {
    128: (_amd(4, 32, 64), _amd(4, 32, 32)),
    256: (_amd(4, 16, 32),),
    512: (_amd(4, 16, 32, 1, value_parts=2),),
}
_RDNA_512 = (_amd(2, 16, 16, shared_queries=True, value_parts=4),)
_MMA_SYNC = {
    64: (_cuda(4, 32, 64, 2, shared_queries=False), _cuda(4, 16, 64, 2)),
    128: (_cuda(4, 32, 64, 2), _cuda(4, 16, 64, 2)),
    256: (_cuda(8, 16, 32, 2),),
    512: (_cuda(4, 16, 16, 2, value_parts=2),),
}
_TABLES = {
    "cdna2": _CDNA,
    "cdna3": {
        64: _CDNA[128],
        **_CDNA,
        128: (_amd(4, 32, 32),),
        256: (_amd(4, 32, 32), *_CDNA[256]),
    },
    "cdna4": {**_CDNA, 256: (_amd(4, 32, 64), *_CDNA[256])},
    "rdna2": {
        64: (_amd(4, 16, 32), _amd(4, 16, 16)),
        128: (_amd(4, 16, 16),),
        256: (_amd(4, 16, 16, 1, shared_queries=True),),
        512: _RDNA_512,
    },
    "rdna3": {
        128: (_amd(4, 16, 32), _amd(4, 16, 16)),
        192: (_amd(4, 16, 16, shared_queries=True),),
        256: (_amd(4, 16, 16, 1, shared_queries=True),),
        512: _RDNA_512,
    },
    "rdna4": {
        128: (_amd(4, 16, 32), _amd(4, 16, 16)),
        192: (_amd(4, 16, 16), _amd(4, 16, 16, shared_queries=True)),
        256: (_amd(4, 16, 16, shared_queries=True), _amd(4, 16, 16, 1, shared_queries=True)),
        512: _RDNA_512,
    },
    "ampere": _MMA_SYNC,
    "hopper": _MMA_SYNC,
    "hopper_wgmma": {
        64: (_cuda(12, 16, 128, 3), _cuda(8, 16, 64, 2)),
        128: (_cuda(12, 16, 128, 2), _cuda(8, 16, 64, 2)),
        192: (_cuda(8, 16, 96, 2), _cuda(8, 16, 32, 2)),
        256: (_cuda(8, 16, 80, 2), _cuda(8, 16, 32, 2)),
        512: (_cuda(4, 16, 32, 2, value_parts=2),),
    },
}


# Where the usual tiles are much taller than the rows that memory can feed: for few rows.
_SHORT = {
    "hopper_wgmma": {
        128: _cuda(4, 16, 64, 3, early_launch=True),
        256: _cuda(4, 16, 32, 2, early_launch=True),
    },
}


# Where a mask is all that is heavy, and is seldom read. Their keys are whole blocks of its summary.
_SUMMARIZED = {
    "hopper_wgmma": {
        64: _cuda(12, 16, 128, 3),
        128: _cuda(8, 16, 128, 2),
        256: _cuda(8, 16, 64, 2),
    },
}


def summarized_tiles(arch: str, size: int) -> AttentionTiles | None:
    return _special(_SUMMARIZED, arch, size)


def lower_tiles(usual: AttentionTiles, size: int) -> AttentionTiles | None:
    """Two warpgroups in place of three, which at these sizes are as fast for each row."""
    return replace(usual, waves=8) if usual.waves == 12 and size > 64 else None


def short_tiles(arch: str, size: int) -> AttentionTiles | None:
    return _special(_SHORT, arch, size)


def _special(
    tables: dict[str, dict[int, AttentionTiles]], arch: str, size: int
) -> AttentionTiles | None:
    table = tables.get(lookup(arch).family, {})
    return next((tiles for limit, tiles in table.items() if limit >= size), None)


def padded(size: int) -> int:
    """A head size, rounded up to whole matrix instructions."""
    return -(-size // 16) * 16


def attention_tiles(
    arch: str, size: int, value_size: int, heavy: bool = False, plain: bool = True
) -> AttentionTiles:
    """Tiles for head sizes up to 512.

    `heavy` options load, convert or compute much; a `plain` kernel has no options at all.
    """
    table = lookup(arch).pick(_TABLES)
    limit = min(limit for limit in table if limit >= max(size, value_size))
    tiles = table[limit][-1 if heavy else 0]
    parts = -(-value_size * tiles.value_parts // limit)
    odd = not plain or size != value_size or size not in (64, 128)
    # On AMD only the smallest and the commonest kernels are known to fit the registers.
    # But a wave of 32 wide rows has a SIMD's registers to itself; 16 rows would wait for LDS.
    is_alone = limit == 256 and tiles.rows == 32
    unsure = heavy or (odd and max(size, value_size) > 64 and not is_alone)
    return replace(tiles, value_parts=parts, fitted=unsure and lookup(arch).platform == "rocm")
