"""A wave's tile as each lane's registers, and the ways to reach another lane's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, total
from memhammer.lower.emitter import Emitter
from memhammer.plan.conversions import candidates, is_in_place
from memhammer.plan.steps import RegisterTile
from memhammer.plan.threads import Threads


def exchange(emitter: Emitter, value: Expr, name: str, lane: Expr | int) -> Expr:
    """Shuffle a value of any type, one 32-bit word at a time."""

    def move(word: Expr) -> Expr:
        return emitter.read(ops.call(name, "int32", word, lane), "other")

    size = dtypes.size(value.dtype)
    if size == 4:
        return ops.reinterpret(move(ops.reinterpret(value, "int32")), value.dtype)
    if size == 8:
        words = ops.reinterpret(value, "int32x2")
        return ops.reinterpret(
            ops.pack([move(ops.extract(words, i)) for i in range(2)]), value.dtype
        )
    bits = "bool" if value.dtype == "bool" else f"uint{8 * size}"
    word = move(ops.cast(ops.reinterpret(value, bits), "int32"))
    return ops.reinterpret(ops.cast(word, bits), value.dtype)


def across_lanes(emitter: Emitter, op: str, value: Expr, mask: int) -> Expr:
    """Combine the lanes that differ in the bits of `mask`; each ends up with the result."""
    for bit in range(mask.bit_length()):
        if mask >> bit & 1:
            own = emitter.bind(value)
            value = ops.binary(op, own, exchange(emitter, own, intrinsics.SHUFFLE_XOR, 1 << bit))
    return value


class Registers:
    def __init__(
        self, tile: Buffer, placed: RegisterTile, emitter: Emitter, threads: Threads
    ) -> None:
        self.shape, self.layout, self.partial = tile.extents, placed.layout, placed.partial
        self.emitter, self.threads = emitter, threads
        names = list(self.layout.registers(self.shape))
        self.buffer = Buffer(tile.name, tile.dtype, (const(len(names)),), "local")
        self.slots = {name: ops.load(self.buffer, [const(i)]) for i, name in enumerate(names)}

    def part(self, name: tuple[int, ...]) -> Expr:
        """A register as it is, which for a deferred sum is only this lane's part."""
        return self.emitter.read(self.slots[name], self.buffer.name)

    def set_part(self, name: tuple[int, ...], value: Expr) -> None:
        self.emitter.write(self.slots[name], value)

    def get(self, name: tuple[int, ...]) -> Expr:
        return across_lanes(self.emitter, "add", self.part(name), self.partial)

    def set(self, name: tuple[int, ...], value: Expr) -> None:
        first = self.threads.zero_in(self.partial)
        self.set_part(name, ops.select(first, value, const(0, value.dtype)))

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
        pairs = zip(own, self.layout.bits, strict=True)
        wanted = [indices[bit[0]] // (1 << bit[1]) % 2 if bit else mine for mine, bit in pairs]
        differing = [i for i, bit in enumerate(wanted) if bit is not own[i]]

        def move(value: Expr) -> Expr:
            if len(differing) == 1:
                (bit,) = differing
                other = exchange(self.emitter, value, intrinsics.SHUFFLE_XOR, 1 << bit)
                return ops.select(ops.eq(own[bit], wanted[bit]), value, other)
            lane = total((bit, 1 << position) for position, bit in enumerate(wanted))
            return exchange(self.emitter, value, intrinsics.SHUFFLE, lane)

        def fetch(name: tuple[int, ...]) -> Expr:
            if not differing:
                return self.get(name)
            pair = [(*name[:-1], name[-1] & ~1 | i) for i in range(2)]
            if dtypes.size(self.buffer.dtype) == 2 and all(half in self.slots for half in pair):
                return ops.extract(move(ops.pack([self.get(half) for half in pair])), name[-1] & 1)
            return move(self.get(name))

        return fetch
