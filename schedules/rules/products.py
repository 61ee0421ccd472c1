"""The rule for products: matmuls, batched matmuls, convolutions and other contractions."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from memhammer.arch import lookup
from memhammer.schedules import _accesses
from memhammer.schedules.recipes.matmul import bands, has_whole_vectors, table_tiles, tile_product
from memhammer.schedules.rules import blocks
from memhammer.schedules.rules.choices import Choices
from memhammer.schedules.tiles.gemm import GemmTiles

_MATRIX_TYPES = ("float16", "bfloat16", "int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
_SUM_TYPES = ("float16", "bfloat16", "float32", "int32")
_SMALLEST_GROUP = 8  # channels, for which a matrix instruction pays


@dataclass(frozen=True)
class Product:
    """A block's axes, by their part in `C[batch, m, n] += A[batch, m, k] * B[batch, k, n]`."""

    batch: list[int]
    m: list[int]
    n: list[int]
    k: list[int]
    on_matrix_units: bool


def as_product(sch: Schedule, block: SBlockRV) -> Product | None:
    """A matrix times a vector is none: it is bound by memory, as other reductions are."""
    node = sch.get(block)
    loads = _factor_loads(node)
    if not loads or blocks.shares_loops(sch, block) or not blocks.axis_of_each_loop(sch, block):
        return None
    a, b = (_accesses.variables(*load.indices) for load in loads)
    parts: dict[str, list[int]] = {"batch": [], "m": [], "n": [], "k": []}
    for position, axis in enumerate(node.iter_vars):
        if blocks.is_reduced(axis):
            part = "k"
        elif _accesses.most(axis.dom.extent) == 1 or (axis.var in a) == (axis.var in b):
            part = "batch"
        else:
            part = "m" if axis.var in a else "n"
        parts[part].append(position)
    if not all(parts[part] for part in "mnk"):
        return None
    a_type, b_type = (str(factor.ty.dtype) for factor in _factors(node))
    suits = (
        a_type == b_type and a_type in _MATRIX_TYPES and str(node.body.buffer.dtype) in _SUM_TYPES
    )
    return Product(**parts, on_matrix_units=suits)


def _factors(block: Any) -> list[Any]:
    """A and B without the casts to the sum's type, if the block is `C += A * B`."""
    store = block.body
    if block.init is None or not isinstance(store, tirx.BufferStore):
        return []
    update = store.value.value if isinstance(store.value, tirx.Cast) else store.value
    if not isinstance(update, tirx.Add):
        return []

    def narrow(value: Any) -> Any:
        is_widened = (
            isinstance(value, tirx.Cast) and value.ty.dtype.bits > value.value.ty.dtype.bits
        )
        return value.value if is_widened else value

    for total, term in itertools.permutations((narrow(update.a), narrow(update.b))):
        if _accesses.is_load(total, store.buffer) and isinstance(term, tirx.Mul):
            return [narrow(term.a), narrow(term.b)]
    return []


def _factor_loads(block: Any) -> list[Any]:
    """In the order of the block's reads, if each factor always loads one element of its own."""
    loads = [_accesses.find(factor, "TensorLoad") for factor in _factors(block)]
    if [len(found) for found in loads] != [1, 1]:
        return []
    read = [region.source for region in block.reads if not region.source.same_as(block.body.buffer)]
    ordered = [load for buffer in read for (load,) in loads if _accesses.is_load(load, buffer)]
    always = not any(
        use.conditional for b in read for use in _accesses.uses(block, b, writes=False)
    )
    return ordered if always and len(ordered) == len(read) == 2 else []


