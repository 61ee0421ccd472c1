"""Elementwise expressions at the ends of their types."""

import functools

import numpy as np

from tests.generated.kernel import kernel
from tests.generated.oracle.arithmetic import FUNCTIONS, Undefined, function, limits, numpy_type

_INTEGERS = ("int8", "uint8", "int16", "uint16", "uint32", "uint64", *["int32", "int64"] * 4)
_FLOATS = ("float32", "float32", "float16", "bfloat16", "float64")
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5, np.inf, -np.inf, np.nan)


class _Expressions:
    """Random expressions of one loop's index."""

    def __init__(self, w, i):
        self.w, self.i = w, i

    def load(self, values, dtype):
        return f"{self.w.tensor(np.array(values, numpy_type(dtype)), 'data')[0]}[{self.i}]"

    def draw(self, *options):
        return [self.w.pick(*options) for _ in range(self.i.extent)]

    def literal(self, dtype, *values):
        least, most = limits(dtype)
        return f"T.{dtype}({min(max(self.w.pick(*values), least), most, 2**63 - 1)})"

    def leaf(self, dtype):
        w, (least, most) = self.w, limits(dtype)
        small = range(max(least, -20), 21)
        match w.pick(
            "index", "index", "small", "small", "ends", "scalar", "difference", "difference"
        ):
            case "index":
                return f'T.Cast("{dtype}", {self.i})'
            case "small":
                return self.load(self.draw(*small), dtype)
            case "ends":
                return self.load(
                    self.draw(least, least + 1, 0, 1, most // 2, most - 1, most), dtype
                )
            case "scalar":
                return w.parameter(w.pick(least, most, most // 3, *small[::8]), dtype)
        base = w.pick(most - 21, most // 5 * 4, least + 21)  # small, though neither side is
        a, b = (self.load([base + x for x in self.draw(*small)], dtype) for _ in range(2))
        return f"({a} - {b})"

    def integer(self, dtype, depth):
        if depth == 0:
            return self.leaf(dtype)
        w, (least, most) = self.w, limits(dtype)
        inner = functools.partial(self.integer, dtype, depth - 1)
        divisor = self.literal(dtype, 2, 3, 7, 8, 10, 100, most, *[-3] * (least < 0))
        match w.pick(*["divide", "cast"] * 3, "scale", "add", "pair", "shift", "select", "hash"):
            case "divide":
                dividend = w.pick(
                    inner(), f"({self.leaf(dtype)} * {self.literal(dtype, 6, 10, 12)})"
                )
                forms = (
                    "({} // {})",
                    "({} % {})",
                    "({} % {})",
                    "T.truncdiv({}, {})",
                    "T.truncmod({}, {})",
                )
                return w.pick(*forms).format(dividend, divisor)
            case "cast":
                return f'T.Cast("{dtype}", {self.integer(w.pick(*_INTEGERS), depth - 1)})'
            case "scale":
                return f"({inner()} * {self.literal(dtype, -1, 3, 16, 1000, most // 64)})"
            case "add":
                term = self.literal(dtype, 1, 100, most - 70, least + 70)
                return f"({inner()} {w.pick('+', '-')} {term})"
            case "pair":
                forms = (
                    *(f"({{}} {op} {{}})" for op in "+-*&|^"),
                    "T.min({}, {})",
                    "T.max({}, {})",
                )
                return w.pick(*forms).format(inner(), inner())
            case "shift":
                by = self.literal(dtype, 1, 4, most.bit_length() // 2, most.bit_length() - 1)
                return f"({inner()} {w.pick('>>', '>>', '<<')} {by})"
            case "select":
                other = w.pick(inner(), self.literal(dtype, 0, 5, most))
                test = f"{inner()} {w.pick('<', '<=', '==', '>')} {other}"
                return (
                    f"T.{w.pick('if_then_else', 'Select')}({test}, {inner()}, {self.leaf(dtype)})"
                )
        factor = self.literal("int64", 1103515245, 2654435761, 40503, 1 << 32)
        narrowed = f'T.Cast("{dtype}", T.Cast("int64", {self.i}) * {factor} + T.int64(12345))'
        return f"({narrowed} {w.pick('>>', '//', '%')} {self.literal(dtype, 3, 5, 7)})"

    def real(self, dtype, depth):
        w = self.w
        if depth == 0:
            return self.load(self.draw(*(x for x in _SPECIAL if x not in (0.5, -2.5))), dtype)
        a, b = self.real(dtype, depth - 1), self.real(dtype, w.pick(0, depth - 1))
        b = w.pick(a, b, b, b)
        match w.pick("pair", "pair", "select", "select", "cast", "rounded"):
            case "pair":
                forms = ("({} + {})", "({} - {})", "({} * {})", "T.min({}, {})", "T.max({}, {})")
                return w.pick(*forms).format(a, b)
            case "select":
                comparisons = (f"{a} {op} {b}" for op in ("<", "<=", ">", "==", "!="))
                test = w.pick(*comparisons, *[f"T.isnan({a})"] * (dtype != "bfloat16"))
                return f"T.if_then_else({w.pick('', 'not ')}{test}, {a}, T.{dtype}(7))"
            case "cast":
                return f'T.Cast("{dtype}", {self.real(w.pick(*_FLOATS), depth - 1)})'
        wide = self.load(self.draw(257, 2049, 2051, -4097, 65519, 65520, 1e6), "float32")
        return f'T.Cast("{dtype}", T.Cast("{w.pick("float16", "bfloat16")}", {wide}))'

    def call(self, dtype):
        name, rows = self.w.pick(*FUNCTIONS, *["pow"] * 4), []
        while len(rows) < self.i.extent:
            args = [self.w.pick(*_SPECIAL) for _ in range(1 + (name in ("pow", "copysign")))]
            try:
                with np.errstate(all="ignore"):
                    function(name, *args)
            except Undefined:
                continue
            rows.append(args)
        return f"T.{name}({', '.join(self.load(x, dtype) for x in zip(*rows, strict=True))})"


def _elementwise(w, dtype, value):
    with kernel(w) as k, k.units() as unit, k.copy(0.3), k.loop(k.length()) as i:
        k.assign(k.array(dtype)(unit, i), value(_Expressions(w, i)))


def integers(w):
    dtype = w.pick(*_INTEGERS)
    _elementwise(w, dtype, lambda e: e.integer(dtype, w.pick(1, 1, 2, 2, 3)))


def long_product(w):
    """Multiplying it out would take exponential time."""
    dtype, count = w.pick("int32", "uint32", "int64"), w.pick(4, 9, 11)

    def product(e):
        return " * ".join(
            f"({e.load(e.draw(0, 1, 2), dtype)} + T.{dtype}(1))" for _ in range(count)
        )

    _elementwise(w, dtype, product)


def floats(w):
    dtype = w.pick(*_FLOATS)
    _elementwise(w, dtype, lambda e: e.real(dtype, w.pick(1, 2, 3)))


def functions(w):
    dtype = w.pick("float32", "float32", "float16")
    _elementwise(w, dtype, lambda e: e.call(dtype))
