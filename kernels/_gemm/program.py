"""The tiled product behind GEMM and convolution."""

import math
from typing import Any

from tvm import DataType
from tvm.script import tirx as T

from memhammer.arch import lookup
from memhammer.kernels._gemm.description import Product
from memhammer.kernels._gemm.elements import Elements
from memhammer.kernels._gemm.tiling import Origin, Tiling, store_if
from memhammer.schedules.dies import by_die
from memhammer.schedules.tiles.gemm import GemmTiles

_STAGED_ROWS = 64  # of a wave's result at a time, so that a 256 x 256 tile's chunks fit LDS
_LINE_BYTES = 128  # of each row of the result that a wave stages at a time


class _Tiles(Tiling):
    """A tile's rows run along M and its columns along N, or the reverse if it is transposed."""

    def __init__(self, arch: str, product: Product, tiles: GemmTiles) -> None:
        super().__init__(Elements(product))
        self.overlaps = lookup(arch).has_wgmma and tiles.persistent and not product.c.coordinates
        self.transposed, self.sides = tiles.transposed, dict(zip("mnk", tiles.shape, strict=True))
        self.steps = T.ceildiv(self.sizes["k"], self.sides["k"])

    def overlap(self, m: Any) -> Any:
        """How far the tile at `m` moves up so that it ends with M: TMA is slow to make zeros."""
        beyond = self.sides["m"] - (self.sizes["m"] - m)
        return T.max(T.min(beyond, m), 0) if self.overlaps else 0

    def factor(self, side: int, origin: Origin, index: Any, k: Any) -> Any:
        """An element of the factor that the tile's rows (side 0) or columns (side 1) come from."""
        g, m, n = origin
        if side == self.transposed:
            m -= self.overlap(m)
            return self.elements.read("a", g, m + index, k, guards=self._guards(m=m + index, k=k))
        return self.elements.read("b", g, k, n + index, guards=self._guards(n=n + index, k=k))

    def store_result(
        self, origin: Origin, row: Any, column: Any, value: Any, is_finished: bool
    ) -> None:
        (g, top, left), (down, across) = origin, self._as_m_and_n(row, column)
        down -= self.overlap(top)
        m, n = top + down, left + across
        value = value if is_finished else self.elements.finished(value, g, m, n)
        self.store([*self._is_own(down), *self._guards(m=m, n=n)], g, m, n, value)

    def store_part(self, origin: Origin, part: Any, row: Any, column: Any, value: Any) -> None:
        (_, top, left), (m, n) = origin, self._as_m_and_n(row, column)
        m -= self.overlap(top)
        place = (part * self.sides["m"] + m) * self.sides["n"] + n
        guards = [*self._is_own(m), *self._guards(m=top + m, n=left + n)]
        store_if(guards, self.partials, place, value)

    def _is_own(self, down: Any) -> list[Any]:
        return [down >= 0] * self.overlaps

    def _as_m_and_n(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)

    def _guards(self, **indices: Any) -> list[Any]:
        ragged = (axis for axis in indices if not self.elements.is_multiple(axis, self.sides[axis]))
        return [indices[axis] < self.sizes[axis] for axis in ragged]


