"""From three naive loops to matrix instructions."""

from __future__ import annotations

from tvm.s_tir import Schedule

from memhammer.schedules._accesses import factors
from memhammer.schedules.staging import read_at, write_at


def schedule_matmul(
    sch: Schedule,
    block: str = "C",
    *,
    waves: int = 4,
    rows: int = 32,
    columns: int = 128,
    depth: int = 32,
    stages: int = 2,
) -> Schedule:
    """Schedule `C[i, j] += A[i, k] * B[k, j]`, a block with `T.init` under the loops i, j, k.

    A and B hold float16 or bfloat16. Each wave keeps `rows` x `columns` sums in registers, and
    each step stages `depth` of k. Returns `sch`.
    """
    product = sch.get_sblock(block)
    a, b = factors(sch, product)
    i, j, k = sch.get_loops(product)
    i_tile, wave, row = sch.split(i, [None, waves, rows])
    j_tile, column = sch.split(j, [None, columns])
    k_step, k_inner = sch.split(k, [None, depth])
    sch.reorder(i_tile, j_tile, wave, k_step, row, column, k_inner)
    sch.bind(i_tile, "blockIdx.x")
    sch.bind(j_tile, "blockIdx.y")
    sch.bind(wave, "threadIdx.y")
    read_at(sch, k_step, product, a, "shared")
    read_at(sch, k_step, product, b, "shared")
    write_at(sch, wave, product, 0, "wmma.accumulator")
    sch.annotate(k_step, "num_stages", stages)
    return sch
