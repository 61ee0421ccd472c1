"""Lay out shared tiles: which dimension is innermost, and the swizzle that avoids conflicts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from memhammer.arch import Arch, Phases
from memhammer.arch.banks import BANK_BYTES
from memhammer.frontend import Nest
from memhammer.ir import dtypes, sample
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import substitute
from memhammer.ir.sample import Points
from memhammer.layout import Layout, Swizzle
from memhammer.plan import groups, products, vectors
from memhammer.plan.layouts import Layouts
from memhammer.plan.steps import Access, Product, SharedTile, Work
from memhammer.plan.threads import Batch, Threads
from memhammer.plan.works import Dealer

_LOOP_WEIGHT = 16
_SAMPLES = 6  # of each access's instructions


def choose_inner_dims(
    nests: Mapping[Nest, int], layouts: Layouts, threads: Threads, arch: Arch
) -> dict[Buffer, int]:
    """Fragments cannot change how they are spread, so their accesses decide. Copies then follow,
    and otherwise the tile keeps the order of the global memory that it comes from."""
    users: dict[Buffer, list[Nest]] = {}
    for nest in nests:
        for tile in {a.value for a in (nest.target, *nest.sources) if a.value.scope == "shared"}:
            users.setdefault(tile, []).append(nest)
    inner = {tile: _natural_dim(tile, found) for tile, found in users.items()}
    for tile, found in users.items():
        fixed = [nest for nest in found if nest.tiles()]
        if any(
            n in layouts.tilings and groups.could_be_group(n, layouts.tilings[n], threads, arch)
            for n in fixed
        ):
            continue

        def cost(dim: int, tile: Buffer = tile, found: list[Nest] = found) -> float:
            dealer = Dealer(arch, threads, layouts, {**inner, tile: dim})
            works = [
                (dealer.work(nest, False, False), _LOOP_WEIGHT ** nests[nest]) for nest in found
            ]
            accesses = (
                (a, w) for work, w in works for a in work.variants[0].accesses if a.buffer is tile
            )
            return sum(weight * instructions(access) for access, weight in accesses)

        dims = [dim for dim, size in enumerate(tile.extents) if size > 1 and dim != inner[tile]]
        if fixed and dims:
            inner[tile] = min([inner[tile], *dims], key=cost)
    return inner


def instructions(access: Access) -> float:
    """How many times each thread makes the access."""
    used = (
        len(offsets) for axis, offsets in access.map.offsets.items() if axis in access.element.vars
    )
    at_once = access.collective.instruction.count if access.collective else access.width
    return len(access.map.batches) * math.prod(used) / at_once


def _natural_dim(tile: Buffer, users: list[Nest]) -> int:
    for nest in users:
        accesses = [nest.target, *reversed(nest.sources)]
        own = next(access for access in accesses if access.value is tile)
        for other in accesses:
            if other.value.scope == "global" and (
                axis := vectors.fastest_axis(other, nest.axes, {})
            ):
                dims = [dim for dim, index in enumerate(own.args) if axis in index.vars]
                if dims:
                    return dims[-1]
    return max(len(tile.shape) - 1, 0)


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


def probe(access: Access, threads: Threads, arch: Arch, weight: float = 1) -> Probe:
    """What the first wave does."""
    lanes = np.arange(arch.wave)
    values: dict[Expr, Points | int] = {}
    for index in threads.indices.values():
        values[index], lanes = lanes % index.extent, lanes // index.extent
    present = lanes == 0
    rows, masks = [], []
    points = list(itertools.islice(_instruction_starts(access), 64))
    for batch, start in points[:: -(-len(points) // _SAMPLES)]:
        where = batch.at(start)
        rows.append(
            [sample.evaluate(substitute(i, where), values) + lanes * 0 for i in access.element.args]
        )
        inside = [sample.evaluate(where[a], values) <= a.hi for a in where]
        masks.append(
            present
            & (sample.evaluate(batch.guard, values) != 0)
            & np.all(np.broadcast_arrays(present, *inside), 0)
        )
    indices = [np.stack(dim) for dim in zip(*rows, strict=True)]
    phases = arch.banks.phases(access.size, access.writes)
    return Probe(
        indices, np.stack(masks), access.size, phases, weight * instructions(access) / len(rows)
    )


def _instruction_starts(access: Access) -> Iterator[tuple[Batch, dict[Expr, int]]]:
    slots = access.collective.slots if access.collective else ()
    for batch in [access.collective.source] if access.collective else access.map.batches:
        for point in access.map.only(access.element.vars).points(access.steps):
            if not any(point[axis] >> bit & 1 for axis, bit in slots):
                yield batch, point


def lay_out(
    tile: Buffer, inner: int, works: Mapping[Work, int], threads: Threads, arch: Arch
) -> SharedTile:
    shape, size = list(tile.extents) or [1], dtypes.size(tile.dtype)
    if any(isinstance(work, Product) and tile in read_directly(work) for work in works):
        width = groups.panel_width(tile, inner)
        flips = tuple((6 + bit, 8 << bit) for bit in range(width.bit_length() - 4))
        count = -(-tile.count // 512) * 512
        return SharedTile(Layout.dense(shape, inner, width), Swizzle(flips), count, 1024)
    accesses = [
        (a, d) for w, d in works.items() for v in w.variants for a in v.accesses if a.buffer is tile
    ]
    unit = max((access.width for access, _ in accesses), default=1)
    shape[inner] = -(-shape[inner] // unit) * unit
    panel = shape[inner] & -shape[inner]
    layout = Layout.dense(shape, inner, panel if panel * size >= vectors.WIDEST else None)
    hot = [(a, d) for w, d in works.items() for a in w.variants[0].accesses if a.buffer is tile]
    probes = [probe(a, threads, arch, _LOOP_WEIGHT**depth) for a, depth in hot if tile.shape]
    count = math.prod(shape)
    swizzle = _search(probes, layout, count, max(unit, BANK_BYTES // size), size)
    block = 1 << swizzle.flipped.bit_length()
    return SharedTile(layout, swizzle, -(-count // block) * block, vectors.WIDEST)


def read_directly(product: Product) -> list[Buffer]:
    """The tiles that a group product reads by itself."""
    operands = products.operands(product.tiling, product.nest.value)
    return [e.value for e in operands[0 if product.a_in_shared else 1 :]] if product.group else []


def _search(probes: Sequence[Probe], layout: Layout, count: int, unit: int, size: int) -> Swizzle:
    """Flip the bank bits, above a whole vector, until no single change helps."""
    offsets = [layout.offset(p.indices) for p in probes]
    low = unit.bit_length() - 1
    high = (max((p.phases.banks for p in probes), default=0) * BANK_BYTES // size).bit_length() - 1
    sources = range(low + 1, (count - 1).bit_length())

    def cost(flips: dict[int, int]) -> float:
        swizzle = Swizzle(tuple(item for item in flips.items() if item[1]))
        return sum(p.conflicts(swizzle(o), size) for p, o in zip(probes, offsets, strict=True))

    best: dict[int, int] = {}
    least = cost(best) if high > low else 0
    shifted = [
        {source: 1 << low + i for i, source in enumerate(sources[first : first + high - low])}
        for first in range(len(sources))
    ]
    for flips in [{}, *sorted(shifted, key=cost)[:2]] if least else ():
        current = cost(flips)
        for source in [*sources, *sources] if current else ():
            options = ({**flips, source: m << low} for m in range(1 << min(high, source) - low))
            score, choice = min(((cost(option), option) for option in options), key=lambda o: o[0])
            if score < current:
                flips, current = choice, score
            if not current:
                break
        if (current, _weight(flips)) < (least, _weight(best)):
            best, least = flips, current
    return Swizzle(tuple(sorted(item for item in best.items() if item[1])))


def _weight(flips: dict[int, int]) -> int:
    return sum(mask.bit_count() for mask in flips.values())
