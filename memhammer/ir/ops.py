"""Constructors for every operation. Each folds what it can prove."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from memhammer.ir import dtypes
from memhammer.ir.expr import (
    Buffer,
    Expr,
    const,
    fits,
    from_terms,
    in_int32_terms,
    like,
    narrowed,
    node,
    remembered,
    span,
    split_low_part,
    terms,
    total,
    widened,
)

TRUE, FALSE = const(1, "bool"), const(0, "bool")
COMPARISONS = ("lt", "le", "eq")
INTEGER_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
}


def binary(op: str, a: Expr, b: Expr | float) -> Expr:
    """One of `INTEGER_FOLDS`, "min", "max", or "div" and "mod", which round towards zero."""
    b = like(b, a)
    assert a.dtype == b.dtype, (op, a, a.dtype, b, b.dtype)
    if a.dtype in dtypes.INDEX_TYPES:
        return _index_binary(op, a, b)
    if a.dtype == "bool" and op in ("bitand", "bitor"):
        return all_of([a, b]) if op == "bitand" else any_of([a, b])
    dtype = "bool" if op in COMPARISONS else a.dtype
    if a.is_const and b.is_const and not dtypes.is_float(a.dtype) and op in COMPARISONS:
        return const(INTEGER_FOLDS[op](a.value, b.value), dtype)
    return node(op, dtype, (a, b))


@remembered
def _index_binary(op: str, a: Expr, b: Expr) -> Expr:
    if op in ("div", "mod") and a.lo >= 0 and b.lo >= 0:
        op = "floor" + op
    if op in ("add", "sub", "mul", "floordiv", "floormod"):
        return INTEGER_FOLDS[op](a, b)  # type: ignore[no-any-return]
    if op in COMPARISONS:
        return _compare(op, a, b)
    if op in ("min", "max"):
        lo, hi = span(*terms_of_difference(a, b))
        if lo >= 0 or hi <= 0:
            return a if (hi <= 0) == (op == "min") else b
        pick = min if op == "min" else max
        facts = (pick(a.lo, b.lo), pick(a.hi, b.hi), math.gcd(a.multiple, b.multiple))
        return node(op, a.dtype, (a, b), None, facts)
    return _bitwise(op, a, b)


def _bitwise(op: str, a: Expr, b: Expr) -> Expr:
    if a.is_const and op in ("bitand", "bitor", "xor"):
        if b.is_const:
            return const(INTEGER_FOLDS[op](a.value, b.value), a.dtype)
        a, b = b, a
    if b.is_const and b.value >= 0:
        if op == "shr" and b.value < 31:
            return a // (1 << int(b.value))
        if op == "shl" and b.value < 31 and fits({a: 1 << b.value}, 0, like(0, a)):
            return a * (1 << int(b.value))
        if op == "bitand" and b.value & (b.value + 1) == 0 and b.value < 1 << 30:
            return a % (int(b.value) + 1)
        if op in ("bitor", "xor") and b.value == 0:
            return a
    facts = None
    if op == "bitand" and max(a.lo, b.lo) >= 0:
        facts = (0, min(x.hi for x in (a, b) if x.lo >= 0), max(map(low_bit, (a, b))))
    elif op in ("bitor", "xor") and min(a.lo, b.lo) >= 0:
        step = min(map(low_bit, (a, b)))
        facts = (0, (1 << max(a.hi, b.hi).bit_length()) - step, step)
    return node(op, a.dtype, (a, b), None, facts)


def low_bit(index: Expr) -> int:
    """The largest power of two known to divide an index."""
    return index.multiple & -index.multiple or 1 << 62


def terms_of_difference(a: Expr, b: Expr) -> tuple[dict[Expr, int], int]:
    (parts, left), (others, right) = terms(a), terms(b)
    for atom, c in others.items():
        parts[atom] = parts.get(atom, 0) - c
    return {atom: c for atom, c in parts.items() if c}, left - right


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    if a.dtype == "int64" and (left := narrowed(a)) and (right := narrowed(b)):
        a, b = left, right
    parts, constant = terms_of_difference(a, b)
    if op == "eq":
        return _equal(a, b, parts, constant)
    constant -= op == "le"
    lo, hi = span(parts, constant)
    if hi < 0 or lo >= 0:
        return const(hi < 0, "bool")
    kept, constant, _ = split_low_part(parts, constant)
    if len(kept) < len(terms(a)[0]) + len(terms(b)[0]):
        for sides in _arrangements(kept, constant, a):
            if all(fits(*side, a) or fits(*side, b) for side in sides):
                return node("lt", "bool", tuple(from_terms(*side, a.dtype) for side in sides))
    return node(op, "bool", (a, b))


def _arrangements(
    parts: dict[Expr, int], constant: int, old_left: Expr
) -> Iterator[tuple[tuple[dict[Expr, int], int], ...]]:
    """Ways to write `sum < 0` as `left < right`: without minus signs, or on the old sides."""
    positive, unmoved = {x for x, c in parts.items() if c > 0}, set(terms(old_left)[0])
    for on_left, offset in ((positive, max(constant, 0)), (unmoved, constant), (unmoved, 0)):
        left = {x: c for x, c in parts.items() if x in on_left}
        right = {x: -c for x, c in parts.items() if x not in on_left}
        yield (left, offset), (right, offset - constant)


def _equal(a: Expr, b: Expr, parts: dict[Expr, int], constant: int) -> Expr:
    lo, hi = span(parts, constant)
    if lo == hi or lo > 0 or hi < 0:
        return const(lo == hi == 0, "bool")
    if constant % math.gcd(*(c * atom.multiple for atom, c in parts.items())):
        return FALSE
    if 0 in (lo, hi) and all(x.op != "mul" for x in parts):  # only one corner gives zero
        corners = ((x, x.lo if (c > 0) == (lo == 0) else x.hi) for x, c in parts.items())
        return all_of(node("eq", "bool", (x, like(end, x))) for x, end in corners)
    return node("eq", "bool", (a, b))


def lt(a: Expr, b: Expr | float) -> Expr:
    return binary("lt", a, b)


def le(a: Expr, b: Expr | float) -> Expr:
    return binary("le", a, b)


def eq(a: Expr, b: Expr | float) -> Expr:
    return binary("eq", a, b)


def negate(condition: Expr) -> Expr:
    if condition.is_const:
        return const(not condition.value, "bool")
    if condition.op == "not":
        return condition.args[0]
    if condition.op in ("lt", "le") and not dtypes.is_float(condition.args[0].dtype):
        return binary("le" if condition.op == "lt" else "lt", *condition.args[::-1])
    if condition.op == "or":
        return all_of(map(negate, condition.args))
    return node("not", "bool", (condition,))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return () if condition is TRUE else condition.args if condition.op == "and" else (condition,)


def _chain(op: str, conditions: Iterable[Expr], neutral: Expr, decisive: Expr) -> Expr:
    parts: dict[Expr, None] = {}
    for condition in conditions:
        if condition is decisive:
            return decisive
        if condition is not neutral:
            parts.update(dict.fromkeys(condition.args if condition.op == op else [condition]))
    return node(op, "bool", tuple(parts)) if len(parts) > 1 else next(iter(parts), neutral)


def all_of(conditions: Iterable[Expr]) -> Expr:
    """Short-circuit "and": a condition is evaluated only where those before it hold."""
    return _chain("and", conditions, TRUE, FALSE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _chain("or", conditions, FALSE, TRUE)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`a` where the condition holds, else `b`. The side not taken reads no memory."""
    if condition.is_const or a is b:
        return b if condition is FALSE else a
    facts = (min(a.lo, b.lo), max(a.hi, b.hi), math.gcd(a.multiple, b.multiple))
    known = facts if a.dtype in dtypes.INDEX_TYPES else None
    return node("select", a.dtype, (condition, a, b), None, known)


