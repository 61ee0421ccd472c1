"""What a launch requires of its arguments: the one description behind all three checks.

| Check | Reads this description by |
|---|---|
| `full_check.py` | Evaluating it. It is slow, and explains each refusal. |
| `shortcut.py` | Writing it as straight-line Python, for warm calls |
| `tvm_pipeline/checks.py` | Writing it as the assertions of TVM's host function |

Each supplies the facts, such as a tensor's sizes, once it has checked its type, rank and device.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memhammer.runtime.formulas import Fact, Formula, Values, evaluate, names_in, spell
from memhammer.runtime.signature import GRID_LIMITS, Param, Signature
from memhammer.runtime.tensors import item_size


class Condition(NamedTuple):
    holds: Formula
    demand: str  # what must be so, for a check that cannot format values
    explain: Callable[[Values], str]  # what is wrong with these values


@dataclass(frozen=True)
class Source:
    """The sizes and strides that are declared as one symbol, and so give it its value."""

    sizes: list[Fact]
    strides: list[Fact]

    @property
    def first(self) -> Fact:
        return (self.sizes or self.strides)[0]

    def value(self, keep_idle: bool) -> Formula:
        """The first size, or else the first stride that some index multiplies.

        If all the strides are idle, any value is right. It is then the first stride with
        `keep_idle`, and otherwise 0, which satisfies every assumption of divisibility.
        """
        if self.sizes:
            return self.sizes[0]
        value: Formula = self.first if keep_idle else 0
        for stride in reversed(self.strides):
            value = ["select", _has_effect(stride), stride, value]
        return value


class Requirements:
    """Tensors are known by their position among the arguments."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.tensors = {i: p for i, p in enumerate(signature.params) if p.shape is not None}
        self.sources = self._sources()
        self.conditions = [*self._layouts(), *map(self._assumption, signature.assumptions)]
        # These are apart because packing a launch checks them at no cost.
        self.limits = [self._grid_limit(), *self._symbol_ranges()]
        # In bytes, for tensors that have elements.
        self.alignments = {i: max(p.align, item_size(p.dtype)) for i, p in self.tensors.items()}
        # No two indices of a written tensor share memory, and neither does it with another tensor.
        self.written = [i for i, param in self.tensors.items() if param.written]
        self.disjoint = [
            (i, j)
            for i, j in itertools.combinations(self.tensors, 2)
            if i in self.written or j in self.written
        ]

    def _sources(self) -> dict[str, Source]:
        scalars = {param.name for param in self.signature.params if param.shape is None}
        sources: dict[str, Source] = {}
        for position, param in self.tensors.items():
            for fact, formula in _declared(position, param):
                if isinstance(formula, str) and formula not in scalars:
                    source = sources.setdefault(formula, Source([], []))
                    (source.sizes if fact.kind == "size" else source.strides).append(fact)
        return sources

    def _layouts(self) -> Iterator[Condition]:
        for position, param in self.tensors.items():
            for fact, formula in _declared(position, param):
                if isinstance(formula, str) and formula in self.sources:
                    if self.sources[formula].first == fact:
                        continue  # it defines the symbol
                holds = ["eq", fact, formula]
                if fact.kind == "stride":
                    holds = ["or", holds, ["not", _has_effect(fact)]]
                demand = f"a {fact.kind} of '{param.name}' must equal {spell(formula)}"
                explain = _wrong_shape if fact.kind == "size" else _wrong_strides
                yield Condition(holds, demand, functools.partial(explain, position, param))
            if not param.strides:
                yield Condition(
                    Fact("is_contiguous", position),
                    f"'{param.name}' must be contiguous",
                    functools.partial(_wrong_strides, position, param),
                )

    def _assumption(self, formula: Formula) -> Condition:
        demand = f"the kernel assumes {spell(formula)}"

        def explain(values: Values) -> str:
            names = dict.fromkeys(names_in(formula))
            found = ", ".join(f"{n} = {values[n]} (from '{self._owner(n)}')" for n in names)
            return f"{demand}, but {found}"

        return Condition(formula, demand, explain)

    def _grid_limit(self) -> Condition:
        grid = self.signature.grid
        fits = ["and", *(["le", *pair] for pair in zip(grid, GRID_LIMITS, strict=True))]

        def explain(values: Values) -> str:
            needed = tuple(evaluate(extent, values) for extent in grid)
            return f"these arguments need a grid of {needed}, and the limit is {GRID_LIMITS}"

        is_empty = ["or", *(["le", extent, 0] for extent in grid)]
        return Condition(["or", fits, is_empty], f"the grid's limit is {GRID_LIMITS}", explain)

    def _symbol_ranges(self) -> Iterator[Condition]:
        def explain(symbol: Param, values: Values) -> str:
            name, origin = symbol.name, self._owner(symbol.name)
            return (
                f"'{name}' (from '{origin}') is {values[name]}, which does not fit {symbol.dtype}"
            )

        for symbol in self.signature.symbols:
            if item_size(symbol.dtype) < 8:  # sizes and strides arrive as int64
                held = np.iinfo(symbol.dtype)
                yield Condition(
                    ["and", ["le", held.min, symbol.name], ["le", symbol.name, held.max]],
                    f"'{symbol.name}' (from '{self._owner(symbol.name)}') must fit {symbol.dtype}",
                    functools.partial(explain, symbol),
                )

    def _owner(self, name: str) -> str:
        """The argument that gives a name its value."""
        return (
            self.tensors[self.sources[name].first.position].name if name in self.sources else name
        )


@functools.lru_cache(maxsize=1024)
def requirements_of(signature: Signature) -> Requirements:
    return Requirements(signature)


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _declared(position: int, param: Param) -> Iterator[tuple[Fact, Formula]]:
    yield from ((Fact("size", position, dim), f) for dim, f in enumerate(param.shape or ()))
    yield from ((Fact("stride", position, dim), f) for dim, f in enumerate(param.strides))


def _has_effect(stride: Fact) -> Formula:
    size = Fact("size", stride.position, stride.dim)
    return ["and", ["lt", 1, size], Fact("has_elements", stride.position)]


def _wrong_shape(position: int, param: Param, values: Values) -> str:
    wanted = tuple(evaluate(size, values) for size in param.shape or ())
    given = tuple(values[Fact("size", position, dim)] for dim in range(len(wanted)))
    return f"'{param.name}' must have shape {wanted}, not {given}"


def _wrong_strides(position: int, param: Param, values: Values) -> str:
    shape = tuple(evaluate(size, values) for size in param.shape or ())
    wanted = tuple(evaluate(stride, values) for stride in param.strides) or row_major(shape)
    given = tuple(values[Fact("stride", position, dim)] for dim in range(len(wanted)))
    return f"'{param.name}' must have strides {wanted}, not {given}"
