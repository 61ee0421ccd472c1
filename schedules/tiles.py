"""Tile sizes of the attention kernel, for each family of chips."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from memhammer.arch import lookup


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

    def candidates(self, arch: str) -> Iterator[AttentionTiles]:
        """These tiles and their neighbours, nearest first. Some may not fit."""
        choices = {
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
                    yield replace(self, **dict(chosen))  # type: ignore[arg-type]


class _Row(NamedTuple):
    size: int  # the largest head
    light: AttentionTiles
    heavy: AttentionTiles  # with room for options that load, convert or compute much


def _row(size: int, light: AttentionTiles, heavy: AttentionTiles | None = None) -> _Row:
    return _Row(size, light, heavy or light)


def _amd(
    waves: int, rows: int, keys: int, shared_q: bool = False, parts: int = 1
) -> AttentionTiles:
    return AttentionTiles(waves, rows, keys, 2, shared_q, parts, lazy_maximum=True)


def _cuda(
    waves: int, rows: int, keys: int, stages: int, shared_q: bool = True, parts: int = 1
) -> AttentionTiles:
    return AttentionTiles(waves, rows, keys, stages, shared_q, parts, shared_output=True)


_CDNA = (
    _row(128, _amd(4, 32, 32), _amd(4, 16, 32)),
    _row(256, _amd(4, 16, 32)),
    _row(512, _amd(4, 16, 16)),
)
_MMA_SYNC = (
    _row(64, _cuda(4, 32, 64, 2, False), _cuda(4, 16, 64, 2, False)),
    _row(128, _cuda(4, 32, 64, 2), _cuda(4, 16, 64, 2)),
    _row(256, _cuda(8, 16, 32, 2)),
    _row(512, _cuda(4, 16, 16, 2, parts=2)),
)
_TABLES = {
    "cdna2": _CDNA,
    "cdna3": _CDNA,
    "cdna4": (
        _row(128, _amd(4, 32, 64), _amd(4, 16, 32)),
        _row(256, _amd(4, 16, 32)),
        _row(512, _amd(4, 16, 32)),
    ),
    "rdna3": (
        _row(128, _amd(4, 16, 32), _amd(4, 16, 16, True)),
        _row(192, _amd(4, 16, 16, True)),
        _row(256, _amd(4, 16, 16, True), _amd(4, 16, 16, True, 2)),
        _row(512, _amd(2, 16, 16, True, 4)),
    ),
    "rdna4": (
        _row(128, _amd(4, 16, 32), _amd(4, 16, 16)),
        _row(192, _amd(4, 16, 16)),
        _row(256, _amd(4, 16, 16, True), _amd(4, 16, 16, True, 2)),
        _row(512, _amd(2, 16, 16, True, 4)),
    ),
    "ampere": _MMA_SYNC,
    "hopper": _MMA_SYNC,
    "hopper_wgmma": (
        _row(64, _cuda(16, 16, 128, 3), _cuda(8, 16, 64, 2)),
        _row(128, _cuda(16, 16, 64, 4), _cuda(8, 16, 64, 2)),
        _row(192, _cuda(8, 16, 64, 3), _cuda(8, 16, 32, 2)),
        _row(256, _cuda(8, 16, 64, 2), _cuda(8, 16, 32, 2)),
        _row(512, _cuda(4, 16, 32, 2, parts=2)),
    ),
}


def padded(size: int) -> int:
    """A head size, rounded up to whole matrix instructions."""
    return -(-size // 16) * 16


def attention_tiles(arch: str, size: int, value_size: int, heavy: bool = False) -> AttentionTiles:
    """Tiles that fit the chip's LDS and registers, for head sizes up to 512."""
    row = next(row for row in _TABLES[lookup(arch).family] if row.size >= max(size, value_size))
    tiles = row.heavy if heavy else row.light
    return replace(tiles, value_parts=-(-value_size * tiles.value_parts // row.size))
