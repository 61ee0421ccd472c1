"""AMD's instructions on pairs of halves, on bytes and on fp8."""

from __future__ import annotations

from collections.abc import Sequence

from memhammer.arch import MatrixInstruction
from memhammer.backend.arithmetic import Value, i32
from memhammer.backend.llvm import Generator
from memhammer.ir import fp8

_PAIR = "<2 x half>"


def _format_name(dtype: str) -> str:
    return "bf8" if dtype == fp8.E5M2 else "fp8"


class AmdConversions(Generator):
    def select_bytes(self, low: Value, high: Value, positions: Sequence[int]) -> Value:
        selector = int.from_bytes(bytes(positions), "little")
        return self.call("i32", "llvm.amdgcn.perm", high, low, i32(selector))

    def pair_operation(self, op: str, a: Value, b: Value, dtype: str, added: bool) -> Value | None:
        if dtype != "float16":
            return None
        a, b = self.bitcast(a, _PAIR), self.bitcast(b, _PAIR)
        return self.bitcast(self.unfused_product(a, b) if added else self._float(op, a, b), "i32")

    def widen_fp8_pair(self, word: Value, upper: bool, source: str, target: str) -> Value:
        if source not in self.arch.fp8 or (source, target) == (fp8.E5M2, "float16"):
            return super().widen_fp8_pair(word, upper, source, target)
        name, half = _format_name(source), self.constant(upper, "bool")
        if "scaled_convert" in self.arch.features and target in ("float16", "bfloat16"):
            short, kind = ("f16", _PAIR) if target == "float16" else ("bf16", "<2 x bfloat>")
            symbol, one = f"llvm.amdgcn.cvt.scalef32.pk.{short}.{name}", self.constant(1, "float32")
            pair = self.call(kind, symbol, word, one, half)
            return pair if target == "float16" else self.bitcast(pair, "<2 x i16>")
        floats = self.call("<2 x float>", f"llvm.amdgcn.cvt.pk.f32.{name}", word, half)
        if target != "float16":
            return floats
        return self.call(_PAIR, "llvm.amdgcn.cvt.pkrtz", *self.elements(floats))

    def to_fp8(self, floats: Sequence[Value], dtype: str) -> Value:
        if dtype not in self.arch.fp8:
            return super().to_fp8(floats, dtype)
        if dtype == fp8.E4M3:  # the instruction would overflow to NaN
            floats = [self._clamped(value, fp8.FORMATS[dtype].ceiling) for value in floats]
        word, symbol = Value("i32", "poison"), f"llvm.amdgcn.cvt.pk.{_format_name(dtype)}.f32"
        for first in range(0, len(floats), 2):
            pair = floats[first : first + 2]
            word = self.call("i32", symbol, pair[0], pair[-1], word, self.constant(first, "bool"))
        return word

    def multiply_bytes(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        symbol = instruction.symbol
        if "iu8" in symbol:
            signed, clamps = self.constant(True, "bool"), self.constant(False, "bool")
            return self.call(c.type, symbol, signed, a, signed, b, c, clamps)
        if "wmma" in symbol:
            return self.call(c.type, symbol, a, b, c)
        if "f8f6f4" in symbol:  # scales of 0 select the form that has none
            formats = (i32(int(dtype == fp8.E5M2)) for dtype in instruction.dtypes)
            return self.call(c.type, symbol, a, b, c, *formats, *[i32(0)] * 4)
        if instruction.a.count == 8:
            a, b = self.bitcast(a, "i64"), self.bitcast(b, "i64")
        return self.call(c.type, symbol, a, b, c, *[i32(0)] * 3)

    def _clamped(self, value: Value, limit: float) -> Value:
        """A minimum and a maximum would lose a NaN."""
        bound = self.constant(limit, "float32")
        is_beyond = self._float("lt", bound, self.math("fabs", [value]))
        return self.choose(is_beyond, self.math("copysign", [bound, value]), value)
