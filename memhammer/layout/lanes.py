"""How a tile is spread over the lanes of a wave.

Each bit of the lane number sets one bit of one coordinate, or none. The accumulator of a 16x16
MFMA, with the row as dimension 0, is

    lane bit     0       1       2       3       4       5
    sets       (1, 0)  (1, 1)  (1, 2)  (1, 3)  (0, 2)  (0, 3)

so lane 37 = 0b100101 starts at row 8, column 5. The coordinate bits that no lane bit sets, here
the row's two lowest, count that lane's registers. A register is named by the coordinates that it
holds in lane 0: (0, 0), (1, 0), (2, 0), (3, 0).

Three things follow. A larger tile only repeats the pattern in more registers, any number of
times, so 96 columns are six times 16. A lane bit that sets nothing means that lanes hold copies,
which is how a row's maximum is known to all lanes that hold a part of the row. And two tiles
combine register by register exactly when their lane bits agree.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

Bit = tuple[int, int]  # (dimension, position in that coordinate)


@dataclass(frozen=True)
class LaneLayout:
    bits: tuple[Bit | None, ...]

    def __post_init__(self) -> None:
        used = [bit for bit in self.bits if bit]
        if len(set(used)) != len(used):
            raise ValueError(f"two lane bits set the same coordinate bit in {self.bits}")

    def mask(self, dim: int) -> int:
        """The bits of a coordinate that the lane number sets."""
        return sum(1 << bit[1] for bit in self.bits if bit and bit[0] == dim)

    @property
    def copies(self) -> int:
        """The lane bits that set nothing."""
        return sum(1 << lane for lane, bit in enumerate(self.bits) if bit is None)

    def run(self, dim: int) -> int:
        """How many consecutive coordinates stay in one lane."""
        mask = self.mask(dim)
        return mask & -mask or 1 << 30

    def start(self, lane: int, dim: int) -> int:
        """What a lane adds to its registers' names."""
        return sum((lane >> i & 1) << b[1] for i, b in enumerate(self.bits) if b and b[0] == dim)

    def offsets(self, dim: int, first: int, last: int) -> list[int]:
        """The register names along `dim` that cover the coordinates `first` to `last`."""
        mask = self.mask(dim)
        return sorted({coordinate & ~mask for coordinate in range(first, last + 1)})

    def registers(self, shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
        return itertools.product(*(self.offsets(d, 0, size - 1) for d, size in enumerate(shape)))

    def count(self, shape: Sequence[int]) -> int:
        """Registers in each lane."""
        return math.prod(len(self.offsets(d, 0, size - 1)) for d, size in enumerate(shape))

    def mapped(self, where: Mapping[Bit, Bit]) -> LaneLayout:
        """The layout on other coordinates. Bits that `where` lacks become copies."""
        return LaneLayout(tuple(where.get(bit) if bit else None for bit in self.bits))
