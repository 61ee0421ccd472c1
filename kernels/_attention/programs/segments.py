"""One workgroup's work: a tile of one sequence's rows, and a run of the keys that they see.

A sequence has a row for each of its tokens and each query head that shares a kv head.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import MOST_KEYS
from memhammer.kernels._attention.programs.lengths import Expr, clamp, first_tile
from memhammer.kernels._attention.programs.locate import locate_segment
from memhammer.kernels._attention.programs.operands import Operands
from memhammer.kernels._attention.programs.workspace import Record, Work
from memhammer.schedules.tiles.segments import RECORD

GRID_ROWS = 65535  # the most that blockIdx.y may count


@dataclass(frozen=True)
class Segment:
    """One workgroup's work. Its methods take its `h`th kv head, and a row `r` of its tile."""

    work: Work
    seq: Expr
    first_kv_head: Expr
    first_token: Expr  # the sequence's, in the batch
    queries: Expr  # the sequence's
    past: Expr  # the position of the sequence's first query
    first_row: Expr  # among the sequence's rows
    key_begin: Expr  # no row sees a key outside these two
    key_end: Expr
    readable_end: Expr  # later rows see the keys up to here, so a tile need not stop at `key_end`
    open_keys: tuple[Expr, Expr]  # the first and the last key that no row's span excludes
    first_chunk: Expr  # among all chunks of keys, or under a summarized mask among those listed
    chunks: Expr
    list_index: tuple[Expr, ...]
    is_first: Expr  # of its tile's segments
    is_only: Expr
    first_partial: Expr  # the workspace's row for its first

    @property
    def args(self) -> Operands:
        return self.work.args

    def from_row(self, r: Expr) -> Segment:
        return replace(self, first_row=self.first_row + r, first_partial=self.first_partial + r)

    def of_one_tile(self) -> Segment:
        """The same, for a sequence that is known to have no other tile."""
        return replace(self, first_row=T.int32(0))

    @property
    def rows(self) -> Expr:
        """The sequence's from its first on, which may be more than the tile holds."""
        return self.queries * self.args.config.group - self.first_row

    def has_row(self, r: Expr) -> Expr:
        return self.first_row + r < self.queries * self.args.config.group

    def head(self, h: Expr, r: Expr) -> Expr:
        group = self.args.config.group
        return (self.first_kv_head + h) * group + (self.first_row + r) % group

    def token(self, r: Expr) -> Expr:
        return (self.first_row + r) // self.args.config.group

    def index(self, h: Expr, r: Expr, *d: Expr) -> tuple[Expr, ...]:
        """Into Q and O, or without `d` into LSE."""
        return self.args.index(self.seq, self.first_token, self.token(r), self.head(h, r), *d)

    def partial_index(self, h: Expr, r: Expr, d: Expr) -> tuple[Expr, ...]:
        return self.first_kv_head + h, self.first_partial + r, d

    # The walk over its keys, in steps of `keys`, which divides a chunk.

    def steps(self, keys: int) -> Expr:
        whole = self.chunks * (self.work.chunk // keys)
        if self.args.config.summarized:
            return whole
        return T.min(whole, T.ceildiv(self.key_end - self.first_chunk * self.work.chunk, keys))

    def first_key(self, step: Expr, keys: int) -> Expr:
        if not self.args.config.summarized:
            return self.first_chunk * self.work.chunk + step * keys
        within = step % (self.work.chunk // keys) * keys
        return (
            clamp(self._listed(step, keys) // 2, MOST_KEYS // self.work.chunk) * self.work.chunk
            + within
        )

    def needs_mask(self, step: Expr, keys: int) -> Expr:
        """False where every row sees all the step's keys, as far as `score(masked=False)` skips."""
        if self.args.config.summarized:
            return self._listed(step, keys) % 2 == 1
        if not self.args.config.spanned:
            return True
        first = self.first_key(step, keys)
        return T.Or(first < self.open_keys[0], first + keys - 1 > self.open_keys[1])

    def _listed(self, step: Expr, keys: int) -> Expr:
        position = self.first_chunk + step // (self.work.chunk // keys)
        return self.work.lists[(*self.list_index, 1 + position)]

    # Elements of the operands, in `dtype` or else the products' type, and zeros past their edges.

    def query(self, h: Expr, r: Expr, d: Expr, dtype: str = "") -> Expr:
        inside = T.And(self.has_row(r), d < self.args.config.size)
        element = T.cast(self.args.Q[self.index(h, r, d)], dtype or self.args.dtype)
        return T.if_then_else(inside, element, T.cast(0, dtype or self.args.dtype))

    def key(self, h: Expr, key: Expr, d: Expr, dtype: str = "") -> Expr:
        return self._or_zero(self.args.key, h, key, d, self.args.config.size, dtype)

    def value(self, h: Expr, key: Expr, d: Expr, dtype: str = "") -> Expr:
        return self._or_zero(self.args.value, h, key, d, self.args.config.value_size, dtype)

    def _or_zero(
        self, read: Callable[..., Expr], h: Expr, key: Expr, d: Expr, size: int, dtype: str
    ) -> Expr:
        inside = T.And(T.And(self.key_begin <= key, key < self.readable_end), d < size)
        element = read(self.seq, key, self.first_kv_head + h, d, dtype or self.args.dtype)
        return T.if_then_else(inside, element, T.cast(0, dtype or self.args.dtype))

    def score(self, product: Expr, h: Expr, r: Expr, key: Expr, masked: bool = True) -> Expr:
        return self.args.score(
            product,
            seq=self.seq,
            head=self.head(h, r),
            token=self.token(r),
            key=key,
            past=self.past,
            key_end=self.key_end,
            first_token=self.first_token,
            masked=masked,
        )


@T.inline
def apply_scores(segment, S, needs_mask, first_row, first_key):
    # Turn products into scores. S may have an axis for kv heads in front of its rows and keys.
    score = T.meta_var(
        lambda h, i, j, masked: segment.score(
            S[(*h, i, j)], sum(h), first_row + i, first_key + j, masked
        )
    )
    if needs_mask:
        for *h, i, j in T.grid(*S.shape):
            S[(*h, i, j)] = score(h, i, j, masked=True)
    else:
        for *h, i, j in T.grid(*S.shape):
            S[(*h, i, j)] = score(h, i, j, masked=False)


def _list_index(
    work: Work, seq: Expr, first_token: Expr, tile: Expr, head_set: Expr
) -> tuple[Expr, ...]:
    """Of the tile's list. Heads, and dense sequences, share lists if their masks are the same."""
    args = work.args
    if not args.config.summarized:
        return ()
    head_sets, tiles, _ = work.lists.ty.shape
    if args.is_ragged:
        number = first_tile(seq, first_token * args.config.group, work.block) + tile
    else:
        number = (seq * T.ceildiv(args.queries(seq) * args.config.group, work.block) + tile) % tiles
    return T.min(head_set, head_sets - 1), number


@T.inline
def _run_segment(work, index, reports, head_set, kv_heads, attend, place):
    args, budget = T.meta_var((work.args, work.budget))
    GROUP, BLOCK, CHUNK = T.meta_var((args.config.group, work.block, work.chunk))
    # Only a `cu_seqlens_q` that falls, and so means nothing, can exceed the slots.
    is_cut = place.cuts > 1 and place.first_slot + place.cuts <= budget.slots
    seq, tile = T.max(place.seq, 0), T.max(place.tile, 0)
    first_token, queries, past = args.first_token(seq), args.queries(seq), args.past(seq)
    first_row, part = tile * BLOCK, T.max(place.part, 0)
    top, bottom = first_row // GROUP, T.min((first_row + BLOCK - 1) // GROUP, queries - 1)
    bounds = T.meta_var(functools.partial(args.keys_seen, first_token, past, args.length(seq)))
    key_begin, key_end = bounds(top, bottom)
    readable_end = bounds(top, queries - 1)[1]
    open_begin, open_end = bounds(bottom, top)
    chunks = T.max(T.ceildiv(key_end, CHUNK) - key_begin // CHUNK, 0)
    first_partial = T.max(budget.first_slot_row + place.first_slot * budget.slot_rows, 0)
    parts = T.Select(is_cut, place.cuts, 1)
    if is_cut and chunks < place.longest:
        share = T.ceildiv(T.max(place.longest, 1), T.max(place.cuts, 1))
        parts = T.max(T.min(T.ceildiv(chunks, T.max(share, 1)), place.cuts), 1)
    if reports:
        record = T.meta_var(
            Record(
                parts=T.Select(part < parts, parts, 0),
                part=part,
                first_partial=first_partial,
                part_rows=budget.slot_rows,
                origin=first_token if args.is_ragged else seq,
                first_row=first_row,
                rows=T.min(queries * GROUP - first_row, BLOCK),
            )
        )
        for f in range(RECORD):
            work.records[budget.first_record + index, f] = record.field(f)
    if place.tile >= 0 and part < parts:
        list_index = T.meta_var(_list_index(work, seq, first_token, tile, head_set))
        start = 0
        count = work.lists[(*list_index, 0)] if args.config.summarized else chunks
        if parts > 1:  # the first segments take the remainder
            each = T.max(count, 0) // T.max(parts, 1)
            spare = count - each * parts
            start = part * each + T.min(part, spare)
            count = each + T.cast(part < spare, "int32")
        # Known ranges let the compiler compare keys without fear of overflow.
        first_chunk = clamp(
            start + (0 if args.config.summarized else key_begin // CHUNK), MOST_KEYS // CHUNK
        )
        own_chunks = clamp(count, MOST_KEYS // CHUNK + 1)
        is_only = parts == 1
        own_partial = first_partial + part * budget.slot_rows
        attend(
            Segment(
                work,
                seq=seq,
                first_kv_head=head_set * kv_heads,
                first_token=first_token,
                queries=queries,
                past=past,
                first_row=first_row,
                key_begin=key_begin,
                key_end=key_end,
                readable_end=readable_end,
                open_keys=(open_begin, open_end - 1),
                first_chunk=first_chunk,
                chunks=own_chunks,
                list_index=list_index,
                is_first=part == 0,
                is_only=is_only,
                first_partial=own_partial,
            )
        )


@T.inline
def for_each_segment(work, kv_heads, parts, attend, order=lambda x, y, *_: (x, y), hurries=False):
    # The grid. Calls `attend(segment, part)` in `parts` workgroups for each set of `kv_heads`.
    count, width = T.meta_var((work.budget.segments, work.args.kv_heads // kv_heads * parts))
    for bx in T.thread_binding(width, thread="blockIdx.x"):
        for by in T.thread_binding(T.min(count, GRID_ROWS), thread="blockIdx.y"):
            for bz in T.thread_binding(T.ceildiv(count, GRID_ROWS), thread="blockIdx.z"):
                if by + bz * GRID_ROWS >= count:
                    continue
                column, index = order(bx, by + bz * GRID_ROWS, width, count)
                reports = column == 0 and work.budget.slots > 0
                own = T.meta_var(lambda segment: attend(segment, column % parts))
                known = T.meta_var((work, index, reports, column // parts, kv_heads, own))
                locate_segment(work, index, hurries, functools.partial(_run_segment, *known))