def cast(value: Expr, dtype: str) -> Expr:
    source = value.dtype
    if source == dtype:
        return value
    if (source, dtype) == ("int32", "int64"):
        return widened(value)
    if (source, dtype) == ("int64", "int32") and (short := narrowed(value)):
        return short
    if dtype == "bool":
        return negate(eq(value, 0))
    exact = not dtypes.is_float(source) and (not dtypes.is_float(dtype) or abs(value.hi) <= 8)
    if value.is_const and (exact or value.value == 0):
        return const(value.value, dtype)
    if (
        value.is_const
        and dtype == "float32"
        and source in dtypes.HALF_TYPES
        and _is_short(value.value)
    ):
        return const(value.value, dtype)
    facts = None
    if dtype in dtypes.INDEX_TYPES and not dtypes.is_float(source):
        least, greatest = dtypes.limits(dtype)
        kept = least <= value.lo and value.hi <= greatest
        low = min(low_bit(value), 1 << 30)
        facts = (value.lo, value.hi, value.multiple) if kept else (least, greatest, low)
    return node("cast", dtype, (value,), None, facts)


def as_index(value: Expr, dtype: str = "int32") -> Expr:
    """A cast that is known to keep the value, as for an index within its buffer."""
    short = in_int32_terms(value) if (value.dtype, dtype) == ("int64", "int32") else None
    return short or cast(value, dtype)


