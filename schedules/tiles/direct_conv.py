"""Tile sizes for convolutions whose groups are too small for matrix instructions."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from memhammer.arch import lookup


@dataclass(frozen=True)
class DirectTiles:
    """One wave's part of the result, and the waves along each of its sides."""

    rows: int
    columns: int
    groups: int
    row_waves: int = 1
    column_waves: int = 1
    group_waves: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        """The rows, columns and groups of a workgroup."""
        return (
            self.rows * self.row_waves,
            self.columns * self.column_waves,
            self.groups * self.group_waves,
        )

    def halved(self) -> DirectTiles | None:
        """For a window whose inputs would not fit."""
        name = max(("groups", "columns", "rows"), key=lambda name: getattr(self, name))
        size = getattr(self, name)
        return dataclasses.replace(self, **{name: size // 2}) if size > 1 else None

    def candidates(self, arch: str) -> list[DirectTiles]:
        sizes = dataclasses.asdict(self).items()
        changes = ({name: new} for name, size in sizes for new in (size * 2, size // 2) if new)
        return [dataclasses.replace(self, **change) for change in changes]


def direct_tiles(
    arch: str, groups: int, filters: int, width: int, channels_last: bool
) -> DirectTiles:
    """Lanes follow the result's memory. `filters` are those of one group."""
    wave = lookup(arch).wave
    if channels_last:
        held = min(_power_of_two(groups), max(64 // _power_of_two(filters), 1))
        return DirectTiles(4, wave // 8, held, row_waves=2, column_waves=64 // wave)
    columns = min(_power_of_two(width), 64)
    rows = min(columns, 16)
    held = max(16 * wave // (rows * columns * _power_of_two(filters)), 1)
    return DirectTiles(rows, columns, held, group_waves=min(256 // wave, 4))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
