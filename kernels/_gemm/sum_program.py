"""Add up the parts of tiles that were split along K, in order, so every run gives the same bits."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._gemm.description import SUMS_IN_A_VECTOR, Product
from memhammer.kernels._gemm.elements import Elements
from memhammer.kernels._gemm.tiling import Tiling

_WAVES, _ROWS, _COLUMNS = 2, 4, 64  # of a workgroup, and of each wave
_PARTS_IN_FLIGHT = 8


class _Parts(Tiling):
    """The tiles' sizes are parameters, so that one program serves them all."""

    def __init__(self, product: Product) -> None:
        super().__init__(Elements(product))
        self.tile_m, vectors = T.arg("tile_m", T.int32()), T.arg("row_vectors", T.int32())
        T.evaluate(T.assume(tirx.all(self.tile_m > 0, vectors > 0)))
        self.tile_n = vectors * SUMS_IN_A_VECTOR
        self.down = T.ceildiv(T.min(self.tile_m, self.sizes["m"]), _WAVES * _ROWS)
        self.across = T.ceildiv(self.tile_n, _COLUMNS)

    def some_parts(self, first: Any, tile: Any, row: Any, column: Any) -> Any:
        guards, terms = self._locate(tile, row, column)[0], []
        for split in (first + each for each in range(_PARTS_IN_FLIGHT)):
            part = split * self.sharing.split_tiles + tile
            term = self.partials[(part * self.tile_m + row) * self.tile_n + column]
            exists = tirx.all(split < self.sharing.splits, *guards)
            terms.append(T.if_then_else(exists, term, T.cast(0, term.ty)))
        return sum(terms[1:], terms[0])

    def store_result(self, tile: Any, row: Any, column: Any, total: Any) -> None:
        guards, g, m, n = self._locate(tile, row, column)
        self.store(guards, g, m, n, self.elements.finished(total, g, m, n))

    def _locate(self, tile: Any, row: Any, column: Any) -> tuple[list[Any], Any, Any, Any]:
        g, top, left = self.place(self.sharing.whole + tile, self.tile_m, self.tile_n)
        m, n = top + row, left + column
        guards = [row < self.tile_m, column < self.tile_n, m < self.sizes["m"], n < self.sizes["n"]]
        return guards, g, m, n


def sum_of_parts(product: Product) -> Any:
    @T.prim_func(s_tir=True, check_well_formed=False)
    def main():
        T.func_attr({"global_symbol": f"{product.name}_sum", "early_launch": True})
        t = T.meta_var(_Parts(product))
        for block in T.thread_binding(
            t.sharing.split_tiles * t.down * t.across, thread="blockIdx.x"
        ):
            for wave in T.thread_binding(_WAVES, thread="threadIdx.y"):
                with T.sblock("wave"):
                    sums = T.sblock_alloc_buffer((_ROWS, _COLUMNS), product.sum_type, scope="local")
                    tile = T.meta_var(block // t.across // t.down)
                    row = T.meta_var((block // t.across % t.down * _WAVES + wave) * _ROWS)
                    column = T.meta_var(block % t.across * _COLUMNS)
                    for i, j in T.grid(_ROWS, _COLUMNS):
                        sums[i, j] = T.cast(0, product.sum_type)
                    for turn in range(T.ceildiv(t.sharing.splits, _PARTS_IN_FLIGHT)):
                        for i, j in T.grid(_ROWS, _COLUMNS):
                            sums[i, j] += t.some_parts(
                                turn * _PARTS_IN_FLIGHT, tile, row + i, column + j
                            )
                    with T.sblock("store"):
                        T.sblock_attr({"auto_copy": 1})
                        for i, j in T.grid(_ROWS, _COLUMNS):
                            t.store_result(tile, row + i, column + j, sums[i, j])

    return main