def tiled_product(arch: str, product: Product, tiles: GemmTiles) -> Any:
    """The first `whole` jobs are whole tiles. Each later one is a part of a tile's sum over K."""
    WAVES, ROWS, COLUMNS, DEPTH = tiles.waves, tiles.rows, tiles.columns, tiles.depth
    ACROSS, DEEP = tiles.column_waves, tiles.depth_waves
    HEIGHT, WIDTH, STEP = WAVES * ROWS, ACROSS * COLUMNS, DEEP * DEPTH
    SUM = product.sum_type
    row_type, column_type = (product.a.dtype, product.b.dtype)[:: -1 if tiles.transposed else 1]
    scope = "local" if row_type == "float32" else "wmma.accumulator"
    # Beside all the sums, registers have no room for a bias or scales.
    finishes_early = DEEP == 1 and len(product.operands) == 3
    staged_type = product.c.dtype if finishes_early else SUM
    CHUNK = math.gcd(_LINE_BYTES * 8 // DataType(staged_type).bits, COLUMNS)
    STRIP = math.gcd(ROWS, _STAGED_ROWS)

    def staged(t: _Tiles, total: Any) -> Any:
        return t.elements.finished(total) if finishes_early else total

    def gathered(sums: Any, i: Any, j: Any) -> Any:
        return sum((sums[part, i, j] for part in range(1, DEEP)), sums[0, i, j])

    @T.inline
    def multiply(t, origin, first, steps, sums, row, column, depth):
        stages = T.meta_var({"num_stages": tiles.stages} if t.elements.move_along_k() else {})
        for i, j in T.grid(ROWS, COLUMNS):
            sums[i, j] = T.cast(0, SUM)
        for step in T.serial(steps, annotations=stages):
            with T.sblock("step"):
                left = T.sblock_alloc_buffer((HEIGHT, STEP), row_type, scope="shared")
                right = T.sblock_alloc_buffer((WIDTH, STEP), column_type, scope="shared")
                with T.sblock("load_left"):
                    T.sblock_attr({"auto_copy": 1})
                    for i, k in T.grid(HEIGHT, STEP):
                        left[i, k] = t.factor(0, origin, i, (first + step) * STEP + k)
                with T.sblock("load_right"):
                    T.sblock_attr({"auto_copy": 1})
                    for j, k in T.grid(WIDTH, STEP):
                        right[j, k] = t.factor(1, origin, j, (first + step) * STEP + k)
                with T.sblock("multiply"):
                    for i, j, k in T.grid(ROWS, COLUMNS, DEPTH):
                        sums[i, j] += T.cast(left[row + i, depth + k], SUM) * T.cast(
                            right[column + j, depth + k], SUM
                        )

    @T.inline
    def store_by_wave(t, origin, part, sums, row, column):
        if part >= 0:
            with T.sblock("store_part"):
                T.sblock_attr({"auto_copy": 1})
                for i, j in T.grid(ROWS, COLUMNS):
                    t.store_part(origin, part, row + i, column + j, sums[i, j])
        else:  # a lane holds few neighbours, so wide stores need a pass through shared memory
            with T.sblock("result"):
                chunk = T.sblock_alloc_buffer((STRIP, CHUNK), staged_type, scope="shared")
                for c in T.unroll(ROWS // STRIP * (COLUMNS // CHUNK)):
                    left, top = T.meta_var(
                        (c // (ROWS // STRIP) * CHUNK, c % (ROWS // STRIP) * STRIP)
                    )
                    for i, j in T.grid(STRIP, CHUNK):
                        chunk[i, j] = staged(t, sums[top + i, left + j])
                    with T.sblock("store"):
                        T.sblock_attr({"auto_copy": 1})
                        for i, j in T.grid(STRIP, CHUNK):
                            t.store_result(
                                origin,
                                row + top + i,
                                column + left + j,
                                chunk[i, j],
                                finishes_early,
                            )

    @T.inline
    def store_together(t, origin, part, waves_sums):
        if part >= 0:
            with T.sblock("store_part"):
                T.sblock_attr({"auto_copy": 1})
                for i, j in T.grid(HEIGHT, WIDTH):
                    t.store_part(origin, part, i, j, gathered(waves_sums, i, j))
        else:
            with T.sblock("store"):
                T.sblock_attr({"auto_copy": 1})
                for i, j in T.grid(HEIGHT, WIDTH):
                    t.store_result(origin, i, j, gathered(waves_sums, i, j), False)

    @T.prim_func(s_tir=True, check_well_formed=False)
    def main():
        T.func_attr({"global_symbol": product.name, "early_launch": True})
        t = T.meta_var(_Tiles(arch, product, tiles))
        sharing = T.meta_var(t.sharing)
        jobs = T.meta_var(sharing.whole + sharing.split_tiles * sharing.splits)
        for block in T.thread_binding(sharing.workgroups, thread="blockIdx.x"):
            for turn in range(
                T.ceildiv(jobs - block, sharing.workgroups) if tiles.persistent else 1
            ):
                with T.sblock("job"):
                    waves_sums = T.sblock_alloc_buffer((DEEP, HEIGHT, WIDTH), SUM, scope="shared")
                    job = T.meta_var(turn * sharing.workgroups + block)
                    part: T.let = job - sharing.whole
                    tile: T.let = T.Select(
                        part < 0,
                        by_die(arch, job, sharing.whole),
                        sharing.whole + part % sharing.split_tiles,
                    )
                    first: T.let = T.max(part, 0) // sharing.split_tiles * sharing.split_steps
                    steps: T.let = T.Select(
                        part < 0, t.steps, T.min(sharing.split_steps, t.steps - first)
                    )
                    place = T.meta_var(t.place(T.max(tile, 0), tiles.shape[0], tiles.shape[1]))
                    g: T.let = place[0]
                    m: T.let = place[1]
                    n: T.let = place[2]
                    for z in T.thread_binding(ACROSS * DEEP, thread="threadIdx.z"):
                        for y in T.thread_binding(WAVES, thread="threadIdx.y"):
                            with T.sblock("wave"):
                                sums = T.sblock_alloc_buffer((ROWS, COLUMNS), SUM, scope=scope)
                                row, column = T.meta_var((y * ROWS, z % ACROSS * COLUMNS))
                                multiply(
                                    t,
                                    (g, m, n),
                                    first,
                                    steps,
                                    sums,
                                    row,
                                    column,
                                    z // ACROSS * DEPTH,
                                )
                                if DEEP == 1:
                                    store_by_wave(t, (g, m, n), part, sums, row, column)
                                else:
                                    for i, j in T.grid(ROWS, COLUMNS):
                                        waves_sums[z // ACROSS, row + i, column + j] = sums[i, j]
                    if DEEP > 1:
                        store_together(t, (g, m, n), part, waves_sums)

    return main
