"""Paged attention over a ragged batch: flash attention, with the pages gathered on the way in.

A sequence has a row for each of its tokens and each query head that shares a kv head. A workgroup
takes BLOCK of those rows, and walks over the keys that they see, KEYS at a time.
"""

from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.operands import Expr, Operands
from memhammer.kernels._attention.programs.softmax import softmax_step, start_softmax
from memhammer.schedules.tiles.prefill import AttentionTiles, padded

GRID_ROWS = 65535  # the most that blockIdx.y may count


@dataclass(frozen=True)
class QueryTile:
    """One workgroup's work. Its methods take a row `r` of the tile."""

    args: Operands
    seq: Expr
    kv_head: Expr
    first_token: Expr  # the sequence's, in the batch
    queries: Expr  # the sequence's
    past: Expr  # the position of the sequence's first query
    first_row: Expr  # among the sequence's rows
    first_column: Expr  # of V and the output
    key_begin: Expr
    key_end: Expr

    def has_row(self, r: Expr) -> Expr:
        return self.first_row + r < self.queries * self.args.config.group

    def has_key(self, key: Expr) -> Expr:
        return T.And(self.key_begin <= key, key < self.key_end)

    def head(self, r: Expr) -> Expr:
        group = self.args.config.group
        return self.kv_head * group + (self.first_row + r) % group

    def token(self, r: Expr) -> Expr:
        return (self.first_row + r) // self.args.config.group

    def index(self, r: Expr, *d: Expr) -> tuple[Expr, ...]:
        """Into Q and O, or without `d` into LSE."""
        return self.args.index(self.seq, self.first_token, self.token(r), self.head(r), *d)

    def score(self, product: Expr, r: Expr, key: Expr) -> Expr:
        return self.args.score(
            product,
            seq=self.seq,
            head=self.head(r),
            token=self.token(r),
            key=key,
            past=self.past,
            key_end=self.key_end,
        )