def split_groups(sch: Schedule, block: SBlockRV) -> bool:
    """Where one factor is indexed by `channel // size`, make the group an axis, and so a batch."""
    node = sch.get(block)
    extents = {axis.var: axis.dom.extent for axis in node.iter_vars if not blocks.is_reduced(axis)}
    for quotient in _accesses.find(_factor_loads(node), "FloorDiv"):
        channel, size = quotient.a, quotient.b
        if channel in extents and isinstance(size, tirx.IntImm) and size.value >= _SMALLEST_GROUP:
            names = {axis.var: tirx.Var(axis.var.name, axis.var.ty) for axis in node.iter_vars}
            parts = {channel: [names[channel] // size, names[channel] % size]}
            indices = [index for axis, name in names.items() for index in parts.get(axis, [name])]
            sch.transform_block_layout(block, tirx.IndexMap(list(names.values()), indices, None))
            for read in _accesses.factors(sch, block):  # this changes nothing, but simplifies
                sch.transform_layout(block, ("read", read), lambda *indices: indices)
            return as_product(sch, block) is not None
    return False


def schedule_product(
    sch: Schedule, block: SBlockRV, product: Product, arch: str, choices: Choices
) -> None:
    operands = _factor_loads(sch.get(block))
    wide = all(isinstance(load.indices[-1], tirx.Var) for load in operands)
    wide &= has_whole_vectors([load.source for load in operands], _accesses.assumptions(sch))
    dtype = str(operands[0].source.dtype) if product.on_matrix_units else "float32"
    size = max(load.source.dtype.bits for load in operands) // 8
    _as_matmul(sch, block, product)
    default = table_tiles(sch, block, arch, dtype, wide)
    tiles = choices.structure(_wave_tilings(default, arch, size))
    tiles = replace(
        tiles,
        stages=choices.number(sch, _stage_counts(tiles, arch, size) or [1]),
        band=choices.number(sch, bands(sch, block, tiles)[:3]),
    )
    if _accesses.most(_accesses.loops_round(sch, block)[-1].extent) <= tiles.depth:
        tiles = replace(tiles, stages=1)  # one step has nothing to load ahead
    scope = "wmma.accumulator" if product.on_matrix_units else "local"
    loads, store = tile_product(sch, block, tiles, scope, arch)
    for load in loads:
        blocks.inline_producers(sch, load)
    blocks.inline_consumers(sch, store)


def _wave_tilings(default: GemmTiles, arch: str, size: int) -> list[GemmTiles]:
    """The tuner's candidates, less those that differ only in what is sampled or cannot fit."""
    others = [
        replace(tiles, band=default.band)
        for tiles in default.candidates(arch)
        if _stage_counts(tiles, arch, size)
    ]
    distinct: dict[GemmTiles, GemmTiles] = {}
    for tiles in (default, *others):
        distinct.setdefault(replace(tiles, stages=1), tiles)
    return list(distinct.values())


def _stage_counts(tiles: GemmTiles, arch: str, size: int) -> list[int]:
    """The tiles' own and the next, as far as there is room for elements of `size` bytes."""
    chip, (m, n, k) = lookup(arch), tiles.shape
    slot = (m + n) * k * size

    def fits(stages: int) -> bool:
        slots = stages if chip.async_copy_bytes else stages - 1
        return slot * slots <= chip.lds_bytes

    return [n for n in (tiles.stages, tiles.stages - 1, tiles.stages + 1) if n > 1 and fits(n)]


def _as_matmul(sch: Schedule, block: SBlockRV, product: Product) -> None:
    """Give the block the loops (batches..., m, n, k), with blocks that gather and scatter."""
    node = sch.get(block)
    accesses = [*_factor_loads(node), node.body]
    is_plain = all(isinstance(i, tirx.Var | tirx.IntImm) for a in accesses for i in a.indices)
    if is_plain and len(product.m) == len(product.n) == len(product.k) == 1:
        names = [axis.var for axis in node.iter_vars]
        axes = (axis.var for axis in blocks.axis_of_each_loop(sch, block) or ())
        loops = dict(zip(axes, sch.get_loops(block), strict=True))
        sch.reorder(*(loops[names[p]] for p in product.batch + product.m + product.n + product.k))
        return
    batch, m, n, k = product.batch, product.m, product.n, product.k
    extents = [axis.dom.extent for axis in node.iter_vars]
    for index, groups in enumerate(([batch, m, k], [batch, k, n], [batch, m, n])):
        node = sch.get(block)
        used = _accesses.variables(*[*_factor_loads(node), node.body][index].indices)
        kept = [[p for p in group if node.iter_vars[p].var in used] for group in groups]
        picking = _accesses.picking([p for group in kept for p in group], node)
        if index == 2:
            copy, side = sch.reindex_cache_write(block, 0, "global", picking), "read"
        else:
            read = _accesses.factors(sch, block)[index]
            copy, side = sch.reindex_cache_read(block, read, "global", picking), "write"
        order = [p for group in kept for p in group]
        flat = _flattening(order, kept, extents)
        sch.transform_layout(copy, (side, 0), flat, assume_injective_transform=True)
    everything = list(range(len(extents)))
    sch.transform_block_layout(block, _flattening(everything, [batch, m, n, k], extents))


def _flattening(order: list[int], groups: list[list[int]], extents: list[Any]) -> Any:
    """From the axes in `order` to the batch's axes and one index for each further group."""
    names = {p: tirx.Var(f"axis{p}", extents[p].ty) for p in order}

    def flat(group: list[int]) -> Any:
        first, *rest = group
        return functools.reduce(lambda outer, p: outer * extents[p] + names[p], rest, names[first])

    batch, *others = groups
    indices = [*(names[p] for p in batch), *map(flat, others)]
    return tirx.IndexMap(list(names.values()), indices, None)
