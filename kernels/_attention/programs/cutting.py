"""Into how many segments a sequence's tiles are cut: the rule, which runs on the device.

Work is counted in chunks of keys. A *share* is the most chunks that a segment should have, and a
tile with more is cut evenly into as few segments as keep to it. A small share fills the chip and
evens out a ragged batch, but each segment takes time to start and finish, and those of a cut tile
must be merged. With room for 4 segments at once, a cost of 1 for each, and 1 more if it is merged:

    chunks in each tile     60          4    4       rounds    time
    share 60                60          4    4       1         61
    share 30                30 30       4    4       1         32
    share 15                15 15 15 15 4    4       2         22

No key is read until the share is known, so it is taken from a few sums over the batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.programs.lengths import Expr, scalar
from memhammer.schedules.tiles.segments import MOST_ROUNDS, Budget

_SLACK = 2.0**-12  # keeps a whole quotient from being rounded to its neighbour
_LEVEL = 0.8  # tiles whose mean is this much of the longest count as equal


def declare_budget() -> Any:
    """Declare the program's next parameters. Returns them as a `Budget`."""
    kinds = dict.fromkeys(("max_density", "resident", "overhead"), "float32")
    return Budget._make(scalar(name, kinds.get(name, "int32")) for name in Budget._fields)


def real(count: Expr) -> Expr:
    return T.cast(count, "float32")


def _over(x: Expr, y: Expr) -> Expr:
    """Nearly x / y for a positive y, in far fewer instructions than a rounded quotient takes."""
    root = T.rsqrt(y)
    return x * (root * root)


def _up(quotient: Expr) -> Expr:
    return T.ceil(quotient * (1 - _SLACK))


def _down(quotient: Expr) -> Expr:
    return T.floor(quotient * (1 + _SLACK))


@dataclass(frozen=True)
class Load:
    """One sequence's work."""

    tiles: Expr  # 0 for another kernel's sequence
    longest: Expr  # chunks in a tile
    shortest: Expr
    fits_slots: Expr

    def cuts(self, density: Expr, budget: Any) -> Expr:
        """The segments of its longest tile. `density` is 1 over the share."""
        most = _down(real(self.longest) * budget.max_density)
        cuts = T.cast(T.min(_up(real(self.longest) * density), most), "int32")
        return T.Select(self.fits_slots, T.max(T.min(cuts, budget.max_cuts), 1), 1)


@dataclass(frozen=True)
class Totals:
    """A batch's work, in floats."""

    tiles: Expr
    upper: Expr  # its chunks, were each tile as long as its sequence's longest
    lower: Expr  # or as short as the shortest
    longest: Expr
    last: Expr  # the longest tile that may start last, since each sequence ends with its shortest

    @property
    def chunks(self) -> Expr:
        return (self.upper + self.lower) * 0.5


@T.inline
def choose_density(batch, budget, density):
    # Sets `density[0]` to that of the share whose modelled time is least.
    least = T.alloc_buffer((1,), "float32", scope="local")
    resident, overhead, slots = T.meta_var((budget.resident, budget.overhead, real(budget.slots)))
    rounds = _over(batch.tiles, resident)
    density[0] = T.float32(0)

    @T.inline
    def consider(is_possible, time, candidate):
        is_better = is_possible and time < least[0]
        density[0] = T.Select(is_better, candidate, density[0])
        least[0] = T.Select(is_better, time, least[0])

    if batch.chunks >= _LEVEL * batch.tiles * batch.longest:
        # Equal segments run in whole rounds, so try to fill one round, or two, or more.
        least[0] = _up(rounds) * (batch.longest + overhead)
        for filled in T.unroll(1, MOST_ROUNDS + 1):
            wanted = T.min(_over(real(filled), rounds), _over(slots, batch.tiles))
            cuts = T.max(_down(T.min(wanted, batch.longest * budget.max_density)), T.float32(1))
            time = _up(rounds * cuts) * (_over(batch.longest, cuts) + 2 * overhead)
            consider(cuts > 1, time, _over(cuts, batch.longest))
    else:
        even = _over(batch.chunks, resident) + rounds * overhead
        least[0] = T.max(batch.longest + overhead, even + T.Select(rounds > 1, batch.last / 2, 0.0))
        # One round. A tile has less than one segment more than it has shares.
        room = T.min(resident, slots) - batch.tiles
        consider(room >= 1, _over(batch.upper, room) + 2 * overhead, _over(room, batch.upper))
        # Several rounds, after which the chip waits for about half of a last segment.
        smallest = _over(batch.upper, T.max(slots - batch.tiles, slots / 2))
        share = T.max(smallest, _over(T.float32(1), T.rsqrt(3 * overhead * even)))
        time = even * (1 + _over(1.5 * overhead, share)) + share / 2
        consider(True, T.max(time, share + 2 * overhead), _over(T.float32(1), share))
