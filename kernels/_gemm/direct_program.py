"""A workgroup holds a patch of the input in shared memory, and each lane sums its own windows."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._gemm.description import LARGEST_INDEX, Matrix
from memhammer.kernels._gemm.direct_convolution import Direct
from memhammer.kernels._gemm.elements import finish, flat_argument
from memhammer.schedules.tiles.direct_conv import DirectTiles

_MOST_UNROLLED = 12  # taps; neighbouring rows of an unrolled window share their reads


def _at(matrix: Matrix, *indices: Any) -> Any:
    """Only the first index has no known bound."""
    kind = "int32" if matrix.layout.span < LARGEST_INDEX else "int64"
    first, *rest = indices
    return matrix.layout.offset([T.cast(first, "int64"), *(T.cast(index, kind) for index in rest)])


def direct_convolution(direct: Direct, tiles: DirectTiles) -> Any:
    X, W, OUT, BIAS = direct.x, direct.weight, direct.out, direct.bias
    _, CHANNELS, HEIGHT, WIDTH = X.layout.shape
    _, FILTERS, OUT_HEIGHT, OUT_WIDTH = OUT.layout.shape
    TAP_ROWS, TAP_COLUMNS = W.layout.shape[2:]
    GROUP_CHANNELS, GROUP_FILTERS = direct.group
    TILE_ROWS, TILE_COLUMNS, TILE_GROUPS = tiles.shape
    PATCH_ROWS, PATCH_COLUMNS, MARGIN = direct.patch(tiles)
    ROWS, COLUMNS, HELD = tiles.rows, tiles.columns, tiles.groups * GROUP_FILTERS
    DOWN, ACROSS = -(-OUT_HEIGHT // TILE_ROWS), -(-OUT_WIDTH // TILE_COLUMNS)
    DEEP = -(-direct.groups // TILE_GROUPS)
    WAVES = tiles.row_waves * tiles.column_waves * tiles.group_waves
    SUM = "int32" if X.dtype == "int8" else "float32"
    stride, padding, dilation = direct.stride, direct.padding, direct.dilation
    each_row = T.unroll if TAP_ROWS * TAP_COLUMNS <= _MOST_UNROLLED else T.serial
    each_column = T.unroll if TAP_COLUMNS <= _MOST_UNROLLED else T.serial

    def pixel(x: Any, image: Any, channel: Any, row: Any, column: Any) -> Any:
        inside = tirx.all(channel < CHANNELS, row >= 0, row < HEIGHT, column >= 0, column < WIDTH)
        return T.if_then_else(inside, x[_at(X, image, channel, row, column)], T.cast(0, X.dtype))

    def optional_bias() -> Any:
        return BIAS and flat_argument("bias", BIAS.dtype, BIAS.align)

    def result(total: Any, bias: Any, filter_: Any) -> Any:
        added = bias[_at(BIAS, filter_)] if BIAS else None
        return finish(total, [], added, direct.epilogue, OUT.dtype)

    @T.prim_func(s_tir=True, check_well_formed=False)
    def main():
        T.func_attr({"global_symbol": "direct_conv2d", "early_launch": True})
        x = T.meta_var(flat_argument("x", X.dtype, X.align))
        weight = T.meta_var(flat_argument("weight", W.dtype, W.align))
        out = T.meta_var(flat_argument("out", OUT.dtype, OUT.align))
        bias = T.meta_var(optional_bias())
        images = T.meta_var(T.arg("images", T.int32()))
        for block in T.thread_binding(images * DOWN * ACROSS * DEEP, thread="blockIdx.x"):
            group = T.meta_var(block % DEEP * TILE_GROUPS)
            left = T.meta_var(block // DEEP % ACROSS * TILE_COLUMNS)
            top = T.meta_var(block // (DEEP * ACROSS) % DOWN * TILE_ROWS)
            image = T.meta_var(block // (DEEP * ACROSS * DOWN))
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                with T.sblock("wave"):
                    patch = T.sblock_alloc_buffer(
                        (TILE_GROUPS * GROUP_CHANNELS, PATCH_ROWS, PATCH_COLUMNS),
                        X.dtype,
                        scope="shared",
                    )
                    taps = T.sblock_alloc_buffer(
                        (GROUP_CHANNELS * TAP_ROWS * TAP_COLUMNS, TILE_GROUPS * GROUP_FILTERS),
                        SUM,
                        scope="shared",
                    )
                    sums = T.sblock_alloc_buffer((HELD, ROWS, COLUMNS), SUM, scope="local")
                    with T.sblock("load_patch"):
                        T.sblock_attr({"auto_copy": 1})
                        for c, i, j in T.grid(
                            TILE_GROUPS * GROUP_CHANNELS, PATCH_ROWS, PATCH_COLUMNS
                        ):
                            patch[c, i, j] = pixel(
                                x,
                                image,
                                group * GROUP_CHANNELS + c,
                                top * stride[0] - padding[0] + i,
                                left * stride[1] - padding[1] - MARGIN + j,
                            )
                    with T.sblock("load_taps"):
                        T.sblock_attr({"auto_copy": 1})
                        for k, c, y, z in T.grid(
                            TILE_GROUPS * GROUP_FILTERS, GROUP_CHANNELS, TAP_ROWS, TAP_COLUMNS
                        ):
                            nearest = T.meta_var(T.min(group * GROUP_FILTERS + k, FILTERS - 1))
                            taps[(c * TAP_ROWS + y) * TAP_COLUMNS + z, k] = T.cast(
                                weight[_at(W, nearest, c, y, z)], SUM
                            )
                    row = T.meta_var(wave % tiles.row_waves * ROWS)
                    column = T.meta_var(wave // tiles.row_waves % tiles.column_waves * COLUMNS)
                    first = T.meta_var(wave // (tiles.row_waves * tiles.column_waves) * HELD)
                    for k, i, j in T.grid(HELD, ROWS, COLUMNS):
                        sums[k, i, j] = T.cast(0, SUM)
                    for c in T.serial(GROUP_CHANNELS, annotations={}):
                        for y in each_row(TAP_ROWS):
                            for z in each_column(TAP_COLUMNS):
                                for k, i, j in T.grid(HELD, ROWS, COLUMNS):
                                    sums[k, i, j] += taps[
                                        (c * TAP_ROWS + y) * TAP_COLUMNS + z, first + k
                                    ] * T.cast(
                                        patch[
                                            (first + k) // GROUP_FILTERS * GROUP_CHANNELS + c,
                                            (row + i) * stride[0] + y * dilation[0],
                                            MARGIN + (column + j) * stride[1] + z * dilation[1],
                                        ],
                                        SUM,
                                    )
                    with T.sblock("store"):
                        T.sblock_attr({"auto_copy": 1})
                        for k, i, j in T.grid(HELD, ROWS, COLUMNS):
                            f, h, w = T.meta_var(
                                (
                                    group * GROUP_FILTERS + first + k,
                                    top + row + i,
                                    left + column + j,
                                )
                            )
                            if f < FILTERS and h < OUT_HEIGHT and w < OUT_WIDTH:
                                out[_at(OUT, image, f, h, w)] = result(sums[k, i, j], bias, f)

    return main
