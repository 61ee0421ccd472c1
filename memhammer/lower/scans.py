"""Exclusive scans of a register tile: along registers, across lanes and across waves."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Expr
from memhammer.ir.updates import identity
from memhammer.lower.registers import Registers, exchange

Name = tuple[int, ...]
Values = dict[Name, Expr]


def scan(tile: Registers, dim: int, op: str) -> Values:
    """For each register, `op` over the elements that come before it along `dim`.

    The coordinate's bits are taken from the lowest up. Each step scans the totals of the last.
    """
    lanes = {bit[1]: lane for lane, bit in enumerate(tile.layout.bits) if bit and bit[0] == dim}

    def holder(position: int) -> str:
        if position not in lanes:
            return "registers"
        return "waves" if tile.threads.wave_mask >> lanes[position] & 1 else "lanes"

    scanner = _Scanner(tile, dim, op)
    totals = {name: tile.get(name) for name in tile.slots}
    levels: list[tuple[int, Values]] = []  # with the coordinate bits that their names lack
    for kind, group in itertools.groupby(range((tile.shape[dim] - 1).bit_length()), holder):
        positions = list(group)
        if kind == "registers":
            before, totals = scanner.along_registers(totals, positions[-1] + 1)
        else:
            across = scanner.across_lanes if kind == "lanes" else scanner.across_waves
            before, totals = across(totals, [lanes[position] for position in positions])
        levels.append((positions[0], before))
    found = dict.fromkeys(totals, scanner.nothing)
    lacking = tile.shape[dim].bit_length()
    for low, before in reversed(levels):
        found = {
            name: scanner.join(found[scanner.cleared(name, lacking)], value)
            for name, value in before.items()
        }
        lacking = low
    return found


class _Scanner:
    def __init__(self, tile: Registers, dim: int, op: str) -> None:
        self.tile, self.dim, self.op = tile, dim, op
        self.nothing, self.alike = identity(op, tile.buffer.dtype), tile.layout.copies

    def join(self, a: Expr, b: Expr) -> Expr:
        if self.nothing in (a, b):
            return b if a is self.nothing else a
        return self.tile.emitter.bind(ops.binary(self.op, a, b))

    def cleared(self, name: Name, bits: int) -> Name:
        return tuple(x >> bits << bits if d == self.dim else x for d, x in enumerate(name))

    def along_registers(self, values: Values, bits: int) -> tuple[Values, Values]:
        before, totals = dict[Name, Expr](), dict[Name, Expr]()
        for name, value in values.items():
            group = self.cleared(name, bits)
            before[name] = totals.get(group, self.nothing)
            totals[group] = self.join(before[name], value)
        return before, totals

    def across_lanes(self, values: Values, lanes: Sequence[int]) -> tuple[Values, Values]:
        before, totals, emitter = (
            dict.fromkeys(values, self.nothing),
            dict(values),
            self.tile.emitter,
        )
        for lane in lanes:
            is_upper = ops.eq(self.tile.threads.lane_bits[lane], 1)
            for name, own in totals.items():
                other = exchange(emitter, own, intrinsics.SHUFFLE_XOR, 1 << lane)
                before[name] = emitter.bind(
                    ops.select(is_upper, self.join(other, before[name]), before[name])
                )
                totals[name] = self.join(own, other)
            self.alike |= 1 << lane
        return before, totals

    def across_waves(self, values: Values, lanes: Sequence[int]) -> tuple[Values, Values]:
        before, totals, mask = {}, {}, sum(1 << lane for lane in lanes)
        bits = self.tile.threads.lane_bits
        own = ops.fold("add", (bits[lane] * (1 << i) for i, lane in enumerate(lanes)))
        # `gather` orders waves by their number, and the scan by the coordinate.
        places = [
            sum((rank >> i & 1) << sorted(lanes).index(lane) for i, lane in enumerate(lanes))
            for rank in range(1 << len(lanes))
        ]
        gathered = self.tile.waves.gather(list(values.values()), mask, self.alike)
        for name, parts in zip(values, gathered, strict=True):
            before[name] = totals[name] = self.nothing
            for rank, place in enumerate(places):
                before[name] = ops.select(ops.eq(own, rank), totals[name], before[name])
                totals[name] = self.join(totals[name], parts[place])
            before[name] = self.tile.emitter.bind(before[name])
        self.alike |= mask
        return before, totals
