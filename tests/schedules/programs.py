"""Naive programs for the schedules to work on."""

from tests.support import parse


def matmul(m, n, k, a="A[vi, vk]", c="C[vi, vj]", dtype="float16", init=True, a_shape=None):
    """`m` may be "M", a size that is known only at launch."""
    return parse(f"""
@T.prim_func(s_tir=True)
def matmul(a: T.handle, B: T.Buffer(({k}, {n}), "{dtype}"), c: T.handle, table: T.handle):
    M = T.int32()
    A = T.match_buffer(a, {a_shape or f"({m}, {k})"}, "{dtype}")
    C = T.match_buffer(c, ({m}, {n}), "float32")
    rows = T.match_buffer(table, ({m},), "int32")
    for i, j, k in T.grid({m}, {n}, {k}):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            {f"with T.init(): {c} = T.float32(0)" if init else ""}
            {c} = {c} + T.float32({a}) * T.float32(B[vk, vj])
""")


def attention(queries, keys, size):
    """Causal, with the last query beside the last key."""
    return parse(f"""
@T.prim_func(s_tir=True)
def attention(q: T.handle, K: T.Buffer((2, {keys}, {size}), "float16"),
              V: T.Buffer((2, {keys}, {size}), "float16"), o: T.handle):
    M = T.int32()
    Q = T.match_buffer(q, (2, {queries}, {size}), "float16")
    O = T.match_buffer(o, (2, {queries}, {size}), "float32")
    S = T.sblock_alloc_buffer((2, {queries}, {keys}), "float32")
    masked = T.sblock_alloc_buffer((2, {queries}, {keys}), "float32")
    top = T.sblock_alloc_buffer((2, {queries}), "float32")
    E = T.sblock_alloc_buffer((2, {queries}, {keys}), "float32")
    total = T.sblock_alloc_buffer((2, {queries}), "float32")
    P = T.sblock_alloc_buffer((2, {queries}, {keys}), "float16")
    for h, i, j, d in T.grid(2, {queries}, {keys}, {size}):
        with T.sblock("scores"):
            vh, vi, vj, vd = T.axis.remap("SSSR", [h, i, j, d])
            with T.init():
                S[vh, vi, vj] = T.float32(0)
            S[vh, vi, vj] += T.float32(Q[vh, vi, vd]) * T.float32(K[vh, vj, vd])
    for h, i, j in T.grid(2, {queries}, {keys}):
        with T.sblock("mask"):
            vh, vi, vj = T.axis.remap("SSS", [h, i, j])
            masked[vh, vi, vj] = T.if_then_else(
                vj <= vi + {keys} - {queries}, S[vh, vi, vj] * {size**-0.5}, T.float32("-inf"))
    for h, i, j in T.grid(2, {queries}, {keys}):
        with T.sblock("max"):
            vh, vi, vj = T.axis.remap("SSR", [h, i, j])
            with T.init():
                top[vh, vi] = T.float32("-inf")
            top[vh, vi] = T.max(top[vh, vi], masked[vh, vi, vj])
    for h, i, j in T.grid(2, {queries}, {keys}):
        with T.sblock("exp"):
            vh, vi, vj = T.axis.remap("SSS", [h, i, j])
            E[vh, vi, vj] = T.exp(masked[vh, vi, vj] - top[vh, vi])
    for h, i, j in T.grid(2, {queries}, {keys}):
        with T.sblock("sum"):
            vh, vi, vj = T.axis.remap("SSR", [h, i, j])
            with T.init():
                total[vh, vi] = T.float32(0)
            total[vh, vi] += E[vh, vi, vj]
    for h, i, j in T.grid(2, {queries}, {keys}):
        with T.sblock("normalize"):
            vh, vi, vj = T.axis.remap("SSS", [h, i, j])
            P[vh, vi, vj] = T.float16(E[vh, vi, vj] / total[vh, vi])
    for h, i, d, j in T.grid(2, {queries}, {size}, {keys}):
        with T.sblock("output"):
            vh, vi, vd, vj = T.axis.remap("SSSR", [h, i, d, j])
            with T.init():
                O[vh, vi, vd] = T.float32(0)
            O[vh, vi, vd] += T.float32(P[vh, vi, vj]) * T.float32(V[vh, vj, vd])
""")
