"""Causal attention for one paged sequence, as a user should be able to write it.

Nothing here names a lane, a vector width, a bank or a barrier.
"""

import numpy as np
from tvm.script import tirx as T

HEADS, D, PAGE, WAVES, ROWS, KEYS = 2, 64, 16, 4, 16, 32
TOKENS, PAGES = 100, 9
SCALE = D**-0.5 * 1.4426950408889634  # exp2 in place of exp


@T.prim_func(s_tir=True)
def attention(
    Q: T.Buffer((TOKENS, HEADS, D), "float16"),
    K: T.Buffer((PAGES, PAGE, HEADS, D), "float16"),
    V: T.Buffer((PAGES, PAGE, HEADS, D), "float16"),
    table: T.Buffer((PAGES,), "int32"),
    O: T.Buffer((TOKENS, HEADS, D), "float16"),
):
    with T.sblock("root"):
        T.sblock_attr({"warp_execution": True})
        for bx in T.thread_binding(T.ceildiv(TOKENS, WAVES * ROWS), thread="blockIdx.x"):
            for h in T.thread_binding(HEADS, thread="blockIdx.y"):
                for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                    with T.sblock():
                        Ks = T.sblock_alloc_buffer((KEYS, D), "float16", scope="shared")
                        Vs = T.sblock_alloc_buffer((KEYS, D), "float16", scope="shared")
                        Qf = T.sblock_alloc_buffer((ROWS, D), "float16", scope="wmma.matrix_a")
                        Kf = T.sblock_alloc_buffer((KEYS, D), "float16", scope="wmma.matrix_b")
                        P = T.sblock_alloc_buffer((ROWS, KEYS), "float16", scope="wmma.matrix_a")
                        Vf = T.sblock_alloc_buffer((KEYS, D), "float16", scope="wmma.matrix_b")
                        S = T.sblock_alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
                        acc = T.sblock_alloc_buffer((ROWS, D), "float32", scope="wmma.accumulator")
                        top = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                        decay = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                        total = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                        row = T.meta_var((bx * WAVES + wave) * ROWS)

                        with T.sblock("load_q"):
                            T.sblock_attr({"auto_copy": 1})
                            for i, d in T.grid(ROWS, D):
                                Qf[i, d] = T.if_then_else(
                                    row + i < TOKENS, Q[row + i, h, d], T.float16(0)
                                )
                        for i in range(ROWS):
                            top[i] = T.float32(-1e30)
                            total[i] = T.float32(0)
                        for i, d in T.grid(ROWS, D):
                            acc[i, d] = T.float32(0)

                        for n in range(T.ceildiv(T.min((bx + 1) * WAVES * ROWS, TOKENS), KEYS)):
                            with T.sblock("load_k"):
                                T.sblock_attr({"auto_copy": 1})
                                for j, d in T.grid(KEYS, D):
                                    key = T.meta_var(n * KEYS + j)
                                    Ks[j, d] = T.if_then_else(
                                        key < TOKENS,
                                        K[table[key // PAGE], key % PAGE, h, d],
                                        T.float16(0),
                                    )
                            with T.sblock("load_v"):
                                T.sblock_attr({"auto_copy": 1})
                                for j, d in T.grid(KEYS, D):
                                    key = T.meta_var(n * KEYS + j)
                                    Vs[j, d] = T.if_then_else(
                                        key < TOKENS,
                                        V[table[key // PAGE], key % PAGE, h, d],
                                        T.float16(0),
                                    )
                            with T.sblock("k_fragment"):
                                T.sblock_attr({"auto_copy": 1})
                                for j, d in T.grid(KEYS, D):
                                    Kf[j, d] = Ks[j, d]

                            for i, j in T.grid(ROWS, KEYS):
                                S[i, j] = T.float32(0)
                            for i, j, d in T.grid(ROWS, KEYS, D):
                                S[i, j] += T.float32(Qf[i, d]) * T.float32(Kf[j, d])
                            for i, j in T.grid(ROWS, KEYS):
                                S[i, j] = T.if_then_else(
                                    n * KEYS + j <= row + i,
                                    S[i, j] * T.float32(SCALE),
                                    T.float32(-1e30),
                                )

                            for i in range(ROWS):
                                decay[i] = top[i]
                            for i, j in T.grid(ROWS, KEYS):
                                top[i] = T.max(top[i], S[i, j])
                            for i in range(ROWS):
                                decay[i] = T.exp2(decay[i] - top[i])
                                total[i] *= decay[i]
                            for i, j in T.grid(ROWS, KEYS):
                                S[i, j] = T.exp2(S[i, j] - top[i])
                            for i, j in T.grid(ROWS, KEYS):
                                total[i] += S[i, j]
                            for i, d in T.grid(ROWS, D):
                                acc[i, d] *= decay[i]

                            with T.sblock("p_fragment"):
                                T.sblock_attr({"auto_copy": 1})
                                for i, j in T.grid(ROWS, KEYS):
                                    P[i, j] = T.float16(S[i, j])
                            with T.sblock("v_fragment"):
                                T.sblock_attr({"auto_copy": 1})
                                for j, d in T.grid(KEYS, D):
                                    Vf[j, d] = Vs[j, d]
                            for i, d, j in T.grid(ROWS, D, KEYS):
                                acc[i, d] += T.float32(P[i, j]) * T.float32(Vf[j, d])

                        with T.sblock("store_o"):
                            T.sblock_attr({"auto_copy": 1})
                            for i, d in T.grid(ROWS, D):
                                if row + i < TOKENS:
                                    O[row + i, h, d] = T.float16(acc[i, d] / total[i])


def example(seed: int = 0) -> tuple[list[np.ndarray], np.ndarray]:
    """The arguments, output last, and the right output. Unused cache slots hold NaN."""
    rng = np.random.default_rng(seed)
    q, k, v = (rng.standard_normal((TOKENS, HEADS, D)).astype("float16") for _ in range(3))
    table = rng.permutation(PAGES).astype("int32")
    slots = table[np.arange(TOKENS) // PAGE], np.arange(TOKENS) % PAGE
    k_cache, v_cache = np.full((2, PAGES, PAGE, HEADS, D), np.nan, "float16")
    k_cache[slots], v_cache[slots] = k, v
    scores = np.einsum("ihd,jhd->hij", q.astype("f8"), k.astype("f8")) * D**-0.5
    weights = np.exp(np.where(np.tri(TOKENS, dtype=bool), scores, -np.inf))
    want = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v.astype("f8"))
    return [q, k_cache.copy(), v_cache.copy(), table, np.full_like(q, np.nan)], want
