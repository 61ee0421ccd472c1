"""Scalar and vector arithmetic as LLVM instructions.

bf16 and fp8 travel as integers, and vectors of bytes as whole words, which LLVM would take apart.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from memhammer.ir import dtypes, fp8
from memhammer.ir.expr import Expr

_NATIVE = {"float16": "half", "float32": "float", "float64": "double", "bool": "i1", "void": "void"}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "mod": "frem"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq"}
_PLAIN = {"add": "add", "sub": "sub", "mul": "mul", "shl": "shl", "xor": "xor"}
_PLAIN |= {"bitand": "and", "bitor": "or"}
_MATH = {"popcount": "ctpop", "nearbyint": "rint"}
_EXPONENT = 0x7F800000  # of a float32


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def i32(number: int) -> Value:
    return Value("i32", str(number))


def llvm_type(dtype: str) -> str:
    element, count = dtypes.split(dtype)
    if dtypes.is_packed_bytes(dtype):
        element, count = "int32", count // 4
    scalar = _NATIVE.get(element) or f"i{dtypes.BITS[element]}"
    return scalar if count == 1 else f"<{count} x {scalar}>"


def _short_reciprocal(left: Expr, right: Expr) -> tuple[int, int] | None:
    """(factor, shift) that divide a small index within 32 bits. LLVM, which does not know the
    range, would take the upper half of a 64-bit product."""
    if left.dtype != "int32" or left.lo < 0 or not right.is_const or right.value < 1:
        return None
    shift = (left.hi * right.value).bit_length()
    factor = -(-(1 << shift) // right.value)
    return (factor, shift) if shift < 31 and left.hi * factor < 1 << 31 else None


class Arithmetic:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.metadata: list[str] = []
        self.added_products: set[Expr] = set()
        self._names = itertools.count()

    def do(self, text: str) -> None:
        self.lines.append("  " + text)

    def make(self, kind: str, text: str) -> Value:
        name = f"%v{next(self._names)}"
        self.do(text if kind == "void" else f"{name} = {text}")
        return Value(kind, name)

    def call(self, kind: str, name: str, *args: Value) -> Value:
        """LLVM declares its own intrinsics on first use."""
        return self.make(kind, f"call {kind} @{name}({', '.join(map(str, args))})")

    def bitcast(self, value: Value, kind: str) -> Value:
        return value if value.type == kind else self.make(kind, f"bitcast {value} to {kind}")

    def vector(self, elements: Sequence[Value]) -> Value:
        if len(elements) == 1:
            return elements[0]
        result = Value(f"<{len(elements)} x {elements[0].type}>", "poison")
        for position, element in enumerate(elements):
            result = self.make(result.type, f"insertelement {result}, {element}, i32 {position}")
        return result

    def elements(self, vector: Value) -> list[Value]:
        if not vector.type.startswith("<"):
            return [vector]
        count, _, kind = vector.type[1:-1].split()
        return [self.make(kind, f"extractelement {vector}, i32 {i}") for i in range(int(count))]

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        return self.make(a.type, f"select {condition}, {a}, {b}")

    def integer(self, instruction: str, word: Value, other: Value | int) -> Value:
        operand = other.name if isinstance(other, Value) else dtypes.wrap(other, "int32")
        return self.make(word.type, f"{instruction} {word}, {operand}")

    def constant(self, number: float, dtype: str) -> Value:
        kind = llvm_type(dtype)
        if not dtypes.is_float(dtype):
            return Value(kind, str(bool(number)).lower() if dtype == "bool" else str(number))
        with np.errstate(over="ignore"):
            rounded = np.array(number).astype(getattr(ml_dtypes, dtype, dtype))
        if dtype not in _NATIVE:
            return Value(kind, str(rounded.view(f"i{rounded.itemsize}")))
        return Value(kind, "0x" + struct.pack(">d", float(rounded)).hex().upper())

    def operation(self, expr: Expr, args: list[Value]) -> Value:
        kind = llvm_type(expr.dtype)
        match expr.op:
            case "cast":
                return self.convert(args[0], expr.args[0].dtype, expr.dtype)
            case "reinterpret" if "bool" in expr.dtype + expr.args[0].dtype:
                return self.make(
                    kind, f"{'trunc' if 'bool' in expr.dtype else 'zext'} {args[0]} to {kind}"
                )
            case "reinterpret":
                return self.bitcast(args[0], kind)
            case "extract":
                return self.make(kind, f"extractelement {args[0]}, i32 {expr.value}")
            case "select":
                return self.choose(*args)
            case "not":
                return self.make(kind, f"xor {args[0]}, true")
            case "and":  # a select keeps poison in a later condition from spreading
                return functools.reduce(lambda a, b: self.choose(a, b, Value("i1", "false")), args)
            case "or":
                return functools.reduce(lambda a, b: self.choose(a, Value("i1", "true"), b), args)
        dtype = expr.args[0].dtype
        if not dtypes.is_float(dtype):
            return self._integer(expr, *args)
        if dtype in _NATIVE and expr in self.added_products:
            return self.unfused_product(*args)
        if dtype in _NATIVE:
            return self._float(expr.op, *args)
        result = self._float(expr.op, *(self.convert(arg, dtype, "float32") for arg in args))
        return result if expr.dtype == "bool" else self.convert(result, "float32", dtype)

    def unfused_product(self, a: Value, b: Value) -> Value:
        """`a * b`, rounded before anything is added to it.

        No fusion sees through `canonicalize`, and a product needs no instruction for it.
        (`llvm.arithmetic.fence` aborts AMD's code generator on values that all lanes share.)
        """
        return self.call(a.type, "llvm.canonicalize", self._float("mul", a, b))

    def _float(self, op: str, a: Value, b: Value) -> Value:
        if op in _FLOAT_TESTS:
            return self.make("i1", f"fcmp {_FLOAT_TESTS[op]} {a}, {b.name}")
        if op in ("min", "max"):
            return self.call(a.type, f"llvm.{op}num", a, b)
        if op in ("floordiv", "floormod"):
            whole = self.call(a.type, "llvm.floor", self._float("div", a, b))
            return (
                whole if op == "floordiv" else self._float("sub", a, self._float("mul", whole, b))
            )
        return self.make(a.type, f"{_FLOAT_OPS[op]} {a}, {b.name}")

    def _integer(self, expr: Expr, a: Value, b: Value) -> Value:
        op, (left, right) = expr.op, expr.args
        signed = dtypes.is_signed(left.dtype)
        sign = "s" if signed else "u"
        if op in _PLAIN:
            return self.make(a.type, f"{_PLAIN[op]} {a}, {b.name}")
        if op in _FLOAT_TESTS:
            return self.make("i1", f"icmp {'eq' if op == 'eq' else sign + op} {a}, {b.name}")
        if op in ("min", "max"):
            return self.call(a.type, f"llvm.{sign}{op}", a, b)
        if op == "shr":
            return self.make(a.type, f"{'ashr' if signed else 'lshr'} {a}, {b.name}")
        floors, remainder = op.startswith("floor"), op.endswith("mod")
        if floors and right.is_const and right.value > 0 and right.value.bit_count() == 1:
            shift = f"{'ashr' if signed else 'lshr'} {a}, {right.value.bit_length() - 1}"
            return self.make(a.type, f"and {a}, {right.value - 1}" if remainder else shift)
        if right.lo <= 0 <= right.hi:  # a guarded division is computed in all lanes
            b = self.choose(self.make("i1", f"icmp eq {b}, 0"), Value(b.type, "1"), b)
        if not remainder and (short := _short_reciprocal(left, right)):
            return self.integer("lshr", self.integer("mul", a, short[0]), short[1])
        if left.lo >= 0 and right.lo >= 0:
            return self.make(a.type, f"{'urem' if remainder else 'udiv'} {a}, {b.name}")
        quotient, rest = (self.make(a.type, f"{name} {a}, {b.name}") for name in ("sdiv", "srem"))
        if not floors:
            return rest if remainder else quotient
        differ = self.make("i1", f"icmp slt {self.make(a.type, f'xor {rest}, {b.name}')}, 0")
        adjust = self.choose(self.make("i1", f"icmp ne {rest}, 0"), differ, Value("i1", "false"))
        if remainder:
            return self.choose(adjust, self.make(a.type, f"add {rest}, {b.name}"), rest)
        return self.choose(adjust, self.make(a.type, f"sub {quotient}, 1"), quotient)

    def math(self, name: str, args: Sequence[Value]) -> Value:
        if name == "clz":
            return self.call(args[0].type, "llvm.ctlz", args[0], Value("i1", "false"))
        return self.call(args[0].type, f"llvm.{_MATH.get(name, name)}", *args)

    def convert(self, value: Value, source: str, target: str) -> Value:
        kind = llvm_type(target)
        if source == target:
            return value
        if target in fp8.FORMATS:
            word = self.to_fp8([self.convert(value, source, "float32")], target)
            return self.make(kind, f"trunc {word} to {kind}")
        if source in fp8.FORMATS:
            return self.from_fp8(self.make("i32", f"zext {value} to i32"), 0, source, target)
        if source == "bfloat16":
            bits = self.make("i32", f"shl {self.make('i32', f'zext {value} to i32')}, 16")
            return self.convert(self.bitcast(bits, "float"), "float32", target)
        if target == "bfloat16":
            wide = self.convert(value, source, "float32")
            return self.bitcast(self.make("bfloat", f"fptrunc {wide} to bfloat"), kind)
        if value.type == kind:
            return value
        grows = source == "bool" or dtypes.size(target) > dtypes.size(source)
        match dtypes.is_float(source), dtypes.is_float(target):
            case True, True:
                how = "fpext" if grows else "fptrunc"
            case True, False:
                how = "fptosi" if dtypes.is_signed(target) else "fptoui"
            case False, True:
                how = "sitofp" if dtypes.is_signed(source) else "uitofp"
            case _:
                how = "trunc" if not grows else "sext" if dtypes.is_signed(source) else "zext"
        return self.make(kind, f"{how} {value} to {kind}")

    def fp8_pair_as_halves(self, word: Value, upper: bool, dtype: str) -> Value:
        raise NotImplementedError

    def widen_fp8_pair(self, word: Value, upper: bool, source: str, target: str) -> Value:
        """Two bytes of a word, as whichever of float16, bfloat16 and float32 suits the target."""
        return self.fp8_pair_as_halves(word, upper, source)

    def from_fp8(self, word: Value, position: int, source: str, target: str) -> Value:
        pair = self.widen_fp8_pair(word, position >= 2, source, target)
        value = self.elements(pair)[position % 2]
        dtype = {"half": "float16", "float": "float32", "i16": "bfloat16"}[value.type]
        if target != "bfloat16" or dtype == target:
            return self.convert(value, dtype, target)
        bits = self.bitcast(self.convert(value, dtype, "float32"), "i32")  # nothing to round
        return self.make("i16", f"trunc {self.integer('lshr', bits, 16)} to i16")

    def to_fp8(self, floats: Sequence[Value], dtype: str) -> Value:
        """One or four float32 values as the bytes of a word. After one, the rest are undefined."""
        codes = [self._fp8_code(value, fp8.FORMATS[dtype]) for value in floats]
        placed = (self.integer("shl", code, 8 * i) for i, code in enumerate(codes))
        return functools.reduce(lambda a, b: self.integer("or", a, b), placed)

    def _fp8_code(self, value: Value, form: fp8.Format) -> Value:
        """Adding a power of two whose last place is the result's lets the adder do the rounding."""
        bits, dropped = self.bitcast(value, "i32"), 23 - form.mantissa_bits
        magnitude = self.integer("and", bits, 0x7FFFFFFF)
        ceiling, least_normal = int(np.float32(form.ceiling).view("int32")), 128 - form.bias << 23
        clamped = self.call("i32", "llvm.umin", magnitude, i32(ceiling))
        exponent = self.integer("and", clamped, _EXPONENT)
        exponent = self.call("i32", "llvm.umax", exponent, i32(least_normal))
        power = self.integer("add", exponent, dropped << 23)
        rounded = self._float("add", self.bitcast(clamped, "float"), self.bitcast(power, "float"))
        steps = self.integer("sub", self.bitcast(rounded, "i32"), power)
        binades = self.integer("lshr", self.integer("sub", exponent, least_normal), dropped)
        code = self.integer("add", steps, binades)
        signed = self.integer("or", code, self.integer("and", self.integer("lshr", bits, 24), 0x80))
        if form.nan == 0x80:  # which leaves no negative zero
            signed = self.choose(self.make("i1", f"icmp eq {code}, 0"), code, signed)
        is_nan = self.make("i1", f"icmp ugt {magnitude}, {_EXPONENT}")
        return self.choose(is_nan, i32(form.nan), signed)
