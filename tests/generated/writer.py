"""The text and the arguments of a random program, as they grow."""

import contextlib
import itertools
import math
from dataclasses import dataclass

import numpy as np

from tests.generated.oracle.arithmetic import is_float, numpy_type
from tests.generated.program import Program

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


class Writer:
    def __init__(self, rng):
        self.rng, self.data = rng, np.random.default_rng(rng.getrandbits(32))
        self.lines, self.depth, self.numbers = [], 0, itertools.count()
        self.arguments, self.declarations, self.pitches = {}, {}, {}
        self.symbols, self.assumptions = {}, []
        self.non_finite = 0  # the share of infinities and NaNs among new floats; 1 is all NaN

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
        return str(value) if kind == "literal" else self.parameter(value)

    def parameter(self, value, dtype="int32"):
        name = self.name("n")
        self.arguments[name] = numpy_type(dtype).type(value)
        return name

    def symbol(self, value, dtype):
        name = self.name("long" if dtype == "int64" else "s")
        self.symbols[name] = numpy_type(dtype).type(value)
        if self.chance(0.5):
            self.assumptions.append(f"T.assume({name} % {math.gcd(value, 16)} == 0)")
        return name

    def values(self, shape, dtype, largest=LARGEST):
        values = self.data.integers(0 if dtype.startswith("u") else -largest, largest + 1, shape)
        if self.non_finite and is_float(dtype):
            odd = self.pick([np.nan], [np.inf], [-np.inf], [np.nan, np.inf, -np.inf])
            odd = [np.nan] if self.non_finite == 1 else odd
            chosen = self.data.random(shape) < self.non_finite
            values = np.where(chosen, self.data.choice(odd, shape), values)
        return values.astype(numpy_type(dtype))

    def tensor(self, array, prefix, symbolic=False):
        """A new argument: its name, and its shape as the program knows it."""
        name, shape, options = self.name(prefix), list(map(str, array.shape)), ""
        if symbolic:
            dtype = self.pick("int32", "int32", "int64")
            shape = [self.symbol(n, dtype) if self.chance(0.6) else str(n) for n in array.shape]
            if array.ndim > 1 and min(array.shape) > 1 and self.chance(0.5):
                self.pitches[name] = array.shape[-1] + self.pick(1, 4, 8)
                rows = (*array.shape[:-1], self.pitches[name])
                steps = [self.symbol(math.prod(rows[d:]), dtype) for d in range(1, len(rows))]
                options = f", strides=({', '.join(steps)}, 1)"
        self.declare(name, array, shape, options)
        return name, shape

    def declare(self, name, array, shape, options=""):
        sizes = ", ".join(map(str, shape))
        self.arguments[name] = array
        self.declarations[name] = (
            f'{name} = T.match_buffer({name}_, ({sizes},), "{array.dtype}"{options})'
        )

    def size(self, value):
        """A symbol that an unused argument's shape gives this value."""
        symbol = self.symbol(value, "int32")
        self.declare(self.name("unused"), np.zeros(value, "int8"), [symbol])
        return symbol

    def program(self, kind):
        return Program(
            body="\n".join(self.lines),
            arguments=self.arguments,
            declarations=self.declarations,
            pitches=self.pitches,
            symbols=self.symbols,
            assumptions=tuple(self.assumptions),
            kind=kind,
        )
