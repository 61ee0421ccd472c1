"""The banks of shared memory: which lanes are served together, and what a clash costs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

BANK_BYTES = 4


@dataclass(frozen=True)
class Phases:
    """The lanes that one access serves in each cycle, over `banks` banks."""

    banks: int
    groups: tuple[tuple[int, ...], ...]

    def extra_cycles(
        self, addresses: NDArray[np.int64], size: int, active: NDArray[np.bool_] | None = None
    ) -> int:
        """Cycles lost to conflicts by aligned accesses of `size` bytes at [..., lane] addresses."""
        unit = max(size, BANK_BYTES)
        slots = self.banks * BANK_BYTES // unit
        units = addresses // unit if active is None else np.where(active, addresses // unit, -1)
        units = np.sort(units[..., self.groups].reshape(-1, len(self.groups[0])))
        distinct = units >= 0
        distinct[:, 1:] &= units[:, 1:] != units[:, :-1]  # lanes that want one word share it
        cells = (np.arange(len(units))[:, None] * slots + units % slots)[distinct]
        passes = np.bincount(cells, minlength=len(units) * slots).reshape(-1, slots).max(axis=1)
        return int(np.maximum(passes - 1, 0).sum())


def _runs(banks: int, length: int, wave: int) -> Phases:
    return Phases(banks, tuple(tuple(range(i, i + length)) for i in range(0, wave, length)))


def _quads(banks: int, *groups: tuple[int, ...], halves: int = 2) -> Phases:
    """Groups given by the first lane of each four, and the same again from lane 32 on."""
    lanes = [[first + i for first in group for i in range(4)] for group in groups]
    return Phases(banks, tuple(tuple(32 * h + x for x in g) for h in range(halves) for g in lanes))


@dataclass(frozen=True, eq=False)
class Banks:
    """Unless listed, an access serves as many consecutive lanes as fill 32 banks once."""

    wave: int
    reads: Mapping[int, Phases] = field(default_factory=dict)  # by bytes per lane

    def phases(self, size: int, write: bool) -> Phases:
        if not write and size in self.reads:
            return self.reads[size]
        return _runs(32, 32 * BANK_BYTES // max(size, BANK_BYTES), self.wave)


_PAIRED_QUADS = ((0, 20), (4, 16), (8, 28), (12, 24))

# From Composable Kernel's documentation (gfx942), HipKittens' experiments (gfx950) and Triton's
# tracker (gfx12). No source covers the other chips, which are assumed to read as gfx942 does.
CDNA_BANKS = Banks(64, {16: _quads(32, *_PAIRED_QUADS)})
CDNA4_BANKS = Banks(64, {16: _quads(64, (0, 12, 20, 24), (4, 8, 16, 28)), 8: _runs(64, 32, 64)})
RDNA3_BANKS = Banks(32, {16: _quads(32, *_PAIRED_QUADS, halves=1)})
PLAIN_BANKS = Banks(32)
