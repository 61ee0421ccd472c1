"""What a kernel assumes of its arguments, and the check of that before each launch.

A formula is a number, the name of a scalar or symbol, or [operation, formula, ...].
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from memhammer.runtime.overlap import overlap, overlaps_itself
from memhammer.runtime.tensors import TensorType, item_size, numpy_type

Formula = Any
GRID_LIMITS = ((1 << 31) - 1, 65535, 65535)


def _remainder(a: Any, b: Any) -> Any:
    """With the dividend's sign, as in C."""
    return abs(a) % abs(b) * (-1 if a < 0 else 1)


OPERATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("+", lambda *terms: sum(terms)),
    "sub": ("-", operator.sub),
    "mul": ("*", operator.mul),
    "floordiv": ("//", operator.floordiv),
    "floormod": ("%", operator.mod),
    "div": ("/", lambda a, b: a / b if isinstance(a, float) else (a - _remainder(a, b)) // b),
    "mod": ("%", _remainder),
    "shl": ("<<", operator.lshift),
    "shr": (">>", operator.rshift),
    "bitand": ("&", operator.and_),
    "bitor": ("|", operator.or_),
    "xor": ("^", operator.xor),
    "lt": ("<", operator.lt),
    "le": ("<=", operator.le),
    "eq": ("==", operator.eq),
    "and": ("and", all),
    "or": ("or", any),
    "not": ("", operator.not_),
    "min": ("", min),
    "max": ("", max),
    "select": ("", lambda condition, a, b: a if condition else b),
}


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    if not isinstance(formula, list):
        return values[formula] if isinstance(formula, str) else formula
    name, *parts = formula
    if name == "select":  # these three skip what they don't need, as it may divide by zero
        return evaluate(parts[1 if evaluate(parts[0], values) else 2], values)
    if name in ("and", "or"):
        return OPERATIONS[name][1](evaluate(part, values) for part in parts)
    try:
        return OPERATIONS[name][1](*[evaluate(part, values) for part in parts])
    except ZeroDivisionError:
        raise ValueError(f"these arguments make {_spell(formula)} divide by zero") from None


def _spell(formula: Formula) -> str:
    if not isinstance(formula, list):
        return str(formula)
    sign, parts = OPERATIONS[formula[0]][0], [_spell(part) for part in formula[1:]]
    return f"({f' {sign} '.join(parts)})" if sign else f"{formula[0]}({', '.join(parts)})"


