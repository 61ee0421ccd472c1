"""How workgroups find their segment from the true lengths, and where they leave their results.

The batch's keys, counted in chunks, are cut into as many equal shares as the workspace has slots.
A sequence gets one segment for each whole share that it holds, and at least one. With 8 slots:

    chunks in each sequence    50        3    27      so a share is 80 / 8 = 10 chunks
    segments                   5         1    2
    workgroups                 0 to 4    5    6, 7
    slots                      0 to 4    -    5, 6    a lone segment writes the output itself

So any batch has at most `sequences + slots - 1` segments. A sequence with more rows than the
launch expects is not cut. It gets a workgroup for each pass that its rows need instead.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.operands import Expr
from memhammer.schedules.tiles.decode import RECORD, TAIL

_SCAN = 64  # sequences that are counted at once
_ENDLESS = 1 << 20  # more segments than a grid can have


@dataclass(frozen=True)
class Record:
    """What decode tells the merge about one sequence."""

    first_slot: Expr
    segments: Expr
    first_token: Expr
    queries: Expr

    def field(self, index: Expr) -> Expr:
        chosen, *others = vars(self).values()
        for position, value in enumerate(others, 1):
            chosen = T.if_then_else(index == position, value, chosen)
        return chosen


@dataclass(frozen=True)
class Workspace:
    partials: Any  # [token, head, slot]: a segment's output, and then its `Operands.sum_exp`
    records: Any  # [sequence]: the fields of a `Record`
    slots: Expr
    queries: Expr  # that a slot holds


def declare_workspace(heads: Expr, sequences: Expr, size: int) -> Workspace:
    """Declare the program's next two parameters."""
    slots, queries = tirx.Var("slots", "int32"), tirx.Var("slot_queries", "int32")
    partials = T.arg("partials", T.Buffer((queries, heads, slots, size + TAIL), "float32"))
    records = T.arg("records", T.Buffer((sequences, RECORD), "int32"))
    T.evaluate(T.assume(tirx.And(slots > 0, queries > 0)))
    return Workspace(partials, records, slots, queries)


@T.inline
def locate_segment(workgroup, sequences, work_of, passes_of, slots, min_share, max_segments, then):
    # Finds this workgroup's sequence, and calls `then` with it.
    # No key is loaded until this is done, so the usual batches take short cuts.
    work_sums = T.alloc_buffer((_SCAN,), "int32", scope="local")
    work_mins = T.alloc_buffer((_SCAN,), "int32", scope="local")
    work_maxes = T.alloc_buffer((_SCAN,), "int32", scope="local")
    workgroups_in = T.alloc_buffer((_SCAN,), "int32", scope="local")
    segments_in = T.alloc_buffer((_SCAN,), "int32", scope="local")
    prefix_sums = T.alloc_buffer((_SCAN,), "int32", scope="local")
    shifted = T.alloc_buffer((_SCAN,), "int32", scope="local")
    segments_for = T.meta_var(
        lambda work, share: T.max(T.min(T.max(work, 0) // share, max_segments), 1)
    )
    seq = 0
    first_workgroup = 0
    first_slot = 0
    segments = 0
    if sequences == 1:
        segments = segments_for(work_of(0), min_share)
    else:
        # The batch's work, and its lightest and heaviest sequence.
        for i in range(_SCAN):
            work_sums[i] = 0
            work_mins[i] = T.max_value("int32")
            work_maxes[i] = 0
        for block in range(T.ceildiv(sequences, _SCAN)):
            for i in range(_SCAN):
                work = work_of(T.min(block * _SCAN + i, sequences - 1))
                work_sums[i] += T.if_then_else(block * _SCAN + i < sequences, work, 0)
                work_mins[i] = T.min(work_mins[i], work)
                work_maxes[i] = T.max(work_maxes[i], work)
        total_work = 0
        min_work = T.max_value("int32")
        max_work = 0
        for i in range(_SCAN):
            total_work += work_sums[i]
            min_work = T.min(min_work, work_mins[i])
            max_work = T.max(max_work, work_maxes[i])
        share = T.max(T.ceildiv(T.max(total_work, 0), slots), min_share)
        segments = segments_for(max_work, share)
        if min_work > 0 and segments_for(min_work, share) == segments:  # all are cut alike
            seq = T.min(workgroup // T.max(segments, 1), sequences - 1)
            first_workgroup = seq * segments
            first_slot = T.if_then_else(segments > 1, first_workgroup, 0)
        else:
            # Skip the sequences whose workgroups all come before this one, but never the last.
            for block in range(T.ceildiv(sequences - 1, _SCAN)):
                if seq < block * _SCAN:
                    break
                for i in range(_SCAN):
                    s = T.meta_var(block * _SCAN + i)
                    may_skip = T.meta_var(s < sequences - 1)
                    segments_in[i] = T.if_then_else(may_skip, segments_for(work_of(s), share), 0)
                    needed = T.meta_var(T.max(segments_in[i], passes_of(s)))
                    workgroups_in[i] = T.if_then_else(may_skip, needed, _ENDLESS)
                    prefix_sums[i] = workgroups_in[i]
                for step in range(_SCAN.bit_length() - 1):
                    for i in range(_SCAN):
                        back = T.meta_var(i - (1 << step))
                        shifted[i] = T.if_then_else(back >= 0, prefix_sums[T.max(back, 0)], 0)
                    for i in range(_SCAN):
                        prefix_sums[i] += shifted[i]
                for i in range(_SCAN):
                    is_before = T.meta_var(first_workgroup + prefix_sums[i] <= workgroup)
                    workgroups_in[i] = T.if_then_else(is_before, workgroups_in[i], 0)
                for i in range(_SCAN):
                    seq += T.min(workgroups_in[i], 1)
                    first_workgroup += workgroups_in[i]
                    has_slots = T.meta_var(workgroups_in[i] > 0 and segments_in[i] > 1)
                    first_slot += T.if_then_else(has_slots, segments_in[i], 0)
            segments = segments_for(work_of(seq), share)
    then(seq=seq, segment_count=segments, first_workgroup=first_workgroup, first_slot=first_slot)
