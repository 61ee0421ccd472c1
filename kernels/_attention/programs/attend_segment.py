"""What one workgroup of decode does: attend from a tile of rows to one segment of the keys.

The rows are few, so the waves share out each step's keys. A *key split* is the wave, or set of
waves, that takes one share. Each runs its own softmax, and they are joined at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.programs.operands import Expr, Operands
from memhammer.kernels._attention.programs.softmax import softmax_step, start_softmax
from memhammer.schedules.tiles.decode import DecodeTiles
from memhammer.schedules.tiles.prefill import padded


@dataclass(frozen=True)
class Segment:
    """One workgroup's work. Its methods take its `h`th kv head, and a row `r` of the sequence."""

    args: Operands
    seq: Expr
    first_kv_head: Expr
    first_token: Expr  # the sequence's, in the batch
    queries: Expr  # the sequence's
    past: Expr  # the position of the sequence's first query
    first_key: Expr  # where the first step starts; keys below `key_begin` must not be read
    key_begin: Expr
    key_end: Expr
    is_first: Expr  # of its sequence's segments
    is_only: Expr
    slot: Expr  # for its result in the workspace

    def head(self, h: Expr, r: Expr) -> Expr:
        group = self.args.config.group
        return (self.first_kv_head + h) * group + r % group

    def token(self, r: Expr) -> Expr:
        return r // self.args.config.group

    def index(self, h: Expr, r: Expr, *d: Expr) -> tuple[Expr, ...]:
        """Into Q and O, or without `d` into LSE."""
        return self.args.index(self.seq, self.first_token, self.token(r), self.head(h, r), *d)

    def partial_index(self, h: Expr, r: Expr, d: Expr) -> tuple[Expr, ...]:
        return self.token(r), self.head(h, r), self.slot, d

    def key(self, h: Expr, key: Expr, d: Expr) -> Expr:
        return self._or_zero(self.args.key, h, key, d, size=self.args.config.size)

    def value(self, h: Expr, key: Expr, d: Expr) -> Expr:
        return self._or_zero(self.args.value, h, key, d, size=self.args.config.value_size)

    def _or_zero(self, read: Callable[..., Expr], h: Expr, key: Expr, d: Expr, size: int) -> Expr:
        inside = T.And(T.And(self.key_begin <= key, key < self.key_end), d < size)
        element = read(self.seq, key, self.first_kv_head + h, d)
        return T.if_then_else(inside, element, T.cast(0, self.args.dtype))

    def score(self, product: Expr, h: Expr, r: Expr, key: Expr) -> Expr:
        return self.args.score(
            product,
            seq=self.seq,
            head=self.head(h, r),
            token=self.token(r),
            key=key,
            past=self.past,
            key_end=self.key_end,
        )


