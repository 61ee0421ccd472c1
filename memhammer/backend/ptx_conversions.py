"""NVIDIA's instructions on pairs of halves, on bytes and on fp8."""

from __future__ import annotations

from collections.abc import Sequence

from memhammer.backend.arithmetic import Value, i32
from memhammer.backend.llvm import Generator
from memhammer.ir import fp8

FP8_NAMES = {fp8.E4M3: "e4m3", fp8.E5M2: "e5m2"}
_REGISTERS = {"i16": "h", "i32": "r", "float": "f"}
_E5M2_OVERFLOW = 61440.0  # halfway from the largest number to the next power of two
# Ampere has only this instruction for bfloat16. The constants are pairs of 1, -1 and -0.
_AS_FMA = {
    "add": ("$1, $3, $2", 0x3F803F80),
    "sub": ("$2, $3, $1", 0xBF80BF80),
    "mul": ("$1, $2, $3", 0x80008000),
}


class PtxConversions(Generator):
    def _pure(self, kind: str, text: str, *inputs: Value) -> Value:
        registers = ",".join(_REGISTERS[x] for x in (kind, *(value.type for value in inputs)))
        call = f'call {kind} asm "{text};", "={registers}"({", ".join(map(str, inputs))})'
        return self.make(kind, call + " memory(none) nounwind willreturn")

    def select_bytes(self, low: Value, high: Value, positions: Sequence[int]) -> Value:
        selector = sum(position << 4 * i for i, position in enumerate(positions))
        return self.call("i32", "llvm.nvvm.prmt", low, high, i32(selector))

    def pair_operation(self, op: str, a: Value, b: Value, dtype: str, added: bool) -> Value | None:
        if dtype == "float16":
            return self._pure("i32", f"{op}.rn.f16x2 $0, $1, $2", a, b)
        operands, constant = _AS_FMA[op]
        return self._pure("i32", f"fma.rn.bf16x2 $0, {operands}", a, b, i32(constant))

    def widen_fp8_pair(self, word: Value, upper: bool, source: str, target: str) -> Value:
        if source not in self.arch.fp8 or source == fp8.E5M2:  # which is half of a float16
            return super().widen_fp8_pair(word, upper, source, target)
        pair = self.elements(self.bitcast(word, "<2 x i16>"))[upper]
        return self.bitcast(self._pure("i32", "cvt.rn.f16x2.e4m3x2 $0, $1", pair), "<2 x half>")

    def to_fp8(self, floats: Sequence[Value], dtype: str) -> Value:
        if dtype not in self.arch.fp8:
            return super().to_fp8(floats, dtype)
        text = f"cvt.rn.satfinite.{FP8_NAMES[dtype]}x2.f32 $0, $1, $2"
        pairs = [floats[first : first + 2] for first in range(0, len(floats), 2)]
        halves = [self._pure("i16", text, pair[-1], pair[0]) for pair in pairs]
        word = self.bitcast(self.vector([halves[0], halves[-1]]), "i32")
        for position, value in enumerate(floats if dtype == fp8.E5M2 else ()):
            # The instruction saturates, and infinity is the next code.
            limit = self.constant(_E5M2_OVERFLOW, "float32")
            overflows = self._float("le", limit, self.math("fabs", [value]))
            word = self.integer("add", word, self.choose(overflows, i32(1 << 8 * position), i32(0)))
        return word
