"""GEMM: from three naive loops to matrix instructions, with `read_at` and `write_at`.

                           B
                         +-----+      A workgroup owns 64 x 64 of C, and each of its
                      32 |#####|      four waves keeps 16 rows of that in registers.
                         |     |
     A   32              +-----+      Each step along k brings the two ### tiles
   +----+---+----+       +-----+      to shared memory, once for all waves.
64 |    |###|    |       |  C  |
   +----+---+----+       +-----+
"""

import numpy as np
import tvm
from tvm.script import tirx as T

import memhammer as mh
from memhammer import schedules

M, N, K = 100, 72, 88  # no multiples of the tile: the edges get their guards by themselves


@T.prim_func(s_tir=True)
def matmul(
    A: T.Buffer((M, K), "float16"), B: T.Buffer((K, N), "float16"), C: T.Buffer((M, N), "float32")
):
    for i, j, k in T.grid(M, N, K):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] += T.float32(A[vi, vk]) * T.float32(B[vk, vj])


sch = tvm.s_tir.Schedule(matmul)
block = sch.get_sblock("C")

# Tile and bind the loops with TVM's own primitives.
i, j, k = sch.get_loops(block)
i_tile, wave, row = sch.split(i, [None, 4, 16])
j_tile, column = sch.split(j, [None, 64])
k_step, k_inner = sch.split(k, [None, 32])
sch.reorder(i_tile, j_tile, wave, k_step, row, column, k_inner)
sch.bind(i_tile, "blockIdx.x")
sch.bind(j_tile, "blockIdx.y")
sch.bind(wave, "threadIdx.y")

# Say where the data lives. Each call adds one auto_copy block.
schedules.read_at(sch, k_step, block, 0, "shared")
schedules.read_at(sch, k_step, block, 1, "shared")
schedules.write_at(sch, wave, block, 0, "wmma.accumulator")
sch.annotate(k_step, "num_stages", 2)  # fetch the next tiles during this step's products

if __name__ == "__main__":
    print(sch.mod.script())
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype("float16") for shape in ((M, K), (K, N)))
    for arch in ("gfx942", "gfx1201"):
        program, c = mh.compile(sch, arch), np.empty((M, N), "float32")
        with mh.simulate(arch):
            program(a, b, c)
        np.testing.assert_allclose(c, a.astype("float64") @ b, atol=1e-4)
        print(f"{arch} is right, and uses {program.report.matrix_instructions}")
