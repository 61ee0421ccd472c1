"""Decode's second pass, which joins the segments of each sequence that was cut."""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels.programs.segments import workspace
from memhammer.schedules.decode import MERGE_COLUMNS, MERGE_WAVES, merge_parts
from memhammer.schedules.tiles import padded

_PART_SEGMENTS, _ROW_ELEMENTS = 32, 512  # what a wave loads at once, of a part or of whole rows


def merge(dtype: str, size: int, step: int, dense: bool, lse: bool) -> Any:
    """Weigh each row's segments by their softmax sums. `step` elements divide out's strides."""

    def outputs(sequences: Any, heads: Any) -> tuple[Any, Any]:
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
    def weigh(partials, O, LSE, cut, head, left, SEGMENTS, COLUMNS):
        seq, start, token, slot, segments = T.meta_var(cut)
        row = T.meta_var((seq, head, token) if dense else (start + token, head))
        parts = T.alloc_buffer((SEGMENTS, COLUMNS), "float32", scope="local")
        weights = T.alloc_buffer((SEGMENTS,), "float32", scope="local")
        shares = T.alloc_buffer((SEGMENTS,), "float32", scope="local")
        acc = T.alloc_buffer((COLUMNS,), "float32", scope="local")
        top = T.min_value("float32")
        total = T.float32(0)
        for d in range(COLUMNS):
            acc[d] = T.float32(0)
        for n in range(T.ceildiv(segments, SEGMENTS)):
            with T.sblock("load"):
                T.sblock_attr({"auto_copy": 1})
                for s, d in T.grid(SEGMENTS, COLUMNS):
                    there = T.meta_var(n * SEGMENTS + s < segments and left + d < size)
                    at = T.meta_var((token, head, slot + n * SEGMENTS + s, left + d))
                    parts[s, d] = T.if_then_else(there, partials[at], T.float32(0))
                for s in range(SEGMENTS):
                    there = T.meta_var(n * SEGMENTS + s < segments)
                    at = T.meta_var((token, head, slot + T.min(n * SEGMENTS + s, segments - 1)))
                    weights[s] = partials[(*at, size)]
                    shares[s] = partials[(*at, size + 1)] * T.cast(there, "float32")
            old = top
            for s in range(SEGMENTS):
                top = T.max(top, weights[s])
            decay = T.exp(old - top)
            total *= decay
            for s in range(SEGMENTS):
                weights[s] = T.exp(weights[s] - top) * shares[s]
                total += weights[s]
            for d in range(COLUMNS):
                acc[d] *= decay
            for d, s in T.grid(COLUMNS, SEGMENTS):
                acc[d] += weights[s] * parts[s, d]
        factor = T.if_then_else(total > 0, 1 / total, T.float32(0))
        for d in range(COLUMNS):
            if left + d < size:
                O[(*row, left + d)] = T.cast(acc[d] * factor, dtype)
        if lse:
            if left == 0:
                LSE[row] = top + T.log(total)

    WAVES, PARTS, ROW = MERGE_WAVES, merge_parts(size), padded(size)
    PART, WHOLE = (_PART_SEGMENTS, MERGE_COLUMNS), (max(_ROW_ELEMENTS // ROW, 2), ROW)

    @T.prim_func(s_tir=True)
    def merge_segments(whole_rows: T.int32):
        T.func_attr({"early_launch": True})
        sequences, heads = T.int32(), T.int32()
        partials, records, _slots, depth = T.meta_var(workspace(heads, sequences, size))
        O, LSE = T.meta_var(outputs(sequences, heads))
        width = T.meta_var(T.Select(whole_rows != 0, T.ceildiv(heads, WAVES), heads * PARTS))
        for bx in T.thread_binding(width, thread="blockIdx.x"):
            for token in T.thread_binding(depth, thread="blockIdx.y"):
                for seq in T.thread_binding(sequences, thread="blockIdx.z"):
                    slot, segments = T.max(records[seq, 0], 0), records[seq, 1]
                    start, queries = records[seq, 2], records[seq, 3]
                    if segments < 2 or token >= queries:
                        continue
                    cut = T.meta_var((seq, start, token, slot, segments))
                    if whole_rows == 0:
                        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                            left = (bx % PARTS * WAVES + wave) * MERGE_COLUMNS
                            weigh(partials, O, LSE, cut, bx // PARTS, left, *PART)
                    else:
                        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                            if bx * WAVES + wave < heads:
                                weigh(partials, O, LSE, cut, bx * WAVES + wave, 0, *WHOLE)

    return merge_segments
