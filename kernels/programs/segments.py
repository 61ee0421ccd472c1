"""How workgroups find their segment from the true lengths, and how segments are merged.

The batch's keys, counted in strides, are cut into as many equal shares as the workspace has
slots. A sequence gets one segment for each whole share that it holds, and at least one, so any
batch has at most `sequences + slots - 1` segments. Only those that are not alone need a slot.
A sequence with more rows than the launch expects is not cut, and takes several turns instead.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.schedules.decode import RECORD, TAIL

_SCAN = 64  # sequences that are counted at once
_ENDLESS = 1 << 20  # more segments than a grid can have
_WAVES, _COLUMNS, _SEGMENTS = 4, 32, 16  # that one wave merges at once


def workspace(heads: Any, sequences: Any, size: int) -> tuple[Any, Any, Any, Any]:
    """Declare the next two parameters; also give the slots and the tokens in each.

    A row of `partials` is a segment's output and then its log-sum-exp. A row of `records` is a
    sequence's (first slot, segments, start, queries).
    """
    slots, depth = tirx.Var("slots", "int32"), tirx.Var("depth", "int32")
    partials = T.arg("partials", T.Buffer((depth, heads, slots, size + TAIL), "float32"))
    records = T.arg("records", T.Buffer((sequences, RECORD), "int32"))
    T.evaluate(T.assume(tirx.And(slots > 0, depth > 0)))
    return partials, records, slots, depth


@T.inline
def find(found, index, strides, turns, sequences, slots, shortest, most):
    # Calls `found(seq, its segments, the index of its first workgroup, its first slot)`.
    counts = T.alloc_buffer((_SCAN,), "int32", scope="local")
    kept = T.alloc_buffer((_SCAN,), "int32", scope="local")
    ends = T.alloc_buffer((_SCAN,), "int32", scope="local")
    earlier = T.alloc_buffer((_SCAN,), "int32", scope="local")
    total = 0
    for block in range(T.ceildiv(sequences, _SCAN)):
        for i in range(_SCAN):
            counts[i] = T.if_then_else(block * _SCAN + i < sequences, strides(block * _SCAN + i), 0)
        for i in range(_SCAN):
            total += counts[i]
    share = T.max(T.ceildiv(T.max(total, 0), slots), T.max(shortest, 1))
    segments = T.meta_var(lambda seq: T.max(T.min(strides(seq) // share, most), 1))

    # Pass over the sequences whose workgroups all come before `index`, but never over the last.
    seq = 0
    first = 0
    slot = 0
    for block in range(T.ceildiv(sequences - 1, _SCAN)):
        if seq < block * _SCAN:
            break
        for i in range(_SCAN):
            s = T.meta_var(block * _SCAN + i)
            kept[i] = T.if_then_else(s < sequences - 1, segments(s), 0)
            counts[i] = T.if_then_else(s < sequences - 1, T.max(kept[i], turns(s)), _ENDLESS)
            ends[i] = counts[i]
        for step in range(_SCAN.bit_length() - 1):
            for i in range(_SCAN):
                earlier[i] = T.if_then_else(i >= 1 << step, ends[T.max(i - (1 << step), 0)], 0)
            for i in range(_SCAN):
                ends[i] += earlier[i]
        for i in range(_SCAN):
            counts[i] = T.if_then_else(first + ends[i] <= index, counts[i], 0)
        for i in range(_SCAN):
            seq += T.min(counts[i], 1)
            first += counts[i]
            slot += T.if_then_else(counts[i] > 0 and kept[i] > 1, kept[i], 0)
    found(seq, segments(seq), first, slot)


def merge(dtype: str, size: int, step: int, dense: bool, lse: bool) -> Any:
    """Weigh each row's segments by their log-sum-exp. `step` elements divide out's strides."""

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
    def weigh(partials, token, head, slot, segments, left, O, LSE, row):
        parts = T.alloc_buffer((_SEGMENTS, _COLUMNS), "float32", scope="local")
        weights = T.alloc_buffer((_SEGMENTS,), "float32", scope="local")
        acc = T.alloc_buffer((_COLUMNS,), "float32", scope="local")
        top = T.min_value("float32")
        total = T.float32(0)
        for d in range(_COLUMNS):
            acc[d] = T.float32(0)
        for n in T.serial(T.ceildiv(segments, _SEGMENTS), annotations={"num_stages": 2}):
            with T.sblock("load"):
                T.sblock_attr({"auto_copy": 1})
                for s, d in T.grid(_SEGMENTS, _COLUMNS):
                    there = T.meta_var(n * _SEGMENTS + s < segments and left + d < size)
                    at = T.meta_var((token, head, slot + n * _SEGMENTS + s, left + d))
                    parts[s, d] = T.if_then_else(there, partials[at], T.float32(0))
                for s in range(_SEGMENTS):
                    there = T.meta_var(n * _SEGMENTS + s < segments)
                    at = T.meta_var((token, head, slot + n * _SEGMENTS + s, size))
                    weights[s] = T.if_then_else(there, partials[at], T.float32("-inf"))
            old = top
            for s in range(_SEGMENTS):
                top = T.max(top, weights[s])
            decay = T.exp(old - top)
            total *= decay
            for s in range(_SEGMENTS):
                weights[s] = T.exp(weights[s] - top)
                total += weights[s]
            for d in range(_COLUMNS):
                acc[d] *= decay
            for d, s in T.grid(_COLUMNS, _SEGMENTS):
                acc[d] += weights[s] * parts[s, d]
        factor = 1 / T.max(total, T.float32(1))  # the top segment weighs 1, unless all are empty
        for d in range(_COLUMNS):
            if left + d < size:
                O[(*row, left + d)] = T.cast(acc[d] * factor, dtype)
        if lse:
            if left == 0:
                LSE[row] = top + T.log(total)

    WAVES = min(-(-size // _COLUMNS), _WAVES)
    PARTS = -(-size // (WAVES * _COLUMNS))

    @T.prim_func(s_tir=True)
    def merge_segments():
        T.func_attr({"early_launch": True})
        sequences, heads = T.int32(), T.int32()
        partials, records, _slots, depth = T.meta_var(workspace(heads, sequences, size))
        O, LSE = T.meta_var(outputs(sequences, heads))
        for bx in T.thread_binding(heads * PARTS, thread="blockIdx.x"):
            for token in T.thread_binding(depth, thread="blockIdx.y"):
                for seq in T.thread_binding(sequences, thread="blockIdx.z"):
                    slot, segments = T.max(records[seq, 0], 0), records[seq, 1]
                    start, queries = records[seq, 2], records[seq, 3]
                    if segments < 2 or token >= queries:
                        continue
                    head = bx // PARTS
                    row = T.meta_var((seq, head, token) if dense else (start + token, head))
                    for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                        left = (bx % PARTS * WAVES + wave) * _COLUMNS
                        weigh(partials, token, head, slot, segments, left, O, LSE, row)

    return merge_segments
