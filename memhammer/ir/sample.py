"""Evaluate expressions over many points at once, to answer questions by enumeration.

Index arithmetic is exact. Anything else, such as a load, becomes a fingerprint: equal arguments
give equal numbers, and different ones almost surely don't.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, remembered
from memhammer.ir.rewrite import walk

Points = NDArray[np.int64]
_EXACT_TYPES = frozenset(("bool", *dtypes.INDEX_TYPES))


def grid(variables: Sequence[Expr], most: int | None = None) -> dict[Expr, Points]:
    """All combinations of the variables' values, or of the first `most` of each."""
    counts = [min(v.extent, most or v.extent) for v in variables]
    axes = list(np.indices(counts, np.int64).reshape(len(counts), -1)) if counts else []
    return {v: axis + v.lo for v, axis in zip(variables, axes, strict=True)}


def fingerprint(values: Iterable[Points | int]) -> Points:
    state = np.zeros(1, np.uint64)
    for value in values:
        state = (state ^ np.asarray(value, np.int64).view(np.uint64)) * np.uint64(
            0x9E3779B97F4A7C15
        )
        state = (state ^ state >> np.uint64(29)) + np.uint64(1)
    return (state >> np.uint64(20)).astype(np.int64)


def least(variable: Expr) -> int:
    """A variable's value nearest to zero."""
    return min(max(variable.lo, 0), variable.hi)


def evaluate(
    expr: Expr,
    values: Mapping[Expr, Points | int],
    unknown: Callable[[Expr], int] = least,
    load: Callable[[Expr, list[Points]], Points] | None = None,
) -> Points:
    """`unknown` gives the variables that `values` lacks; `load` may stand in for memory."""
    done: dict[Expr, Points] = {}
    with np.errstate(all="ignore"):
        for part in walk(expr):
            args = [done[arg] for arg in part.args]
            if part.op == "var":
                result = np.atleast_1d(values[part] if part in values else unknown(part))
            elif part.op == "load" and load:
                result = load(part, args)
            else:
                result = _apply(part, args)
            done[part] = result.astype(np.int64)
    return done[expr]


def summarize(
    expr: Expr, values: Mapping[Expr, Points], load: Callable[[Expr, list[Points]], Points]
) -> Points:
    """Numbers that are equal only where the expression is, whatever the data and the unknowns."""
    done: dict[Expr, Points] = {}
    known: set[Expr] = set()
    with np.errstate(all="ignore"):
        for part in walk(expr):
            args = [done[arg] for arg in part.args]
            if part.op == "var":
                done[part] = values[part] if part in values else fingerprint([part.serial])
            elif part.op == "load":
                done[part] = load(part, args)
            elif known.issuperset(part.args[: 1 if part.op == "select" else None]):
                done[part] = _apply(part, args).astype(np.int64)
            else:
                done[part] = _apply(part, args) if part.op == "sum" else _opaque(part, args)
            if part in values or (
                part.op != "var" and _is_arithmetic(part) and known.issuperset(part.args)
            ):
                known.add(part)
    return done[expr]


@remembered
def is_exact(expr: Expr) -> bool:
    """Whether evaluation gives the true value and no fingerprint."""
    return all(part.op == "var" or _is_arithmetic(part) for part in walk(expr))


def _is_arithmetic(part: Expr) -> bool:
    typed = part.dtype in _EXACT_TYPES and all(arg.dtype in _EXACT_TYPES for arg in part.args)
    return typed and part.op not in ("load", "call", "reinterpret", "extract", "div", "mod")


def _opaque(part: Expr, args: list[Points]) -> Points:
    return fingerprint([zlib.crc32(f"{part.value}{part.op}".encode()), *args])


def _apply(part: Expr, args: list[Points]) -> Points:
    if part.op == "select":
        return np.where(args[0] != 0, args[1], args[2])
    if not _is_arithmetic(part):
        return _opaque(part, args)
    match part.op:
        case "const":
            return np.array([part.value])
        case "sum":
            weighted = (c * arg for c, arg in zip(part.value[0], args, strict=True))
            return sum(weighted, np.array([part.value[1]]))
        case "cast":
            return args[0]
        case "not":
            return 1 - args[0]
        case "min" | "and":
            return np.minimum.reduce(np.broadcast_arrays(*args))  # type: ignore[no-any-return]
        case "max" | "or":
            return np.maximum.reduce(np.broadcast_arrays(*args))  # type: ignore[no-any-return]
    return ops.INTEGER_FOLDS[part.op](*args)  # type: ignore[no-any-return]
