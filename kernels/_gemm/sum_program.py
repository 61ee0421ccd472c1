"""Add up the parts of tiles that were split along K, in order, so every run gives the same bits."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._gemm.description import SUMS_IN_A_VECTOR as VECTOR
from memhammer.kernels._gemm.description import Product
from memhammer.kernels._gemm.elements import Elements
from memhammer.kernels._gemm.tiling import Tiling

_WAVES, _VECTORS = 2, 64  # in a workgroup, and for each wave
_PARTS_IN_FLIGHT = 8


def sum_of_parts(product: Product) -> Any:
    """The tiles' sizes are parameters, so one program serves them all."""
    SUM = product.sum_type

    def locate(t: Tiling, tile: Any, vector: Any, tile_m: Any, row_vectors: Any, i: Any) -> Any:
        g, top, left = t.place(t.sharing.whole + tile, tile_m, row_vectors * VECTOR)
        m, n = top + vector // row_vectors, left + vector % row_vectors * VECTOR + i
        return [vector < tile_m * row_vectors, m < t.sizes["m"], n < t.sizes["n"]], g, m, n

    def some_parts(t: Tiling, first: Any, start: Any, step: Any, guards: list[Any]) -> Any:
        terms = [
            T.if_then_else(
                tirx.all(split < t.sharing.splits, *guards),
                t.partials[start + split * step],
                T.cast(0, SUM),
            )
            for split in (first + each for each in range(_PARTS_IN_FLIGHT))
        ]
        return sum(terms[1:], terms[0])

    def store(t: Tiling, place: Any, total: Any) -> None:
        t.store(*place, t.elements.finished(total, *place[1:]))

    @T.prim_func(s_tir=True, check_well_formed=False)
    def main():  # type: ignore[no-untyped-def]
        T.func_attr({"global_symbol": f"{product.name}_sum", "early_launch": True})
        t = T.meta_var(Tiling(Elements(product)))
        tile_m = T.meta_var(T.arg("tile_m", T.int32()))
        row_vectors = T.meta_var(T.arg("row_vectors", T.int32()))
        T.assume(tile_m > 0 and row_vectors > 0)
        vectors = T.meta_var(tile_m * row_vectors)
        slices = T.meta_var(T.ceildiv(T.min(tile_m, t.sizes["m"]) * row_vectors, _WAVES * _VECTORS))
        for block in T.thread_binding(t.sharing.split_tiles * slices, thread="blockIdx.x"):
            for wave in T.thread_binding(_WAVES, thread="threadIdx.y"):
                with T.sblock("wave"):
                    sums = T.sblock_alloc_buffer((_VECTORS, VECTOR), SUM, scope="local")
                    tile = T.meta_var(block // slices)
                    first = T.meta_var((block % slices * _WAVES + wave) * _VECTORS)
                    for v, i in T.grid(_VECTORS, VECTOR):
                        sums[v, i] = T.cast(0, SUM)
                    for turn in range(T.ceildiv(t.sharing.splits, _PARTS_IN_FLIGHT)):
                        for v, i in T.grid(_VECTORS, VECTOR):
                            sums[v, i] += some_parts(
                                t,
                                turn * _PARTS_IN_FLIGHT,
                                (tile * vectors + first + v) * VECTOR + i,
                                t.sharing.split_tiles * vectors * VECTOR,
                                locate(t, tile, first + v, tile_m, row_vectors, i)[0],
                            )
                    with T.sblock("store"):
                        T.sblock_attr({"auto_copy": 1})
                        for v, i in T.grid(_VECTORS, VECTOR):
                            store(t, locate(t, tile, first + v, tile_m, row_vectors, i), sums[v, i])

    return main
