"""Arithmetic on a launch's arguments, as data that JSON can hold.

A formula is a number, the name of a scalar or symbol, or [operation, formula, ...]. The formulas
in `requirements.py`, which are never stored, may also read a `Fact` about a tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

Formula = Any


class Fact(NamedTuple):
    """Something that is read off the tensor at `position` among the arguments."""

    kind: Literal["size", "stride", "is_contiguous", "has_elements"]
    position: int
    dim: int = 0


Values = Mapping[Any, Any]  # by name or by `Fact`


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


def evaluate(formula: Formula, values: Values) -> Any:
    if not isinstance(formula, list):
        return values[formula] if isinstance(formula, str | Fact) else formula
    name, *parts = formula
    if name == "select":  # these three skip what they don't need, as it may divide by zero
        return evaluate(parts[1 if evaluate(parts[0], values) else 2], values)
    if name in ("and", "or"):
        return OPERATIONS[name][1](evaluate(part, values) for part in parts)
    try:
        return OPERATIONS[name][1](*[evaluate(part, values) for part in parts])
    except ZeroDivisionError:
        raise ValueError(f"these arguments make {spell(formula)} divide by zero") from None


def spell(formula: Formula) -> str:
    if not isinstance(formula, list):
        return str(formula)
    sign, parts = OPERATIONS[formula[0]][0], [spell(part) for part in formula[1:]]
    return f"({f' {sign} '.join(parts)})" if sign else f"{formula[0]}({', '.join(parts)})"


def names_in(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    elif isinstance(formula, list):
        yield from (name for part in formula[1:] for name in names_in(part))
