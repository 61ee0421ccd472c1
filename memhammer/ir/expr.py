"""Expressions, and the normal form of index arithmetic.

Expressions are immutable and interned, so `a is b` means "the same formula". An int32 or int64
expression is a sum of atoms times constants, and knows its range and a number that divides it.
That is all that the compiler's proofs need. With `j` in 0..7:

    (64 * n + 8 * t + j) // 16    is    4 * n + t // 2       no `j`: one page for a whole vector
    (64 * n + 8 * t + j) % 16     is    8 * (t % 2) + j      `j` once: the vector is contiguous

As in TVM, the program's own signed arithmetic is taken not to overflow. The machine's wraps, so the
terms of a sum may be regrouped freely. But a part of a sum may overflow where the whole does not,
so a rewrite that divides or compares such a part must first prove that it `fits`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from memhammer.ir import dtypes

_serial = itertools.count()
_ORDER = operator.attrgetter("rank", "serial")
_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_NOTHING: frozenset[Any] = frozenset()
_HUGE = 1 << 256  # stands for any greater bound, which repeated squaring would reach
# Lowering derives the same few formulas for every register of a tile.
remembered = functools.lru_cache(maxsize=4096)


class Expr:
    """One node. `op` says what `args` and `value` hold:

    const: `value`; var: `value` is its name; sum: `value` is (coefficients, constant);
    load, address: `value` is a Buffer and `args` index it; call: `value` is the function's name;
    extract: `value` is the position. Every other op has only `args`.
    """

    __slots__ = (
        *("op", "dtype", "args", "value", "lo", "hi", "multiple"),
        *("vars", "buffers", "rank", "serial", "__weakref__"),
    )

    def __init__(self, op: str, dtype: str, args: tuple[Expr, ...], value: Any) -> None:
        self.op, self.dtype, self.args, self.value = op, dtype, args, value
        self.lo, self.hi = dtypes.limits(dtype)
        self.multiple = 1
        self.serial = next(_serial)
        self.vars: frozenset[Expr] = _union([arg.vars for arg in args])
        self.buffers: frozenset[Buffer] = _union([arg.buffers for arg in args if arg.buffers])
        # A hash of the structure orders terms, so that output is the same in every process.
        label = value.name if isinstance(value, Buffer) else value
        self.rank: int = hash((_checksum(op), _checksum(label), *[arg.rank for arg in args]))

    def __add__(self, other: Expr | int) -> Expr:
        return _add(self, like(other, self), 1)

    def __sub__(self, other: Expr | int) -> Expr:
        return _add(self, like(other, self), -1)

    def __rsub__(self, other: int) -> Expr:
        return like(other, self) - self

    def __neg__(self) -> Expr:
        return self * -1

    def __mul__(self, other: Expr | int) -> Expr:
        return _multiply(self, like(other, self))

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _divide("floordiv", self, like(other, self))

    def __mod__(self, other: Expr | int) -> Expr:
        return _divide("floormod", self, like(other, self))

    __radd__ = __add__
    __rmul__ = __mul__

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def extent(self) -> int:
        """How many values lie in the range."""
        return self.hi - self.lo + 1

    def __repr__(self) -> str:
        args = ", ".join(map(repr, self.args))
        if self.op in ("const", "var"):
            return str(self.value)
        if self.op == "sum":
            parts, constant = terms(self)
            words = [repr(atom) if c == 1 else f"{c} * {atom!r}" for atom, c in parts.items()]
            return "(" + " + ".join(words + [str(constant)] * bool(constant)) + ")"
        if self.op == "load":
            return f"{self.value.name}[{args}]"
        return f"{self.dtype if self.op == 'cast' else self.value or self.op}({args})"


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """An array. `scope` is "global", "shared", "local" or "wmma.*"."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    scope: str
    strides: tuple[Expr, ...] = ()  # none: row-major
    align: int = 16  # bytes that the first element's address is a multiple of
    offset: int = 0  # of a shared buffer in per-thread code: its first byte in LDS

    @property
    def in_registers(self) -> bool:
        return self.scope not in ("global", "shared")

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of a tile, which is constant."""
        return tuple(size.value for size in self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    def __repr__(self) -> str:
        return self.name


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    result = _NOTHING
    for members in sets:
        if members and not members <= result:
            result = result | members if result else members
    return result


@functools.lru_cache(maxsize=4096, typed=True)
def _checksum(label: object) -> int:
    return zlib.crc32(repr(label).encode())


def node(
    op: str,
    dtype: str,
    args: tuple[Expr, ...] = (),
    value: Any = None,
    facts: tuple[int, int, int] | None = None,
) -> Expr:
    """The interned node, unsimplified. `facts` are its (lo, hi, multiple)."""
    key = (op, dtype, args, value.hex() if isinstance(value, float) else value)
    found = _interned.get(key)
    if found is None:
        found = Expr(op, dtype, args, value)
        if facts:
            # Multiplying out makes products that the program never forms, and that may overflow.
            least, greatest = (-_HUGE, _HUGE) if op == "mul" else (found.lo, found.hi)
            found.lo, found.hi = (min(max(end, least), greatest) for end in facts[:2])
            found.multiple = facts[2] if facts[2] < _HUGE else math.gcd(facts[2], _HUGE)
        if op in ("load", "address"):
            found.buffers |= {value}
        found = _interned.setdefault(key, found)
    return found


def const(value: float, dtype: str = "int32") -> Expr:
    if dtypes.is_float(dtype):
        return node("const", dtype, (), float(value))
    return _integer(int(value), dtype)


@remembered
def _integer(value: int, dtype: str) -> Expr:
    number = dtypes.wrap(value, dtype)
    return node("const", dtype, (), number, (number, number, abs(number)))


def like(value: Expr | float, model: Expr) -> Expr:
    return value if isinstance(value, Expr) else const(value, model.dtype)


def var(
    name: str, dtype: str = "int32", lo: int | None = None, hi: int | None = None, multiple: int = 1
) -> Expr:
    """A new variable, with what is known of it."""
    made = Expr("var", dtype, (), name)
    made.lo = made.lo if lo is None else max(lo, made.lo)
    made.hi = made.hi if hi is None else min(hi, made.hi)
    made.multiple, made.vars = multiple or 1, frozenset([made])
    return made


def var_like(name: str, value: Expr) -> Expr:
    """A new variable that will hold `value`."""
    return var(name, value.dtype, value.lo, value.hi, value.multiple)


def terms(expr: Expr) -> tuple[dict[Expr, int], int]:
    """An index as ({atom: coefficient}, constant)."""
    if expr.op == "sum":
        return dict(zip(expr.args, expr.value[0], strict=True)), expr.value[1]
    return ({}, expr.value) if expr.op == "const" else ({expr: 1}, 0)


def span(parts: Mapping[Expr, int], constant: int = 0) -> tuple[int, int]:
    """The exact range of a sum, even where it would overflow its type."""
    lo = hi = constant
    for atom, c in parts.items():
        lo += c * (atom.lo if c > 0 else atom.hi)
        hi += c * (atom.hi if c > 0 else atom.lo)
    return lo, hi


def fits(parts: Mapping[Expr, int], constant: int, whole: Expr) -> bool:
    """Whether a sum cannot overflow, by its own range or by its distance from `whole`."""
    least, greatest = dtypes.limits(whole.dtype)
    lo, hi = span(parts, constant)
    if least <= lo and hi <= greatest:
        return True
    others, offset = terms(whole)
    for atom, c in parts.items():
        others[atom] = others.get(atom, 0) - c
    nearest, farthest = span(others, offset - constant)
    lo = max(lo, max(whole.lo, least) - farthest)
    hi = min(hi, min(whole.hi, greatest) - nearest)
    step = math.gcd(*(c * atom.multiple for atom, c in parts.items())) or 1
    return least <= lo + (constant - lo) % step and hi - (hi - constant) % step <= greatest


def from_terms(parts: Mapping[Expr, int], constant: int = 0, dtype: str = "int32") -> Expr:
    atoms = sorted([a for a, c in parts.items() if c], key=_ORDER)
    if not atoms:
        return const(constant, dtype)
    coefficients = tuple([parts[atom] for atom in atoms])
    if coefficients == (1,) and not constant:
        return atoms[0]
    if found := _interned.get(("sum", dtype, tuple(atoms), (coefficients, constant))):
        return found
    multiple = math.gcd(constant, *(parts[atom] * atom.multiple for atom in atoms))
    facts = (*span(parts, constant), multiple)
    return node("sum", dtype, tuple(atoms), (coefficients, constant), facts)


def total(weighted: Iterable[tuple[Expr, int]], dtype: str = "int32", constant: int = 0) -> Expr:
    """The sum of indices, each times a constant."""
    parts: dict[Expr, int] = {}
    for expr, weight in weighted:
        assert expr.dtype == dtype and dtype in dtypes.INDEX_TYPES, (expr, expr.dtype, dtype)
        if expr.op == "const":
            constant += weight * expr.value
        elif expr.op == "sum":
            constant += weight * expr.value[1]
            for atom, c in zip(expr.args, expr.value[0], strict=True):
                parts[atom] = parts.get(atom, 0) + weight * c
        else:
            parts[expr] = parts.get(expr, 0) + weight
    return from_terms(parts, constant, dtype)


@remembered
def _add(a: Expr, b: Expr, sign: int) -> Expr:
    return total([(a, 1), (b, sign)], a.dtype)


@remembered
def _multiply(a: Expr, b: Expr) -> Expr:
    if a.is_const or b.is_const:
        return total([(b, a.value) if a.is_const else (a, b.value)], a.dtype)
    for many, one in ((a, b), (b, a)) if _multiplies_out(a, b) else ():
        if many.op == "sum":
            parts, constant = terms(many)
            products = [(_multiply(atom, one), c) for atom, c in parts.items()]
            return total([*products, (one, constant)], a.dtype)
    corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    factors = tuple(sorted((a, b), key=_ORDER))
    return node(
        "mul", a.dtype, factors, None, (min(corners), max(corners), a.multiple * b.multiple)
    )


def _multiplies_out(a: Expr, b: Expr) -> bool:
    """A chain of products, multiplied out, doubles its terms or their digits at every link."""
    if a.op != "sum" or b.op != "sum":
        return True
    small = all(abs(c) < 1 << 32 for side in (a, b) for c in (*side.value[0], side.value[1]))
    return small and all(atom.op != "mul" for atom in (*a.args, *b.args))


def split_low_part(
    parts: Mapping[Expr, int], constant: int, modulus: int = 0
) -> tuple[dict[Expr, int], int, int]:
    """Find terms too small to carry into the others: (other terms, their constant, step).

    The sum is the others plus something in 0..step-1. The step divides `modulus` and the others.
    """
    steps = {math.gcd(modulus, c * atom.multiple) for atom, c in parts.items()}
    for step in sorted(steps - {0, 1}, reverse=True):
        low = {atom: c for atom, c in parts.items() if c * atom.multiple % step}
        lo, hi = span(low, constant)
        if lo // step == hi // step:
            return {a: c for a, c in parts.items() if a not in low}, lo // step * step, step
    return dict(parts), constant, 1


@remembered
def _divide(op: str, a: Expr, b: Expr) -> Expr:
    if a.dtype == "int64" and (short := narrowed(a)) and (divisor := narrowed(b)):
        if divisor.lo >= 0 or short.lo > dtypes.limits("int32")[0]:  # else the quotient overflows
            return widened(_divide(op, short, divisor))
    if b.is_const and b.value > 0:
        return _quotient(a, b.value) if op == "floordiv" else _remainder(a, b.value)
    if a.is_const and (a.value == 0 or (b.is_const and b.value)):
        return a if a.value == 0 else like(divmod(a.value, b.value)[op == "floormod"], a)
    facts = None
    if b.lo >= 0:
        facts = (min(a.lo, 0), max(a.hi, 0), 1) if op == "floordiv" else (0, max(b.hi - 1, 0), 1)
    return node(op, a.dtype, (a, b), None, facts)


def _reduced(parts: Mapping[Expr, int], constant: int, by: int, dtype: str) -> tuple[Expr, int]:
    """A sum divided by the factor that it shares with `by`, and that factor."""
    common = math.gcd(by, constant, *parts.values())
    return from_terms({a: c // common for a, c in parts.items()}, constant // common, dtype), common


def _without_low_part(expr: Expr, by: int) -> tuple[dict[Expr, int], int]:
    """A sum with the same quotient, for where taking out the multiples of `by` could overflow."""
    high, offset, _ = split_low_part(*terms(expr), by)
    return (high, offset) if fits(high, offset, expr) else terms(expr)


def _quotient(expr: Expr, by: int) -> Expr:
    parts, constant = terms(expr)
    whole = {atom: c // by for atom, c in parts.items() if c % by == 0}
    rest = {atom: c for atom, c in parts.items() if atom not in whole}
    result = from_terms(whole, constant // by, expr.dtype)
    lo, hi = span(rest, constant % by)
    if lo // by == hi // by:
        return result + lo // by
    high, offset, _ = split_low_part(rest, constant % by, by)
    result, offset = result + offset // by, offset % by
    if not fits(high, offset, expr):
        result, (high, offset) = like(0, expr), _without_low_part(expr, by)
    inner, common = _reduced(high, offset, by, expr.dtype)
    by //= common
    if by == 1:
        return result + inner
    if inner.op == "floordiv" and inner.args[1].is_const:
        if 0 < inner.args[1].value * by <= dtypes.limits(expr.dtype)[1]:
            return result + inner.args[0] // int(inner.args[1].value * by)
    if inner.op == "floormod" and inner.args[1].is_const and inner.args[1].value > 0:
        if inner.args[1].value % by == 0:
            return result + inner.args[0] // by % int(inner.args[1].value // by)
    multiple = inner.multiple // by if inner.multiple % by == 0 else 1
    facts = (inner.lo // by, inner.hi // by, multiple)
    return result + node("floordiv", expr.dtype, (inner, like(by, inner)), None, facts)


def _remainder(expr: Expr, by: int) -> Expr:
    parts, constant = terms(expr)
    rest = {a: c % by if c > by else c for a, c in parts.items() if c * a.multiple % by}
    constant %= by
    lo, hi = span(rest, constant)
    if lo // by == hi // by:
        return from_terms(rest, constant - lo // by * by, expr.dtype)
    high, offset, _ = split_low_part(rest, constant, by)
    kept = offset % by
    # Wrapping keeps the remainder by a power of two, and by nothing else.
    if by.bit_count() > 1 and not fits(high, kept, expr):
        rest, constant = terms(expr)
        high, kept = _without_low_part(expr, by)
        offset = kept
    low = from_terms(
        {a: c for a, c in rest.items() if a not in high}, constant - offset, expr.dtype
    )
    inner, common = _reduced(high, kept, by, expr.dtype)
    by //= common
    if inner.op == "floormod" and inner.args[1].is_const and inner.args[1].value % by == 0:
        return low + inner.args[0] % by * common
    multiple = math.gcd(inner.multiple, by)
    facts = (0, by - multiple, multiple)
    return low + node("floormod", expr.dtype, (inner, like(by, inner)), None, facts) * common


@remembered
def widened(expr: Expr) -> Expr:
    """An int32 index as int64. Each term widens alone, so that the sum cannot overflow."""
    parts, constant = terms(expr)
    wide = [(_widened_atom(atom), c) for atom, c in parts.items()]
    return total(wide, "int64", constant)


def _widened_atom(atom: Expr) -> Expr:
    if atom.op == "mul":
        return widened(atom.args[0]) * widened(atom.args[1])
    return node("cast", "int64", (atom,), None, (atom.lo, atom.hi, atom.multiple))


def narrowed(expr: Expr) -> Expr | None:
    """An int64 index as int32, if it is made of int32 values and provably fits."""
    least, greatest = dtypes.limits("int32")
    return None if expr.lo < least or expr.hi > greatest else in_int32_terms(expr)


def in_int32_terms(expr: Expr) -> Expr | None:
    """An int64 sum of int32 values, added up in int32. The caller knows that it fits."""
    parts, constant = terms(expr)
    if any(atom.op != "cast" or atom.args[0].dtype != "int32" for atom in parts):
        return None
    return total(((atom.args[0], c) for atom, c in parts.items()), "int32", constant)
