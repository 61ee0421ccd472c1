"""Conversions that the AMD back end spells out itself."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import emulator, parse, simulated

pytestmark = pytest.mark.machine_code

CONVERT = """
@T.prim_func(s_tir=True)
def convert(A: T.Buffer((1024,), "{source}"), B: T.Buffer((1024,), "{target}")):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        for i in range(1024):
            B[i] = T.cast({value}, "{target}")
"""


def converted(values, target, arch, value="A[i]"):
    func = parse(
        CONVERT.format(source=values.dtype.name, target=np.dtype(target).name, value=value)
    )
    args, _ = simulated(func, arch, values, np.zeros(1024, target), launcher=emulator())
    return args[1].astype("float32")


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1151"])
def test_bfloat16_rounds_to_nearest_even_and_keeps_every_nan(arch):
    bits = np.random.default_rng(0).integers(0, 1 << 32, 1024, np.uint32)
    bits[:256] = bits[:256] & 0xFFFF0000 | 0x8000  # ties
    bits[-5:] = 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F7FFFFF, 0xFF800000
    values = bits.view("float32")
    with np.errstate(invalid="ignore"):
        want = values.astype(ml_dtypes.bfloat16).astype("float32")
        np.testing.assert_array_equal(converted(values, ml_dtypes.bfloat16, arch), want)


def test_an_exponential_of_nan_stays_nan_in_bfloat16():
    values = np.resize(np.array([0xFFFFFFFF, 0x7FFFFFFF, 0, 0x43480000], "uint32"), 1024)
    got = converted(values.view("float32"), ml_dtypes.bfloat16, "gfx942", "T.exp2(A[i])")
    np.testing.assert_array_equal(got, np.resize([np.nan, np.nan, 1, np.inf], 1024))
