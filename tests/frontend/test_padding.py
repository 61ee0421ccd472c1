import numpy as np
import pytest

from memhammer.frontend import Nest, read_kernel
from memhammer.ir import ops
from memhammer.ir.read import read_function
from memhammer.ir.stmt import statements
from tests.support import parse, simulated

PRODUCT = """
@T.prim_func(s_tir=True)
def product(A: T.Buffer((16, 16), "float16"), B: T.Buffer((16, 16), "float16"),
            C: T.Buffer((16, 16), "float32"), n: T.int32):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        with T.sblock():
            As = T.sblock_alloc_buffer((16, 16), "float16", scope="shared")
            Bs = T.sblock_alloc_buffer((16, 16), "float16", scope="shared")
            acc = T.sblock_alloc_buffer((16, 16), "float32", scope="wmma.accumulator")
            for i, k in T.grid(16, 16):
                if k < n:
                    As[i, k] = A[i, k]
            {before}
            for k, j in T.grid(16, 16):
                if {guard}:
                    Bs[k, j] = B[k, j]
            for i, j in T.grid(16, 16):
                acc[i, j] = T.float32(0)
            for i, j, k in T.grid(16, 16, 16):
                if k < n:
                    acc[i, j] += T.float32(As[i, k]) * T.float32(Bs[k, j])
            for i, j in T.grid(16, 16):
                C[i, j] = acc[i, j]
"""
INFINITIES = 'for k, j in T.grid(16, 16): Bs[k, j] = T.float16("inf")'


@pytest.mark.parametrize(
    ("before", "guard", "stays"),
    [
        ("", "k < n", False),
        ("", "k < n + 1", True),
        ("", "k >= 0", True),
        (INFINITIES, "k < n", True),
    ],
)
def test_a_product_loses_its_guard_only_where_both_factors_are_zero(before, guard, stays):
    func = parse(PRODUCT.format(before=before, guard=guard))
    nests = [s for s in statements(read_kernel(read_function(func)).body) if isinstance(s, Nest)]
    assert [nest.guard is not ops.TRUE for nest in nests if nest.reduce] == [stays]

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 16, 16)).astype("float16")
    a[:, 11:], b[11:] = np.nan, np.inf
    results, _ = simulated(func, "gfx942", a, b, np.zeros((16, 16), "float32"), 11)
    np.testing.assert_array_equal(results[2], a[:, :11] @ b[:11])


def test_a_guard_that_keeps_an_earlier_iteration_s_value_stays():
    func = parse("""
@T.prim_func(s_tir=True)
def last(A: T.Buffer((3, 64), "float32"), C: T.Buffer((64,), "float32"), n: T.int32):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        with T.sblock():
            S = T.sblock_alloc_buffer((64,), "float32", scope="shared")
            for step, i in T.grid(3, 64):
                if step * 64 + i < n:
                    S[i] = A[step, i]
            for i in range(64):
                C[i] = S[i]
""")
    a = np.arange(192, dtype="float32").reshape(3, 64)
    results, _ = simulated(func, "gfx942", a, np.zeros(64, "float32"), 70)
    np.testing.assert_array_equal(results[1], [*a[1, :6], *a[0, 6:]])
