"""A wave's tile as each lane's registers, and the ways to reach another lane's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, total
from memhammer.ir.updates import identity
from memhammer.layout import LaneLayout
from memhammer.lower.emitter import Emitter
from memhammer.lower.waves import Waves, as_words, from_words
from memhammer.plan.conversions import candidates, holding_lane, is_in_place
from memhammer.plan.steps import RegisterTile


def exchange(emitter: Emitter, value: Expr, name: str, lane: Expr | int) -> Expr:
    """Shuffle a value of any type, one 32-bit word at a time."""
    moved = [emitter.read(ops.call(name, "int32", word, lane), "other") for word in as_words(value)]
    return from_words(moved, value.dtype)


def across_lanes(emitter: Emitter, op: str, value: Expr, mask: int) -> Expr:
    """Combine the lanes that differ in the bits of `mask`; each ends up with the result."""
    for bit in range(mask.bit_length()):
        if mask >> bit & 1:
            own = emitter.bind(value)
            value = ops.binary(op, own, exchange(emitter, own, intrinsics.SHUFFLE_XOR, 1 << bit))
    return value


def across_threads(
    waves: Waves, op: str, values: Sequence[Expr], mask: int, layout: LaneLayout
) -> list[Expr]:
    """The same for several values of a tile with this layout, and for a mask with wave bits."""
    emitter, wave_mask = waves.emitter, waves.threads.wave_mask
    within = [across_lanes(emitter, op, value, mask & ~wave_mask) for value in values]
    if not mask & wave_mask:
        return within
    gathered = waves.gather(
        list(map(emitter.bind, within)),
        mask & wave_mask,
        layout.copies & ~(mask & wave_mask) | mask & ~wave_mask,
    )
    return [emitter.bind(ops.fold(op, parts)) for parts in gathered]


class Registers:
    def __init__(self, tile: Buffer, placed: RegisterTile, waves: Waves) -> None:
        self.shape, self.layout, self.partial = tile.extents, placed.layout, placed.partial
        self.op, self.waves, self.emitter, self.threads = (
            placed.op,
            waves,
            waves.emitter,
            waves.threads,
        )
        names = list(self.layout.registers(self.shape))
        self.buffer = Buffer(tile.name, tile.dtype, (const(len(names)),), "local")
        self.slots = {name: ops.load(self.buffer, [const(i)]) for i, name in enumerate(names)}

    def part(self, name: tuple[int, ...]) -> Expr:
        """A register as it is, which for a deferred sum is only this lane's part."""
        return self.emitter.read(self.slots[name], self.buffer.name)

    def set_part(self, name: tuple[int, ...], value: Expr) -> None:
        self.emitter.write(self.slots[name], value)

    def get(self, name: tuple[int, ...]) -> Expr:
        if not self.partial & self.threads.wave_mask:
            return across_lanes(self.emitter, self.op, self.part(name), self.partial)
        keys = {
            x: ops.call(f"{self.op}_{self.partial}", self.buffer.dtype, self.part(x))
            for x in self.slots
        }
        if not self.emitter.peek(keys[name]):  # one exchange serves all registers
            parts = [self.part(x) for x in self.slots]
            wholes = across_threads(self.waves, self.op, parts, self.partial, self.layout)
            self.emitter.remember(dict(zip(keys.values(), wholes, strict=True)))
        return self.emitter.read(keys[name])

    def set(self, name: tuple[int, ...], value: Expr) -> None:
        first = self.threads.zero_in(self.partial)
        self.set_part(name, ops.select(first, value, identity(self.op, value.dtype)))

    def element(self, indices: Sequence[Expr]) -> Expr:
        """The element that each lane asks for, wherever it is."""
        if is_in_place(self.layout, indices, self.threads):
            name = tuple(
                (i - self.threads.start(self.layout, d)).value for d, i in enumerate(indices)
            )
            # An index outside the tile is under a guard, or the program is undefined.
            return self.get(name) if name in self.slots else const(0, self.buffer.dtype)
        dims = list(enumerate(zip(indices, self.shape, strict=True)))
        options = [candidates(self.layout, d, i, n, self.threads.lane) for d, (i, n) in dims]
        names = [ops.binary("bitand", index, ~self.layout.mask(d)) for d, (index, _) in dims]
        fetch = self._fetcher(indices)
        first, *others = itertools.product(*options)
        value = fetch(first)
        for name in others:
            chosen = (
                ops.eq(a, b) for a, b, many in zip(names, name, options, strict=True) if many[1:]
            )
            value = self.emitter.bind(ops.select(ops.all_of(chosen), fetch(name), value))
        return value

    def _fetcher(self, indices: Sequence[Expr]) -> Callable[[tuple[int, ...]], Expr]:
        """Reads a register from the lane that holds `indices`."""
        own = self.threads.lane_bits
        wanted = holding_lane(self.layout, indices, self.threads)
        differing = [i for i, bit in enumerate(wanted) if bit is not own[i]]

        def move(value: Expr) -> Expr:
            lane = total((bit, 1 << position) for position, bit in enumerate(wanted))
            if 1 << max(differing) >= self.threads.wave:
                return self.waves.fetch(value, lane)
            if len(differing) == 1:
                (bit,) = differing
                other = exchange(self.emitter, value, intrinsics.SHUFFLE_XOR, 1 << bit)
                return ops.select(ops.eq(own[bit], wanted[bit]), value, other)
            return exchange(self.emitter, value, intrinsics.SHUFFLE, lane % self.threads.wave)

        def fetch(name: tuple[int, ...]) -> Expr:
            if not differing:
                return self.get(name)
            pair = [(*name[:-1], name[-1] & ~1 | i) for i in range(2)]
            if dtypes.size(self.buffer.dtype) == 2 and all(half in self.slots for half in pair):
                return ops.extract(move(ops.pack([self.get(half) for half in pair])), name[-1] & 1)
            return move(self.get(name))

        return fetch
