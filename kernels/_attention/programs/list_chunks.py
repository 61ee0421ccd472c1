"""From a mask's summary, list the chunks of keys that each tile of rows must visit.

`lists[set of heads, tile]` holds a count, and then 2 * chunk for each chunk that the tile sees,
plus 1 if it needs the mask there.
"""

from __future__ import annotations

import functools
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.lengths import (
    AnyLengths,
    find_sequence,
    first_tile,
    scalar,
)
from memhammer.kernels._attention.programs.summarize_mask import declare_summary
from memhammer.kernels._attention.scores.masks import MASKED, SEEN
from memhammer.kernels._attention.scores.modifiers import BLOCK

_WAVES, _CHUNKS = 8, 32  # each wave takes as many chunks as a word has bits
_EACH_WAVE = tuple(range(_WAVES))
_ROWS, _COLUMNS = 8, 2  # blocks of the summary that are read at once for each chunk


def list_chunks(is_ragged: bool) -> Any:
    @T.inline
    def gather_flags(summary, sequence, heads, rows, chunk, first_chunk, flags):
        # `heads` and `rows` are the first and the last of the summary that the tile covers.
        for c in range(_CHUNKS):
            flags[c] = 0
        for h in range(heads[1] - heads[0] + 1):
            for m in range((rows[1] - rows[0]) // _ROWS + 1):
                for n in range(T.ceildiv(T.ceildiv(chunk + chunk % BLOCK * 2, BLOCK), _COLUMNS)):
                    for c, i, j in T.grid(_CHUNKS, _ROWS, _COLUMNS):
                        key = T.meta_var((first_chunk + c) * chunk)
                        column = T.meta_var(
                            T.min(key // BLOCK + n * _COLUMNS + j, (key + chunk - 1) // BLOCK)
                        )
                        row = T.meta_var(T.min(rows[0] + m * _ROWS + i, rows[1]))
                        index = T.meta_var((heads[0] + h, row, T.min(column, rows[2])))
                        flags[c] = flags[c] | summary[(sequence, *index, 0)]

    @T.inline
    def list_tile(batch, summary, lists, sizes, head_set, number, first_tile_of, seq):
        block, chunk, set_heads = T.meta_var(sizes)
        words = T.alloc_buffer((_WAVES, 2), "uint32", scope="shared")
        first_row = (number - first_tile_of(seq)) * block
        queries, past, length = batch.queries(seq), batch.past(seq), batch.length(seq)
        top = first_row // batch.group
        bottom = T.min((first_row + block - 1) // batch.group, queries - 1)
        first_chunk = batch.key_begin(past + top) // chunk
        chunks = T.ceildiv(batch.key_end(past + bottom, length), chunk) - first_chunk
        origin = first_tile(seq, batch.first_token(seq), BLOCK) if is_ragged else 0
        last = T.meta_var([size - 1 for size in summary.shape])
        heads = T.meta_var([T.min(head_set * set_heads + h, last[1]) for h in (0, set_heads - 1)])
        rows = T.meta_var([T.min(origin + token // BLOCK, last[2]) for token in (top, bottom)])
        last_column = T.min((length - 1) // BLOCK, last[3])
        if first_row >= 0 and top <= bottom:
            count = 0
            for n in range(T.ceildiv(chunks, _WAVES * _CHUNKS)):
                for wave in T.thread_binding(_WAVES, thread="threadIdx.y"):
                    flags = T.alloc_buffer((_CHUNKS,), "int32", scope="local")
                    start = (n * _WAVES + wave) * _CHUNKS
                    seen = T.uint32(0)
                    masked = T.uint32(0)
                    if start < chunks:
                        gather_flags(
                            summary,
                            T.min(seq, last[0]),
                            heads,
                            (*rows, last_column),
                            chunk,
                            first_chunk + start,
                            flags,
                        )
                        for c in range(_CHUNKS):
                            bit = T.meta_var(T.uint32(1) << T.cast(c, "uint32"))
                            is_seen = T.meta_var(start + c < chunks and flags[c] & SEEN != 0)
                            seen = seen | T.Select(is_seen, bit, T.uint32(0))
                            masked = masked | T.Select(flags[c] & MASKED != 0, bit, T.uint32(0))
                    words[wave, 0] = seen
                    words[wave, 1] = masked
                listed = T.meta_var(lambda w: T.cast(T.popcount(words[w, 0]), "int32"))
                for wave in T.thread_binding(_WAVES, thread="threadIdx.y"):
                    before = count + sum([T.Select(w < wave, listed(w), 0) for w in _EACH_WAVE])
                    with T.sblock("append"):
                        T.sblock_attr({"auto_copy": 1})
                        for c in range(_CHUNKS):
                            bit = T.meta_var(T.uint32(1) << T.cast(c, "uint32"))
                            rank = T.meta_var(
                                T.cast(T.popcount(words[wave, 0] & (bit - T.uint32(1))), "int32")
                            )
                            own = T.meta_var(first_chunk + (n * _WAVES + wave) * _CHUNKS + c)
                            if words[wave, 0] & bit != 0:
                                lists[head_set, number, 1 + before + rank] = 2 * own + T.cast(
                                    words[wave, 1] & bit != 0, "int32"
                                )
                count += sum([listed(w) for w in _EACH_WAVE])
            lists[head_set, number, 0] = count

    @T.prim_func(s_tir=True)
    def list_chunks():
        T.func_attr({"early_launch": True})
        batch, summary = T.meta_var((AnyLengths(is_ragged), declare_summary()))
        block, chunk, set_heads = T.meta_var(tuple(map(scalar, ("block", "chunk", "set_heads"))))
        shape = T.meta_var([tirx.Var(f"lists_size{axis}", "int32") for axis in (0, 1, 2)])
        lists = T.meta_var(T.arg("lists", T.Buffer(shape, "int32")))
        T.assume(block > 0 and chunk > 0 and set_heads > 0)
        for number in T.thread_binding(shape[1], thread="blockIdx.x"):
            for head_set in T.thread_binding(shape[0], thread="blockIdx.y"):
                tiles = T.meta_var(T.max(T.ceildiv(batch.queries(0) * batch.group, block), 1))
                first_tile_of = T.meta_var(
                    lambda seq: (
                        first_tile(seq, batch.first_token(seq) * batch.group, block)
                        if is_ragged
                        else seq * tiles
                    )
                )
                run = T.meta_var(
                    functools.partial(
                        list_tile,
                        batch,
                        summary,
                        lists,
                        (block, chunk, set_heads),
                        head_set,
                        number,
                        first_tile_of,
                    )
                )
                if is_ragged:
                    find_sequence(batch.sequences, number, first_tile_of, run)
                else:
                    run(number // tiles)

    return list_chunks
