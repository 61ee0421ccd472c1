"""The 8-bit float formats. A cast rounds to nearest even, and overflows as it does in PyTorch."""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    mantissa_bits: int
    bias: int
    nan: int  # the byte
    ceiling: float  # larger magnitudes get the byte that this one would have


E4M3, E4M3_FNUZ, E5M2 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"
FORMATS = {
    E4M3: Format(3, 7, 0x7F, 448.0),  # the largest number: it saturates
    E4M3_FNUZ: Format(3, 8, 0x80, 256.0),  # NaN
    E5M2: Format(2, 15, 0x7F, 65536.0),  # infinity
}
