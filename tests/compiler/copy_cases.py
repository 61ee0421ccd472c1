"""Small global -> shared -> global programs. Each must compute its serial reading.

TVM 0.27's own pass refuses or miscompiles most of them.
"""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm.script import tirx as T

TEMPLATE = """
@T.prim_func(s_tir=True)
def main({params}):
    with T.sblock("root"):
        T.sblock_attr({{"warp_execution": True}})
        for bx in T.thread_binding({c.groups}, thread="blockIdx.x"):
            for ty in T.thread_binding({c.waves}, thread="threadIdx.y"):
                with T.sblock():
                    S = T.sblock_alloc_buffer({c.tile}, "{c.tile_dtype}", scope="{c.scope}")
                    with T.sblock("load"):
                        T.sblock_attr({{"auto_copy": 1, "local_stage": {c.local_stage}}})
                        for i, j in T.grid(*{c.tile}):
                            {c.load}
                    with T.sblock("store"):
                        T.sblock_attr({{"auto_copy": 1, "vector_bytes": 16}})
                        for i, j in T.grid(*{store_tile}):
                            {c.store}
"""


@dataclass
class Copy:
    arrays: dict[str, np.ndarray]
    load: str = "S[i, j] = A[bx * 64 + i, j]"
    store: str = "B[bx * 64 + i, j] = S[i, j]"
    tile: tuple[int, int] = (64, 64)
    store_tile: tuple[int, int] | None = None
    tile_dtype: str = "float16"
    scope: str = "shared"
    groups: int = 2
    waves: int = 4
    local_stage: int = 0

    def func(self) -> tvm.tirx.PrimFunc:
        params = ", ".join(f'{n}: T.Buffer({a.shape}, "{a.dtype}")' for n, a in self.arrays.items())
        text = TEMPLATE.format(c=self, params=params, store_tile=self.store_tile or self.tile)
        return tvm.script.from_source(text, {"T": T})

    def args(self) -> list[np.ndarray]:
        return [a.copy() for a in self.arrays.values()]


def data(*shape: int, dtype: str = "float16") -> np.ndarray:
    return (np.random.default_rng(shape).standard_normal(shape) * 8).astype(dtype)


def blank(*shape: int, dtype: str = "float16") -> np.ndarray:
    return np.full(shape, 77, dtype)


def ints(*values: int) -> np.ndarray:
    return np.array(values, "int32")


PLAIN = {"A": data(128, 64), "B": blank(128, 64)}
CASES = {
    "plain": Copy(PLAIN),
    "dynamic_scope_eight_waves": Copy(PLAIN, scope="shared.dyn", waves=8),
    "local_stage": Copy(PLAIN, local_stage=1),
    "transpose_on_load": Copy(PLAIN, load="S[i, j] = A[bx * 64 + j, i]"),
    "transpose_on_store": Copy(PLAIN, store="B[bx * 64 + i, j] = S[j, i]"),
    "unit_dimension": Copy(
        {"A": data(128, 64), "B": blank(2, 64, 64)}, store="B[bx, i, j] = S[i, j]"
    ),
    "scale_on_store": Copy(PLAIN, store="B[bx * 64 + i, j] = S[i, j] * T.float16(2)"),
    "cast_on_store": Copy(
        {"A": data(128, 64, dtype="float32"), "B": blank(128, 64)},
        store="B[bx * 64 + i, j] = T.float16(S[i, j])",
        tile_dtype="float32",
    ),
    "ragged_rows": Copy(
        {"A": data(100, 64), "B": blank(100, 64)},
        load="S[i, j] = T.if_then_else(bx * 64 + i < 100, A[bx * 64 + i, j], T.float16(0))",
        store="if bx * 64 + i < 100: B[bx * 64 + i, j] = S[i, j]",
    ),
    "length_inside_a_vector": Copy(
        {"A": data(128, 64), "n": ints(37), "B": blank(128, 64)},
        load="S[i, j] = T.if_then_else(j < n[0], A[bx * 64 + i, j], T.float16(-1))",
    ),
    "gather": Copy(
        {"A": data(9, 16, 64), "table": ints(8, 2, 5, 0, 7, 3, 1, 6), "B": blank(128, 64)},
        load="S[i, j] = A[table[bx * 4 + i // 16], i % 16, j]",
    ),
    "scatter": Copy(
        {"A": data(128, 64), "table": ints(8, 2, 5, 0, 7, 3, 1, 6), "B": blank(9, 16, 64)},
        store="B[table[bx * 4 + i // 16], i % 16, j] = S[i, j]",
    ),
    "odd_row_pitch": Copy({"A": data(128, 67), "B": blank(128, 67)}),
    "odd_tile": Copy(
        {"A": data(66, 7), "B": blank(66, 7)},
        tile=(33, 7),
        load="S[i, j] = A[bx * 33 + i, j]",
        store="B[bx * 33 + i, j] = S[i, j]",
    ),
}
