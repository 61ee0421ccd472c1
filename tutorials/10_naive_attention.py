"""Naive attention, scheduled into flash attention.

The program below is the definition: all scores, a mask, a softmax, and a product with V. Run as
written, it would keep three tensors of queries x keys in memory. A schedule turns it into the
kernel that tutorial 4 writes by hand:

    scores -> mask -> maximum -> exponential -> sum -> weights -> output

                                 | online_softmax
                                 v
    for each tile of keys that the mask lets through:
        scores of the tile -> running maximum, running sum, running output
"""

import torch
import tvm
from tvm import te

import memhammer as mh
from memhammer import schedules

HEADS, KV_HEADS, SIZE, WINDOW = 4, 2, 64, 48
GROUP = HEADS // KV_HEADS


def naive_attention():
    m, n = te.var("m"), te.var("n")  # the lengths are known only at launch
    Q = te.placeholder((HEADS, m, SIZE), "float16", "Q")
    K = te.placeholder((KV_HEADS, n, SIZE), "float16", "K")
    V = te.placeholder((KV_HEADS, n, SIZE), "float16", "V")
    d, key = te.reduce_axis((0, SIZE), "d"), te.reduce_axis((0, n), "key")

    def dot(h, i, j):
        return te.sum(Q[h, i, d].astype("float32") * K[h // GROUP, j, d].astype("float32"), d)

    def in_window(h, i, j):
        seen = te.all(j <= i, i - j < WINDOW)
        return te.if_then_else(seen, S[h, i, j] * SIZE**-0.5, float("-inf"))

    def weighted(h, i, c):
        return te.sum(E[h, i, key] / total[h, i] * V[h // GROUP, key, c].astype("float32"), key)

    S = te.compute((HEADS, m, n), dot, "scores")
    L = te.compute((HEADS, m, n), in_window, "mask")
    top = te.compute((HEADS, m), lambda h, i: te.max(L[h, i, key], key), "maximum")
    E = te.compute((HEADS, m, n), lambda h, i, j: te.exp(L[h, i, j] - top[h, i]), "exponential")
    total = te.compute((HEADS, m), lambda h, i: te.sum(E[h, i, key], key), "sum")
    O = te.compute((HEADS, m, SIZE), weighted, "output")
    return te.create_prim_func([Q, K, V, O])


def by_hand(sch):
    """What the recipe does, with tiles of our own."""
    output = sch.get_sblock("output")

    # Tile and bind the last product with TVM's own primitives, as for a GEMM.
    head, query, channel, key = sch.get_loops(output)
    tile, wave, row = sch.split(query, [None, 2, 16])
    step, key = sch.split(key, [None, 32])
    sch.reorder(step, row, channel, key)
    sch.bind(sch.fuse(head, tile), "blockIdx.x")
    sch.bind(wave, "threadIdx.y")

    # Pull everything that feeds it into the loop over tiles of keys.
    online = schedules.online_softmax(sch, step, output)

    # Say where Q, K and V live.
    for operand, loop, scope in (
        (online.queries, wave, "wmma.matrix_a"),
        (online.keys, step, "shared"),
        (online.values, step, "shared"),
    ):
        schedules.read_at(sch, loop, operand.reader, operand.position, scope)
        sch.compute_inline(operand.gather)
    sch.annotate(step, "num_stages", 2)
    return sch


sch = by_hand(tvm.s_tir.Schedule(naive_attention()))

if __name__ == "__main__":
    print(sch.mod.script())
    torch.manual_seed(0)
    q, (k, v) = torch.randn(HEADS, 100, SIZE).half(), torch.randn(2, KV_HEADS, 100, SIZE).half()
    behind = torch.arange(100)[:, None] - torch.arange(100)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), (behind >= 0) & (behind < WINDOW), enable_gqa=True
    )

    # The recipe takes the same steps, with the tiles of the chip that it is compiled for.
    recipe = schedules.schedule_attention(tvm.s_tir.Schedule(naive_attention()))
    for name, schedule, arch in (("by hand", sch, "gfx1151"), ("the recipe", recipe, "gfx942")):
        program, out = mh.compile(schedule, arch), torch.empty(HEADS, 100, SIZE)
        with mh.simulate(arch):
            program(q, k, v, out)
        torch.testing.assert_close(out, expected, atol=2e-3, rtol=0)
        print(f"{name} matches PyTorch on {arch}, with {program.report.matrix_instructions}")
