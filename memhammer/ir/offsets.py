"""Offsets in global memory, and what is known of their alignment."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, from_terms, remembered, terms, total


def global_offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """In elements; int64 unless the whole buffer is known to be smaller than 2 GiB."""
    strides, dtype = _global_strides(buffer)
    pairs = zip(indices, strides, strict=True)
    return total([(ops.as_index(i, dtype) * stride, 1) for i, stride in pairs], dtype)


@remembered
def _global_strides(buffer: Buffer) -> tuple[list[Expr], str]:
    strides: list[Expr] = []
    step = const(1, "int64")
    for size in reversed(buffer.shape):
        strides.insert(0, step)
        step *= ops.cast(size, "int64")
    strides = [ops.cast(stride, "int64") for stride in buffer.strides] or strides
    sizes = (ops.cast(size, "int64") - 1 for size in buffer.shape)
    last = total(((n * stride, 1) for n, stride in zip(sizes, strides, strict=True)), "int64")
    small = last.is_const and abs(last.value) * dtypes.size(buffer.dtype) < 1 << 31
    dtype = "int32" if small else "int64"
    return [ops.cast(stride, dtype) for stride in strides], dtype


def residue(index: Expr, modulus: int) -> Expr:
    """An int64 index with the same remainder by a power of two: 0 if that is proven to be 0.

    Casts and wrapping keep such remainders, so `x + -x % 8` has the residue 0.
    """

    @functools.cache
    def visit(part: Expr, by: int) -> Expr:
        if part.op == "sum":
            parts, constant = terms(part)
            inner = ((visit(atom, by // math.gcd(by, c)), c) for atom, c in parts.items())
            return total(inner, "int64", constant)
        if part.op == "mul":
            return visit(part.args[0], by) * visit(part.args[1], by)
        keeps = part.op == "cast" and part.args[0].dtype in dtypes.INDEX_TYPES
        if keeps or (
            part.op == "floormod" and part.args[1].is_const and not part.args[1].value % by
        ):
            return visit(part.args[0], by)
        return ops.cast(part, "int64")

    parts, constant = terms(visit(index, modulus))
    kept = {atom: c % modulus for atom, c in parts.items() if c * atom.multiple % modulus}
    return from_terms(kept, constant % modulus, "int64")


def is_multiple(index: Expr, modulus: int) -> bool:
    return index.multiple % modulus == 0 or residue(index, modulus).value == 0
