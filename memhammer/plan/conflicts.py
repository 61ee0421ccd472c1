"""Search for the swizzle or the padding that spreads a tile's accesses over the banks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from memhammer.arch import Phases
from memhammer.arch.banks import BANK_BYTES
from memhammer.ir.sample import Points
from memhammer.layout import Layout, Swizzle

Choice = dict[int, int]  # for each bit of an offset or row, how far it moves a vector in the banks
_MOST_PADDING = 1.3


@dataclass(frozen=True)
class Probe:
    """Sample instructions of one access: [instruction, lane] coordinates for each dimension."""

    indices: Sequence[Points]
    active: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]
    size: int
    phases: Phases
    weight: float  # instructions that each sample stands for

    def conflicts(self, offsets: Points, element_bytes: int) -> float:
        return self.weight * self.phases.extra_cycles(
            offsets * element_bytes, self.size, self.active
        )


def _descend(
    starts: Iterable[Choice], options: dict[int, range], cost: Callable[[Choice], float]
) -> tuple[float, Choice]:
    """From the best few starts, change one bit's move at a time for as long as that helps."""
    found = []
    for score, choice in sorted(((cost(s), s) for s in starts), key=lambda pair: pair[0])[:4]:
        best = score, choice
        for bit in [*options, *options]:
            if not best[0]:
                return best
            tried = ({**best[1], bit: move} for move in options[bit])
            best = min([best, *((cost(c), c) for c in tried)], key=lambda pair: pair[0])
        found.append(best)
    return min(found, key=lambda pair: pair[0])


def _staircases(bits: Sequence[int], steps: int) -> list[Choice]:
    """No moves, and the usual patterns: consecutive bits move by 1, 2, 4, ... vectors."""
    windows = (bits[first : first + steps] for first in range(len(bits)))
    rising = [{bit: 1 << i for i, bit in enumerate(window)} for window in windows]
    return [{}, *rising, *({b: 2 * m % (1 << steps) for b, m in c.items()} for c in rising)]


class BankSearch:
    """Vectors of `unit` elements of `size` bytes stay whole."""

    def __init__(self, probes: Sequence[Probe], unit: int, size: int) -> None:
        self.probes, self.unit, self.size = probes, unit, size
        banks = max((probe.phases.banks for probe in probes), default=0)
        self.slots = max(banks * BANK_BYTES // (unit * size), 1)  # vectors in one row of banks

    def _conflicts(self, offsets: Iterable[Points]) -> float:
        return sum(p.conflicts(o, self.size) for p, o in zip(self.probes, offsets, strict=True))

    def swizzle(self, layout: Layout, row: int | None) -> tuple[Swizzle, float]:
        """With `row` given, only a row's number flips bits, and only within the row."""
        offsets = [layout.offset(probe.indices) for probe in self.probes]
        first = (row or 2 * self.unit).bit_length() - 1
        bits = range(first, (math.prod(layout.shape) - 1).bit_length())
        options = {b: range(min(self.slots, (row or 1 << b) // self.unit)) for b in bits}

        def make(choice: Choice) -> Swizzle:
            moves = ((bit, move % len(options[bit])) for bit, move in sorted(choice.items()))
            return Swizzle(tuple((bit, move * self.unit) for bit, move in moves if move))

        starts = _staircases(bits, self.slots.bit_length() - 1)
        conflicts, best = _descend(
            starts, options, lambda c: self._conflicts(map(make(c), offsets))
        )
        return make(best), conflicts

    def padding(self, shape: Sequence[int], inner: int, allowed: float) -> Layout | None:
        """Each bit of the row's number gets a stride of its own. Offsets are then plain sums, so
        one address register serves a whole fragment."""
        rows = [dim for dim, size in enumerate(shape) if dim != inner and size > 1]
        if len(rows) != 1:
            return None
        count = (shape[rows[0]] & -shape[rows[0]]).bit_length() - 1
        sizes: list[tuple[int, ...]] = [(size,) for size in shape]
        sizes[rows[0]] = (shape[rows[0]] >> count, *[2] * count)

        def make(choice: Choice) -> Layout:
            steps, below = [], -(-shape[inner] // self.unit)
            for bit in range(count + 1):
                step = below + (choice.get(bit, below) - below) % self.slots
                steps.append(step * self.unit)
                below += step
            strides = [tuple(steps[::-1]) if dim in rows else (1,) for dim in range(len(shape))]
            return Layout(tuple(sizes), tuple(strides))

        def cost(choice: Choice) -> float:
            layout = make(choice)
            growth = layout.offset([size - 1 for size in shape]) / math.prod(shape)
            conflicts = self._conflicts(layout.offset(probe.indices) for probe in self.probes)
            return max(conflicts - allowed, 0) + max(growth - _MOST_PADDING, 0)

        starts = _staircases(range(count), self.slots.bit_length() - 1)
        excess, best = _descend(starts, dict.fromkeys(range(count), range(self.slots)), cost)
        return None if excess else make(best)
