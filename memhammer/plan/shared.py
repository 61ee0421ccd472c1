"""Lay out shared tiles: which dimension is innermost, and the swizzle that avoids conflicts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from memhammer.arch import Arch
from memhammer.arch.banks import BANK_BYTES
from memhammer.frontend import Nest
from memhammer.ir import dtypes, sample
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import substitute
from memhammer.ir.sample import Points
from memhammer.layout import Layout, Swizzle
from memhammer.plan import products, vectors, wgmma
from memhammer.plan.conflicts import BankSearch, Probe
from memhammer.plan.layouts import Layouts
from memhammer.plan.steps import Access, Product, SharedTile, Tiling, Work
from memhammer.plan.threads import Batch, Threads
from memhammer.plan.works import Dealer

_LOOP_WEIGHT = 16
_SAMPLES = 6  # of each access's instructions


def choose_inner_dims(
    nests: Mapping[Nest, int], layouts: Layouts, threads: Threads, arch: Arch
) -> dict[Buffer, int]:
    """A tile keeps the order of the global memory that it comes from, unless its fragments, which
    cannot change how they are spread, are read in fewer instructions the other way round."""
    users: dict[Buffer, list[Nest]] = {}
    for nest in nests:
        for tile in dict.fromkeys(access.value for access in (nest.target, *nest.sources)):
            if tile.scope == "shared":
                users.setdefault(tile, []).append(nest)
    inner = {tile: _natural_dim(tile, found) for tile, found in users.items()}

    def accesses(tile: Buffer, dim: int) -> list[tuple[Access, int]]:
        dealer = Dealer(arch, threads, layouts, {**inner, tile: dim})
        works = ((dealer.work(nest, False, False), nests[nest]) for nest in users[tile])
        return [(a, d) for work, d in works for a in work.variants[0].accesses if a.buffer is tile]

    def cost(tile: Buffer, dim: int) -> float:
        return sum(_LOOP_WEIGHT**depth * instructions(a) for a, depth in accesses(tile, dim))

    for tile, found in users.items():
        tilings = [(nest, layouts.tilings[nest]) for nest in found if nest in layouts.tilings]
        for_wgmma = any(wgmma.suits(*pair, threads, arch) for pair in tilings)
        others = [dim for dim, size in enumerate(tile.extents) if size > 1 and dim != inner[tile]]
        if len(deep := _dims_along_depth(tile, tilings)) == 1:
            (inner[tile],) = deep
        elif others and not for_wgmma and any(nest.tiles() for nest in found):
            fragments = [a for a, _ in accesses(tile, inner[tile]) if a.map.layout]
            if not all(a.collective or a.size == vectors.WIDEST for a in fragments):
                inner[tile] = min([inner[tile], *others], key=functools.partial(cost, tile))
    return inner


def _dims_along_depth(tile: Buffer, tilings: list[tuple[Nest, Tiling]]) -> set[int]:
    """Lanes without matrix units, and products of bytes, take runs along the product's depth."""
    return {
        dim
        for nest, tiling in tilings
        for source in nest.sources
        if source.value is tile
        if tiling.instruction.is_by_lanes or dtypes.size(tiling.instruction.dtype) == 1
        for dim, index in enumerate(source.args)
        if tiling.axes["k"] in index.vars
    }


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


def probe(access: Access, threads: Threads, arch: Arch, weight: float = 1) -> Probe:
    """What the first wave does."""
    lanes = np.arange(arch.wave)
    values: dict[Expr, Points | int] = {}
    for index in threads.indices.values():
        values[index], lanes = lanes % index.extent, lanes // index.extent
    present = lanes == 0
    rows, masks = [], []
    points = list(itertools.islice(instruction_starts(access), 64))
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


def instruction_starts(access: Access) -> Iterator[tuple[Batch, dict[Expr, int]]]:
    slots = access.collective.slots if access.collective else ()
    for batch in [access.collective.source] if access.collective else access.map.batches:
        for point in access.map.only(access.element.vars).points(access.steps):
            if not any(point[axis] >> bit & 1 for axis, bit in slots):
                yield batch, point


def lay_out(
    tile: Buffer,
    inner: int,
    works: Mapping[Work, int],
    threads: Threads,
    arch: Arch,
    in_order: bool,
) -> list[SharedTile]:
    """The tile swizzled and, if that is as free of conflicts, also padded.

    A tile that is filled `in_order` may only be swizzled within its rows.
    """
    shape, size = list(tile.extents) or [1], dtypes.size(tile.dtype)
    if any(isinstance(work, Product) and tile in read_directly(work) for work in works):
        width = wgmma.panel_width(tile, inner)
        vector, period = vectors.WIDEST // size, 1024 // size
        steps = range((width // vector).bit_length() - 1)
        flips = tuple((vector.bit_length() + 2 + bit, vector << bit) for bit in steps)
        count = -(-tile.count // period) * period
        return [SharedTile(Layout.dense(shape, inner, width), Swizzle(flips), count, 1024)]
    accesses = [a for w in works for v in w.variants for a in v.accesses if a.buffer is tile]
    unit = max((access.width for access in accesses), default=1)
    shape[inner] = -(-shape[inner] // unit) * unit
    panel = shape[inner] & -shape[inner]
    has_panels = panel * size >= vectors.WIDEST and math.prod(shape) > shape[inner]
    layout = Layout.dense(shape, inner, panel if has_panels else None)
    hot = [(a, d) for w, d in works.items() for a in w.variants[0].accesses if a.buffer is tile]
    probes = [probe(a, threads, arch, _LOOP_WEIGHT**depth) for a, depth in hot if tile.shape]
    search = BankSearch(probes, max(unit, BANK_BYTES // size), size)
    swizzle, conflicts = search.swizzle(layout, shape[inner] if in_order else None)
    block = 1 << swizzle.flipped.bit_length()
    count = -(-math.prod(shape) // block) * block
    options = [SharedTile(layout, swizzle, count, vectors.WIDEST)]
    in_loop = any(depth and access.map.layout for access, depth in hot)
    if swizzle.flips and in_loop and not in_order:
        if padded := search.padding(shape, inner, conflicts):
            count = padded.offset([n - 1 for n in shape]) + 1
            options.append(SharedTile(padded, Swizzle(), count, vectors.WIDEST))
    return options


def read_directly(product: Product) -> list[Buffer]:
    """The tiles that a wgmma reads by itself."""
    operands = products.operands(product.tiling, product.nest.value)
    return (
        [e.value for e in operands[0 if product.a_in_shared else 1 :]] if product.is_wgmma else []
    )
