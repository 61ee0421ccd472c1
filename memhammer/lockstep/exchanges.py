"""TVM's warp shuffles and `tvm_thread_allreduce`, by the chip's cross-lane instructions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from memhammer.arch import Arch
from memhammer.frontend import Kernel
from memhammer.ir import cross_thread, intrinsics, ops
from memhammer.ir.cross_thread import OTHER_THREADS, AllReduce, Reduced
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.rewrite import substitute, transform
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Control,
    Effect,
    For,
    If,
    Site,
    Stmt,
    Store,
    with_bodies,
    with_exprs,
)
from memhammer.lockstep.divergence import lets_threads_exit
from memhammer.lower.emitter import Emitter
from memhammer.lower.registers import exchange

_Values = Sequence[Expr]
_FEW_PARTS = 8  # each thread reads this many partial results faster than lanes could share them


def expand_exchanges(body: Body, kernel: Kernel, arch: Arch) -> Body:
    def visit(block: Body, apart: bool) -> Iterator[Stmt]:
        exchanges = _Exchanges(kernel, arch)
        for stmt in block:
            exchanges.emitter, exchanges.apart, exchanges.site = Emitter(), apart, stmt.site
            changed = with_exprs(stmt, exchanges.expanded)
            yield from (dataclasses.replace(s, site=stmt.site) for s in exchanges.emitter.body)
            inside = apart or (isinstance(stmt, Control) and stmt.divergent)
            yield with_bodies(changed, lambda inner: visit(inner, inside))  # noqa: B023
            apart = apart or lets_threads_exit(stmt)

    return tuple(visit(body, apart=False))


class _Exchanges:
    def __init__(self, kernel: Kernel, arch: Arch) -> None:
        self.units, self.arch = kernel.units, arch
        self.lane = kernel.unit_number % arch.wave
        self.emitter, self.site = Emitter(), Site()
        self.apart = False  # whether some of a wave's lanes may be elsewhere
        self._results: _Values = ()  # of the latest reduction

    def expanded(self, expr: Expr) -> Expr:
        def change(part: Expr) -> Expr:
            if part.op == "call" and isinstance(part.value, Reduced):
                if part.value.position == 0:
                    self._results = self._allreduce(part.value.reduction, part.args[:-1])
                return self._results[part.value.position]
            if part.op == "call" and part.value in cross_thread.SHUFFLES:
                return self._shuffle(part.value, *part.args[:-1])
            return part

        return transform(expr, change, lambda part: OTHER_THREADS.value in part.buffers)

    def _from_lane(self, value: Expr, lane: Expr) -> Expr:
        name = intrinsics.SHUFFLE_ACTIVE if self.apart else intrinsics.SHUFFLE
        return exchange(self.emitter, self.emitter.bind(value), name, lane)

    def _from_partner(self, value: Expr, bit: int) -> Expr:
        if self.apart:
            return self._from_lane(value, ops.binary("xor", self.lane, bit))
        return exchange(self.emitter, self.emitter.bind(value), intrinsics.SHUFFLE_XOR, bit)

    def _shuffle(self, name: str, value: Expr, other: Expr, width: Expr) -> Expr:
        """As in CUDA: runs of `width` lanes are apart, and past its run a lane reads itself."""
        if (
            not width.is_const
            or not 0 < width.value <= self.arch.wave
            or width.value.bit_count() > 1
        ):
            cause = f"{name} has the width {width}, and a wave of {self.arch.name} has "
            fix = "use a constant power of two within a wave, or tvm_thread_allreduce"
            raise self.site.error(f"{cause}{self.arch.wave} lanes", fix)
        lane, within = self.lane, self.lane % int(width.value)
        start, other = lane - within, self.emitter.bind(other)
        if name.endswith("up"):
            source = ops.select(ops.le(other, within), lane - other, lane)
        elif name.endswith("down"):
            source = ops.select(ops.lt(within + other, width.value), lane + other, lane)
        elif name.endswith("xor"):
            if other.is_const and 0 < other.value < width.value and other.value.bit_count() == 1:
                return self._from_partner(value, other.value)
            partner = ops.binary("xor", lane, other)
            source = ops.select(ops.lt(partner, start + width.value), partner, lane)
        else:
            source = start + other % int(width.value)
        return self._from_lane(value, source)

    def _allreduce(self, reduction: AllReduce, own: _Values) -> _Values:
        """Lanes combine what lies in one wave, and shared memory brings the waves' parts together.

        Flipping a bit of a lane's number finds a partner where the bit is a digit of a reduced
        index: the axes below it must be powers of two long, and its own a multiple of one.
        """
        bits: list[int] = []
        member, part, group = [], [], []  # as digits: (index, extent), the fastest first
        stride = 1
        for axis, index in self.units.items():
            if axis in reduction.axes:
                room = max(self.arch.wave // stride, 1) if stride.bit_count() == 1 else 1
                lanes = math.gcd(index.extent, room)
                bits += [stride << bit for bit in range(lanes.bit_length() - 1)]
                member.append((index % lanes, lanes))
                part.append((index // lanes, index.extent // lanes))
            else:
                group.append((index, index.extent))
            stride *= index.extent
        values = self._across_lanes(reduction, list(map(self.emitter.bind, own)), bits)
        (position, lanes), (which, parts), (row, rows) = map(_number, (member, part, group))
        if parts == 1:
            return values
        tiles = [Buffer("parts", x.dtype, (const(rows), const(parts)), "shared") for x in values]
        stores = (
            Store(t, (row, which), x, site=self.site) for t, x in zip(tiles, values, strict=True)
        )
        self.emitter.body += map(Alloc, tiles)
        self.emitter.emit(If(ops.eq(position, 0), body=tuple(stores), divergent=True))
        self.emitter.emit(Effect(ops.call(intrinsics.BARRIER, "void")))
        if parts <= _FEW_PARTS:
            position, lanes, bits = const(0), 1, []
        return self._across_lanes(
            reduction, self._gather(reduction, tiles, row, position, lanes), bits
        )

    def _across_lanes(self, reduction: AllReduce, values: _Values, bits: Sequence[int]) -> _Values:
        for bit in bits:
            first, second = values, [self._from_partner(value, bit) for value in values]
            if len(values) > 1:  # partners must break a tie alike, as between two greatest values
                is_first = ops.eq(self.lane // bit % 2, 0)
                pairs = list(zip(first, second, strict=True))
                first = [ops.select(is_first, mine, theirs) for mine, theirs in pairs]
                second = [ops.select(is_first, theirs, mine) for mine, theirs in pairs]
            values = list(map(self.emitter.bind, _combined(reduction, first, second)))
        return values

    def _gather(
        self, reduction: AllReduce, tiles: list[Buffer], row: Expr, first: Expr, step: int
    ) -> _Values:
        """Combine the parts from `first` on that are `step` apart."""
        parts, at = tiles[0].extents[1], (const(0),)
        totals = [Buffer("total", tile.dtype, (const(1),), "local") for tile in tiles]
        so_far = [ops.load(total, at) for total in totals]
        self.emitter.body += map(Alloc, totals)
        pairs = zip(totals, reduction.identities, strict=True)
        self.emitter.body += (Store(total, at, identity) for total, identity in pairs)
        index, inner = var("part", "int32", 0, (parts - 1) // step), Emitter()
        which = index * step + first
        new = _combined(reduction, so_far, [ops.load(tile, [row, which]) for tile in tiles])
        for total, value in zip(totals, list(map(inner.bind, new)), strict=True):
            inner.emit(Store(total, at, value))
        add = If(ops.lt(which, parts), body=tuple(inner.body), divergent=True)
        self.emitter.emit(For(index, const(index.extent), body=(add,)))
        return list(map(self.emitter.bind, so_far))


def _combined(reduction: AllReduce, first: _Values, second: _Values) -> list[Expr]:
    values = dict(zip(reduction.left + reduction.right, [*first, *second], strict=True))
    return [substitute(result, values) for result in reduction.combined]


def _number(digits: Sequence[tuple[Expr, int]]) -> tuple[Expr, int]:
    """A number from its digits, and how many such numbers there are."""
    number, count = const(0), 1
    for index, extent in digits:
        number, count = number + (index * count if extent > 1 else 0), count * extent
    return number, count
