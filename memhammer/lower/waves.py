"""Pass values between the chip's waves, where those work as the lanes of one wide wave.

All threads of such a workgroup take the same path, so a barrier can stand anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, total
from memhammer.ir.stmt import If, Store
from memhammer.lower.emitter import Emitter
from memhammer.plan.threads import Threads

_WORDS_IN_A_READ = 4


def as_words(value: Expr) -> list[Expr]:
    size = dtypes.size(value.dtype)
    if size < 4:
        return [ops.cast(ops.reinterpret(value, _bits(value.dtype)), "int32")]
    words = ops.reinterpret(value, dtypes.vector("int32", size // 4))
    return [ops.extract(words, i) for i in range(size // 4)]


def from_words(words: Sequence[Expr], dtype: str) -> Expr:
    whole = ops.cast(words[0], _bits(dtype)) if dtypes.size(dtype) < 4 else ops.pack(words)
    return ops.reinterpret(whole, dtype)


def _bits(dtype: str) -> str:
    return "bool" if dtype == "bool" else f"uint{8 * dtypes.size(dtype)}"


class Waves:
    def __init__(self, emitter: Emitter, threads: Threads, tile: Buffer | None) -> None:
        self.emitter, self.threads, self.tile = emitter, threads, tile

    def gather(self, values: Sequence[Expr], mask: int, alike: int) -> list[list[Expr]]:
        """For each value, those of the threads that differ only in the wave bits `mask`, in order.

        Threads that differ only in the bits `alike` hold the same values.
        """
        if not mask:
            return [[value] for value in values]
        assert self.tile
        count, others = (
            1 << mask.bit_count(),
            (1 << len(self.threads.lane_bits)) - 1 & ~mask & ~alike,
        )
        start, size = self.number(others) * count, count << others.bit_count()
        words = [word for value in values for word in as_words(value)]
        width, room = min(count, _WORDS_IN_A_READ), self.tile.count // size
        found: list[list[Expr]] = []
        for first in range(0, len(words), room):
            batch = words[first : first + room]
            self._publish(batch, start + self.number(mask), size, self.threads.zero_in(alike))
            for row in range(len(batch)):
                places = (start + row * size + column for column in range(0, count, width))
                reads = [self._read(place, width) for place in places]
                found.append([ops.extract(read, i) for read in reads for i in range(width)])
        return list(self._values(found, values))

    def fetch(self, value: Expr, lane: Expr) -> Expr:
        """The value that another thread holds."""
        words, size = as_words(value), self.threads.count
        self._publish(words, self.threads.lane, size, ops.TRUE)
        return from_words([self._read(lane + i * size, 1) for i in range(len(words))], value.dtype)

    def number(self, mask: int) -> Expr:
        """These bits of the thread's number, side by side."""
        bits = (bit for position, bit in enumerate(self.threads.lane_bits) if mask >> position & 1)
        return total((bit, 1 << position) for position, bit in enumerate(bits))

    def _publish(self, words: Sequence[Expr], place: Expr, step: int, writes: Expr) -> None:
        assert self.tile
        stores = tuple(Store(self.tile, (place + i * step,), w) for i, w in enumerate(words))
        self.emitter.effect(intrinsics.BARRIER)  # others may still read the last exchange
        self.emitter.body += stores if writes is ops.TRUE else [If(writes, body=stores)]
        self.emitter.effect(intrinsics.BARRIER)

    def _read(self, place: Expr, width: int) -> Expr:
        assert self.tile
        return self.emitter.bind(ops.load(self.tile, [place], width), "others")

    @staticmethod
    def _values(words: list[list[Expr]], models: Sequence[Expr]) -> Iterator[list[Expr]]:
        rows = iter(words)
        for model in models:
            own = [next(rows) for _ in as_words(model)]
            yield [from_words(parts, model.dtype) for parts in zip(*own, strict=True)]
