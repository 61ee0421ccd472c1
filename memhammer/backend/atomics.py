"""Atomic updates. LLVM picks the chip's instruction, or a loop where it has none."""

from __future__ import annotations

from typing import ClassVar

from memhammer.backend.arithmetic import Value, llvm_type
from memhammer.backend.llvm import Generator
from memhammer.ir import dtypes
from memhammer.ir.expr import Expr, var
from memhammer.ir.updates import ATOMIC_OPS, COMPARING, updated

_BITWISE = {"bitand": "and", "bitor": "or", "xor": "xor"}


class Atomics(Generator):
    SCOPES: ClassVar[dict[str, str]]  # LLVM's name for who sees each kind of memory
    ATOMIC_NOTE: ClassVar[str] = ""

    def atomic(self, address: Expr, contribution: Expr, position: Expr) -> Value:
        op, dtype = ATOMIC_OPS[position.value], address.value.dtype
        element, count = dtypes.split(contribution.dtype)
        pointer, value = self.expr(address), self.expr(contribution)
        order = f'syncscope("{self.SCOPES[address.value.scope]}") monotonic'
        if op in COMPARING or element != dtype or dtype == "bool":
            return self._swap_until_done(op, pointer, dtype, value, element, order)
        if dtype == "bfloat16":
            value = self.bitcast(value, "bfloat" if count == 1 else f"<{count} x bfloat>")
        if dtypes.is_float(dtype):
            name = "f" + op
        else:
            name = _BITWISE.get(op) or "u" * (op != "add" and not dtypes.is_signed(dtype)) + op
        text = (
            f"atomicrmw {name} {pointer}, {value} {order}, align {dtypes.size(contribution.dtype)}"
        )
        return self.make(value.type, text + self.ATOMIC_NOTE)

    def _swap_until_done(
        self, op: str, pointer: Value, dtype: str, value: Value, value_dtype: str, order: str
    ) -> Value:
        bits, size = f"i{8 * dtypes.size(dtype)}", dtypes.size(dtype)
        expected = self._alloca(bits)
        first = self.make(bits, f"load atomic {bits}, {pointer} {order}, align {size}")
        self.do(f"store {first}, {expected}")
        again, done = self.new_label(), self.new_label()
        self.do(f"br label %{again}")
        self.start(again)
        seen = self.make(bits, f"load {bits}, {expected}")
        old, given = var("old", dtype), var("contribution", value_dtype)
        self.values[old], self.values[given] = self._from_bits(seen, dtype), value
        new = self.expr(updated(op, old, given))
        new = (
            self.make(bits, f"zext {new} to {bits}") if dtype == "bool" else self.bitcast(new, bits)
        )
        swap = f"cmpxchg {pointer}, {seen}, {new} {order} monotonic, align {size}"
        result = self.make(f"{{{bits}, i1}}", swap)
        self.do(f"store {self.make(bits, f'extractvalue {result}, 0')}, {expected}")
        self.do(f"br {self.make('i1', f'extractvalue {result}, 1')}, label %{done}, label %{again}")
        self.start(done)
        return result

    def _from_bits(self, bits: Value, dtype: str) -> Value:
        if dtype == "bool":
            return self._from_memory(bits, dtype)
        return self.bitcast(bits, llvm_type(dtype))
