"""Evaluate a signature's requirements on given arguments, and explain any refusal."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memhammer.runtime.formulas import Fact, Values, evaluate
from memhammer.runtime.overlap import overlap, overlaps_itself
from memhammer.runtime.requirements import Condition, Requirements, requirements_of, row_major
from memhammer.runtime.signature import Param, Signature, scalar
from memhammer.runtime.tensors import TensorType, item_size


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


@functools.lru_cache(maxsize=4096)
def geometry_of(signature: Signature, given: tuple[Any, ...]) -> Geometry:
    """Check a `TensorType` for each tensor and a number for each deciding scalar."""
    needs, pairs = requirements_of(signature), list(zip(signature.params, given, strict=True))
    tensors = [pairs[position] for position in needs.tensors]
    for param, kind in tensors:
        _check_type(param, kind, tensors[0])
    known: dict[Any, Any] = {param.name: value for param, value in pairs if param.shape is None}
    for position in needs.tensors:
        known.update(_facts(position, given[position]))
    try:
        values = _solve(needs, known, keep_idle_strides=False)
    except ValueError:
        values = _solve(needs, known, keep_idle_strides=True)
    _require(needs.limits, values)
    for position in needs.written:
        param, kind = pairs[position]
        if not known[Fact("is_contiguous", position)] and overlaps_itself(kind):
            raise ValueError(
                f"'{param.name}' is written, but it overlaps itself, as a broadcast view does: "
                f"its shape is {kind.shape} and its strides are {kind.strides}"
            )
    x, y, z = (max(evaluate(extent, values), 0) for extent in signature.grid)
    extents = {i: given[i].span * item_size(given[i].dtype) for i in needs.tensors}
    return Geometry(
        grid=(x, y, z),
        symbols=tuple(scalar(symbol, values[symbol.name]) for symbol in signature.symbols),
        device=tensors[0][1].device if tensors else None,
        names=tuple(param.name for param in signature.params),
        kinds=given,
        alignments=tuple((i, align) for i, align in needs.alignments.items() if extents[i]),
        apart=tuple(
            (i, j, -extents[j], extents[i]) for i, j in needs.disjoint if extents[i] and extents[j]
        ),
    )


def _facts(position: int, kind: TensorType) -> Iterator[tuple[Fact, Any]]:
    yield from ((Fact("size", position, dim), size) for dim, size in enumerate(kind.shape))
    yield from ((Fact("stride", position, dim), step) for dim, step in enumerate(kind.strides))
    dims = zip(kind.shape, kind.strides, row_major(kind.shape), strict=True)
    dense = all(size == 1 or stride == packed for size, stride, packed in dims)
    yield Fact("is_contiguous", position), dense or not kind.span
    yield Fact("has_elements", position), bool(kind.span)


def _solve(needs: Requirements, known: Mapping[Any, Any], keep_idle_strides: bool) -> Values:
    """What is known, and the value of each symbol."""
    values = dict(known)
    for name, source in needs.sources.items():
        values[name] = evaluate(source.value(keep_idle_strides), known)
    _require(needs.conditions, values)
    return values


def _require(conditions: Sequence[Condition], values: Values) -> None:
    for condition in conditions:
        if not evaluate(condition.holds, values):
            raise ValueError(condition.explain(values))


def _check_type(param: Param, kind: TensorType, first: tuple[Param, TensorType]) -> None:
    if kind.dtype != param.dtype:
        raise TypeError(f"'{param.name}' must be {param.dtype}, not {kind.dtype}")
    if len(kind.shape) != len(param.shape or ()):
        raise ValueError(
            f"'{param.name}' must have {len(param.shape or ())} dimensions, not shape {kind.shape}"
        )
    if kind.device != first[1].device:
        raise ValueError(f"'{param.name}' and '{first[0].name}' are on different devices")
