"""Elements narrower than a register, computed and converted a pair or a word at a time.

Lowering writes one operation for each element and packs the results. This finds the pairs again.
The single operations that they replace are left for LLVM to drop.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

from memhammer.arch import Arch
from memhammer.backend.arithmetic import Arithmetic, Value, i32, llvm_type
from memhammer.backend.bit_fields import bit_field
from memhammer.ir import dtypes, fp8, ops
from memhammer.ir.expr import Expr

_BOTH_HALVES = 0x00010001
# The bits of the float whose last place is 1, and how many low bits then hold an integer.
_UNIT_SPACING = {"float16": (0x6400, 10), "bfloat16": (0x4300, 7)}
_DEEPEST_PAIR = 6  # operations; shared operands would make deeper searches exponential


class Byte(NamedTuple):
    word: Value
    position: int


class Packed(Arithmetic):
    arch: Arch
    values: ChainMap[Expr, Value]
    definitions: dict[Expr, Expr]

    def expr(self, expr: Expr) -> Value:
        raise NotImplementedError

    def select_bytes(self, low: Value, high: Value, positions: Sequence[int]) -> Value:
        """A word of four of these eight bytes."""
        raise NotImplementedError

    def pair_operation(self, op: str, a: Value, b: Value, dtype: str, added: bool) -> Value | None:
        """`op` on two words of halves, if the chip has that. `added` forbids fusing it."""
        raise NotImplementedError

    def narrow_pair(self, pair: Sequence[Expr], dtype: str) -> Value:
        kind = "<2 x half>" if dtype == "float16" else "<2 x bfloat>"
        wide = self.vector([self.expr(value) for value in pair])
        return self.bitcast(self.make(kind, f"fptrunc {wide} to {kind}"), "i32")

    def definition(self, expr: Expr) -> Expr:
        """What a name stands for, unless memory could have changed since."""
        found = self.definitions.get(expr, expr)
        return expr if found.buffers else found

    def pack(self, vector: Expr) -> Value:
        element, count = dtypes.split(vector.dtype)
        if dtypes.is_packed_bytes(vector.dtype):
            words = [self._word_of_bytes(vector.args[i : i + 4]) for i in range(0, count, 4)]
        elif element in dtypes.HALF_TYPES and count % 2 == 0 and not vector.buffers:
            pairs = [vector.args[i : i + 2] for i in range(0, count, 2)]
            found = [self._pair(low, high, _DEEPEST_PAIR) for low, high in pairs]
            if not any(found):
                return self.vector([self.expr(arg) for arg in vector.args])
            words = [word or self._joined(pair) for word, pair in zip(found, pairs, strict=True)]
        else:
            return self.vector([self.expr(arg) for arg in vector.args])
        return self.bitcast(self.vector(words), llvm_type(vector.dtype))

    def byte(self, element: Expr, position: int = 0) -> Byte:
        """Where a byte of an element is, without first taking the element out of its vector."""
        source, size = self.definition(element), dtypes.size(element.dtype)
        if source.op == "extract" and dtypes.size(source.args[0].dtype) % 4 == 0:
            index, position = divmod(source.value * size + position, 4)
            whole = self.expr(source.args[0])
            if (count := dtypes.size(source.args[0].dtype) // 4) == 1:
                return Byte(self.bitcast(whole, "i32"), position)
            words = self.bitcast(whole, f"<{count} x i32>")
            return Byte(self.make("i32", f"extractelement {words}, i32 {index}"), position)
        value = self.expr(element)
        return Byte(value if size == 4 else self.make("i32", f"zext {value} to i32"), position)

    def extract_byte(self, element: Expr) -> Value:
        word, position = self.byte(element)
        return self.make("i8", f"trunc {self.integer('lshr', word, 8 * position)} to i8")

    def widen_fp8(self, element: Expr, target: str) -> Value:
        """Together with its neighbour in the word; LLVM merges the two identical conversions."""
        word, position = self.byte(element)
        return self.from_fp8(word, position, element.dtype, target)

    def _joined(self, pair: Sequence[Expr]) -> Value:
        return self.bitcast(self.vector([self.expr(half) for half in pair]), "i32")

    def _word_of_bytes(self, elements: Sequence[Expr]) -> Value:
        sources = [self.definition(element) for element in elements]
        if all(source.is_const for source in sources):
            values = (int(self.expr(source).name) & 0xFF for source in sources)
            return i32(int.from_bytes(bytes(values), "little", signed=True))
        if elements[0].dtype in fp8.FORMATS and all(source.op == "cast" for source in sources):
            wide = [self.expr(ops.cast(source.args[0], "float32")) for source in sources]
            return self.to_fp8(wide, elements[0].dtype)
        first = sources[0]
        if first.op == "extract" and first.value % 4 == 0:
            run = (ops.extract(first.args[0], first.value + i) for i in range(4))
            if all(a is b for a, b in zip(run, sources, strict=True)):
                return self.byte(first).word
        a, b, c, d = map(self.byte, elements)
        return self.select_bytes(self._gathered(a, b, 1), self._gathered(c, d, 1), (0, 1, 4, 5))

    def _gathered(self, low: Byte, high: Byte, distance: int) -> Value:
        """A word with `low` in its first byte and `high` that many bytes further."""
        positions = [low.position] * distance + [4 + high.position] * (4 - distance)
        return self.select_bytes(low.word, high.word, positions)

    def _pair(self, low: Expr, high: Expr, depth: int) -> Value | None:
        """The word of two 16-bit floats, if it can be had for less than each of them alone."""
        low, high, dtype = self.definition(low), self.definition(high), low.dtype
        if low.op != high.op or not depth:
            return None
        if low.op == "cast" and low.args[0].dtype == high.args[0].dtype:
            sources = low.args[0], high.args[0]
            if sources[0].dtype == "float32":
                return self.narrow_pair(sources, dtype)
            return self._from_small_integers(sources, dtype) if "int" in sources[0].dtype else None
        if low.op in ("add", "sub", "mul"):
            operands = zip(low.args, high.args, strict=True)
            a, b = (self._pair(*pair, depth - 1) or self._joined(pair) for pair in operands)
            added = not self.added_products.isdisjoint((low, high))
            return self.pair_operation(low.op, a, b, dtype, added)
        return None

    def _from_small_integers(self, pair: Sequence[Expr], dtype: str) -> Value | None:
        """Put the bits into the mantissa of 1024.0 (128.0 for bfloat16), and subtract that."""
        base, room = _UNIT_SPACING[dtype]
        places, mask, flips, excess = [], 0, 0, 0
        for half, field in enumerate(bit_field(expr, self.definition) for expr in pair):
            sign = field.signed << field.width - 1
            bias = sign - field.offset
            if field.width > min(room, 8) or not 0 <= bias < 1 << room:
                return None
            if dtypes.size(field.source.dtype) > 4:
                return None
            word, position = self.byte(field.source, field.start // 8)
            places.append(Byte(self.integer("lshr", word, field.start % 8), position))
            mask |= (1 << field.width) - 1 << 16 * half
            flips |= sign << 16 * half
            excess |= bias << 16 * half
        bits = self.integer("and", self._gathered(places[0], places[1], 2), mask)
        raised = self.integer("xor", bits, base * _BOTH_HALVES | flips)
        return self.pair_operation("sub", raised, i32(base * _BOTH_HALVES | excess), dtype, False)

    def fp8_pair_as_halves(self, word: Value, upper: bool, dtype: str) -> Value:
        """Every fp8 value is a float16: move its fields into place, and correct the bias."""
        form = fp8.FORMATS[dtype]
        spread = self.select_bytes(word, i32(0), (4, 2 * upper, 4, 2 * upper + 1))
        if dtype == fp8.E5M2:
            return self.bitcast(spread, "<2 x half>")
        magnitude = self.integer("and", self.integer("lshr", spread, 1), 0x3F80 * _BOTH_HALVES)
        sign = self.integer("and", spread, 0x8000 * _BOTH_HALVES)
        if dtype == fp8.E4M3:  # only a NaN's magnitude carries into the exponent's top bit
            carried = self.integer("add", magnitude, 0x0080 * _BOTH_HALVES)
            nan = self.integer("and", carried, 0x4000 * _BOTH_HALVES)
        else:  # only a NaN has a sign and no magnitude
            carried = self.integer("sub", i32(0x4000 * _BOTH_HALVES), magnitude)
            flag = self.integer("and", carried, self.integer("lshr", sign, 1))
            nan = self.integer("mul", self.integer("lshr", flag, 14), 0x7E00)
        bits = self.integer("or", self.integer("or", magnitude, sign), nan)
        gain = self.vector([self.constant(2 ** (15 - form.bias), "float16")] * 2)
        return self._float("mul", self.bitcast(bits, "<2 x half>"), gain)
