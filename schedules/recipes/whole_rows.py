"""Two products with any work on whole rows between them, for a few hundred keys."""

from __future__ import annotations

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from memhammer.schedules._accesses import factors, loops_round, most
from memhammer.schedules.staging import read_at, write_at

_MOST_KEYS = 1024


def schedule_whole_rows(
    sch: Schedule, scores: str, output: str, waves: int = 4, rows: int = 16, keys: int = 64
) -> bool:
    """Each wave keeps all the scores of its queries in registers. Returns whether they fit.

    `scores` sums Q * K under the loops (batches..., query, key, channel), and `output` sums P * V
    under (batches..., query, channel, key). K and V pass through shared memory, `keys` at a time.
    """
    first, second = sch.get_sblock(scores), sch.get_sblock(output)
    blocks = sch.get_child_blocks(sch.get_sblock("root"))
    names = [sch.get(block).name_hint for block in blocks]
    if names[0] != scores or names[-1] != output:
        return False
    if most(loops_round(sch, second)[-1].extent) > _MOST_KEYS:
        return False

    *batches, query, channel, key = sch.get_loops(second)
    tile, wave, row = sch.split(query, [None, waves, rows])
    step, key = sch.split(key, [None, keys])
    sch.reorder(wave, step, row, channel, key)
    sch.bind(wave, "threadIdx.y")
    _stage_factors(sch, second, step, step)
    write_at(sch, wave, second, 0, "wmma.accumulator")
    sch.annotate(second, "keep_subnormals", 1)  # a softmax has many weights that small

    for block in reversed(blocks[:-1]):
        sch.compute_at(block, wave, preserve_unit_loops=True)
        sch.set_scope(block, 0, "local")

    *_, row, key, channel = sch.get_loops(first)
    step, key = sch.split(key, [None, keys])
    sch.reorder(step, row, key, channel)
    _stage_factors(sch, first, wave, step)
    write_at(sch, step, first, 0, "wmma.accumulator")
    sch.bind(sch.fuse(*batches, tile), "blockIdx.x")
    return True


def _stage_factors(sch: Schedule, product: SBlockRV, own: LoopRV, common: LoopRV) -> None:
    """Each wave has rows of its own of the first factor, and all share the second."""
    rows, shared = factors(sch, product)
    read_at(sch, own, product, rows, "wmma.matrix_a")
    read_at(sch, common, product, shared, "shared")
