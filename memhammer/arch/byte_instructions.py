"""Matrix instructions on int8 and fp8. Each lane holds one run along k."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from memhammer.arch.instructions import (
    MFMA_16_RESULT,
    MFMA_32_RESULT,
    MMA_SYNC,
    WMMA_RDNA3,
    WMMA_RDNA4,
    Fragment,
    MatrixInstruction,
    fragment,
)

_INT8 = {"int8": "i8"}
_OCP = {"float8_e4m3fn": "fp8", "float8_e5m2": "bf8"}
_FNUZ = {"float8_e4m3fnuz": "fp8"}


def _for_types(
    name: str, symbol: str, a: Fragment, b: Fragment, d: Fragment, types: Mapping[str, str]
) -> Iterator[MatrixInstruction]:
    """One for each pair of types, whose short names fill `{a}` and `{b}` in the symbol."""
    for (a_type, a_name), (b_type, b_name) in itertools.product(types.items(), repeat=2):
        yield MatrixInstruction(
            f"{name}_{a_name}_{b_name}",
            a_type,
            a,
            b,
            d,
            symbol.format(a=a_name, b=b_name),
            "i32",
            accumulator="int32" if a_type == "int8" else "float32",
            other_dtype=b_type if b_type != a_type else "",
        )


def _amd(
    name: str, symbol: str, a: Fragment, d: Fragment, types: Mapping[str, str]
) -> tuple[MatrixInstruction, ...]:
    b = Fragment(tuple(("n" if r == "m" else r, bit) for r, bit in a.lanes), a.slots)
    return tuple(_for_types(name, f"llvm.amdgcn.{symbol}", a, b, d, types))


def _mfma(run: int, symbol: str, types: Mapping[str, str]) -> tuple[MatrixInstruction, ...]:
    """The 32x32 and the 16x16 instruction whose lanes each hold `run` elements."""
    low = run.bit_length() - 1
    slots = " ".join(f"k{bit}" for bit in range(low))
    forms = (
        (f"32x32x{2 * run}", f"m0 m1 m2 m3 m4 k{low}", MFMA_32_RESULT),
        (f"16x16x{4 * run}", f"m0 m1 m2 m3 k{low} k{low + 1}", MFMA_16_RESULT),
    )
    return tuple(
        instruction
        for shape, lanes, d in forms
        for instruction in _amd(
            f"mfma_{shape}", symbol.replace("SHAPE", shape), fragment(lanes, slots), d, types
        )
    )


_MFMA_INT8 = _mfma(8, "mfma.i32.SHAPE.i8", _INT8)
_MFMA_FP8 = "mfma.f32.SHAPE.{a}.{b}"
CDNA2 = _mfma(4, "mfma.i32.SHAPEi8", _INT8)
CDNA3 = _MFMA_INT8 + _mfma(8, _MFMA_FP8, _FNUZ)
CDNA4 = (
    *_mfma(16, "mfma.i32.SHAPE.i8", _INT8),
    *_MFMA_INT8,
    *_mfma(32, "mfma.scale.f32.SHAPE.f8f6f4", _OCP),
    *_mfma(8, _MFMA_FP8, _OCP),
)

_WMMA, _WMMA_INT8 = "wmma_16x16x16", "wmma.i32.16x16x16.iu8"
_RDNA4_OPERAND = fragment("m0 m1 m2 m3 k3", "k0 k1 k2")
RDNA3 = _amd(_WMMA, _WMMA_INT8, WMMA_RDNA3[0].a, WMMA_RDNA3[0].d, _INT8)
RDNA4 = (
    *_amd(_WMMA, _WMMA_INT8, _RDNA4_OPERAND, WMMA_RDNA4[0].d, _INT8),
    *_amd(_WMMA, "wmma.f32.16x16x16.{a}.{b}", _RDNA4_OPERAND, WMMA_RDNA4[0].d, _OCP),
)


def _mma_sync(accumulator: str, types: Mapping[str, str]) -> tuple[MatrixInstruction, ...]:
    symbol = f"mma.sync.aligned.m16n8k32.row.col.{accumulator}.{{a}}.{{b}}.{accumulator}"
    a, b = fragment("k2 k3 m0 m1 m2", "k0 k1 m3 k4"), fragment("k2 k3 n0 n1 n2", "k0 k1 k4")
    return tuple(_for_types("mma_16x8x32", symbol, a, b, MMA_SYNC[0].d, types))


AMPERE = _mma_sync("s32", {"int8": "s8"})
HOPPER = AMPERE + _mma_sync("f32", {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"})
