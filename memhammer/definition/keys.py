"""What stands for a configuration: in this process, and in the cache and bundles."""

from __future__ import annotations

import dataclasses
import enum
import json
import numbers
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from memhammer.tuning.tiles import Tiles


def exact(value: Any) -> Any:
    """Tells apart what Python finds equal and a program would not: 1, 1.0 and True; 0 and -0."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if isinstance(value, tuple):
        return kind, *map(exact, value)
    if kind is Tiles:
        return kind, exact(tuple(vars(value).items()))
    if isinstance(value, frozenset):
        return kind, frozenset(map(exact, value))
    if isinstance(value, numbers.Number):
        return kind, repr(value)
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, f.name) for f in dataclasses.fields(value) if f.compare)
        return kind, value, *(exact(x) for x in fields if isinstance(x, Hashable))
    return kind, value


def members(value: Any) -> list[Any] | None:
    """The values in a tuple or a record, in order."""
    if isinstance(value, Tiles):
        return list(vars(value).values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, tuple) else None


def plain(value: Any) -> Any:
    """As JSON data that names no module, class or field. Raises TypeError if it cannot be."""
    if (inside := members(value)) is not None:
        return [*map(plain, inside)]
    if isinstance(value, enum.Enum):
        return {"member": value.name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, frozenset):
        return {"set": sorted(map(plain, value), key=json.dumps)}
    if isinstance(value, np.generic):
        return {value.dtype.name: plain(value.item())}
    if isinstance(value, np.dtype) or repr(type(value)) == "<class 'torch.dtype'>":
        return {"dtype": str(value)}
    raise TypeError(
        "a configuration holds numbers, strings, None, types of elements, enums, tuples, frozen "
        f"sets and frozen dataclasses, not a {type(value).__name__}; memhammer.jit takes any value"
    )


def classes_in(value: Any) -> Iterator[type]:
    yield type(value)
    for member in value if isinstance(value, frozenset) else members(value) or ():
        yield from classes_in(member)


def matches(stored: Any, value: Any) -> bool:
    """Whether a bundle's `plain` data means this value.

    A record may have gained fields at its end since, if these have their default values.
    """
    inside = members(value)
    if inside is None or not isinstance(stored, list):
        return json.dumps(stored) == json.dumps(plain(value))
    added = zip(inside[len(stored) :], _defaults(value)[len(stored) :], strict=True)
    return (
        len(stored) <= len(inside)
        and all(map(matches, stored, inside))
        and all(exact(now) == exact(default) for now, default in added)
    )


def _defaults(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):
        return [field.default for field in dataclasses.fields(value)]
    if hasattr(value, "_fields"):
        return [value._field_defaults.get(name, dataclasses.MISSING) for name in value._fields]
    return [dataclasses.MISSING for _ in members(value) or ()]
