"""Copies from one layout to another. Both buffers are flat, and sizes and strides are scalars."""

import math
from collections.abc import Iterable
from typing import Any

from tvm.script import tirx as T

from memhammer.layout.strided import nested_offset
from memhammer.schedules.tiles.permute import Axis, PermuteTiles, Recipe


class _Axis:
    """Gives the function being built three parameters for each of the axis's dimensions."""

    def __init__(self, name: str, known: Axis, index: str) -> None:
        self.known = known
        self.sizes: list[Any] = []
        self.source_strides: list[Any] = []
        self.target_strides: list[Any] = []
        for dim in range(known.rank):
            self.sizes.append(T.arg(f"{name}{dim}_size", getattr(T, index)()))
            self.source_strides.append(T.arg(f"{name}{dim}_source", T.int64()))
            self.target_strides.append(T.arg(f"{name}{dim}_target", T.int64()))
            T.evaluate(T.assume(self.sizes[-1] > 0))
        self.extent = math.prod(self.sizes)

    def source(self, index: Any) -> Any:
        dense = self.known.dense_in_source
        return index if dense else nested_offset(index, self.sizes, self.source_strides)

    def nearest(self, index: Any) -> Any:
        return T.max(T.min(index, self.extent - 1), 0)

    def target(self, index: Any) -> Any:
        dense = self.known.dense_in_target
        return index if dense else nested_offset(index, self.sizes, self.target_strides)


def _int32(value: Any) -> Any:
    return T.cast(value, "int32")


def _assume_multiples(values: Iterable[Any], vector: int) -> None:
    for value in values if vector > 1 else ():
        T.evaluate(T.assume(value % vector == 0))


