"""From three naive loops to matrix instructions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from memhammer.arch import lookup
from memhammer.schedules import _accesses
from memhammer.schedules._attempts import attempt
from memhammer.schedules.recipes._tiles import apply_recipe, given
from memhammer.schedules.staging import read_at, write_at
from memhammer.schedules.tiles.gemm import GemmTiles, gemm_tiles

_ANY_CHIP = GemmTiles(waves=4, rows=32, columns=128, depth=32, stages=2, band=1)
_VECTOR_BITS = 128


def schedule_matmul(
    sch: Schedule,
    block: str = "C",
    *,
    arch: str | None = None,
    waves: int | None = None,
    rows: int | None = None,
    columns: int | None = None,
    depth: int | None = None,
    stages: int | None = None,
) -> Schedule:
    """Schedule `C[i, j] += A[i, k] * B[k, j]`, a block with `T.init` under the loops i, j, k.

    Loops round those three are batches. A and B hold float16 or bfloat16. Each wave keeps `rows` x
    `columns` sums in registers, and each step stages `depth` of k. Tile sizes that are left out
    come from the table of `arch`; with no size and no `arch`, from that of the chip that the
    program is compiled for. Returns `sch`.
    """
    sizes = given(waves=waves, rows=rows, columns=columns, depth=depth, stages=stages)

    def steps(sch: Schedule, chip: str | None) -> None:
        product = sch.get_sblock(block)
        if (count := len(_accesses.loops_round(sch, product))) < 3:
            raise ValueError(f"block '{block}' must have the loops i, j and k, but has {count}")
        tiles = replace(_ANY_CHIP, **sizes)
        if chip:
            a, b = (sch.get(product).reads[i].source for i in _accesses.factors(sch, product))
            wide = has_whole_vectors([a, b], _accesses.assumptions(sch))
            wide &= max(a.dtype.bits, b.dtype.bits) <= 16  # as the table's tiles assume
            tiles = replace(table_tiles(sch, product, chip, "float16", wide), **sizes)
            tiles = replace(tiles, band=bands(sch, product, tiles)[0])
        tile_product(sch, product, tiles, "wmma.accumulator", chip)

    return apply_recipe(sch, steps, arch, is_open=not (arch or sizes))


def table_tiles(sch: Schedule, product: SBlockRV, arch: str, dtype: str, wide: bool) -> GemmTiles:
    """The chip's tiles for a product under the loops (batches..., i, j, k)."""
    *batches, m, n, _ = (loop.extent for loop in _accesses.loops_round(sch, product))
    sizes = _accesses.typical(*batches), _accesses.typical(m), _accesses.typical(n)
    return gemm_tiles(arch, dtype, *sizes, wide)


def has_whole_vectors(buffers: list[Any], assumptions: list[Any]) -> bool:
    """Whether every row is known to start at a multiple of 16 bytes."""
    analyzer = tvm.sym.Analyzer()
    with analyzer.constraint_scope(tirx.all(tirx.const(True), *assumptions)):
        return all(
            analyzer.can_prove(pitch % (_VECTOR_BITS // buffer.dtype.bits) == 0)
            for buffer in buffers
            for pitch in list(buffer.strides)[:-1] or list(buffer.shape)[-1:]
        )


def bands(sch: Schedule, product: SBlockRV, tiles: GemmTiles) -> list[int]:
    """The bands that suit, the largest first. A partial band would launch idle workgroups."""
    height, m = tiles.shape[0], _accesses.loops_round(sch, product)[-3].extent
    count = (m + height - 1) // height
    return [band for band in range(tiles.band, 0, -1) if _accesses.most(count % band) == 0]


def tile_product(
    sch: Schedule, product: SBlockRV, tiles: GemmTiles, scope: str, arch: str | None
) -> tuple[list[SBlockRV], SBlockRV]:
    """Tile a product under the loops (batches..., i, j, k), with its sums in `scope`.

    The stages and the band may be sampled. Returns the copies in, and the copy out.
    """
    operands = _accesses.factors(sch, product)
    *outer, i, j, k = sch.get_loops(product)
    i_tile, wave, row = sch.split(i, [None, tiles.waves, tiles.rows])
    if not (isinstance(tiles.band, int) and tiles.band == 1):
        band, i_tile = sch.split(i_tile, [None, tiles.band])
        outer.append(band)
    waves = {"threadIdx.y": wave}
    if tiles.column_waves > 1:
        j_tile, column_wave, column = sch.split(j, [None, tiles.column_waves, tiles.columns])
        waves = {"threadIdx.z": column_wave, **waves}
    else:
        j_tile, column = sch.split(j, [None, tiles.columns])
    k_step, k_inner = sch.split(k, [None, tiles.depth])
    grid = [*outer, j_tile, i_tile] if outer else [i_tile, j_tile]
    sch.reorder(*grid, *waves.values(), k_step, row, column, k_inner)
    for axis, loop in waves.items():
        sch.bind(loop, axis)

    loads = [read_at(sch, k_step, product, index, "shared") for index in operands]
    store = write_at(sch, wave, product, 0, scope)
    m, n, _ = tiles.shape
    if arch and m * n * sch.get(store).writes[0].source.dtype.bits // 8 <= lookup(arch).lds_bytes:
        # A lane holds few neighbours, so the result passes through shared memory for wide stores.
        if attempt(sch, write_at, grid[-1], store, 0, "shared"):
            (store,) = sch.get_consumers(store)
    sch.annotate(k_step, "num_stages", tiles.stages)
    for axis, loop in zip("xy", [sch.fuse(*grid)] if outer else grid, strict=False):
        sch.bind(loop, f"blockIdx.{axis}")
    return loads, store
