"""Questions about data types, which are spelled as in TVM: "float16", "float16x8"."""

from __future__ import annotations

import functools

BITS = {
    "bool": 8,
    "float8_e4m3fn": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2": 8,
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
    "float64": 64,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
INDEX_TYPES = ("int32", "int64")
HALF_TYPES = ("float16", "bfloat16")


@functools.cache
def split(dtype: str) -> tuple[str, int]:
    """The element type and the number of elements."""
    element, _, count = dtype.rpartition("x")
    return (element, int(count)) if count.isdigit() else (dtype, 1)


def vector(element: str, count: int) -> str:
    return element if count == 1 else f"{element}x{count}"


def size(dtype: str) -> int:
    """Bytes in memory."""
    element, count = split(dtype)
    return BITS[element] // 8 * count


def is_packed_bytes(dtype: str) -> bool:
    """Whether it is a vector of 8-bit numbers that fills whole 32-bit words."""
    element, count = split(dtype)
    return count % 4 == 0 and element != "bool" and BITS[element] == 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


@functools.cache
def limits(dtype: str) -> tuple[int, int]:
    """The least and greatest value of an integer type; (0, 0) for any other type."""
    if dtype == "bool":
        return 0, 1
    if dtype not in BITS or is_float(dtype):
        return 0, 0
    bits = BITS[dtype]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed(dtype) else (0, (1 << bits) - 1)


def wrap(value: int, dtype: str) -> int:
    least, greatest = limits(dtype)
    return (value - least) % (greatest - least + 1) + least
