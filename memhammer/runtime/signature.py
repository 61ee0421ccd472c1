"""A kernel's launch interface: its parameters, what it assumes of them, and its grid."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from memhammer.runtime.formulas import Formula, names_in
from memhammer.runtime.tensors import numpy_type

GRID_LIMITS = ((1 << 31) - 1, 65535, 65535)


@dataclass(frozen=True, eq=False)
class Param:
    """A scalar, or with a `shape` a tensor."""

    name: str
    dtype: str
    shape: Sequence[Formula] | None = None
    strides: Sequence[Formula] = ()  # none: row-major
    align: int = 1  # bytes
    written: bool = False


@dataclass(frozen=True, eq=False)
class Signature:
    params: tuple[Param, ...]
    symbols: tuple[Param, ...]  # sizes and strides, passed after the parameters
    assumptions: tuple[Formula, ...]
    grid: tuple[Formula, ...]
    early: bool = False  # the kernel itself waits for the stream, so it may be launched early
    tensor_maps: tuple[tuple[Formula, int, int], ...] = ()  # a box's stride, rows and width
    resident: bool = False  # a few workgroups can do the whole grid's work; see `resident.py`

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Signature:
        params, symbols = (
            tuple(Param(**entry) for entry in data[key]) for key in ("params", "symbols")
        )
        assumptions, grid = tuple(data["assumptions"]), tuple(data["grid"])
        maps = tuple(map(tuple, data.get("tensor_maps", ())))
        return Signature(
            params,
            symbols,
            assumptions,
            grid,
            data.get("early", False),
            maps,
            data.get("resident", False),
        )

    def to_json(self) -> dict[str, Any]:
        """Optional keys are left out where they say nothing."""
        optional = ("early", "tensor_maps", "resident")
        return {key: value for key, value in asdict(self).items() if value or key not in optional}

    @functools.cached_property
    def deciding(self) -> frozenset[Param]:
        """The scalars that some formula reads."""
        sizes = (size for p in self.params for size in (*(p.shape or ()), *p.strides))
        names = set(names_in(["and", *sizes, *self.assumptions, *self.grid]))
        return frozenset(p for p in self.params if p.shape is None and p.name in names)


def scalar(param: Param, value: Any) -> np.generic:
    whole = "float" not in param.dtype
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int if whole else numbers.Real):
        raise TypeError(
            f"'{param.name}' must be {'an integer' if whole else 'a number'}, "
            f"not {type(value).__name__}"
        )
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        # NumPy 1 warns of an integer that wraps in a constructor, and not of one in a cast.
        given = np.array(value if whole else float(value))
        held: np.generic = given.astype(numpy_type(param.dtype)).flat[0]
        if held.item() == value or (not whole and math.isfinite(value) == np.isfinite(held)):
            return held
    raise ValueError(f"'{param.name}' is {value}, which does not fit {param.dtype}")