def segment_attention(args: Operands, partials: Any, tiles: DecodeTiles, matrix: bool) -> Any:
    """The macro `attend(segment, first_row)`, by matrix instructions or else by dot products."""
    config, dtype, zero = args.config, args.dtype, T.cast(0, args.dtype)
    GROUP, HEADS, ROWS, KEYS = config.group, tiles.heads, tiles.rows, tiles.keys
    WAVES, SPLITS, BLOCK = tiles.waves, tiles.key_splits, tiles.block
    SIZE, COLUMNS = padded(config.size), padded(-(-config.value_size // tiles.slices))
    STEP, VALUES = SPLITS * KEYS, COLUMNS * tiles.slices
    RESULT = -(-VALUES // 64) * 64  # a finished row leaves no lane idle
    operand, accumulator = ("wmma.matrix_a", "wmma.accumulator") if matrix else ("local", "local")
    q_scope, Q_ROWS = ("shared", BLOCK) if tiles.shared_queries else (operand, ROWS)
    kv_scope, KV_ROWS = ("shared", STEP) if tiles.shared_keys else (operand, KEYS)

    def over_splits(combine: Any, term: Callable[[int], Expr]) -> Expr:
        return functools.reduce(combine, map(term, range(SPLITS)))

    @T.inline
    def walk_keys(segment, first_row, wave, split_max, split_sum, split_acc):
        Qt = T.alloc_buffer((HEADS, Q_ROWS, SIZE), dtype, scope=q_scope)
        Kt = T.alloc_buffer((HEADS, KV_ROWS, SIZE), dtype, scope=kv_scope)
        Vt = T.alloc_buffer((HEADS, KV_ROWS, VALUES), dtype, scope=kv_scope)
        P = T.alloc_buffer((HEADS, ROWS, KEYS), dtype, scope=operand)
        S = T.alloc_buffer((HEADS, ROWS, KEYS), "float32", scope=accumulator)
        acc = T.alloc_buffer((HEADS, ROWS, COLUMNS), "float32", scope=accumulator)
        row_max = T.alloc_buffer((HEADS, ROWS), "float32", scope="local")
        row_sum = T.alloc_buffer((HEADS, ROWS), "float32", scope="local")
        split = wave % SPLITS
        wave_row = wave // SPLITS % tiles.bands * ROWS
        first_column = wave // (SPLITS * tiles.bands) * COLUMNS
        # A shared tile holds every wave's part, and a register tile only this wave's.
        q_row = T.meta_var(wave_row if tiles.shared_queries else 0)
        kv_row = T.meta_var(split * KEYS if tiles.shared_keys else 0)

        with T.sblock("load_q"):
            T.sblock_attr({"auto_copy": 1})
            for h, i, d in T.grid(HEADS, Q_ROWS, SIZE):
                r = T.meta_var(first_row + i + (0 if tiles.shared_queries else wave_row))
                inside = T.meta_var(r < segment.queries * GROUP and d < config.size)
                Qt[h, i, d] = T.if_then_else(inside, args.Q[segment.index(h, r, d)], zero)
        start_softmax(args, row_max=row_max, row_sum=row_sum, acc=acc)

        steps = T.meta_var(T.ceildiv(segment.key_end - segment.first_key, STEP))
        for n in T.serial(steps, annotations={"num_stages": tiles.stages}):
            wave_key = segment.first_key + n * STEP + split * KEYS
            tile_key = T.meta_var(segment.first_key + n * STEP if tiles.shared_keys else wave_key)
            with T.sblock("load_kv"):
                T.sblock_attr({"auto_copy": 1})
                for j, h, d in T.grid(KV_ROWS, HEADS, SIZE):
                    Kt[h, j, d] = segment.key(h, tile_key + j, d)
                for j, h, d in T.grid(KV_ROWS, HEADS, VALUES):
                    Vt[h, j, d] = segment.value(h, tile_key + j, d)

            for h, i, j in T.grid(HEADS, ROWS, KEYS):
                S[h, i, j] = T.float32(0)
            for h, i, j, d in T.grid(HEADS, ROWS, KEYS, SIZE):
                S[h, i, j] += T.float32(Qt[h, q_row + i, d]) * T.float32(Kt[h, kv_row + j, d])
            for h, i, j in T.grid(HEADS, ROWS, KEYS):
                S[h, i, j] = segment.score(S[h, i, j], h, first_row + wave_row + i, wave_key + j)
            softmax_step(args, S, P, row_max, row_sum, acc)
            for h, i, d, j in T.grid(HEADS, ROWS, COLUMNS, KEYS):
                value = T.meta_var(Vt[h, kv_row + j, first_column + d])
                acc[h, i, d] += T.float32(P[h, i, j]) * T.float32(value)

        for h, i in T.grid(HEADS, ROWS):
            if first_column == 0:
                split_max[split, h, wave_row + i] = row_max[h, i]
                split_sum[split, h, wave_row + i] = row_sum[h, i]
        for h, i, d in T.grid(HEADS, ROWS, COLUMNS):
            split_acc[split, h, wave_row + i, first_column + d] = acc[h, i, d]

    @T.inline
    def join_splits(segment, first_row, h, i, split_max, split_sum, split_acc):
        result = T.alloc_buffer((RESULT,), "float32", scope="local")
        r = T.meta_var(first_row + i)
        row_max = over_splits(T.max, lambda s: split_max[s, h, i])
        rescale = T.meta_var(lambda s: args.rescale(split_max[s, h, i], row_max))
        row_sum = over_splits(add, lambda s: split_sum[s, h, i] * rescale(s))
        acc = T.meta_var(lambda d: over_splits(add, lambda s: split_acc[s, h, i, d] * rescale(s)))
        head = T.meta_var(segment.head(h, r))
        factor = args.normalizer(row_max, row_sum, head, with_sink=segment.is_first)
        max_logit, exp_sum = args.sum_exp(row_max, row_sum, head, with_sink=segment.is_first)
        for d in range(RESULT):
            result[d] = acc(d % VALUES) * factor
        if segment.is_only:
            for d in range(config.value_size):
                args.O[segment.index(h, r, d)] = T.cast(result[d], dtype)
            if config.lse:
                args.LSE[segment.index(h, r)] = max_logit + T.log(exp_sum)
        else:
            for d in range(config.value_size):
                partials[segment.partial_index(h, r, d)] = result[d]
            partials[segment.partial_index(h, r, config.value_size)] = max_logit
            partials[segment.partial_index(h, r, config.value_size + 1)] = exp_sum

    @T.inline
    def attend(segment, first_row):
        split_max = T.alloc_buffer((SPLITS, HEADS, BLOCK), "float32", scope="shared")
        split_sum = T.alloc_buffer((SPLITS, HEADS, BLOCK), "float32", scope="shared")
        split_acc = T.alloc_buffer((SPLITS, HEADS, BLOCK, VALUES), "float32", scope="shared")
        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            walk_keys(segment, first_row, wave, split_max, split_sum, split_acc)
        # The rows that are not padding are dealt out to the waves.
        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            rows = T.meta_var(T.min(segment.queries * GROUP - first_row, BLOCK) * HEADS)
            for n in range(T.ceildiv(rows - wave, WAVES)):
                i, h = (n * WAVES + wave) // HEADS, (n * WAVES + wave) % HEADS
                join_splits(segment, first_row, h, i, split_max, split_sum, split_acc)

    return attend
