"""The text and the arguments of a random program, as they grow."""

import contextlib
import itertools
import math
import types
from dataclasses import dataclass

import numpy as np
import tvm
from tvm.script import tirx as T

from tests.generated.serial import numpy_type, run_in_order

_PRIM_FUNC = T.prim_func(s_tir=True)  # made once, since it walks the whole call stack
DTYPES = ("int8", "uint8", "int16", "float16", "bfloat16", "int32", "float32", "int64", "float64")
LARGEST = 60  # every type holds the sum of two such values exactly, so results compare exactly


@dataclass(frozen=True)
class Index:
    """An expression with values from 0 to below `extent`."""

    text: str
    extent: int

    def __str__(self):
        return self.text


def fused(*digits):
    result = digits[0] if digits else Index("0", 1)
    for digit in digits[1:]:
        result = Index(f"({result} * {digit.extent} + {digit})", result.extent * digit.extent)
    return result


@dataclass(frozen=True)
class Program:
    header: str
    body: str
    arguments: dict
    symbols: dict

    @property
    def text(self):
        return self.header + "".join(f"    {line}\n" for line in self.body.splitlines())

    def func(self):
        # TVM finds its own T.reads ill-formed where a loop's counter is a buffer.
        names = {"T": T, "quick": types.SimpleNamespace(prim_func=lambda s_tir: _PRIM_FUNC)}
        text = self.text.replace("@T.prim_func", "@quick.prim_func")
        return tvm.script.from_source(text, names, check_well_formed=False)

    def args(self):
        """Fresh copies, with the strides that the program declares."""
        return [
            a.base.copy()[..., : a.shape[-1]] if getattr(a, "base", None) is not None else a.copy()
            for a in self.arguments.values()
        ]

    def in_order(self):
        args = self.args()
        names = {**dict(zip(self.arguments, args, strict=True)), **self.symbols}
        run_in_order(self.body, names, DTYPES)
        return args


class Writer:
    def __init__(self, rng):
        self.rng, self.data = rng, np.random.default_rng(rng.getrandbits(32))
        self.lines, self.depth, self.numbers = [], 0, itertools.count()
        self.params, self.declarations, self.assumptions = [], [], []
        self.arguments, self.symbols = {}, {}

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def name(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def under(self, *headings):
        for heading in headings:
            self.line(heading + ":")
            self.depth += 1
        yield
        self.depth -= len(headings)

    def scalar(self, value):
        """The number as a literal, a parameter or an element in memory."""
        kind = self.pick("literal", "literal", "parameter", "memory")
        if kind == "memory":
            return f"{self.tensor(np.array([value], 'int32'), 'count')[0]}[0]"
        if kind == "literal":
            return str(value)
        name = self.name("n")
        self.params.append(f"{name}: T.int32")
        self.arguments[name] = np.int32(value)
        return name

    def symbol(self, value, dtype):
        name = self.name("long" if dtype == "int64" else "s")
        self.symbols[name] = value
        self.declarations.append(f"{name} = T.{dtype}()")
        if self.chance(0.5):
            self.assumptions.append(f"T.assume({name} % {math.gcd(value, 16)} == 0)")
        return name

    def values(self, shape, dtype):
        least = 0 if dtype.startswith("u") else -LARGEST
        return self.data.integers(least, LARGEST + 1, shape).astype(numpy_type(dtype))

    def tensor(self, array, prefix, symbolic=False):
        """A new argument: its name, and its shape as the program knows it."""
        name, shape, options = self.name(prefix), list(map(str, array.shape)), ""
        if symbolic:
            dtype = self.pick("int32", "int32", "int64")
            shape = [self.symbol(n, dtype) if self.chance(0.6) else str(n) for n in array.shape]
            if array.ndim > 1 and min(array.shape) > 1 and self.chance(0.5):
                room = [(0, 0)] * (array.ndim - 1) + [(0, self.pick(1, 4, 8))]
                array = np.pad(array, room).copy()[..., : array.shape[-1]]
                steps = [self.symbol(s // array.itemsize, dtype) for s in array.strides[:-1]]
                options = f", strides=({', '.join(steps)}, 1)"
        self.params.append(f"{name}_: T.handle")
        sizes = ", ".join(shape)
        self.declarations.append(
            f'{name} = T.match_buffer({name}_, ({sizes},), "{array.dtype}"{options})'
        )
        self.arguments[name] = array
        return name, shape

    def size(self, value):
        """A symbol that an unused argument's shape gives this value."""
        symbol, name = self.symbol(value, "int32"), self.name("unused")
        self.params.append(f"{name}_: T.handle")
        self.declarations.append(f'{name} = T.match_buffer({name}_, ({symbol},), "int8")')
        self.arguments[name] = np.zeros(value, "int8")
        return symbol

    def program(self):
        lines = (*self.declarations, *self.assumptions)
        header = f"@T.prim_func(s_tir=True)\ndef main({', '.join(self.params)}):\n"
        header += "".join(f"    {line}\n" for line in lines)
        return Program(header, "\n".join(self.lines), self.arguments, self.symbols)
