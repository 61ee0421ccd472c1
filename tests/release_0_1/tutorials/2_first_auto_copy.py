"""A first `auto_copy`, and what it lowers to.

You write which element goes where, as plain loops. The compiler decides which thread moves it:

    A, in global memory          tile, in shared memory          B, in global memory
    t0  t1  t2 ... t7            swizzled, so that neither       t0  t1  t2 ... t7
    t8  t9  ...           -->    side has a bank conflict  -->   t8  t9  ...
    16 bytes for each thread     (a barrier comes here)          16 bytes for each thread
"""

from pathlib import Path

import numpy as np
from tvm.script import tirx as T

import memhammer as mh


@T.prim_func(s_tir=True)
def transpose(A: T.Buffer((128, 256), "float16"), B: T.Buffer((256, 128), "float16")):
    for bx in T.thread_binding(2, thread="blockIdx.x"):
        for by in T.thread_binding(4, thread="blockIdx.y"):
            # Four waves. Their lanes, 32 or 64 by chip, belong to the compiler.
            for _wave in T.thread_binding(4, thread="threadIdx.y"):
                with T.sblock():
                    tile = T.sblock_alloc_buffer((64, 64), "float16", scope="shared")
                    with T.sblock("load"):
                        T.sblock_attr({"auto_copy": 1})
                        for i, j in T.grid(64, 64):
                            tile[i, j] = A[bx * 64 + i, by * 64 + j]
                    with T.sblock("store"):
                        T.sblock_attr({"auto_copy": 1})
                        for i, j in T.grid(64, 64):
                            B[by * 64 + j, bx * 64 + i] = tile[i, j]


if __name__ == "__main__":
    print("What each thread runs. Look for the slices, which are vectors, and the barrier.\n")
    print(mh.lower(transpose, "gfx942").script())

    program = mh.compile(transpose, "gfx942")
    print(f"\n{program.report}")
    Path("transpose.html").write_text(program.report.html(), encoding="utf-8")
    print("\nOpen transpose.html to see which lane moves which element, and through which bank.")

    # On a GPU, call `program(a, b)` with PyTorch tensors. Without one, simulate it.
    a = np.random.default_rng(0).standard_normal((128, 256)).astype("float16")
    b = np.empty((256, 128), "float16")
    with mh.simulate("gfx942") as run:
        program(a, b)
    assert np.array_equal(b, a.T)
    print(f"B is A transposed, with {run.launches[0].lds_conflicts} cycles of bank conflicts.")
