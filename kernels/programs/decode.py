"""Attention for a few queries and many keys: each workgroup streams one segment of a sequence."""

from __future__ import annotations

import functools
from operator import add
from typing import Any, NamedTuple

from tvm.script import tirx as T

from memhammer.kernels.call import Config
from memhammer.kernels.programs.operands import Expr, Operands
from memhammer.kernels.programs.segments import find, workspace
from memhammer.schedules.decode import RECORD, DecodeTiles
from memhammer.schedules.tiles import padded


class Segment(NamedTuple):
    """Row `r` of its `h`th kv head is a token and a head of that group."""

    p: Operands
    seq: Expr
    kv: Expr  # the first of its kv heads
    start: Expr
    queries: Expr
    past: Expr
    origin: Expr  # the first key of its first step; those below `begin` must not be read
    begin: Expr
    end: Expr
    leads: Expr  # whether it is its sequence's first
    alone: Expr  # and only
    slot: Expr

    def head(self, h: Expr, r: Expr) -> Expr:
        return (self.kv + h) * self.p.config.group + r % self.p.config.group

    def row(self, h: Expr, r: Expr, *d: Expr) -> tuple[Expr, ...]:
        return self.p.row(self.seq, self.start, r // self.p.config.group, self.head(h, r), *d)

    def part(self, h: Expr, r: Expr, d: Expr) -> tuple[Expr, ...]:
        return r // self.p.config.group, self.head(h, r), self.slot, d

    def cached(self, read: Any, key: Expr, h: Expr, d: Expr, size: int) -> Expr:
        there = T.And(T.And(self.begin <= key, key < self.end), d < size)
        return T.if_then_else(there, read(self.seq, key, self.kv + h, d), T.cast(0, self.p.dtype))


def _tile(scope: str, dtype: str, *shape: int) -> Any:
    return T.alloc_buffer(shape, dtype, scope=scope)


def _over(count: int, combine: Any, term: Any) -> Expr:
    return functools.reduce(combine, map(term, range(count)))


def _attend(p: Operands, partials: Any, tiles: DecodeTiles, matrix: bool) -> Any:
    """The macro that attends from one tile of rows to one segment."""
    config, dtype, zero = p.config, p.dtype, T.cast(0, p.dtype)
    GROUP, HEADS, WAYS, ROWS, KEYS = config.group, tiles.heads, tiles.ways, tiles.rows, tiles.keys
    SIZE, COLUMNS = padded(config.size), padded(-(-config.value_size // tiles.slices))
    BLOCK, STEP, VALUES = tiles.block, WAYS * KEYS, COLUMNS * tiles.slices
    WAVES, ROW = tiles.waves, -(-VALUES // 64) * 64  # a finished row leaves no lane idle
    operand, result = ("wmma.matrix_a", "wmma.accumulator") if matrix else ("local", "local")
    q_scope, Q_ROWS = ("shared", BLOCK) if tiles.shared_queries else (operand, ROWS)
    kv_scope, KV_ROWS = ("shared", STEP) if tiles.shared_keys else (operand, KEYS)

    @T.inline
    def stream(s, first, wave, tops, totals, sums):
        Qt = _tile(q_scope, dtype, HEADS, Q_ROWS, SIZE)
        Kt = _tile(kv_scope, dtype, HEADS, KV_ROWS, SIZE)
        Vt = _tile(kv_scope, dtype, HEADS, KV_ROWS, VALUES)
        P = _tile(operand, dtype, HEADS, ROWS, KEYS)
        S = _tile(result, "float32", HEADS, ROWS, KEYS)
        acc = _tile(result, "float32", HEADS, ROWS, COLUMNS)
        top = _tile("local", "float32", HEADS, ROWS)
        decay = _tile("local", "float32", HEADS, ROWS)
        total = _tile("local", "float32", HEADS, ROWS)
        way = wave % WAYS
        band = wave // WAYS % tiles.bands * ROWS
        left = wave // (WAYS * tiles.bands) * COLUMNS
        q_at = T.meta_var(band if tiles.shared_queries else 0)  # this wave's part of each tile
        kv_at = T.meta_var(way * KEYS if tiles.shared_keys else 0)

        with T.sblock("load_q"):
            T.sblock_attr({"auto_copy": 1})
            for h, i, d in T.grid(HEADS, Q_ROWS, SIZE):
                r = T.meta_var(first + i + (0 if tiles.shared_queries else band))
                there = T.meta_var(r < s.queries * GROUP and d < config.size)
                Qt[h, i, d] = T.if_then_else(there, p.Q[s.row(h, r, d)], zero)
        for h, i in T.grid(HEADS, ROWS):
            top[h, i] = p.lowest
            total[h, i] = T.float32(0)
        for h, i, d in T.grid(HEADS, ROWS, COLUMNS):
            acc[h, i, d] = T.float32(0)

        steps = T.meta_var(T.ceildiv(s.end - s.origin, STEP))
        for n in T.serial(steps, annotations={"num_stages": tiles.stages}):
            mine = s.origin + n * STEP + way * KEYS
            loaded = T.meta_var(s.origin + n * STEP if tiles.shared_keys else mine)
            with T.sblock("load_kv"):
                T.sblock_attr({"auto_copy": 1})
                for j, h, d in T.grid(KV_ROWS, HEADS, SIZE):
                    Kt[h, j, d] = s.cached(p.key, loaded + j, h, d, config.size)
                for j, h, d in T.grid(KV_ROWS, HEADS, VALUES):
                    Vt[h, j, d] = s.cached(p.value, loaded + j, h, d, config.value_size)
            for h, i, j in T.grid(HEADS, ROWS, KEYS):
                S[h, i, j] = T.float32(0)
            for h, i, j, d in T.grid(HEADS, ROWS, KEYS, SIZE):
                S[h, i, j] += T.float32(Qt[h, q_at + i, d]) * T.float32(Kt[h, kv_at + j, d])
            for h, i, j in T.grid(HEADS, ROWS, KEYS):
                r = T.meta_var(first + band + i)
                where = T.meta_var((s.seq, s.head(h, r), r // GROUP, mine + j, s.past, s.end))
                S[h, i, j] = p.score(S[h, i, j], *where)

            for h, i in T.grid(HEADS, ROWS):
                decay[h, i] = top[h, i]
            for h, i, j in T.grid(HEADS, ROWS, KEYS):
                top[h, i] = T.max(top[h, i], S[h, i, j])
            for h, i in T.grid(HEADS, ROWS):
                decay[h, i] = p.decay(decay[h, i], top[h, i])
                total[h, i] *= decay[h, i]
            for h, i, j in T.grid(HEADS, ROWS, KEYS):
                S[h, i, j] = p.weight(S[h, i, j], top[h, i])
                total[h, i] += S[h, i, j]
                P[h, i, j] = T.cast(S[h, i, j], dtype)
            for h, i, d in T.grid(HEADS, ROWS, COLUMNS):
                acc[h, i, d] *= decay[h, i]
            for h, i, d, j in T.grid(HEADS, ROWS, COLUMNS, KEYS):
                acc[h, i, d] += T.float32(P[h, i, j]) * T.float32(Vt[h, kv_at + j, left + d])

        for h, i in T.grid(HEADS, ROWS):
            if left == 0:
                tops[way, h, band + i] = top[h, i]
                totals[way, h, band + i] = total[h, i]
        for h, i, d in T.grid(HEADS, ROWS, COLUMNS):
            sums[way, h, band + i, left + d] = acc[h, i, d]

    @T.inline
    def finish(s, r, h, i, tops, totals, sums):
        result = _tile("local", "float32", ROW)
        top = _over(WAYS, T.max, lambda way: tops[way, h, i])
        weight = T.meta_var(lambda way: p.decay(tops[way, h, i], top))
        total = _over(WAYS, add, lambda way: totals[way, h, i] * weight(way))
        factor = p.normalizer(top, total, s.head(h, r), s.leads)
        most, share = p.sum_exp(top, total, s.head(h, r), s.leads)
        whole = T.meta_var(lambda d: _over(WAYS, add, lambda way: sums[way, h, i, d] * weight(way)))
        for d in range(ROW):
            result[d] = whole(d % VALUES) * factor
        if s.alone:
            for d in range(config.value_size):
                p.O[s.row(h, r, d)] = T.cast(result[d], dtype)
            if config.lse:
                p.LSE[s.row(h, r)] = most + T.log(share)
        else:
            for d in range(config.value_size):
                partials[s.part(h, r, d)] = result[d]
            partials[s.part(h, r, config.value_size)] = most
            partials[s.part(h, r, config.value_size + 1)] = share

    @T.inline
    def attend(s, first):
        tops = _tile("shared", "float32", WAYS, HEADS, BLOCK)
        totals = _tile("shared", "float32", WAYS, HEADS, BLOCK)
        sums = _tile("shared", "float32", WAYS, HEADS, BLOCK, VALUES)
        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            stream(s, first, wave, tops, totals, sums)
        # The waves take turns at the rows that are not padding, and join what each way found.
        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            count = T.meta_var(T.min(s.queries * GROUP - first, BLOCK) * HEADS)
            for turn in range(T.ceildiv(count - wave, WAVES)):
                i, h = (turn * WAVES + wave) // HEADS, (turn * WAVES + wave) % HEADS
                finish(s, first + i, h, i, tops, totals, sums)

    return attend


def decode(config: Config, tiles: DecodeTiles) -> Any:
    """Sequences with more than `most_queries` are left to another kernel. See also `Split`."""
    GROUP, STRIDE, BLOCK = config.group, tiles.stride, tiles.block

    @T.prim_func(s_tir=True)
    def decode_attention(most_queries: T.int32, workgroups: T.int32, most: T.int32):
        T.func_attr({"early_launch": True})
        p = T.meta_var(Operands(config))
        partials, records, slots, depth = T.meta_var(
            workspace(p.heads, p.sequences, config.value_size)
        )
        by_matrix = T.meta_var(_attend(p, partials, tiles, matrix=True))
        by_dots = T.meta_var(_attend(p, partials, tiles.for_dots(GROUP), matrix=False))
        blocks = T.meta_var(T.ceildiv(depth * GROUP, BLOCK))
        strides = T.meta_var(functools.partial(_strides, p, STRIDE, depth))
        turns = T.meta_var(functools.partial(_turns, p, blocks * BLOCK, most_queries))

        @T.inline
        def run(bx, by, bz, seq, count, first, slot):
            start = p.start(seq)
            queries = p.queries(seq)
            past = p.past(seq)
            begin = p.begin(past)
            end = p.end(past + queries - 1, p.length(seq))
            length = T.max(T.ceildiv(end, STRIDE) - begin // STRIDE, 0)
            segments = count
            index = T.max(bz - first, 0)
            if bx == 0 and by == 0 and index == 0:
                for i in range(RECORD):
                    records[seq, i] = _pick(i, slot, segments, start, queries)
            # Workgroups past the last segment take further rows, if there are any.
            part = T.min(index, segments - 1)
            block = T.max((index - part) * blocks + by, 0)
            row = block * BLOCK
            if row < queries * GROUP and queries <= most_queries:
                cut = T.meta_var(lambda i: i * (length // segments) + T.min(i, length % segments))
                origin = (begin // STRIDE + T.max(cut(part), 0)) * STRIDE
                limit = T.min((begin // STRIDE + cut(part + 1)) * STRIDE, end)
                rows = T.meta_var((seq, bx * tiles.heads, start, queries, past))
                keys = T.meta_var((origin, begin, limit))
                s = T.meta_var(
                    Segment._make((p, *rows, *keys, part == 0, segments == 1, slot + part))
                )
                if tiles.dot_keys == 0:
                    by_matrix(s, row)
                elif queries == 1:
                    by_dots(s, 0)
                else:
                    by_matrix(s, row)

        for bx in T.thread_binding(p.kv_heads // tiles.heads, thread="blockIdx.x"):
            for by in T.thread_binding(blocks, thread="blockIdx.y"):
                for bz in T.thread_binding(workgroups, thread="blockIdx.z"):
                    found = T.meta_var(functools.partial(run, bx, by, bz))
                    find(found, bz, strides, turns, p.sequences, slots, tiles.fewest_strides, most)

    return decode_attention


def _strides(p: Operands, stride: int, depth: Expr, seq: Expr) -> Expr:
    """A sequence's work. It is 0 if the workspace cannot hold its queries, and else at least 1."""
    queries, past = p.queries(seq), p.past(seq)
    end = p.end(past + queries - 1, p.length(seq))
    count = T.ceildiv(end, stride) - p.begin(past) // stride
    return T.max(count * T.cast(queries > 0, "int32"), 1) * T.cast(queries <= depth, "int32")


def _turns(p: Operands, rows: Expr, most_queries: Expr, seq: Expr) -> Expr:
    """How many times over a sequence fills the `rows` that were launched for it."""
    queries = T.max(p.queries(seq), 0)
    return T.ceildiv(queries * p.config.group, rows) * T.cast(queries <= most_queries, "int32")


def _pick(index: Expr, *values: Expr) -> Expr:
    *others, last = values
    return T.if_then_else(index == len(others), last, _pick(index, *others)) if others else last
