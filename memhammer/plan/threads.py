"""The threads of a workgroup, and maps that deal a nest's points out to them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from memhammer.arch import Arch
from memhammer.errors import CompileError
from memhammer.frontend import Kernel, Team
from memhammer.ir import ops
from memhammer.ir.expr import Expr, const, total, var
from memhammer.layout import LaneLayout

Offsets = Mapping[Expr, int]


@dataclass(frozen=True, eq=False)
class Threads:
    indices: Mapping[str, Expr]  # "threadIdx.x": variable
    per_thread: bool  # the program binds threadIdx.x, so no statement is spread over lanes
    wave: int

    @staticmethod
    def of(kernel: Kernel, arch: Arch) -> Threads:
        """Where the compiler picks the waves, all their lanes count as those of one wide wave."""
        lane = var("lane", "int32", 0, max(arch.wave, kernel.threads) - 1)
        threads = Threads({"threadIdx.x": lane, **kernel.units}, kernel.per_thread, arch.wave)
        if threads.count > arch.max_threads:
            raise CompileError(
                f"a workgroup has {threads.count} threads, "
                f"and {arch.name} allows {arch.max_threads}",
                f"use fewer waves; each has {arch.wave} threads",
                block="root",
            )
        return threads

    @property
    def count(self) -> int:
        return math.prod(index.extent for index in self.indices.values())

    @property
    def lane(self) -> Expr:
        return self.indices["threadIdx.x"]

    @functools.cached_property
    def lane_bits(self) -> tuple[Expr, ...]:
        """Indices are built from single bits, which keeps lane arithmetic linear."""
        count = 0 if self.per_thread else self.lane.hi.bit_length()
        return tuple(self.lane // (1 << bit) % 2 for bit in range(count))

    @property
    def wave_mask(self) -> int:
        """The lane bits that tell the chip's waves apart. Only LDS leads across those."""
        return (1 << len(self.lane_bits)) - 1 & -self.wave

    @property
    def units(self) -> tuple[Expr, ...]:
        return tuple(self.indices.values())[0 if self.per_thread else 1 :]

    @property
    def unit(self) -> Expr:
        steps = itertools.accumulate((u.extent for u in self.units), lambda a, b: a * b, initial=1)
        return total((unit, step) for unit, step in zip(self.units, steps, strict=False) if unit.hi)

    def members(self, team: Team) -> tuple[Expr, int]:
        """A thread's number within its team, and the team's size."""
        lane = total((bit, 1 << position) for position, bit in enumerate(self.lane_bits))
        lanes = 1 << len(self.lane_bits)
        return (lane + self.unit * lanes, self.count) if team is Team.WORKGROUP else (lane, lanes)

    def start(self, layout: LaneLayout, dim: int) -> Expr:
        pairs = zip(self.lane_bits, layout.bits, strict=True)
        return total((lane_bit, 1 << bit[1]) for lane_bit, bit in pairs if bit and bit[0] == dim)

    def zero_in(self, mask: int) -> Expr:
        """Whether these bits of the lane number are all zero."""
        return ops.all_of(ops.eq(bit, 0) for i, bit in enumerate(self.lane_bits) if mask >> i & 1)


@dataclass(frozen=True, eq=False)
class Batch:
    """Where each thread starts along each axis, and which threads take part."""

    start: Mapping[Expr, Expr]
    guard: Expr = ops.TRUE

    def at(self, offsets: Offsets) -> dict[Expr, Expr]:
        return {axis: start + offsets.get(axis, 0) for axis, start in self.start.items()}


@dataclass(frozen=True, eq=False)
class ThreadMap:
    """In each batch, a thread handles its start plus every combination of `offsets`."""

    batches: tuple[Batch, ...]
    offsets: Mapping[Expr, Sequence[int]]
    runs: Mapping[Expr, int]  # consecutive, aligned coordinates that one thread holds
    layout: LaneLayout | None = None
    digits: tuple[Digit, ...] = ()
    by_wave: bool = False  # each wave goes through the digits in a stretch of its own

    def points(self, steps: Offsets | None = None) -> Iterator[dict[Expr, int]]:
        """Every offset, or only the multiples of `steps`."""
        steps = steps or {}
        kept = (
            [o for o in offsets if o % steps.get(a, 1) == 0] for a, offsets in self.offsets.items()
        )
        return (dict(zip(self.offsets, point, strict=True)) for point in itertools.product(*kept))

    def only(self, axes: Container[Expr]) -> ThreadMap:
        """The map with every other axis held at its first offset."""
        offsets = {
            axis: every if axis in axes else every[:1] for axis, every in self.offsets.items()
        }
        return dataclasses.replace(self, offsets=offsets)

    @property
    def count(self) -> int:
        return len(self.batches) * math.prod(map(len, self.offsets.values()))


@dataclass(frozen=True)
class Digit:
    """Consecutive threads take `count` positions along `axis`, `step` apart."""

    axis: Expr
    count: int
    step: int


def lane_map(axes: Sequence[Expr], layout: LaneLayout, threads: Threads) -> ThreadMap:
    start = {axis: threads.start(layout, dim) for dim, axis in enumerate(axes)}
    offsets = {axis: layout.offsets(dim, axis.lo, axis.hi) for dim, axis in enumerate(axes)}
    runs = {axis: layout.run(dim) for dim, axis in enumerate(axes)}
    return ThreadMap((Batch(start),), offsets, runs, layout)


def digit_map(
    digits: Sequence[Digit], runs: Offsets, team: Team, threads: Threads, by_wave: bool = False
) -> ThreadMap:
    """Deal blocks of `runs` elements to consecutive threads, the first digit fastest.

    `by_wave` gives each wave one stretch of the blocks, where they can be shared out evenly.
    """
    member, size = threads.members(team)
    blocks = math.prod(digit.count for digit in digits)
    firsts = range(0, blocks, size)
    if by_wave := by_wave and team is Team.WORKGROUP and blocks > size and blocks % size == 0:
        lane, lanes = threads.members(Team.EACH)
        share = blocks // size * lanes
        member, firsts = lane + threads.unit * share, range(0, share, lanes)
    batches = []
    for first in firsts:
        start = dict.fromkeys(runs, const(0))
        below = 1
        for digit in digits:
            position = (member + first) // below
            below *= digit.count
            start[digit.axis] += position % digit.count * digit.step
        batches.append(Batch(start, ops.lt(member + first, blocks)))
    offsets = {axis: range(run) for axis, run in runs.items()}
    return ThreadMap(tuple(batches), offsets, runs, None, tuple(digits), by_wave)