def attention(config: Config, tiles: AttentionTiles) -> Any:
    """Sequences with at most `skip` queries are left to another kernel."""
    WAVES, ROWS, KEYS, BLOCK = tiles.waves, tiles.rows, tiles.keys, tiles.waves * tiles.rows
    GROUP, SIZE, PARTS = config.group, padded(config.size), tiles.value_parts
    COLUMNS = padded(-(-config.value_size // PARTS))
    dtype, zero = config.dtype, T.cast(0, config.dtype)

    @T.inline
    def attend(args, tile, wave):
        # One for the workgroup:
        Qs = T.alloc_buffer((BLOCK, SIZE), dtype, scope="shared")
        Ks = T.alloc_buffer((KEYS, SIZE), dtype, scope="shared")
        Vs = T.alloc_buffer((KEYS, COLUMNS), dtype, scope="shared")
        Os = T.alloc_buffer((BLOCK, COLUMNS), dtype, scope="shared")
        # One for each wave, in its registers:
        Qf = T.alloc_buffer((ROWS, SIZE), dtype, scope="wmma.matrix_a")
        P = T.alloc_buffer((ROWS, KEYS), dtype, scope="wmma.matrix_a")
        S = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
        acc = T.alloc_buffer((ROWS, COLUMNS), "float32", scope="wmma.accumulator")
        row_max = T.alloc_buffer((ROWS,), "float32", scope="local")
        row_sum = T.alloc_buffer((ROWS,), "float32", scope="local")
        wave_row = T.meta_var(wave * ROWS)

        with T.sblock("load_q"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(BLOCK if tiles.shared_queries else ROWS, SIZE):
                r = T.meta_var(i if tiles.shared_queries else wave_row + i)
                inside = T.meta_var(tile.has_row(r) and d < config.size)
                query = T.meta_var(T.if_then_else(inside, args.Q[tile.index(r, d)], zero))
                (Qs if tiles.shared_queries else Qf)[i, d] = query
        start_softmax(args, row_max=row_max, row_sum=row_sum, acc=acc)

        steps = T.meta_var(T.ceildiv(tile.key_end, KEYS) - tile.key_begin // KEYS)
        for n in T.serial(steps, annotations={"num_stages": tiles.stages}):
            first_key = T.meta_var((tile.key_begin // KEYS + n) * KEYS)
            with T.sblock("load_kv"):
                T.sblock_attr({"auto_copy": 1})
                for j, d in T.grid(KEYS, SIZE):
                    inside = T.meta_var(tile.has_key(first_key + j) and d < config.size)
                    key = T.meta_var(args.key(tile.seq, first_key + j, tile.kv_head, d))
                    Ks[j, d] = T.if_then_else(inside, key, zero)
                for j, d in T.grid(KEYS, COLUMNS):
                    column = T.meta_var(tile.first_column + d)
                    inside = T.meta_var(tile.has_key(first_key + j) and column < config.value_size)
                    value = T.meta_var(args.value(tile.seq, first_key + j, tile.kv_head, column))
                    Vs[j, d] = T.if_then_else(inside, value, zero)
            if tiles.shared_queries:
                for i, d in T.grid(ROWS, SIZE):
                    Qf[i, d] = Qs[wave_row + i, d]

            for i, j in T.grid(ROWS, KEYS):
                S[i, j] = T.float32(0)
            for i, j, d in T.grid(ROWS, KEYS, SIZE):
                S[i, j] += T.float32(Qf[i, d]) * T.float32(Ks[j, d])
            for i, j in T.grid(ROWS, KEYS):
                S[i, j] = tile.score(S[i, j], wave_row + i, first_key + j)
            softmax_step(args, S, P, row_max, row_sum, acc, lazy_max=tiles.lazy_maximum)
            if args.drops:
                for i, j in T.grid(ROWS, KEYS):
                    head, token = T.meta_var((tile.head(wave_row + i), tile.token(wave_row + i)))
                    P[i, j] = args.dropped(P[i, j], tile.seq, head, token, first_key + j)
            for i, d, j in T.grid(ROWS, COLUMNS, KEYS):
                acc[i, d] += T.float32(P[i, j]) * T.float32(Vs[j, d])

        if config.lse:
            for i in range(ROWS):
                r = T.meta_var(wave_row + i)
                if tile.has_row(r) and tile.first_column == 0:
                    args.LSE[tile.index(r)] = args.log_sum_exp(row_max[i], row_sum[i], tile.head(r))
        for i in range(ROWS):  # from here on, about 1 / row_sum
            row_sum[i] = args.normalizer(row_max[i], row_sum[i], tile.head(wave_row + i))
        for i, d in T.grid(ROWS, COLUMNS):
            acc[i, d] *= row_sum[i]
            if tiles.shared_output:
                Os[wave_row + i, d] = T.cast(acc[i, d], dtype)
        with T.sblock("store_o"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(ROWS, COLUMNS):
                r, column = T.meta_var((wave_row + i, tile.first_column + d))
                if tile.has_row(r) and column < config.value_size:
                    result = T.meta_var(Os[r, d] if tiles.shared_output else acc[i, d])
                    args.O[tile.index(r, column)] = T.cast(result, dtype)

    @T.prim_func(s_tir=True)
    def unified_attention(skip: T.int32):
        args = T.meta_var(Operands(config))
        # Each sequence may end in a partial tile, so each adds one to the numbering.
        first_tile = T.meta_var(lambda seq, first_token: first_token * GROUP // BLOCK + seq)
        count = T.meta_var(first_tile(args.sequences, args.tokens))
        for bx in T.thread_binding(args.kv_heads * PARTS, thread="blockIdx.x"):
            for by in T.thread_binding(T.min(count, GRID_ROWS), thread="blockIdx.y"):
                for bz in T.thread_binding(T.ceildiv(count, GRID_ROWS), thread="blockIdx.z"):
                    # Late tokens see the most keys, so their tiles start first.
                    index = count - 1 - by - bz * GRID_ROWS
                    if index < 0 or args.sequences == 0:
                        continue
                    # A binary search for the sequence that holds this tile.
                    seq = 0
                    after: T.int32 = args.sequences
                    while seq + 1 < after:
                        middle = (seq + after) // 2
                        if first_tile(middle, args.first_token(middle)) <= index:
                            seq = middle
                        else:
                            after = middle
                    first_token = args.first_token(seq)
                    queries = args.queries(seq)
                    first_row = (index - first_tile(seq, first_token)) * BLOCK
                    if first_row < 0 or first_row >= queries * GROUP or queries <= skip:
                        continue
                    past = args.past(seq)
                    key_begin = args.key_begin(past + first_row // GROUP)
                    last_token = T.min((first_row + BLOCK - 1) // GROUP, queries - 1)
                    key_end = args.key_end(past + last_token, args.length(seq))
                    tile = T.meta_var(
                        QueryTile(
                            args,
                            seq=seq,
                            kv_head=bx // PARTS,
                            first_token=first_token,
                            queries=queries,
                            past=past,
                            first_row=first_row,
                            first_column=bx % PARTS * COLUMNS,
                            key_begin=key_begin,
                            key_end=key_end,
                        )
                    )
                    for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                        attend(args, tile, wave)

    return unified_attention
