"""Paged attention over a ragged batch: flash attention, with the pages gathered on the way in."""

from typing import Any

from tvm.script import tirx as T

from memhammer.schedules.tiles import AttentionTiles

LOG2_E = 1.4426950408889634
LOWEST = -1e30  # a finite start for the running maximum, so that an empty row gives no NaN


def attention(dtype: str, size: int, group: int, page_size: int, tiles: AttentionTiles) -> Any:
    """`group` query heads share a kv head, and a tile holds all of them for a few tokens."""
    WAVES, ROWS, KEYS = tiles.waves, tiles.rows, tiles.keys
    TOKENS = WAVES * ROWS // group

    @T.prim_func(s_tir=True)
    def unified_attention(
        q: T.handle,
        k: T.handle,
        v: T.handle,
        out: T.handle,
        cu_seqlens_q: T.handle,
        seqused_k: T.handle,
        block_table: T.handle,
        scale: T.float32,
    ):
        tokens, heads, kv_heads, pages, seqs, width = (
            T.int32(),
            T.int32(),
            T.int32(),
            T.int32(),
            T.int32(),
            T.int32(),
        )
        q0, q1, o0, o1, t0 = T.int64(), T.int64(), T.int64(), T.int64(), T.int64()
        k0, k1, k2, v0, v1, v2 = T.int64(), T.int64(), T.int64(), T.int64(), T.int64(), T.int64()
        Q = T.match_buffer(q, (tokens, heads, size), dtype, strides=(q0, q1, 1))
        K = T.match_buffer(k, (pages, page_size, kv_heads, size), dtype, strides=(k0, k1, k2, 1))
        V = T.match_buffer(v, (pages, page_size, kv_heads, size), dtype, strides=(v0, v1, v2, 1))
        O = T.match_buffer(out, (tokens, heads, size), dtype, strides=(o0, o1, 1))
        starts = T.match_buffer(cu_seqlens_q, (seqs + 1,), "int32")
        lengths = T.match_buffer(seqused_k, (seqs,), "int32")
        table = T.match_buffer(block_table, (seqs, width), "int32", strides=(t0, 1))
        T.assume(q0 % 8 == 0 and q1 % 8 == 0 and o0 % 8 == 0 and o1 % 8 == 0)
        T.assume(k0 % 8 == 0 and k1 % 8 == 0 and k2 % 8 == 0)
        T.assume(v0 % 8 == 0 and v1 % 8 == 0 and v2 % 8 == 0)
        for kv in T.thread_binding(kv_heads, thread="blockIdx.x"):
            for by in T.thread_binding(tokens // TOKENS + seqs, thread="blockIdx.y"):
                # Late tokens see the most keys, so their tiles start first.
                tile = tokens // TOKENS + seqs - 1 - by
                seq = 0
                after = seqs
                while seq + 1 < after:
                    middle = (seq + after) // 2
                    if starts[middle] // TOKENS + middle <= tile:
                        seq = middle
                    else:
                        after = middle
                start = starts[seq]
                queries = starts[seq + 1] - start
                first = (tile - start // TOKENS - seq) * TOKENS
                if first >= queries:
                    continue
                past = lengths[seq] - queries
                end = T.min(past + T.min(first + TOKENS, queries), width * page_size)
                count = T.min(queries - first, TOKENS) * group
                factor = scale * T.float32(LOG2_E)
                for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                    with T.sblock("attend"):
                        Qs = T.sblock_alloc_buffer((WAVES * ROWS, size), dtype, scope="shared")
                        Ks = T.sblock_alloc_buffer((KEYS, size), dtype, scope="shared")
                        Vs = T.sblock_alloc_buffer((KEYS, size), dtype, scope="shared")
                        Qf = T.sblock_alloc_buffer((ROWS, size), dtype, scope="wmma.matrix_a")
                        P = T.sblock_alloc_buffer((ROWS, KEYS), dtype, scope="wmma.matrix_a")
                        S = T.sblock_alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
                        acc = T.sblock_alloc_buffer(
                            (ROWS, size), "float32", scope="wmma.accumulator"
                        )
                        top = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                        decay = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                        total = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                        with T.sblock("load_q"):
                            T.sblock_attr({"auto_copy": 1})
                            if tiles.shared_queries:
                                for r, d in T.grid(WAVES * ROWS, size):
                                    Qs[r, d] = T.if_then_else(
                                        r < count,
                                        Q[start + first + r // group, kv * group + r % group, d],
                                        T.cast(0, dtype),
                                    )
                            else:
                                for i, d in T.grid(ROWS, size):
                                    r = T.meta_var(wave * ROWS + i)
                                    Qf[i, d] = T.if_then_else(
                                        r < count,
                                        Q[start + first + r // group, kv * group + r % group, d],
                                        T.cast(0, dtype),
                                    )
                        for i in range(ROWS):
                            top[i] = T.float32(LOWEST)
                            total[i] = T.float32(0)
                        for i, d in T.grid(ROWS, size):
                            acc[i, d] = T.float32(0)

                        for n in T.serial(
                            T.ceildiv(end, KEYS), annotations={"num_stages": tiles.stages}
                        ):
                            with T.sblock("load_kv"):
                                T.sblock_attr({"auto_copy": 1})
                                for j, d in T.grid(KEYS, size):
                                    key = T.meta_var(n * KEYS + j)
                                    page = T.meta_var(table[seq, key // page_size])
                                    Ks[j, d] = T.if_then_else(
                                        key < end, K[page, key % page_size, kv, d], T.cast(0, dtype)
                                    )
                                    Vs[j, d] = T.if_then_else(
                                        key < end, V[page, key % page_size, kv, d], T.cast(0, dtype)
                                    )
                            if tiles.shared_queries:
                                for i, d in T.grid(ROWS, size):
                                    Qf[i, d] = Qs[wave * ROWS + i, d]
                            for i, j in T.grid(ROWS, KEYS):
                                S[i, j] = T.float32(0)
                            for i, j, d in T.grid(ROWS, KEYS, size):
                                S[i, j] += T.float32(Qf[i, d]) * T.float32(Ks[j, d])
                            for i, j in T.grid(ROWS, KEYS):
                                position = T.meta_var(past + first + (wave * ROWS + i) // group)
                                seen = T.meta_var(n * KEYS + j <= T.min(position, end - 1))
                                S[i, j] = T.if_then_else(seen, S[i, j], T.float32("-inf"))

                            for i in range(ROWS):
                                decay[i] = top[i]
                            for i, j in T.grid(ROWS, KEYS):
                                top[i] = T.max(top[i], S[i, j])
                            for i in range(ROWS):
                                decay[i] = T.exp2((decay[i] - top[i]) * factor)
                                total[i] *= decay[i]
                            for i, j in T.grid(ROWS, KEYS):
                                S[i, j] = T.exp2(S[i, j] * factor - top[i] * factor)
                                total[i] += S[i, j]
                                P[i, j] = T.cast(S[i, j], dtype)
                            for i, d in T.grid(ROWS, size):
                                acc[i, d] *= decay[i]
                            for i, d, j in T.grid(ROWS, size, KEYS):
                                acc[i, d] += T.float32(P[i, j]) * T.float32(Vs[j, d])

                        for i in range(ROWS):
                            total[i] = T.if_then_else(total[i] > 0, 1 / total[i], T.float32(0))
                        with T.sblock("store_o"):
                            T.sblock_attr({"auto_copy": 1})
                            for i, d in T.grid(ROWS, size):
                                r = T.meta_var(wave * ROWS + i)
                                if r < count:
                                    O[start + first + r // group, kv * group + r % group, d] = (
                                        T.cast(acc[i, d] * total[i], dtype)
                                    )

    return unified_attention
