"""ptxas converts a float whose register is the source of a narrower store."""

import re

import pytest
import torch

import memhammer as mh
from tests.compiler.natural import Natural

LOW_BITS = Natural(
    """
    for j in range(N):
     Y[r, j] = T.Cast("int32", T.reinterpret("int64", X[r, j] + X[r, j]))
     Z[r, j] = T.Cast("int16", T.reinterpret("int32", T.float32(X[r, j]) + T.float32(1)))
    """,
    "X float64 R, N; Y int32 R, N; Z int16 R, N",
)


def test_no_store_takes_a_floats_own_register():
    assembly = mh.compile(LOW_BITS.func(1, 7), "sm_80").assembly
    floats = set(re.findall(r"add\.(?:rn\.)?f\d+\s+(%\w+)", assembly))
    stored = set(re.findall(r"st\.global\S*\s+\[.*\], (%\w+)", assembly))
    assert len(floats) == len(stored) == 2 and not floats & stored


@pytest.mark.gpu
def test_the_low_bits_are_stored():
    x = torch.randn(1, 7, dtype=torch.float64, device="cuda") * 100
    y, z = torch.empty_like(x, dtype=torch.int32), torch.empty_like(x, dtype=torch.int16)
    mh.compile(LOW_BITS.func(1, 7), mh.current_arch(x))(x, y, z)
    assert torch.equal(y, (x + x).view(torch.int64).int())
    assert torch.equal(z, (x.float() + 1).view(torch.int32).short())
