"""Attention for a few queries and many keys: each workgroup streams one segment of a sequence.

`segments.py` says which segment, `attend_segment.py` attends to it, and a second kernel,
`merge_segments.py`, joins the results of the sequences that have several.
"""

from __future__ import annotations

import functools
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.attend_segment import Segment, segment_attention
from memhammer.kernels._attention.programs.operands import Expr, Operands
from memhammer.kernels._attention.programs.segments import (
    Record,
    declare_workspace,
    locate_segment,
)
from memhammer.schedules.tiles.decode import RECORD, DecodeTiles


def decode(config: Config, tiles: DecodeTiles) -> Any:
    """Sequences with more than `max_queries` are left to another kernel. See also `Split`."""
    GROUP, CHUNK, BLOCK = config.group, tiles.chunk, tiles.block

    @T.prim_func(s_tir=True)
    def decode_attention(max_queries: T.int32, workgroups: T.int32, max_segments: T.int32):
        T.func_attr({"early_launch": True})
        args = T.meta_var(Operands(config))
        space = T.meta_var(declare_workspace(args.heads, args.sequences, config.value_size))
        by_matrix = T.meta_var(segment_attention(args, space.partials, tiles, matrix=True))
        dot_tiles = T.meta_var(tiles.for_dots(GROUP))
        by_dots = T.meta_var(segment_attention(args, space.partials, dot_tiles, matrix=False))
        row_blocks = T.meta_var(T.ceildiv(space.queries * GROUP, BLOCK))

        @T.inline
        def run(bx, by, bz, seq, segment_count, first_workgroup, first_slot):
            first_token = args.first_token(seq)
            queries = args.queries(seq)
            past = args.past(seq)
            key_begin = args.key_begin(past)
            key_end = args.key_end(past + queries - 1, args.length(seq))
            chunks = T.max(T.ceildiv(key_end, CHUNK) - key_begin // CHUNK, 0)
            segments = segment_count  # a copy that never changes, so its range is known
            index = T.max(bz - first_workgroup, 0)
            if bx == 0 and by == 0 and index == 0:
                record = T.meta_var(Record(first_slot, segments, first_token, queries))
                for i in range(RECORD):
                    space.records[seq, i] = record.field(i)
            # Workgroups past the last segment take further rows, if there are any.
            part = T.min(index, segments - 1)
            row_block = T.max((index - part) * row_blocks + by, 0)
            first_row = row_block * BLOCK
            if first_row < queries * GROUP and queries <= max_queries:
                # The chunks before segment i, where the first segments take the remainder.
                cut = T.meta_var(lambda i: i * (chunks // segments) + T.min(i, chunks % segments))
                first_key = (key_begin // CHUNK + T.max(cut(part), 0)) * CHUNK
                segment_end = T.min((key_begin // CHUNK + cut(part + 1)) * CHUNK, key_end)
                segment = T.meta_var(
                    Segment(
                        args,
                        seq=seq,
                        first_kv_head=bx * tiles.heads,
                        first_token=first_token,
                        queries=queries,
                        past=past,
                        first_key=first_key,
                        key_begin=key_begin,
                        key_end=segment_end,
                        is_first=part == 0,
                        is_only=segments == 1,
                        slot=first_slot + part,
                    )
                )
                if tiles.dot_keys == 0:
                    by_matrix(segment, first_row)
                elif queries == 1:
                    by_dots(segment, 0)
                else:
                    by_matrix(segment, first_row)

        for bx in T.thread_binding(args.kv_heads // tiles.heads, thread="blockIdx.x"):
            for by in T.thread_binding(row_blocks, thread="blockIdx.y"):
                for bz in T.thread_binding(workgroups, thread="blockIdx.z"):
                    locate_segment(
                        workgroup=bz,
                        sequences=args.sequences,
                        work_of=functools.partial(_chunks, args, CHUNK, space.queries),
                        passes_of=functools.partial(_passes, args, row_blocks * BLOCK, max_queries),
                        slots=space.slots,
                        min_share=tiles.min_chunks,
                        max_segments=max_segments,
                        then=functools.partial(run, bx, by, bz),
                    )

    return decode_attention


def _chunks(args: Operands, chunk: int, workspace_queries: Expr, seq: Expr) -> Expr:
    """A sequence's work. It is 0 if the workspace cannot hold its queries, and else at least 1."""
    queries, past = args.queries(seq), args.past(seq)
    key_end = args.key_end(past + queries - 1, args.length(seq))
    count = T.ceildiv(key_end, chunk) - args.key_begin(past) // chunk
    fits = T.cast(queries <= workspace_queries, "int32")
    return T.max(count * T.cast(queries > 0, "int32"), 1) * fits


def _passes(args: Operands, rows: Expr, max_queries: Expr, seq: Expr) -> Expr:
    """How many times over a sequence fills the `rows` that were launched for it."""
    queries = T.max(args.queries(seq), 0)
    return T.ceildiv(queries * args.config.group, rows) * T.cast(queries <= max_queries, "int32")
