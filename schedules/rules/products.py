"""The rule for products: matmuls, batched matmuls, convolutions and other contractions."""

from __future__ import annotations

import functools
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

_MATRIX_TYPES = ("float16", "bfloat16")
_TYPES = (*_MATRIX_TYPES, "float32")


@dataclass(frozen=True)
class Product:
    """A block's axes, by their part in `C[batch, m, n] += A[batch, m, k] * B[batch, k, n]`."""

    batch: list[int]
    m: list[int]
    n: list[int]
    k: list[int]
    dtype: str  # of both factors


def as_product(sch: Schedule, block: SBlockRV) -> Product | None:
    """A matrix times a vector is none: it is bound by memory, as other reductions are."""
    node = sch.get(block)
    loads = _factor_loads(node)
    if not loads or blocks.shares_loops(sch, block) or not blocks.axis_of_each_loop(sch, block):
        return None
    types = {str(load.source.dtype) for load in loads}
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
    if len(types) > 1 or not types <= set(_TYPES) or not all(parts[part] for part in "mnk"):
        return None
    return Product(**parts, dtype=types.pop())


def _factor_loads(block: Any) -> list[Any]:
    """The loads of A and B in the order of the block's reads, if it is `C += A * B`."""
    store = block.body
    if block.init is None or not isinstance(store, tirx.BufferStore):
        return []
    if not isinstance(store.value, tirx.Add):
        return []
    product, total = _accesses.uncast(store.value.b), store.value.a
    if not isinstance(product, tirx.Mul):
        product, total = _accesses.uncast(store.value.a), store.value.b
    if not isinstance(product, tirx.Mul) or not _accesses.is_load(total, store.buffer):
        return []
    factors = [_accesses.uncast(factor) for factor in (product.a, product.b)]
    read = [region.source for region in block.reads if not region.source.same_as(store.buffer)]
    loads = [factor for buffer in read for factor in factors if _accesses.is_load(factor, buffer)]
    return loads if len(loads) == len(read) == 2 else []


def schedule_product(
    sch: Schedule, block: SBlockRV, product: Product, arch: str, choices: Choices
) -> None:
    wide = all(map(_loads_vectors, _factor_loads(sch.get(block))))
    _as_matmul(sch, block, product)
    default = table_tiles(sch, block, arch, wide)
    tiles = choices.structure(_wave_tilings(default, arch, product.dtype))
    tiles = replace(
        tiles,
        stages=choices.number(sch, _stage_counts(tiles, arch, product.dtype)),
        band=choices.number(sch, bands(sch, block, tiles)[:3]),
    )
    if _accesses.most(_accesses.loops_round(sch, block)[-1].extent) <= tiles.depth:
        tiles = replace(tiles, stages=1)  # one step has nothing to load ahead
    scope = "wmma.accumulator" if product.dtype in _MATRIX_TYPES else "local"
    loads, store = tile_product(sch, block, tiles, scope, wide_stores=True)
    for load in loads:
        blocks.inline_producers(sch, load)
    blocks.inline_consumers(sch, store)


def _loads_vectors(load: Any) -> bool:
    return isinstance(load.indices[-1], tirx.Var) and has_whole_vectors(load.source)


def _wave_tilings(default: GemmTiles, arch: str, dtype: str) -> list[GemmTiles]:
    """The tuner's candidates, less those that differ only in what is sampled or cannot fit."""
    others = [
        replace(tiles, band=default.band)
        for tiles in default.candidates(arch)
        if _stage_counts(tiles, arch, dtype)
    ]
    distinct: dict[GemmTiles, GemmTiles] = {}
    for tiles in (default, *others):
        distinct.setdefault(replace(tiles, stages=1), tiles)
    return list(distinct.values())


def _stage_counts(tiles: GemmTiles, arch: str, dtype: str) -> list[int]:
    """The tiles' own and its neighbours, as far as shared memory has room for them."""
    chip, (m, n, k) = lookup(arch), tiles.shape
    slot = (m + n) * k * tirx.const(0, dtype).ty.dtype.bits // 8

    def fits(stages: int) -> bool:
        return slot * (stages if chip.async_copy_bytes else max(stages - 1, 1)) <= chip.lds_bytes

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
