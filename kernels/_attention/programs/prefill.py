"""Paged attention over a ragged batch: flash attention, with the pages gathered on the way in."""

from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.operands import Operands
from memhammer.schedules.tiles.prefill import AttentionTiles, padded

GRID_ROWS = 65535  # the most that blockIdx.y may count


def tile(shape: tuple[int, ...], dtype: str, scope: str) -> Any:
    return T.sblock_alloc_buffer(shape, dtype, scope=scope)


def attention(config: Config, tiles: AttentionTiles) -> Any:
    """A sequence has a row for each token and head of a kv head's group; a tile takes BLOCK rows.

    Sequences with at most `skip` queries are left to another kernel.
    """
    WAVES, ROWS, KEYS, BLOCK = tiles.waves, tiles.rows, tiles.keys, tiles.waves * tiles.rows
    GROUP, SIZE, PARTS = config.group, padded(config.size), tiles.value_parts
    COLUMNS = padded(-(-config.value_size // PARTS))
    dtype, zero = config.dtype, T.cast(0, config.dtype)

    @T.inline
    def attend(p, wave, bx, seq, start, queries, first, past, begin, end):
        Qs = tile((BLOCK, SIZE), dtype, "shared")
        Ks = tile((KEYS, SIZE), dtype, "shared")
        Vs = tile((KEYS, COLUMNS), dtype, "shared")
        Os = tile((BLOCK, COLUMNS), dtype, "shared")
        Qf = tile((ROWS, SIZE), dtype, "wmma.matrix_a")
        P = tile((ROWS, KEYS), dtype, "wmma.matrix_a")
        S = tile((ROWS, KEYS), "float32", "wmma.accumulator")
        acc = tile((ROWS, COLUMNS), "float32", "wmma.accumulator")
        top = tile((ROWS,), "float32", "local")
        most = tile((ROWS,), "float32", "local")
        decay = tile((ROWS,), "float32", "local")
        total = tile((ROWS,), "float32", "local")
        kv, left, mine = T.meta_var((bx // PARTS, bx % PARTS * COLUMNS, wave * ROWS))
        token = T.meta_var(lambda r: (first + r) // GROUP)
        head = T.meta_var(lambda r: kv * GROUP + (first + r) % GROUP)
        row = T.meta_var(lambda r, *d: p.row(seq, start, token(r), head(r), *d))

        with T.sblock("load_q"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(BLOCK if tiles.shared_queries else ROWS, SIZE):
                r = T.meta_var(i if tiles.shared_queries else mine + i)
                there = T.meta_var(first + r < queries * GROUP and d < config.size)
                (Qs if tiles.shared_queries else Qf)[i, d] = T.if_then_else(
                    there, p.Q[row(r, d)], zero
                )
        for i in range(ROWS):
            top[i] = p.lowest
            total[i] = T.float32(0)
        for i, d in T.grid(ROWS, COLUMNS):
            acc[i, d] = T.float32(0)

        steps = T.meta_var(T.ceildiv(end, KEYS) - begin // KEYS)
        for n in T.serial(steps, annotations={"num_stages": tiles.stages}):
            base = T.meta_var((begin // KEYS + n) * KEYS)
            with T.sblock("load_kv"):
                T.sblock_attr({"auto_copy": 1})
                for j, d in T.grid(KEYS, SIZE):
                    there = T.meta_var(begin <= base + j and base + j < end and d < config.size)
                    Ks[j, d] = T.if_then_else(there, p.key(seq, base + j, kv, d), zero)
                for j, d in T.grid(KEYS, COLUMNS):
                    there = T.meta_var(
                        begin <= base + j and base + j < end and left + d < config.value_size
                    )
                    Vs[j, d] = T.if_then_else(there, p.value(seq, base + j, kv, left + d), zero)
            if tiles.shared_queries:
                for i, d in T.grid(ROWS, SIZE):
                    Qf[i, d] = Qs[mine + i, d]
            for i, j in T.grid(ROWS, KEYS):
                S[i, j] = T.float32(0)
            for i, j, d in T.grid(ROWS, KEYS, SIZE):
                S[i, j] += T.float32(Qf[i, d]) * T.float32(Ks[j, d])
            for i, j in T.grid(ROWS, KEYS):
                S[i, j] = p.score(
                    S[i, j], seq, head(mine + i), token(mine + i), base + j, past, end
                )

            for i in range(ROWS):
                most[i] = top[i]
            for i, j in T.grid(ROWS, KEYS):
                most[i] = T.max(most[i], S[i, j])
            for i in range(ROWS):
                if tiles.lazy_maximum:
                    most[i] = p.raised(top[i], most[i])
                decay[i] = p.decay(top[i], most[i])
                top[i] = most[i]
                total[i] *= decay[i]
            for i, j in T.grid(ROWS, KEYS):
                S[i, j] = p.weight(S[i, j], top[i])
                total[i] += S[i, j]
                P[i, j] = T.cast(S[i, j], dtype)
            for i, d in T.grid(ROWS, COLUMNS):
                acc[i, d] *= decay[i]
            for i, d, j in T.grid(ROWS, COLUMNS, KEYS):
                acc[i, d] += T.float32(P[i, j]) * T.float32(Vs[j, d])

        if config.lse:
            for i in range(ROWS):
                if first + mine + i < queries * GROUP and left == 0:
                    p.LSE[row(mine + i)] = p.log_sum_exp(top[i], total[i], head(mine + i))
        for i in range(ROWS):
            total[i] = p.normalizer(top[i], total[i], head(mine + i))
        for i, d in T.grid(ROWS, COLUMNS):
            acc[i, d] *= total[i]
            if tiles.shared_output:
                Os[mine + i, d] = T.cast(acc[i, d], dtype)
        with T.sblock("store_o"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(ROWS, COLUMNS):
                if first + mine + i < queries * GROUP and left + d < config.value_size:
                    result = T.meta_var(Os[mine + i, d] if tiles.shared_output else acc[i, d])
                    p.O[row(mine + i, left + d)] = T.cast(result, dtype)

    @T.prim_func(s_tir=True)
    def unified_attention(skip: T.int32):
        p = T.meta_var(Operands(config))
        count = T.meta_var(p.tokens * GROUP // BLOCK + p.sequences)
        for bx in T.thread_binding(p.kv_heads * PARTS, thread="blockIdx.x"):
            for by in T.thread_binding(T.min(count, GRID_ROWS), thread="blockIdx.y"):
                for bz in T.thread_binding(T.ceildiv(count, GRID_ROWS), thread="blockIdx.z"):
                    # Late tokens see the most keys, so their tiles start first.
                    index = count - 1 - by - bz * GRID_ROWS
                    if index < 0 or p.sequences == 0:
                        continue
                    seq = 0
                    after: T.int32 = p.sequences
                    while seq + 1 < after:
                        middle = (seq + after) // 2
                        if p.start(middle) * GROUP // BLOCK + middle <= index:
                            seq = middle
                        else:
                            after = middle
                    start = p.start(seq)
                    queries = p.queries(seq)
                    first = (index - start * GROUP // BLOCK - seq) * BLOCK
                    if first < 0 or first >= queries * GROUP or queries <= skip:
                        continue
                    past = p.past(seq)
                    begin = p.begin(past + first // GROUP)
                    last = T.min((first + BLOCK - 1) // GROUP, queries - 1)
                    end = p.end(past + last, p.length(seq))
                    for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                        with T.sblock("attend"):
                            attend(p, wave, bx, seq, start, queries, first, past, begin, end)

    return unified_attention
