"""XOR swizzles, which spread the rows of a shared tile over the banks.

With rows of 64 halves, every row starts in bank 0, so reading a column of 16-byte vectors takes
eight passes. Flipping offset bits 3, 4 and 5 by the row's bits 6, 7 and 8,

    Swizzle(((6, 0b001000), (7, 0b010000), (8, 0b100000)))

moves vector v of row r to v ^ r, and the column takes one pass. A bit only flips bits below
itself, so the map is a permutation. It is linear: swizzle(a ^ b) == swizzle(a) ^ swizzle(b).
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Swizzle:
    flips: tuple[tuple[int, int], ...] = ()  # (position of a bit, the bits that it flips)

    def __post_init__(self) -> None:
        if any(not 0 < mask < 1 << position for position, mask in self.flips):
            raise ValueError(f"a bit may only flip lower bits: {self.flips}")

    def __call__(self, offset: Any) -> Any:
        result = offset
        for position, mask in self.flips:
            result = result ^ (offset >> position & 1) * mask
        return result

    @property
    def flipped(self) -> int:
        """All bits that can change."""
        return functools.reduce(operator.or_, (mask for _, mask in self.flips), 0)

    @property
    def period(self) -> int:
        """Adding a multiple of this commutes with the swizzle."""
        return 2 << max(position for position, _ in self.flips) if self.flips else 1

    def __str__(self) -> str:
        return ", ".join(f"bit {p} flips {mask:#b}" for p, mask in self.flips) or "none"
