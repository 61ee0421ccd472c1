"""The mean of partial attention outputs, weighted by their shares of the softmax's sum."""

import functools
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

_WAVES, _TILE_ELEMENTS = 4, 4096


def merge(dtype: str, size: int, parts: int) -> Any:
    ROWS, rows = max(_TILE_ELEMENTS // size, 1), tirx.Var("rows", "int32")

    def declare(name: str, count: int) -> list[Any]:
        shape, kind, align = ((rows, size), dtype, 16) if "out" in name else ((rows,), "float32", 4)
        return [T.arg(f"{name}{n}", T.Buffer(shape, kind, align=align)) for n in range(count)]

    def max_lse(lses: list[Any], r: Any) -> Any:
        return functools.reduce(T.max, (lse[r] for lse in lses), T.min_value("float32"))

    def weights(lses: list[Any], r: Any) -> list[Any]:
        return [T.exp(lse[r] - max_lse(lses, r)) for lse in lses]

    def mean(outs: list[Any], lses: list[Any], r: Any, d: Any) -> Any:
        total = sum(weights(lses, r))
        return sum(
            T.if_then_else(weight == 0, T.float32(0), T.float32(out[r, d]) * (weight / total))
            for out, weight in zip(outs, weights(lses, r), strict=True)
        )

    @T.prim_func(s_tir=True)
    def merge_attention():
        (O,), (LSE,) = T.meta_var((declare("merged_out", 1), declare("merged_lse", 1)))
        outs, lses = T.meta_var((declare("outs", parts), declare("lses", parts)))
        for bx in T.thread_binding(T.ceildiv(rows, ROWS), thread="blockIdx.x"):
            for _wave in T.thread_binding(_WAVES, thread="threadIdx.y"):
                with T.sblock("merge"):
                    T.sblock_attr({"auto_copy": 1})
                    for r, d in T.grid(ROWS, size):
                        if bx * ROWS + r < rows:
                            O[bx * ROWS + r, d] = T.cast(mean(outs, lses, bx * ROWS + r, d), dtype)
                    for r in range(ROWS):
                        row = T.meta_var(bx * ROWS + r)
                        if row < rows:
                            LSE[row] = max_lse(lses, row) + T.log(sum(weights(lses, row)))

    return merge_attention
