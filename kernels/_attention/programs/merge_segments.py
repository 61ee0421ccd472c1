"""Decode's second pass, which joins the segments of each sequence that was cut."""

from __future__ import annotations

import functools
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.segments import Record, declare_workspace
from memhammer.schedules.tiles.decode import MERGE_COLUMNS, MERGE_WAVES, merge_parts
from memhammer.schedules.tiles.prefill import padded

_PART_SEGMENTS, _ROW_ELEMENTS = 32, 512  # what a wave loads at once, of a part or of whole rows


def merge(dtype: str, size: int, step: int, dense: bool, lse: bool) -> Any:
    """Weigh each row's segments by their softmax sums. `step` elements divide out's strides."""

    def declare_outputs(sequences: Any, heads: Any) -> tuple[Any, Any]:
        tokens = tirx.Var("tokens", "int32")
        rows = (sequences, heads, tokens) if dense else (tokens, heads)
        strides = [tirx.Var(f"out_stride{axis}", "int64") for axis in range(len(rows) + 1)]
        if step > 1:
            strides[-1] = 1
            for stride in strides[:-1]:
                T.evaluate(T.assume(stride % step == 0))
        out = T.arg("out", T.Buffer((*rows, size), dtype, strides=strides, align=2 * step))
        return out, T.arg("lse", T.Buffer(rows, "float32", align=4)) if lse else None

    @T.inline
    def merge_row(partials, O, LSE, seq, record, token, head, first_column, tile):
        # An online softmax over the segments, whose scores are their largest logits.
        SEGMENTS, COLUMNS = T.meta_var(tile)
        row = T.meta_var((seq, head, token) if dense else (record.first_token + token, head))
        parts = T.alloc_buffer((SEGMENTS, COLUMNS), "float32", scope="local")
        weights = T.alloc_buffer((SEGMENTS,), "float32", scope="local")
        exp_sums = T.alloc_buffer((SEGMENTS,), "float32", scope="local")
        acc = T.alloc_buffer((COLUMNS,), "float32", scope="local")
        row_max = T.min_value("float32")
        row_sum = T.float32(0)
        for d in range(COLUMNS):
            acc[d] = T.float32(0)
        for n in range(T.ceildiv(record.segments, SEGMENTS)):
            with T.sblock("load"):
                T.sblock_attr({"auto_copy": 1})
                slot = T.meta_var(record.first_slot + n * SEGMENTS)
                for s, d in T.grid(SEGMENTS, COLUMNS):
                    column = T.meta_var(first_column + d)
                    inside = T.meta_var(n * SEGMENTS + s < record.segments and column < size)
                    element = T.meta_var(partials[token, head, slot + s, column])
                    parts[s, d] = T.if_then_else(inside, element, T.float32(0))
                for s in range(SEGMENTS):
                    inside = T.meta_var(n * SEGMENTS + s < record.segments)
                    nearest = T.meta_var(T.min(n * SEGMENTS + s, record.segments - 1))
                    at = T.meta_var((token, head, record.first_slot + nearest))
                    weights[s] = partials[(*at, size)]
                    exp_sums[s] = partials[(*at, size + 1)] * T.cast(inside, "float32")
            old_max = row_max
            for s in range(SEGMENTS):
                row_max = T.max(row_max, weights[s])
            rescale = T.exp(old_max - row_max)
            row_sum *= rescale
            for s in range(SEGMENTS):
                weights[s] = T.exp(weights[s] - row_max) * exp_sums[s]
                row_sum += weights[s]
            for d in range(COLUMNS):
                acc[d] *= rescale
            for d, s in T.grid(COLUMNS, SEGMENTS):
                acc[d] += weights[s] * parts[s, d]
        factor = T.if_then_else(row_sum > 0, 1 / row_sum, T.float32(0))
        for d in range(COLUMNS):
            if first_column + d < size:
                O[(*row, first_column + d)] = T.cast(acc[d] * factor, dtype)
        if lse:
            if first_column == 0:
                LSE[row] = row_max + T.log(row_sum)

    WAVES, PARTS, ROW = MERGE_WAVES, merge_parts(size), padded(size)
    PART, WHOLE = (_PART_SEGMENTS, MERGE_COLUMNS), (max(_ROW_ELEMENTS // ROW, 2), ROW)

    @T.prim_func(s_tir=True)
    def merge_segments(whole_rows: T.int32):
        T.func_attr({"early_launch": True})
        sequences, heads = T.int32(), T.int32()
        space = T.meta_var(declare_workspace(heads, sequences, size))
        O, LSE = T.meta_var(declare_outputs(sequences, heads))
        width = T.meta_var(T.Select(whole_rows != 0, T.ceildiv(heads, WAVES), heads * PARTS))
        for bx in T.thread_binding(width, thread="blockIdx.x"):
            for token in T.thread_binding(space.queries, thread="blockIdx.y"):
                for seq in T.thread_binding(sequences, thread="blockIdx.z"):
                    first_slot, segments = T.max(space.records[seq, 0], 0), space.records[seq, 1]
                    first_token, queries = space.records[seq, 2], space.records[seq, 3]
                    if segments < 2 or token >= queries:
                        continue
                    record = T.meta_var(Record(first_slot, segments, first_token, queries))
                    merge_head = T.meta_var(
                        functools.partial(merge_row, space.partials, O, LSE, seq, record, token)
                    )
                    if whole_rows == 0:
                        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                            column = (bx % PARTS * WAVES + wave) * MERGE_COLUMNS
                            merge_head(bx // PARTS, first_column=column, tile=PART)
                    else:
                        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                            if bx * WAVES + wave < heads:
                                merge_head(bx * WAVES + wave, first_column=0, tile=WHOLE)

    return merge_segments