def _names(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    elif isinstance(formula, list):
        yield from (name for part in formula[1:] for name in _names(part))


@dataclass(frozen=True, eq=False)
class Param:
    """A scalar, or with a `shape` a tensor."""

    name: str
    dtype: str
    shape: Sequence[Formula] | None = None
    strides: Sequence[Formula] = ()  # none: row-major
    align: int = 1  # bytes
    written: bool = False


@dataclass(frozen=True)
class Geometry:
    """What follows from the arguments' types and the scalars' values."""

    grid: tuple[int, int, int]
    symbols: tuple[np.generic, ...]
    device: int | None
    names: tuple[str, ...]
    kinds: tuple[Any, ...]
    alignments: tuple[tuple[int, int], ...]  # (position, bytes) for each tensor that has elements
    # (first, second, low, high): two tensors that must not overlap, and may if the distance from
    # the first to the second lies between these bounds
    apart: tuple[tuple[int, int, int, int], ...]

    def check_addresses(self, addresses: Sequence[Any]) -> None:
        for i, align in self.alignments:
            if addresses[i] % align or not addresses[i]:
                need = f"be aligned to {align} bytes" if addresses[i] else "have memory"
                raise ValueError(
                    f"'{self.names[i]}' must {need}, but its address is {addresses[i]:#x}"
                )
        for i, j, low, high in self.apart:
            if low < addresses[j] - addresses[i] < high:
                if overlap(self.kinds[i], self.kinds[j], addresses[j] - addresses[i]):
                    raise ValueError(
                        f"'{self.names[i]}' and '{self.names[j]}' overlap in memory, "
                        "and the kernel writes one of them"
                    )


@dataclass(frozen=True, eq=False)
class Signature:
    params: tuple[Param, ...]
    symbols: tuple[Param, ...]  # sizes and strides, passed after the parameters
    assumptions: tuple[Formula, ...]
    grid: tuple[Formula, ...]
    early: bool = False  # the kernel itself waits for the stream, so it may be launched early

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Signature:
        params, symbols = (
            tuple(Param(**entry) for entry in data[key]) for key in ("params", "symbols")
        )
        assumptions, grid = tuple(data["assumptions"]), tuple(data["grid"])
        return Signature(params, symbols, assumptions, grid, data.get("early", False))

    def to_json(self) -> dict[str, Any]:
        """Optional keys are left out where they say nothing."""
        return {key: value for key, value in asdict(self).items() if value is not False}

    @functools.cached_property
    def deciding(self) -> frozenset[Param]:
        """The scalars that some formula reads."""
        sizes = (size for p in self.params for size in (*(p.shape or ()), *p.strides))
        names = set(_names(["and", *sizes, *self.assumptions, *self.grid]))
        return frozenset(p for p in self.params if p.shape is None and p.name in names)

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def geometry(self, given: tuple[Any, ...]) -> Geometry:
        """Check a `TensorType` for each tensor and a number for each deciding scalar."""
        pairs = list(zip(self.params, given, strict=True))
        tensors = [(param, kind) for param, kind in pairs if param.shape is not None]
        for param, kind in tensors:
            _check_type(param, kind, tensors[0])
        scalars = {param.name: value for param, value in pairs if param.shape is None}
        # A stride that no index multiplies may be anything that satisfies the kernel.
        try:
            values, owners = self._solve(tensors, scalars, keep_idle_strides=False)
        except ValueError:
            values, owners = self._solve(tensors, scalars, keep_idle_strides=True)
        x, y, z = (max(evaluate(extent, values), 0) for extent in self.grid)
        if x * y * z and any(map(operator.gt, (x, y, z), GRID_LIMITS)):
            raise ValueError(
                f"these arguments need a grid of {(x, y, z)}, and the limit is {GRID_LIMITS}"
            )
        symbols = tuple(
            scalar(symbol, values[symbol.name], f" (from '{owners[symbol.name]}')")
            for symbol in self.symbols
        )
        filled = [(i, p, k) for i, (p, k) in enumerate(pairs) if p.shape is not None and k.span]
        extents = {i: kind.span * item_size(kind.dtype) for i, _, kind in filled}
        return Geometry(
            (x, y, z),
            symbols,
            tensors[0][1].device if tensors else None,
            tuple(param.name for param in self.params),
            given,
            tuple((i, max(param.align, item_size(param.dtype))) for i, param, _ in filled),
            tuple(
                (i, j, -extents[j], extents[i])
                for (i, a, _), (j, b, _) in itertools.combinations(filled, 2)
                if a.written or b.written
            ),
        )

    def _solve(
        self,
        tensors: Sequence[tuple[Param, TensorType]],
        scalars: Mapping[str, Any],
        keep_idle_strides: bool,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The value of each name, and the argument that it comes from."""
        values, owners = dict(scalars), {name: name for name in scalars}
        for idle, formula, value, owner in sorted(_claims(tensors), key=operator.itemgetter(0)):
            if isinstance(formula, str) and formula not in values:
                values[formula] = value if keep_idle_strides or not idle else 0
                owners[formula] = owner
        for param, kind in tensors:
            _check_layout(param, kind, values)
        for assumption in self.assumptions:
            if not evaluate(assumption, values):
                names = dict.fromkeys(_names(assumption))
                facts = ", ".join(f"{n} = {values[n]} (from '{owners[n]}')" for n in names)
                raise ValueError(f"the kernel assumes {_spell(assumption)}, but {facts}")
        return values, owners


def scalar(param: Param, value: Any, origin: str = "") -> np.generic:
    whole = "float" not in param.dtype
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int if whole else numbers.Real):
        raise TypeError(
            f"'{param.name}' must be {'an integer' if whole else 'a number'}, "
            f"not {type(value).__name__}"
        )
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        held: np.generic = numpy_type(param.dtype).type(value if whole else float(value))
        if held.item() == value or (not whole and math.isfinite(value) == np.isfinite(held)):
            return held
    raise ValueError(f"'{param.name}'{origin} is {value}, which does not fit {param.dtype}")


def _check_type(param: Param, kind: TensorType, first: tuple[Param, TensorType]) -> None:
    if kind.dtype != param.dtype:
        raise TypeError(f"'{param.name}' must be {param.dtype}, not {kind.dtype}")
    if len(kind.shape) != len(param.shape or ()):
        raise ValueError(
            f"'{param.name}' must have {len(param.shape or ())} dimensions, not shape {kind.shape}"
        )
    if kind.device != first[1].device:
        raise ValueError(f"'{param.name}' and '{first[0].name}' are on different devices")


def _claims(
    tensors: Sequence[tuple[Param, TensorType]],
) -> Iterator[tuple[bool, Formula, int, str]]:
    """The value of each size and stride, and whether it is idle: a stride that has no effect."""
    for param, kind in tensors:
        for formula, size in zip(param.shape or (), kind.shape, strict=True):
            yield False, formula, size, param.name
        for formula, size, stride in zip(param.strides, kind.shape, kind.strides, strict=False):
            yield size == 1 or 0 in kind.shape, formula, stride, param.name


def _check_layout(param: Param, kind: TensorType, values: Mapping[str, Any]) -> None:
    shape = tuple(evaluate(size, values) for size in param.shape or ())
    if shape != kind.shape:
        raise ValueError(f"'{param.name}' must have shape {shape}, not {kind.shape}")
    dense = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    strides = tuple(evaluate(stride, values) for stride in param.strides) or dense
    if kind.span and any(
        n > 1 and a != b for n, a, b in zip(shape, strides, kind.strides, strict=True)
    ):
        raise ValueError(f"'{param.name}' must have strides {strides}, not {kind.strides}")
    if param.written and kind.strides != dense and overlaps_itself(kind):
        raise ValueError(
            f"'{param.name}' is written, but it overlaps itself, as a broadcast view does: "
            f"its shape is {shape} and its strides are {kind.strides}"
        )
