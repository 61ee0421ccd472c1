"""Attention's last pass, which joins the segments of each tile that was cut.

There are workgroups for each segment, and those of a tile's segments share out its kv heads, rows
and columns in blocks.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.lengths import scalar
from memhammer.kernels._attention.programs.operands import alignment, narrowed
from memhammer.kernels._attention.programs.workspace import Record, declare_workspace
from memhammer.schedules.tiles.segments import MERGE_WAVES

# The rows, segments and columns that a wave loads at once, for many, some and few segments.
_DEEP, _MIDDLE, _BROAD = (1, 32, 32), (1, 8, 128), (4, 2, 128)
# Where waves abound, this saves a second wait. On more elements its short rows would cost more.
_NARROW, _FEW_ELEMENTS = (1, 64, 8), 512


def merge(dtype: str, size: int, group: int, step: int, dense: bool, lse: bool) -> Any:
    """Weigh each row's segments by their softmax sums. `step` elements divide out's strides."""

    def declare_outputs() -> tuple[Any, Any]:
        sequences, heads, tokens = (tirx.Var(name, "int32") for name in ("seqs", "heads", "tokens"))
        rows = (sequences, heads, tokens) if dense else (tokens, heads)
        strides = [tirx.Var(f"out_stride{axis}", "int64") for axis in range(len(rows) + 1)]
        if step > 1:
            strides[-1] = 1
            for stride in strides[:-1]:
                T.evaluate(T.assume(stride % step == 0))
        kind = T.Buffer((*rows, size), dtype, strides=strides, align=alignment(dtype, step))
        return T.arg("out", kind), T.arg("lse", T.Buffer(rows, "float32", align=4)) if lse else None

    def output_row(record: Record, kv_head: Any, r: Any) -> tuple[Any, ...]:
        token, head = (
            (record.first_row + r) // group,
            kv_head * group + (record.first_row + r) % group,
        )
        return (record.origin, head, token) if dense else (record.origin + token, head)

    def blocks(record: Record, tile: tuple[int, int, int]) -> Any:
        return T.ceildiv(record.rows, tile[0]) * -(-size // tile[2])

    @T.inline
    def merge_block(partials, O, LSE, record, kv_head, block, tile):
        # An online softmax over the segments, whose scores are their largest logits.
        ROWS, PARTS, COLUMNS = T.meta_var(tile)
        parts = T.alloc_buffer((ROWS, PARTS, COLUMNS), "float32", scope="local")
        weights = T.alloc_buffer((ROWS, PARTS), "float32", scope="local")
        exp_sums = T.alloc_buffer((ROWS, PARTS), "float32", scope="local")
        acc = T.alloc_buffer((ROWS, COLUMNS), "float32", scope="local")
        row_max = T.alloc_buffer((ROWS,), "float32", scope="local")
        row_sum = T.alloc_buffer((ROWS,), "float32", scope="local")
        rescale = T.alloc_buffer((ROWS,), "float32", scope="local")
        first_row = block // -(-size // COLUMNS) * ROWS
        first_column = block % -(-size // COLUMNS) * COLUMNS
        for i in range(ROWS):
            row_max[i] = T.min_value("float32")
            row_sum[i] = T.float32(0)
        for i, d in T.grid(ROWS, COLUMNS):
            acc[i, d] = T.float32(0)
        for n in range(T.ceildiv(record.parts, PARTS)):
            is_part = T.meta_var(lambda s: n * PARTS + s < record.parts)
            nearest = T.meta_var(
                lambda i, s: (
                    record.first_partial
                    + T.min(n * PARTS + s, record.parts - 1) * record.part_rows
                    + T.min(first_row + i, record.rows - 1)
                )
            )
            with T.sblock("load"):
                T.sblock_attr({"auto_copy": 1})
                for i, s, d in T.grid(ROWS, PARTS, COLUMNS):
                    element = T.meta_var(partials[kv_head, nearest(i, s), first_column + d])
                    inside = T.meta_var(is_part(s) and first_column + d < size)
                    parts[i, s, d] = T.if_then_else(inside, element, T.float32(0))
                for i, s in T.grid(ROWS, PARTS):
                    weights[i, s] = partials[kv_head, nearest(i, s), size]
                    exp_sum = T.meta_var(partials[kv_head, nearest(i, s), size + 1])
                    exp_sums[i, s] = exp_sum * T.cast(is_part(s), "float32")
            for i in range(ROWS):
                rescale[i] = row_max[i]
            for i, s in T.grid(ROWS, PARTS):
                row_max[i] = T.max(row_max[i], weights[i, s])
            for i in range(ROWS):
                rescale[i] = T.exp(rescale[i] - row_max[i])
                row_sum[i] *= rescale[i]
            for i, s in T.grid(ROWS, PARTS):
                weights[i, s] = T.exp(weights[i, s] - row_max[i]) * exp_sums[i, s]
                row_sum[i] += weights[i, s]
            for i, d in T.grid(ROWS, COLUMNS):
                acc[i, d] *= rescale[i]
            for i, d, s in T.grid(ROWS, COLUMNS, PARTS):
                acc[i, d] += weights[i, s] * parts[i, s, d]
        row = T.meta_var(lambda i: output_row(record, kv_head, first_row + i))
        with T.sblock("store"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(ROWS, COLUMNS):
                factor = T.meta_var(T.if_then_else(row_sum[i] > 0, 1 / row_sum[i], T.float32(0)))
                if first_row + i < record.rows and first_column + d < size:
                    O[(*row(i), first_column + d)] = narrowed(acc[i, d] * factor, dtype)
            if lse:
                for i in range(ROWS):
                    if first_row + i < record.rows and first_column == 0:
                        LSE[row(i)] = row_max[i] + T.log(row_sum[i])

    @T.prim_func(s_tir=True)
    def merge_segments():
        T.func_attr({"early_launch": True})
        kv_heads = T.int32()
        helpers = T.meta_var(scalar("workgroups_for_a_segment"))
        partials, records = T.meta_var(declare_workspace(kv_heads, size))
        O, LSE = T.meta_var(declare_outputs())
        T.evaluate(T.assume(kv_heads > 0))
        for bx in T.thread_binding(records.shape[0], thread="blockIdx.x"):
            for by in T.thread_binding(helpers, thread="blockIdx.y"):
                field = T.meta_var(lambda f: T.max(records[bx, f], 0))
                parts = field(0)
                if parts < 2:
                    continue
                part, first_partial, part_rows = field(1), field(2), field(3)
                origin, first_row, rows = field(4), field(5), field(6)
                record = T.meta_var(
                    Record(parts, part, first_partial, part_rows, origin, first_row, rows)
                )

                @T.inline
                def merge_blocks(tile):
                    count = T.max(blocks(record, tile), 1)
                    for wave in T.thread_binding(MERGE_WAVES, thread="threadIdx.y"):
                        job = (by * parts + part) * MERGE_WAVES + wave
                        while job < kv_heads * count:
                            kv_head, block = T.max(job, 0) // count, T.max(job, 0) % count
                            merge_block(partials, O, LSE, record, kv_head, block, tile)
                            job += helpers * parts * MERGE_WAVES

                # The shape sets the order of the sums, so the batch and the grid have no say.
                if parts > _DEEP[1] and rows * size <= _FEW_ELEMENTS:
                    merge_blocks(_NARROW)
                elif parts > 2 * _MIDDLE[1] or (parts > _MIDDLE[1] and rows <= parts):
                    merge_blocks(_DEEP)
                elif parts > 2 * _BROAD[1] or rows <= parts * MERGE_WAVES:
                    merge_blocks(_MIDDLE)
                else:
                    merge_blocks(_BROAD)

    return merge_segments
