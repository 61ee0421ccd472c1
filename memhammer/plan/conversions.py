"""Where a nest needs a tile in another layout than it has.

A few lanes' worth of difference is bridged by shuffles. More goes through shared memory.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from memhammer.arch import Arch
from memhammer.frontend import Nest
from memhammer.frontend.scans import scanned_by
from memhammer.ir import dtypes, ops, sample
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.rewrite import loads, substitute, transform, walk
from memhammer.ir.stmt import Alloc, Body, Stmt, rewrite, with_exprs
from memhammer.layout import LaneLayout
from memhammer.plan import products
from memhammer.plan.layouts import Layouts
from memhammer.plan.threads import Threads, lane_map

_MOST_SHUFFLES = 4  # for each element


def candidates(layout: LaneLayout, dim: int, index: Expr, size: int, lane: Expr) -> list[int]:
    """The registers along `dim` in which some lane could find this coordinate."""
    if index.vars <= {lane} and sample.is_exact(index):
        values = np.clip(sample.evaluate(index, sample.grid([lane])), 0, size - 1)
        return sorted({int(value) & ~layout.mask(dim) for value in values})
    return layout.offsets(dim, min(max(index.lo, 0), size - 1), max(min(index.hi, size - 1), 0))


def is_in_place(layout: LaneLayout, indices: Sequence[Expr], threads: Threads) -> bool:
    """Whether each lane finds the element in the same register of its own."""
    names = (index - threads.start(layout, dim) for dim, index in enumerate(indices))
    return all(name.is_const and not name.value & layout.mask(d) for d, name in enumerate(names))


def holding_lane(layout: LaneLayout, indices: Sequence[Expr], threads: Threads) -> list[Expr]:
    """The bits of the nearest lane that holds the element."""
    pairs = zip(threads.lane_bits, layout.bits, strict=True)
    return [indices[bit[0]] // (1 << bit[1]) % 2 if bit else own for own, bit in pairs]


def differing_lanes(layout: LaneLayout, indices: Sequence[Expr], threads: Threads) -> int:
    """The bits in which that lane may differ from the one that asks."""
    pairs = zip(holding_lane(layout, indices, threads), threads.lane_bits, strict=True)
    return sum(1 << position for position, (bit, own) in enumerate(pairs) if bit is not own)


def parts_of(nest: Nest, layouts: Layouts) -> list[tuple[LaneLayout, tuple[Expr, ...]]]:
    """Each layout in which the nest evaluates something, with what it evaluates there."""
    if (tiling := layouts.tilings.get(nest)) is None:
        return [(layouts.iteration(nest), (nest.guard, *nest.indices, nest.value))]
    a, b = products.operands(tiling, nest.value)
    instruction = tiling.instruction
    parts = ((instruction.a, a), (instruction.b, b), (instruction.d, nest.guard))
    return [(products.fragment_layout(tiling, f, nest.axes), (expr,)) for f, expr in parts]


class Conversions:
    def __init__(self, layouts: Layouts, threads: Threads, arch: Arch) -> None:
        self.layouts, self.threads, self.arch = layouts, threads, arch
        self.notes: list[str] = []
        self.scratch: set[Buffer] = set()

    def insert(self, body: Body) -> Body:
        return rewrite(body, self._convert) if self.threads.lane_bits else body

    def _convert(self, stmt: Stmt) -> Iterator[Stmt]:
        if not isinstance(stmt, Nest):
            yield stmt
            return
        moved: dict[Expr, Expr] = {}
        for layout, exprs in parts_of(stmt, self.layouts):
            dealt = lane_map(stmt.axes, layout, self.threads)
            point = dealt.batches[0].at({axis: first[0] for axis, first in dealt.offsets.items()})
            scanned = {part.args[0] for part in walk(*exprs) if scanned_by(part)}
            for access in (access for access in loads(*exprs) if access not in scanned):
                if access.value.in_registers and not access.vars.isdisjoint(stmt.axes):
                    yield from self._bridge(stmt, access, point, moved)
        if not moved:
            yield stmt
            return

        def change(expr: Expr) -> Expr:
            return transform(expr, lambda e: moved.get(e, e))

        nest = with_exprs(stmt, change)
        if stmt in self.layouts.tilings:
            self.layouts.tilings[nest] = self.layouts.tilings[stmt]
        yield nest

    def _bridge(
        self, nest: Nest, access: Expr, point: dict[Expr, Expr], moved: dict[Expr, Expr]
    ) -> Iterator[Stmt]:
        tile, layout = access.value, self.layouts.of(access.value)
        indices = [substitute(index, point) for index in access.args]
        if is_in_place(layout, indices, self.threads):
            return
        pairs = enumerate(zip(indices, tile.extents, strict=True))
        cost = math.prod(len(candidates(layout, d, i, n, self.threads.lane)) for d, (i, n) in pairs)
        waves = self.threads.count >> len(self.threads.lane_bits)
        if differing_lanes(layout, indices, self.threads) & self.threads.wave_mask:
            cost += _MOST_SHUFFLES
        fits = waves * tile.count * dtypes.size(tile.dtype) <= self.arch.lds_bytes // 4
        through_shared = cost > _MOST_SHUFFLES and fits and tile is not nest.buffer
        way = "through shared memory" if through_shared else "by shuffles"
        self.notes.append(f"block '{nest.site.block}': '{tile.name}' changes its layout {way}")
        if through_shared:
            scratch = Buffer(
                f"{tile.name}_exchange", tile.dtype, (const(waves), *tile.shape), "shared"
            )
            axes = tuple(var(f"x{dim}", "int32", 0, n - 1) for dim, n in enumerate(tile.extents))
            site = dataclasses.replace(nest.site, auto_copy=False, local_stage=False)
            self.scratch |= set() if self.threads.wave_mask else {scratch}
            moved[access] = ops.load(scratch, (self.threads.unit, *access.args))
            yield Alloc(scratch, site=site)
            yield Nest(scratch, (self.threads.unit, *axes), ops.load(tile, axes), axes, site=site)