def _is_short(number: float) -> bool:
    """Whether every float type holds the number exactly."""
    return math.isinf(number) or (abs(number) <= 16 and (4 * number).is_integer())


def reinterpret(value: Expr, dtype: str) -> Expr:
    if value.op == "reinterpret":
        value = value.args[0]
    return value if value.dtype == dtype else node("reinterpret", dtype, (value,))


def pack(elements: Sequence[Expr]) -> Expr:
    """A vector of scalars."""
    first = elements[0]
    dtype = dtypes.vector(first.dtype, len(elements))
    if len(elements) == 1:
        return first
    whole = first.args[0] if first.op == "extract" else first
    if whole.dtype == dtype and all(e is extract(whole, i) for i, e in enumerate(elements)):
        return whole
    return node("pack", dtype, tuple(elements))


def extract(vector: Expr, position: int) -> Expr:
    element, count = dtypes.split(vector.dtype)
    if count == 1:
        return vector
    if vector.op == "pack":
        return vector.args[position]
    return node("extract", element, (vector,), position)


def zeros(dtype: str) -> Expr:
    element, count = dtypes.split(dtype)
    return pack([const(0, element)] * count)


def load(buffer: Buffer, indices: Sequence[Expr], count: int = 1) -> Expr:
    """`count` elements from `indices` on."""
    return node("load", dtypes.vector(buffer.dtype, count), tuple(indices), buffer)


def address(buffer: Buffer, index: Expr) -> Expr:
    return node("address", "handle", (index,), buffer)


def call(name: str, dtype: str, *args: Expr | int) -> Expr:
    return node("call", dtype, tuple(const(a) if isinstance(a, int) else a for a in args), name)


def fold(op: str, values: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: binary(op, a, b), values)


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other arguments."""
    match expr.op:
        case "sum":
            return total(zip(args, expr.value[0], strict=True), expr.dtype, expr.value[1])
        case "load" | "address" | "call":
            return node(expr.op, expr.dtype, tuple(args), expr.value)
        case "cast":
            return cast(args[0], expr.dtype)
        case "reinterpret":
            return reinterpret(args[0], expr.dtype)
        case "select":
            return select(*args)
        case "and":
            return all_of(args)
        case "or":
            return any_of(args)
        case "not":
            return negate(args[0])
        case "pack":
            return pack(args)
        case "extract":
            return extract(args[0], expr.value)
    return binary(expr.op, *args)
