"""What a kernel assumes of its arguments, and the check of that before each launch.

A formula is a number, the name of a scalar or symbol, or [operation, formula, ...].
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memhammer.runtime.tensors import TensorType, numpy_type

Formula = Any
_GRID_LIMITS = ((1 << 31) - 1, 65535, 65535)
_OPERATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("+", lambda *terms: sum(terms)),
    "sub": ("-", operator.sub),
    "mul": ("*", operator.mul),
    "floordiv": ("//", operator.floordiv),
    "floormod": ("%", operator.mod),
    "div": ("/", lambda a, b: a / b if isinstance(a, float) else (a - int(math.fmod(a, b))) // b),
    "mod": ("%", lambda a, b: type(a)(math.fmod(a, b))),
    "shl": ("<<", operator.lshift),
    "shr": (">>", operator.rshift),
    "bitand": ("&", operator.and_),
    "bitor": ("|", operator.or_),
    "xor": ("^", operator.xor),
    "lt": ("<", operator.lt),
    "le": ("<=", operator.le),
    "eq": ("==", operator.eq),
    "and": ("and", lambda *parts: all(parts)),
    "or": ("or", lambda *parts: any(parts)),
    "not": ("", operator.not_),
    "min": ("", min),
    "max": ("", max),
    "select": ("", lambda condition, a, b: a if condition else b),
}
OPERATIONS = frozenset(_OPERATIONS)


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]][1](*(evaluate(part, values) for part in formula[1:]))
    return values[formula] if isinstance(formula, str) else formula


def _spell(formula: Formula) -> str:
    if not isinstance(formula, list):
        return str(formula)
    sign, parts = _OPERATIONS[formula[0]][0], [_spell(part) for part in formula[1:]]
    return f"({f' {sign} '.join(parts)})" if sign else f"{formula[0]}({', '.join(parts)})"


def _names(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    elif isinstance(formula, list):
        yield from (name for part in formula[1:] for name in _names(part))


@dataclass(frozen=True)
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
    # (first, second, their bytes): pairs of arguments that must not overlap
    apart: tuple[tuple[int, int, int, int], ...]


@dataclass(frozen=True, eq=False)
class Signature:
    params: tuple[Param, ...]
    symbols: tuple[Param, ...]  # sizes and strides, passed after the parameters
    assumptions: tuple[Formula, ...]
    grid: tuple[Formula, ...]

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Signature:
        params, symbols = (
            tuple(Param(**entry) for entry in data[key]) for key in ("params", "symbols")
        )
        return Signature(params, symbols, tuple(data["assumptions"]), tuple(data["grid"]))

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def geometry(self, given: tuple[Any, ...]) -> Geometry:
        """Check a `TensorType` for each tensor and a number for each scalar."""
        pairs = list(zip(self.params, given, strict=True))
        tensors = [(param, kind) for param, kind in pairs if param.shape is not None]
        values = {param.name: value for param, value in pairs if param.shape is None}
        owners = {name: name for name in values}
        for param, kind in tensors:
            _check_type(param, kind, tensors[0])
        for formula, value, owner in sorted(_claims(tensors), key=lambda claim: claim[1] is None):
            if isinstance(formula, str) and formula not in values:
                values[formula], owners[formula] = value or 0, owner
        for param, kind in tensors:
            _check_layout(param, kind, values)
        for assumption in self.assumptions:
            if not evaluate(assumption, values):
                facts = ", ".join(
                    f"{n} = {values[n]} (from '{owners[n]}')"
                    for n in dict.fromkeys(_names(assumption))
                )
                raise ValueError(f"the kernel assumes {_spell(assumption)}, but {facts}")
        x, y, z = (max(evaluate(extent, values), 0) for extent in self.grid)
        if x * y * z and any(
            size > most for size, most in zip((x, y, z), _GRID_LIMITS, strict=True)
        ):
            raise ValueError(
                f"these arguments need a grid of {(x, y, z)}, and the limit is {_GRID_LIMITS}"
            )
        symbols = tuple(scalar(symbol, values[symbol.name]) for symbol in self.symbols)
        return Geometry(
            (x, y, z), symbols, tensors[0][1].device if tensors else None, tuple(_apart(pairs))
        )


def scalar(param: Param, value: Any) -> np.generic:
    kind = numpy_type(param.dtype)
    whole = kind.kind in "iub"
    if not isinstance(value, numbers.Integral | np.bool_ if whole else numbers.Real):
        raise TypeError(
            f"'{param.name}' must be {'an integer' if whole else 'a number'}, not {type(value).__name__}"
        )
    if kind.kind in "iu" and not np.iinfo(kind).min <= int(value) <= np.iinfo(kind).max:  # type: ignore[call-overload]
        raise ValueError(f"'{param.name}' is {value}, which does not fit {param.dtype}")
    return kind.type(value)  # type: ignore[no-any-return]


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
) -> Iterator[tuple[Formula, int | None, str]]:
    """The value that each size and stride has. The stride of a dimension of size 1 means nothing."""
    for param, kind in tensors:
        for formula, size in zip(param.shape or (), kind.shape, strict=True):
            yield formula, size, param.name
        for formula, size, stride in zip(param.strides, kind.shape, kind.strides, strict=False):
            yield formula, stride if size > 1 and kind.span else None, param.name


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
    if (
        param.written
        and kind.span
        and any(n > 1 and not s for n, s in zip(shape, strides, strict=True))
    ):
        raise ValueError(f"'{param.name}' is written, so it cannot be a broadcast view")


def _apart(pairs: Sequence[tuple[Param, Any]]) -> Iterator[tuple[int, int, int, int]]:
    """Dense tensors may not overlap at all. Strided ones may interleave, so only their starts count."""
    tensors = [
        (i, param, kind)
        for i, (param, kind) in enumerate(pairs)
        if param.shape is not None and kind.span
    ]
    for (i, a, first), (j, b, second) in itertools.combinations(tensors, 2):
        if a.written or b.written:
            dense = all(kind.span <= math.prod(kind.shape) for kind in (first, second))
            left, right = (
                k.span * numpy_type(k.dtype).itemsize if dense else 1 for k in (first, second)
            )
            yield i, j, left, right


def check_addresses(signature: Signature, geometry: Geometry, addresses: Sequence[Any]) -> None:
    for param, address in zip(signature.params, addresses, strict=True):
        if param.align > 1 and address % param.align:
            raise ValueError(
                f"'{param.name}' must be aligned to {param.align} bytes, but its address is {address:#x}"
            )
    for i, j, left, right in geometry.apart:
        if -right < addresses[j] - addresses[i] < left:
            first, second = signature.params[i].name, signature.params[j].name
            raise ValueError(
                f"'{first}' and '{second}' overlap in memory, and the kernel writes one of them"
            )
