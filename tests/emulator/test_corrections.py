"""Programs whose machine code tinygrad's emulator gets wrong by itself."""

import numpy as np
import pytest

from tests.support import emulator, parse, simulated

KERNEL = """
@T.prim_func(s_tir=True)
def f(A: T.Buffer((64,), "{dtype}"), B: T.Buffer((64,), "{dtype}")):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        S = T.sblock_alloc_buffer((64,), "{dtype}", scope="shared")
        for i in range(64):
            S[i] = A[i]
        for i in range(64):
            {statement}
"""
pytestmark = pytest.mark.machine_code


def run(statement, values, arch):
    func = parse(KERNEL.format(dtype=values.dtype.name, statement=statement))
    args, launch = simulated(func, arch, values, np.zeros_like(values), launcher=emulator())
    return args[1], " ".join(launch.result["opcodes"])


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_24_bit_operands_are_sign_extended(arch):
    values = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, 64).astype("int32")
    short = 'T.reinterpret("int32", T.reinterpret("uint32", A[i]) * T.uint32(256)) >> 8'
    got, opcodes = run(f"B[i] = ({short}) * -77", values, arch)
    assert "i24" in opcodes
    np.testing.assert_array_equal(got, (values << 8 >> 8) * -77)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_inactive_lanes_may_hold_wild_lds_addresses(arch):
    values = np.where(np.arange(64) % 3, np.arange(64)[::-1], 1 << 28).astype("int32")
    got, _ = run("if A[i] < 64: B[i] = S[A[i]]", values, arch)
    np.testing.assert_array_equal(got, np.where(values < 64, values[values % 64], 0))


def test_arithmetic_keeps_subnormals():
    values = np.arange(64, dtype="uint32").view("float32")
    got, _ = run("B[i] = A[i] + S[63 - i]", values, "gfx942")
    np.testing.assert_array_equal(got.view("uint32"), 63)


def test_a_widened_upper_half_can_be_negated():
    func = parse("""
@T.prim_func(s_tir=True)
def f(A: T.Buffer((64, 2), "float16"), B: T.Buffer((64, 2), "float32")):
    for t in T.thread_binding(64, thread="threadIdx.x"):
        for i in range(2):
            B[t, i] = T.float32(A[t, i] * T.float16(-1))
""")
    values = np.arange(-64, 64, dtype="float16").reshape(64, 2)
    (_, got), launch = simulated(
        func, "gfx942", values, np.zeros((64, 2), "f4"), launcher=emulator()
    )
    assert "v_cvt_f32_f16_sdwa v" in launch.assembly
    np.testing.assert_array_equal(got, -values)
