"""The simulator and the machine code fuse the same multiply-adds, and flush the same subnormals."""

import re
from fractions import Fraction

import numpy as np
import pytest

import memhammer as mh
from tests.support import emulator, parse, simulated

MULTIPLY_ADDS = """
@T.prim_func(s_tir=True)
def f(X: T.Buffer((8, 64), "{dtype}"), Y: T.Buffer((8, 64), "{dtype}"), n: T.int32):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        P = T.sblock_alloc_buffer((64,), "{dtype}", scope="local")
        for i in range(64):
            Y[0, i] = X[0, i] * X[1, i] + X[2, i]
            Y[1, i] = X[2, i] - X[0, i] * X[3, i]
            Y[2, i] = X[4, i] * X[1, i] - X[5, i] * X[1, i]
            P[i] = X[6, i] * X[7, i]
            Y[3, i] = P[i]
            Y[4, i] = P[i] - X[2, i]
            Y[5, i] = X[0, 0] * X[0, 1] - X[0, 2] * X[0, 1]
            Y[6, i] = T.Select(X[0, i] < X[1, i], X[6, i] * X[0, i], X[1, i]) + X[2, i]
        for k in range(n):
            for i in range(64):
                P[i] = P[i] * X[0, i]
        for i in range(64):
            Y[7, i] = P[i] + X[1, i]
"""
PRODUCT = """
@T.prim_func(s_tir=True)
def f(A: T.Buffer((16, 64), "float16"), B: T.Buffer((16, 64), "float16"),
      C: T.Buffer((16, 16), "float32")):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        a = T.sblock_alloc_buffer((16, 64), "float16", scope="{a}")
        b = T.sblock_alloc_buffer((16, 64), "float16", scope="{b}")
        c = T.sblock_alloc_buffer((16, 16), "float32", scope="{c}")
        for i, k in T.grid(16, 64):
            a[i, k] = A[i, k]
            b[i, k] = B[i, k]
        for i, j in T.grid(16, 16):
            c[i, j] = T.float32(0)
        for i, j, k in T.grid(16, 16, 64):
            c[i, j] += T.float32(a[i, k]) * T.float32(b[j, k])
        for i, j in T.grid(16, 16):
            C[i, j] = c[i, j]
"""
SCOPES = {
    "matrix": {"a": "wmma.matrix_a", "b": "wmma.matrix_b", "c": "wmma.accumulator"},
    "dot2": dict.fromkeys("abc", "local"),
}


def multiply_adds(dtype, arch, launcher=None):
    x = np.random.default_rng(0).uniform(1, 2, (8, 64)).astype(dtype)
    func = parse(MULTIPLY_ADDS.format(dtype=dtype))
    return x, simulated(func, arch, x, np.zeros_like(x), 1, launcher=launcher)[0][1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_only_a_product_with_one_use_is_fused(dtype):
    x, y = multiply_adds(dtype, "gfx942")
    exact = np.vectorize(Fraction)(x.astype("float64"))
    fused = np.array([exact[0] * exact[1] + exact[2], exact[2] - exact[0] * exact[3]], "float64")
    apart = [x[0] * x[1] + x[2], x[2] - x[0] * x[3]]
    assert (fused.astype(dtype) != apart).any()
    np.testing.assert_array_equal(y[:2], apart if dtype == "float16" else fused.astype(dtype))
    np.testing.assert_array_equal(y[2], x[4] * x[1] - x[5] * x[1])
    np.testing.assert_array_equal(y[4], x[6] * x[7] - x[2])


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_machine_code_gives_the_same_bits(dtype, arch):
    _, got = multiply_adds(dtype, arch, emulator())
    np.testing.assert_array_equal(got, multiply_adds(dtype, arch)[1])


def test_ptx_leaves_ptxas_nothing_to_fuse():
    ptx = mh.compile(parse(MULTIPLY_ADDS.format(dtype="float16")), "sm_90a").assembly
    assert set(re.findall(r"\b(?:mul|fma)[.\w]*\.f16", ptx)) == {"mul.rn.f16"}


@pytest.mark.parametrize("emulated", [False, pytest.param(True, marks=pytest.mark.machine_code)])
@pytest.mark.parametrize("kind", SCOPES)
@pytest.mark.parametrize(("arch", "want"), [("gfx90a", 2.0**-9), ("gfx942", 2.0**-9 + 2.0**-10)])
def test_only_gfx90a_flushes_subnormal_factors(arch, want, kind, emulated):
    a = np.resize(np.array([2.0**-14, 2.0**-15], "float16"), (16, 64))
    args = a, np.ones_like(a), np.zeros((16, 16), "float32")
    launcher = emulator() if emulated else None
    got, _ = simulated(parse(PRODUCT.format(**SCOPES[kind])), arch, *args, launcher=launcher)
    np.testing.assert_array_equal(got[2], want)


@pytest.mark.parametrize("other", [2.0**-14, 63, 64, 60000])
def test_keep_subnormals_scales_the_factors_that_have_room(other):
    update = "            c[i, j] += "
    marked = '            with T.sblock():\n                T.sblock_attr({"keep_subnormals": 1})\n'
    text = PRODUCT.format(**SCOPES["matrix"]).replace(update, f"{marked}    {update}")
    a, b = np.full((2, 16, 64), 2.0**-20, "float16")
    a[1:] = other
    got, _ = simulated(parse(text), "gfx90a", a, b, np.zeros((16, 16), "float32"))
    np.testing.assert_array_equal(got[2][1:], 64 * other * 2.0**-20)
    np.testing.assert_array_equal(got[2][0], 2.0**-34 if other < 64 else 0)