def copy(recipe: Recipe, tiles: PermuteTiles) -> Any:
    """Both sides have the same innermost dimension. A column is one vector."""
    WAVES, COLUMNS, VECTOR = tiles.waves, tiles.columns, recipe.loads
    word, align = f"int{8 * recipe.word}", VECTOR * recipe.word

    @T.prim_func(s_tir=True)
    def permute(source: T.handle, target: T.handle, source_first: T.int64, target_first: T.int64):
        source_span, target_span = T.int64(), T.int64()
        x = T.match_buffer(source, (source_span,), word, align=align)
        out = T.match_buffer(target, (target_span,), word, align=align)
        batch = T.meta_var(_Axis("batch", recipe.batch, recipe.index))
        columns = T.meta_var(_Axis("column", recipe.columns, recipe.index))
        _assume_multiples([source_first, *batch.source_strides, *columns.source_strides], VECTOR)
        _assume_multiples([target_first, *batch.target_strides, *columns.target_strides], VECTOR)
        across = T.meta_var(T.ceildiv(columns.extent, COLUMNS))
        for block in T.thread_binding(_int32(batch.extent * across), thread="blockIdx.x"):
            left = T.meta_var(block % across * COLUMNS)
            read = T.meta_var(source_first + batch.source(block // across))
            write = T.meta_var(target_first + batch.target(block // across))
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                with T.sblock("copy"):
                    T.sblock_attr({"auto_copy": 1})
                    for j, k in T.grid(COLUMNS // WAVES, VECTOR):
                        c = T.meta_var(left + wave * (COLUMNS // WAVES) + j)
                        if c < columns.extent:
                            out[write + columns.target(c) + k] = x[read + columns.source(c) + k]

    return permute


def transpose(recipe: Recipe, tiles: PermuteTiles) -> Any:
    """Every line of both sides starts on a vector."""
    WAVES, ROWS, COLUMNS = tiles.waves, tiles.rows, tiles.columns
    VECTOR = recipe.loads
    word, align = f"int{8 * recipe.word}", VECTOR * recipe.word

    @T.prim_func(s_tir=True)
    def permute(source: T.handle, target: T.handle, source_first: T.int64, target_first: T.int64):
        source_span, target_span = T.int64(), T.int64()
        x = T.match_buffer(source, (source_span,), word, align=align)
        out = T.match_buffer(target, (target_span,), word, align=align)
        batch = T.meta_var(_Axis("batch", recipe.batch, recipe.index))
        rows = T.meta_var(_Axis("row", recipe.rows, recipe.index))
        columns = T.meta_var(_Axis("column", recipe.columns, recipe.index))
        _assume_multiples([source_first, *batch.source_strides, *rows.source_strides], VECTOR)
        _assume_multiples([target_first, *batch.target_strides, *columns.target_strides], VECTOR)
        _assume_multiples([rows.sizes[-1], columns.sizes[-1]], VECTOR)
        down = T.meta_var(T.ceildiv(rows.extent, ROWS))
        across = T.meta_var(T.ceildiv(columns.extent, COLUMNS))
        for block in T.thread_binding(_int32(batch.extent * across * down), thread="blockIdx.x"):
            top = T.meta_var(block % down * ROWS)
            left = T.meta_var(block // down % across * COLUMNS)
            read = T.meta_var(source_first + batch.source(block // down // across))
            write = T.meta_var(target_first + batch.target(block // down // across))
            for _wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                with T.sblock("transpose"):
                    tile = T.sblock_alloc_buffer((ROWS, COLUMNS), word, scope="shared")
                    with T.sblock("load"):
                        T.sblock_attr({"auto_copy": 1, "vector_bytes": align})
                        for i, j in T.grid(ROWS, COLUMNS):
                            if top + i < rows.extent and left + j < columns.extent:
                                tile[i, j] = x[read + rows.source(top + i) + left + j]
                    with T.sblock("store"):
                        T.sblock_attr({"auto_copy": 1, "vector_bytes": align})
                        for j, i in T.grid(COLUMNS, ROWS):
                            if top + i < rows.extent and left + j < columns.extent:
                                out[write + columns.target(left + j) + top + i] = tile[i, j]

    return permute


def transpose_unaligned(recipe: Recipe, tiles: PermuteTiles) -> Any:
    """Lines start anywhere, so the tile's edges follow the addresses and not the indices.

    A partly written sector costs a third of the speed. So a tile's part of each target line starts
    up to `SKEW` rows early, on a sector, and the tile holds a halo of that many rows more.

    If the source's lines start `DRIFT` elements further into a vector each, every row is loaded
    as whole vectors from the one it starts in, and lies that far to the right in the tile.
    """
    WAVES, ROWS, COLUMNS = tiles.waves, tiles.rows, tiles.columns
    LOADS, STORES, SKEW, DRIFT = recipe.loads, recipe.stores, recipe.skew, recipe.drift
    HALO, WIDTH = SKEW if SKEW > 1 else 0, COLUMNS - LOADS if DRIFT else COLUMNS
    # Tiles at the edge go in small steps. Unrolled, they would set every tile's register count.
    EDGE_ROWS = min(max(WAVES * 256 // COLUMNS, 1), ROWS)
    EDGE_COLUMNS = min(max(WAVES * 128 // ROWS, 1), COLUMNS)
    word, load_bytes, store_bytes = (
        f"int{8 * recipe.word}",
        LOADS * recipe.word,
        STORES * recipe.word,
    )

    def shift(row: Any) -> Any:
        return row * DRIFT % LOADS

    def vector_start(rows: _Axis, row: Any) -> Any:
        if not DRIFT:
            return rows.source(row)
        return (row * (rows.source_strides[0] // LOADS) + row * DRIFT // LOADS) * LOADS

    def line_start(columns: _Axis, left: Any, j: Any) -> Any:
        """Lines `SKEW` apart start equally early, which in this form is worked out once."""
        if len(columns.sizes) > 1:
            return columns.target(left + j)
        return columns.target(left + j % SKEW) + columns.target(j // SKEW) * SKEW

    @T.inline
    def store(out, tile, rows, line, top, i, j, guarded):
        early = T.meta_var(_int32(line % SKEW))
        if not guarded or (top + i - early >= 0 and top + i - early < rows.extent):
            out[line // SKEW * SKEW + rows.target(top + i)] = tile[
                HALO + i - early, j + shift(i - early)
            ]

    @T.prim_func(s_tir=True)
    def permute(source: T.handle, target: T.handle, source_first: T.int64, target_first: T.int64):
        T.func_attr({"early_launch": True})
        source_span, target_span = T.int64(), T.int64()
        x = T.match_buffer(source, (source_span,), word, align=load_bytes)
        out = T.match_buffer(target, (target_span,), word, align=store_bytes)
        batch = T.meta_var(_Axis("batch", recipe.batch, recipe.index))
        rows = T.meta_var(_Axis("row", recipe.rows, recipe.index))
        columns = T.meta_var(_Axis("column", recipe.columns, recipe.index))
        _assume_multiples([source_first, *batch.source_strides], LOADS)
        down = T.meta_var(T.ceildiv(rows.extent + SKEW - 1, ROWS))
        across = T.meta_var(T.ceildiv(columns.extent, WIDTH))
        for block in T.thread_binding(_int32(batch.extent * across * down), thread="blockIdx.x"):
            top = T.meta_var(block % down * ROWS)
            left = T.meta_var((across - 1 - block // down % across) * WIDTH)  # slow edge first
            read = T.meta_var(source_first + batch.source(block // down // across))
            write = T.meta_var(target_first + batch.target(block // down // across))
            inside = T.meta_var(
                top >= HALO and top + ROWS <= rows.extent and left + COLUMNS <= columns.extent
            )
            for _wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                loaded = 0
                stored = 0
                with T.sblock("transpose"):
                    tile = T.sblock_alloc_buffer((HALO + ROWS, COLUMNS), word, scope="shared")
                    if inside:
                        with T.sblock("load"):
                            T.sblock_attr({"auto_copy": 1, "vector_bytes": load_bytes})
                            for i, j in T.grid(HALO + ROWS, COLUMNS):
                                start = T.meta_var(read + vector_start(rows, top - HALO + i))
                                tile[i, j] = x[start + columns.source(left + j)]
                        with T.sblock("store"):
                            T.sblock_attr({"auto_copy": 1, "vector_bytes": store_bytes})
                            for j, i in T.grid(WIDTH, ROWS):
                                line = T.meta_var(write + line_start(columns, left, j))
                                store(out, tile, rows, line, top, i, j, False)
                    else:
                        height = T.meta_var(_int32(T.min(rows.extent - top, ROWS)) + HALO)
                        width = T.meta_var(_int32(T.min(columns.extent - left, WIDTH)))
                        while loaded * EDGE_ROWS < height:
                            with T.sblock("load_edge"):
                                T.sblock_attr({"auto_copy": 1, "vector_bytes": recipe.word})
                                for k, j in T.grid(EDGE_ROWS, COLUMNS):
                                    i = T.meta_var(loaded * EDGE_ROWS + k)
                                    r = T.meta_var(rows.nearest(top - HALO + i))
                                    c = T.meta_var(columns.nearest(left + j - shift(i)))
                                    if i < HALO + ROWS:
                                        tile[i, j] = x[read + rows.source(r) + columns.source(c)]
                            loaded += 1
                        while stored * EDGE_COLUMNS < width:
                            with T.sblock("store_edge"):
                                T.sblock_attr({"auto_copy": 1, "vector_bytes": store_bytes})
                                for k, i in T.grid(EDGE_COLUMNS, ROWS):
                                    j = T.meta_var(stored * EDGE_COLUMNS + k)
                                    line = T.meta_var(write + columns.target(left + j))
                                    if j < width:
                                        store(out, tile, rows, line, top, i, j, True)
                            stored += 1

    return permute
