"""Recognize the shifts and masks that take a small integer, such as an int4, out of a word."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from memhammer.ir import dtypes
from memhammer.ir.expr import Expr


class BitField(NamedTuple):
    """`width` bits of `source` from bit `start` on, as a number, plus `offset`."""

    source: Expr
    start: int
    width: int
    signed: bool
    offset: int = 0

    def fits(self, dtype: str) -> bool:
        least, greatest = dtypes.limits(dtype)
        first = self.offset - (self.signed << self.width - 1)
        return least <= first and first + (1 << self.width) - 1 <= greatest

    def low_bits(self, count: int, signed: bool) -> BitField | None:
        if self.offset or not 0 < count <= self.width:
            return None
        return self._replace(width=count, signed=signed)

    def without_low_bits(self, count: int) -> BitField | None:
        if self.offset or not 0 <= count < self.width:
            return None
        return self._replace(start=self.start + count, width=self.width - count)


def bit_field(expr: Expr, definition: Callable[[Expr], Expr]) -> BitField:
    """Any integer is at least a field of itself. `definition` looks through a name."""
    found = _narrower(definition(expr), definition)
    if found and found.fits(expr.dtype):
        return found
    return BitField(expr, 0, dtypes.BITS[expr.dtype], dtypes.is_signed(expr.dtype))


def _narrower(expr: Expr, definition: Callable[[Expr], Expr]) -> BitField | None:
    bits, signed = dtypes.BITS[expr.dtype], dtypes.is_signed(expr.dtype)
    if not expr.args or "int" not in expr.args[0].dtype or expr.op in ("load", "extract", "call"):
        return None
    if expr.op == "cast":
        inner = bit_field(expr.args[0], definition)
        return inner if inner.fits(expr.dtype) else inner.low_bits(bits, signed)
    if expr.op == "sum" and expr.value[0] == (1,):
        inner = bit_field(expr.args[0], definition)
        return inner._replace(offset=inner.offset + expr.value[1])
    if expr.op == "sum" or len(expr.args) != 2 or not expr.args[1].is_const:
        return None
    inner, number = bit_field(expr.args[0], definition), int(expr.args[1].value)
    match expr.op:
        case "add" | "sub":
            return inner._replace(offset=inner.offset + (number if expr.op == "add" else -number))
        case "bitand" if number > 0 and (number + 1).bit_count() == 1:
            return inner.low_bits(number.bit_length(), signed=False)
        case "floormod" if number > 0 and number.bit_count() == 1:
            return inner.low_bits(number.bit_length() - 1, signed=False)
        case "floordiv" if number > 0 and number.bit_count() == 1:
            return inner.without_low_bits(number.bit_length() - 1)
        case "xor" if number == 1 << inner.width - 1 and not (inner.signed or inner.offset):
            return inner._replace(signed=True, offset=number)
        case "shr":
            raised = definition(expr.args[0])
            if raised.op == "shl" and raised.args[1].is_const and raised.args[1].value <= number:
                up = raised.args[1].value
                kept = bit_field(raised.args[0], definition).low_bits(bits - up, signed)
                return kept and kept.without_low_bits(number - up)
            return inner.without_low_bits(number)
    return None
