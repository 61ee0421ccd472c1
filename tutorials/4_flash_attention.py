"""Flash attention from scratch.

Attention is softmax(Q Kᵀ) V. Its scores are too many to store, so a wave takes 16 queries and
walks over the keys, one tile at a time:

                 keys ->                For each of its rows it keeps
              +----+----+----+----+
      wave 0  | S  |    |    |    |       row_max  the largest score so far
      wave 1  | S  |    |    |    |       row_sum  the sum of exp(score - row_max)
              +----+----+----+----+       acc      the sum of exp(score - row_max) * V
      wave 0  | S  | S  |    |    |
      wave 1  | S  | S  |    |    |     When the maximum rises, both shrink by exp(old - new).
              +----+----+----+----+     Tiles above the diagonal are never visited.

The scores stay in registers, between two matrix instructions that no line here names.
"""

import torch
from tvm.script import tirx as T

import memhammer as mh

HEADS, TOKENS, D = 2, 128, 64
WAVES, ROWS, KEYS = 2, 16, 32
SCALE = D**-0.5 * 1.4426950408889634  # times log2(e), because the chips have exp2
# Weights are 2 ** GAIN times too large, which cancels in acc / row_sum. It keeps small ones out of
# float16's subnormal range, which gfx90a's matrix instructions read as 0.
GAIN = 7
# A row's maximum may lag until its weights are 2 ** LAG times larger still. Most steps then rescale
# by exactly 1, which the compiler skips.
LAG = 8


@T.prim_func(s_tir=True)
def attention(
    Q: T.Buffer((HEADS, TOKENS, D), "float16"),
    K: T.Buffer((HEADS, TOKENS, D), "float16"),
    V: T.Buffer((HEADS, TOKENS, D), "float16"),
    O: T.Buffer((HEADS, TOKENS, D), "float16"),
):
    for turn in T.thread_binding(TOKENS // (WAVES * ROWS), thread="blockIdx.x"):
        for h in T.thread_binding(HEADS, thread="blockIdx.y"):
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                with T.sblock():
                    # One for the workgroup:
                    Ks = T.sblock_alloc_buffer((KEYS, D), "float16", scope="shared")
                    Vs = T.sblock_alloc_buffer((KEYS, D), "float16", scope="shared")
                    # One for each wave, in its registers:
                    Qf = T.sblock_alloc_buffer((ROWS, D), "float16", scope="wmma.matrix_a")
                    P = T.sblock_alloc_buffer((ROWS, KEYS), "float16", scope="wmma.matrix_a")
                    S = T.sblock_alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
                    acc = T.sblock_alloc_buffer((ROWS, D), "float32", scope="wmma.accumulator")
                    row_max = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                    old_max = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                    rescale = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                    row_sum = T.sblock_alloc_buffer((ROWS,), "float32", scope="local")
                    # Late tiles see the most keys, so they start first.
                    tile = T.meta_var(TOKENS // (WAVES * ROWS) - 1 - turn)
                    first = T.meta_var((tile * WAVES + wave) * ROWS)

                    for i, d in T.grid(ROWS, D):
                        Qf[i, d] = Q[h, first + i, d]
                        acc[i, d] = T.float32(0)
                    for i in range(ROWS):
                        row_max[i] = T.float32(-1e30)
                        row_sum[i] = T.float32(0)

                    steps = T.meta_var(T.ceildiv((tile + 1) * WAVES * ROWS, KEYS))
                    for n in T.serial(steps, annotations={"num_stages": 2}):
                        with T.sblock("load_kv"):
                            T.sblock_attr({"auto_copy": 1})
                            for j, d in T.grid(KEYS, D):
                                Ks[j, d] = K[h, n * KEYS + j, d]
                                Vs[j, d] = V[h, n * KEYS + j, d]

                        # Scores, with the future masked out.
                        for i, j in T.grid(ROWS, KEYS):
                            S[i, j] = T.float32(0)
                        for i, j, d in T.grid(ROWS, KEYS, D):
                            S[i, j] += T.float32(Qf[i, d]) * T.float32(Ks[j, d])
                        for i, j in T.grid(ROWS, KEYS):
                            seen = T.meta_var(n * KEYS + j <= first + i)
                            S[i, j] = T.if_then_else(seen, S[i, j], T.float32("-inf"))

                        # The new maximum, and what it does to the sums so far.
                        for i in range(ROWS):
                            old_max[i] = row_max[i]
                        for i, j in T.grid(ROWS, KEYS):
                            row_max[i] = T.max(row_max[i], S[i, j])
                        for i in range(ROWS):
                            lags = T.meta_var((row_max[i] - old_max[i]) * SCALE <= LAG)
                            row_max[i] = T.if_then_else(lags, old_max[i], row_max[i])
                            rescale[i] = T.exp2((old_max[i] - row_max[i]) * SCALE)
                            row_sum[i] *= rescale[i]
                        for i, d in T.grid(ROWS, D):
                            acc[i, d] *= rescale[i]

                        # This tile's share.
                        for i, j in T.grid(ROWS, KEYS):
                            S[i, j] = T.exp2((S[i, j] - row_max[i]) * SCALE + GAIN)
                            row_sum[i] += S[i, j]
                            P[i, j] = T.float16(S[i, j])
                        for i, d, j in T.grid(ROWS, D, KEYS):
                            acc[i, d] += T.float32(P[i, j]) * T.float32(Vs[j, d])

                    for i, d in T.grid(ROWS, D):
                        O[h, first + i, d] = T.float16(acc[i, d] / row_sum[i])


if __name__ == "__main__":
    torch.manual_seed(0)
    q, k, v = torch.randn(3, HEADS, TOKENS, D).half()
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    for arch in ("gfx942", "gfx1151"):  # 64 lanes and MFMA, 32 lanes and WMMA
        program, out = mh.compile(attention, arch), torch.empty_like(q)
        with mh.simulate(arch):
            program(q, k, v, out)
        torch.testing.assert_close(out.float(), expected, atol=3e-3, rtol=0)
        report = program.report
        print(f"{arch} matches PyTorch: {report.registers} registers, {report.matrix_instructions}")
