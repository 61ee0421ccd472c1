"""How workgroups find their segment from the true lengths, and where they leave their results.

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


def workspace(heads: Any, sequences: Any, size: int) -> tuple[Any, Any, Any, Any]:
    """Declare the next two parameters; also give the slots and the tokens in each.

    A row of `partials` is a segment's output and then its `Operands.sum_exp`. A row of `records`
    is a sequence's (first slot, segments, start, queries).
    """
    slots, depth = tirx.Var("slots", "int32"), tirx.Var("depth", "int32")
    partials = T.arg("partials", T.Buffer((depth, heads, slots, size + TAIL), "float32"))
    records = T.arg("records", T.Buffer((sequences, RECORD), "int32"))
    T.evaluate(T.assume(tirx.And(slots > 0, depth > 0)))
    return partials, records, slots, depth


@T.inline
def find(found, index, strides, turns, sequences, slots, shortest, most):
    # Calls `found(seq, its segments, the index of its first workgroup, its first slot)`.
    # No key is loaded until this is done, so the usual batches take short cuts.
    sums = T.alloc_buffer((_SCAN,), "int32", scope="local")
    lows = T.alloc_buffer((_SCAN,), "int32", scope="local")
    highs = T.alloc_buffer((_SCAN,), "int32", scope="local")
    counts = T.alloc_buffer((_SCAN,), "int32", scope="local")
    kept = T.alloc_buffer((_SCAN,), "int32", scope="local")
    ends = T.alloc_buffer((_SCAN,), "int32", scope="local")
    earlier = T.alloc_buffer((_SCAN,), "int32", scope="local")
    cuts = T.meta_var(lambda work, share: T.max(T.min(T.max(work, 0) // share, most), 1))
    seq = 0
    first = 0
    slot = 0
    count = 0
    if sequences == 1:
        count = cuts(strides(0), shortest)
    else:
        for i in range(_SCAN):
            sums[i] = 0
            lows[i] = T.max_value("int32")
            highs[i] = 0
        for block in range(T.ceildiv(sequences, _SCAN)):
            for i in range(_SCAN):
                work = strides(T.min(block * _SCAN + i, sequences - 1))
                sums[i] += T.if_then_else(block * _SCAN + i < sequences, work, 0)
                lows[i] = T.min(lows[i], work)
                highs[i] = T.max(highs[i], work)
        total = 0
        low = T.max_value("int32")
        high = 0
        for i in range(_SCAN):
            total += sums[i]
            low = T.min(low, lows[i])
            high = T.max(high, highs[i])
        share = T.max(T.ceildiv(T.max(total, 0), slots), shortest)
        count = cuts(high, share)
        if low > 0 and cuts(low, share) == count:  # all are cut alike
            seq = T.min(index // T.max(count, 1), sequences - 1)
            first = seq * count
            slot = T.if_then_else(count > 1, first, 0)
        else:
            # Pass over the sequences whose workgroups all come before `index`, but not the last.
            for block in range(T.ceildiv(sequences - 1, _SCAN)):
                if seq < block * _SCAN:
                    break
                for i in range(_SCAN):
                    s = T.meta_var(block * _SCAN + i)
                    inner = T.meta_var(s < sequences - 1)
                    kept[i] = T.if_then_else(inner, cuts(strides(s), share), 0)
                    counts[i] = T.if_then_else(inner, T.max(kept[i], turns(s)), _ENDLESS)
                    ends[i] = counts[i]
                for step in range(_SCAN.bit_length() - 1):
                    for i in range(_SCAN):
                        back = T.meta_var(i - (1 << step))
                        earlier[i] = T.if_then_else(back >= 0, ends[T.max(back, 0)], 0)
                    for i in range(_SCAN):
                        ends[i] += earlier[i]
                for i in range(_SCAN):
                    counts[i] = T.if_then_else(first + ends[i] <= index, counts[i], 0)
                for i in range(_SCAN):
                    seq += T.min(counts[i], 1)
                    first += counts[i]
                    slot += T.if_then_else(counts[i] > 0 and kept[i] > 1, kept[i], 0)
            count = cuts(strides(seq), share)
    found(seq, count, first, slot)
