"""A generated program: its text, its arguments, and what they must become."""

import functools
import re
import types
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm.script import tirx as T

from tests.generated.oracle import run_in_order

_PRIM_FUNC = T.prim_func(s_tir=True)  # made once, since it walks the whole call stack
_MARGIN = 256  # elements before and after each argument
_FILLER = 0x5B


def _words(text):
    return set(re.findall(r"\w+", text))


class Guarded:
    """A copy of an array, inside memory whose other bytes must not change."""

    def __init__(self, array, pitch=None):
        self.shape, self.rows = array.shape, (*array.shape[:-1], pitch or array.shape[-1])
        size = (int(np.prod(self.rows)) + 2 * _MARGIN) * array.itemsize
        self.memory = np.full(size, _FILLER, np.uint8).view(array.dtype)
        self.view_of(self.memory)[...] = array

    def view_of(self, memory):
        """The argument inside `self.memory`, or inside a copy of that on a GPU."""
        return memory[_MARGIN:-_MARGIN].reshape(self.rows)[..., : self.shape[-1]]


@dataclass(frozen=True)
class Program:
    body: str
    arguments: dict  # arrays and NumPy scalars, by name
    declarations: dict  # each array's T.match_buffer
    pitches: dict  # of the arrays whose rows have gaps between them
    symbols: dict  # the sizes and strides that the arguments bind
    assumptions: tuple
    kind: str = ""

    @property
    def text(self):
        params = (
            f"{name}_: T.handle" if name in self.declarations else f"{name}: T.{value.dtype}"
            for name, value in self.arguments.items()
        )
        symbols = (f"{name} = T.{value.dtype}()" for name, value in self.symbols.items())
        lines = (*symbols, *self.declarations.values(), *self.assumptions, *self.body.splitlines())
        header = f"@T.prim_func(s_tir=True)\ndef main({', '.join(params)}):\n"
        return header + "".join(f"    {line}\n" for line in lines)

    def func(self):
        # TVM finds its own T.reads ill-formed where a loop's counter is a buffer.
        names = {"T": T, "quick": types.SimpleNamespace(prim_func=lambda s_tir: _PRIM_FUNC)}
        text = self.text.replace("@T.prim_func", "@quick.prim_func")
        return tvm.script.from_source(text, names, check_well_formed=False)

    @functools.cached_property
    def expected(self):
        """The arrays after the serial reading. Raises `Undefined` if there is none."""
        return run_in_order(self.body, self.arguments | self.symbols)

    def guarded(self, arrays=None):
        arrays = arrays or self.arguments
        return {name: Guarded(arrays[name], self.pitches.get(name)) for name in self.declarations}

    def args(self, guarded):
        return [
            guarded[name].view_of(guarded[name].memory) if name in guarded else value
            for name, value in self.arguments.items()
        ]

    def difference(self, guarded):
        """How a run's memory differs from the serial reading's, or "" if it doesn't."""
        for name, right in self.guarded(self.expected).items():
            got, want = guarded[name].memory, right.memory
            with np.errstate(invalid="ignore"):
                bad = (got != want) & ((got == got) | (want == want))
            if len(inside := np.argwhere(right.view_of(bad))):
                at = tuple(inside[0].tolist())
                values = f"{right.view_of(got)[at]}, not {right.view_of(want)[at]}"
                return f"{name}{list(at)} is {values} ({len(inside)} differ)"
            if bad.any():
                return f"a stray write at offset {bad.argmax() - _MARGIN} of {name}"
        return ""

    def with_body(self, body):
        """The program with other statements, less the arguments that those don't need."""
        used = _words(body)
        declarations = {
            name: line
            for name, line in self.declarations.items()
            if used & _words(line) & {name, *self.symbols}
        }
        used |= _words(" ".join(declarations.values()))
        return replace(
            self,
            body=body,
            arguments={name: value for name, value in self.arguments.items() if name in used},
            declarations=declarations,
            symbols={name: value for name, value in self.symbols.items() if name in used},
            assumptions=tuple(x for x in self.assumptions if _words(x) & used & {*self.symbols}),
        )
