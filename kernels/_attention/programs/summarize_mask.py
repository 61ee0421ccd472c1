"""Evaluate a mask once, and note for each block what it does there. See `scores/masks.py`."""

from __future__ import annotations

import functools
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.lengths import (
    AnyLengths,
    Expr,
    find_sequence,
    first_tile,
)
from memhammer.kernels._attention.programs.terms import Terms
from memhammer.kernels._attention.scores.masks import MASKED, SEEN, Mask
from memhammer.kernels._attention.scores.modifiers import BLOCK

_ROWS = 8  # of a block, that are taken at once
_MOST_KEY_WORKGROUPS = 32  # so that a wide block table launches few idle ones


class _Pairs(Terms):
    def __init__(self, mask: Mask) -> None:
        super().__init__()
        self._mask = mask
        self._declare_tables(mask.tables)

    def is_seen(self, **where: Expr) -> Expr:
        return self._evaluate(self._mask.seen, self._inputs | where)

    def flags(self, **where: Expr) -> Expr:
        if self._mask.seen == self._mask.unchanged:
            return T.Select(self.is_seen(**where), SEEN, MASKED)
        is_unchanged = self._evaluate(self._mask.unchanged, self._inputs | where)
        return T.Select(self.is_seen(**where), SEEN, 0) | T.Select(is_unchanged, 0, MASKED)


def declare_summary() -> Any:
    shape = [tirx.Var(f"summary_size{axis}", "int32") for axis in range(5)]
    return T.arg("mask_summary", T.Buffer(shape, "int32", align=4))


def summarize(mask: Mask, is_ragged: bool) -> Any:
    BLOCKS = 4 if mask.has_bits else 8  # of keys, at once

    @T.inline
    def note_flags(pairs, where, rows, flags):
        columns = T.alloc_buffer((BLOCKS, BLOCK), "int32", scope="local")
        for b, j in T.grid(BLOCKS, BLOCK):
            columns[b, j] = 0
        for n in range(T.ceildiv(rows, _ROWS)):
            for b, j, i in T.grid(BLOCKS, BLOCK, _ROWS):
                columns[b, j] = columns[b, j] | pairs.flags(**where(n * _ROWS + i, b, j))
        for b, j in T.grid(BLOCKS, BLOCK):
            flags[b] = flags[b] | columns[b, j]

    @T.inline
    def note_bits(pairs, where, flags, store):
        bits = T.alloc_buffer((_ROWS, BLOCKS, BLOCK), "int32", scope="local")
        words = T.alloc_buffer((_ROWS, BLOCKS), "int32", scope="local")
        for n in range(BLOCK // _ROWS):
            for i, b, j in T.grid(_ROWS, BLOCKS, BLOCK):
                is_seen = T.meta_var(pairs.is_seen(**where(n * _ROWS + i, b, j)))
                bits[i, b, j] = T.cast(T.cast(is_seen, "uint32") << T.cast(j, "uint32"), "int32")
            for i, b in T.grid(_ROWS, BLOCKS):
                words[i, b] = 0
            for i, b, j in T.grid(_ROWS, BLOCKS, BLOCK):
                words[i, b] = words[i, b] | bits[i, b, j]
            for i, b in T.grid(_ROWS, BLOCKS):
                store(b, 1 + n * _ROWS + i, words[i, b])
            for b, i in T.grid(BLOCKS, _ROWS):
                any_seen = T.meta_var(T.Select(words[i, b] != 0, SEEN, 0))
                flags[b] = flags[b] | (any_seen | T.Select(words[i, b] != -1, MASKED, 0))

    @T.inline
    def summarize_row(batch, pairs, summary, index, first_token_of, workgroup, workgroups, seq):
        # One block of queries against all keys. Pairs past an edge repeat the last that exists.
        first_token = first_token_of(seq)
        rows = T.min(batch.queries(seq) - first_token, BLOCK)
        position, length = batch.past(seq) + first_token, batch.length(seq)
        key_begin, key_end = batch.key_begin(position), batch.key_end(position + rows - 1, length)
        key_blocks = T.min(T.ceildiv(length, BLOCK), summary.shape[3])
        if first_token >= 0 and rows > 0:
            for _wave in T.thread_binding(1, thread="threadIdx.y"):
                for n in range(T.ceildiv(T.ceildiv(key_blocks, BLOCKS) - workgroup, workgroups)):
                    flags = T.alloc_buffer((BLOCKS,), "int32", scope="local")
                    first_block = (workgroup + n * workgroups) * BLOCKS
                    where = T.meta_var(
                        lambda i, b, j: {
                            "sequence": seq,
                            "head": index[1],
                            "query": position + T.min(i, rows - 1),
                            "key": T.min((first_block + b) * BLOCK + j, length - 1),
                        }
                    )

                    @T.inline
                    def store(b, word, value):
                        if first_block + b < key_blocks:
                            summary[(*index, first_block + b, word)] = value

                    for b in range(BLOCKS):
                        flags[b] = 0
                    if first_block * BLOCK < key_end and key_begin < (first_block + BLOCKS) * BLOCK:
                        if mask.has_bits:
                            note_bits(pairs, where, flags, store)
                        else:
                            note_flags(pairs, where, rows, flags)
                    for b in range(BLOCKS):
                        store(b, 0, flags[b])

    @T.prim_func(s_tir=True)
    def summarize_mask():
        T.func_attr({"early_launch": True})
        batch, pairs = T.meta_var((AnyLengths(is_ragged), _Pairs(mask)))
        summary = T.meta_var(declare_summary())
        T.assume(summary.shape[4] == (1 + BLOCK if mask.has_bits else 1))
        sequences, heads, rows, columns = T.meta_var(tuple(summary.shape)[:4])
        width = T.meta_var(T.min(T.ceildiv(columns, BLOCKS), _MOST_KEY_WORKGROUPS))
        for bx in T.thread_binding(sequences * rows, thread="blockIdx.x"):
            for head in T.thread_binding(heads, thread="blockIdx.y"):
                for bz in T.thread_binding(width, thread="blockIdx.z"):
                    row = bx % rows
                    first_row = T.meta_var(
                        lambda seq: (
                            first_tile(seq, batch.first_token(seq), BLOCK) if is_ragged else 0
                        )
                    )
                    run = T.meta_var(
                        functools.partial(
                            summarize_row,
                            batch,
                            pairs,
                            summary,
                            (bx // rows, head, row),
                            lambda seq: (row - first_row(seq)) * BLOCK,
                            bz,
                            width,
                        )
                    )
                    if is_ragged:
                        find_sequence(batch.sequences, row, first_row, run)
                    else:
                        run(bx // rows)

    return summarize_mask
