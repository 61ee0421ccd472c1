"""TVM's expressions as sums and products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from memhammer.schedules._accesses import variables

Expr = Any
Axes = dict[Expr, Expr]  # each variable's extent
_ROUNDING = 1e-6  # within which two ways to write a constant agree
_FUNCTIONS: dict[str, Callable[[float], float]] = {"sqrt": math.sqrt, "rsqrt": lambda x: x**-0.5}


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def is_float(value: Expr) -> bool:
    return "float" in dtype_of(value)


def cast(value: Expr, dtype: str) -> Expr:
    return value if dtype_of(value) == dtype else value.astype(dtype)


def unrounded(value: Expr) -> Expr:
    """Without its outer casts between floating types."""
    is_rounding = isinstance(value, tirx.Cast) and is_float(value) and is_float(value.value)
    return unrounded(value.value) if is_rounding else value


def same(a: Any, b: Any) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def is_among(value: Expr, others: Iterable[Expr]) -> bool:
    return any(same(value, other) for other in others)


def distinct(values: Iterable[Expr]) -> list[Expr]:
    found: list[Expr] = []
    for value in values:
        if not is_among(value, found):
            found.append(value)
    return found


def depends(value: Any, on: Iterable[Expr]) -> bool:
    """On any of these variables or buffers."""
    return not variables(value).isdisjoint(on)


def substitute(root: Any, values: Mapping[Expr, Expr]) -> Any:
    def replace(name: Expr) -> Expr:
        return cast(values[name], dtype_of(name)) if name in values else name

    return tvm_ffi.structural_map(root, (tirx.Var, replace))


def replace_loads(root: Any, replace: Callable[[Expr], Expr | None]) -> Any:
    def visit(load: Expr) -> Expr:
        value = replace(load)
        return load if value is None else cast(value, dtype_of(load))

    return tvm_ffi.structural_map(root, (tvm.ir.TensorLoad, visit))


def replace_part(root: Any, part: Expr, by: Expr) -> Any:
    def visit(node: Expr) -> Expr:
        return cast(by, dtype_of(part)) if same(node, part) else node

    return tvm_ffi.structural_map(root, (type(part), visit))


def function_of(value: Expr) -> str:
    is_call = isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.Op)
    return str(value.op.name).partition(".")[2] if is_call else ""


def as_choice(value: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The condition and the two sides of a select."""
    if isinstance(value, tirx.Select):
        return value.condition, value.true_value, value.false_value
    if function_of(value) == "if_then_else":
        condition, then, otherwise = value.args
        return condition, then, otherwise
    return None


def as_masked(value: Expr, filler: float) -> tuple[Expr, Expr] | None:
    """Where a select is not the constant `filler`, and what it is there."""
    if choice := as_choice(value):
        condition, then, otherwise = choice
        if constant(otherwise) == filler:
            return condition, then
        if constant(then) == filler:
            return tirx.Not(condition), otherwise
    return None


def constant(value: Expr) -> float | None:
    """Its value, if that is known. TVM leaves `1 / sqrt(64)` as it is."""
    if isinstance(value, tirx.FloatImm | tirx.IntImm):
        return float(value.value)
    if not is_float(value):
        return None
    if isinstance(value, tirx.Cast):
        return constant(value.value)
    if function_of(value) == "infinity":
        return math.inf
    if function := _FUNCTIONS.get(function_of(value)):
        argument = constant(value.args[0])
        return function(argument) if argument and argument > 0 else None
    if isinstance(value, tirx.Mul | tirx.Div):
        if (a := constant(value.a)) and (b := constant(value.b)):
            return a * b if isinstance(value, tirx.Mul) else a / b
    return None


def as_scaled(value: Expr) -> tuple[Expr, float] | None:
    """An expression times a finite constant other than 0."""
    if isinstance(value, tirx.Mul | tirx.Div) and is_float(value):
        is_product = isinstance(value, tirx.Mul)
        for rest, other in [(value.a, value.b), (value.b, value.a)][: 1 + is_product]:
            if (factor := constant(other)) and math.isfinite(factor):
                return rest, factor if is_product else 1 / factor
    return None


def factors(value: Expr, is_whole: Callable[[Expr], bool]) -> list[Expr]:
    """Of a floating product, without its roundings. A divisor becomes its reciprocal."""
    if is_whole(value) or not is_float(value):
        return [value]
    if isinstance(value, tirx.Cast):
        return factors(value.value, is_whole)
    if isinstance(value, tirx.Mul):
        return factors(value.a, is_whole) + factors(value.b, is_whole)
    if isinstance(value, tirx.Div):
        dividend = [] if constant(value.a) == 1 else factors(value.a, is_whole)
        return [*dividend, 1.0 / cast(value.b, "float32")]
    return [value]


def product(values: Iterable[Expr]) -> Expr:
    widened = [cast(value, "float32") for value in values]
    return functools.reduce(tirx.Mul, widened) if widened else tirx.const(1, "float32")


@dataclass
class Sum:
    """Terms times constants, as over the reals. It is -inf wherever one of its `masks` fails."""

    terms: list[tuple[Expr, float]] = field(default_factory=list)
    masks: list[Expr] = field(default_factory=list)

    def add(self, value: Expr, factor: float = 1.0) -> Sum:
        value = unrounded(value)
        if isinstance(value, tirx.Add | tirx.Sub) and is_float(value):
            sign = 1 if isinstance(value, tirx.Add) else -1
            return self.add(value.a, factor).add(value.b, sign * factor)
        if scaled := as_scaled(value):
            return self.add(scaled[0], factor * scaled[1])
        if masked := as_masked(value, -math.inf):
            return Sum(self.terms, [*self.masks, masked[0]]).add(masked[1], factor)
        total = self.factor_of(value) + factor
        others = [(term, c) for term, c in self.terms if not same(term, value)]
        cancels = abs(total) <= _ROUNDING * abs(factor)
        return Sum(others if cancels else [*others, (value, total)], self.masks)

    def factor_of(self, wanted: Expr) -> float:
        return next((c for term, c in self.terms if same(term, wanted)), 0.0)

    @property
    def value(self) -> Expr:
        parts = (cast(term, "float32") * c for term, c in self.terms)
        return sum(parts, tirx.const(0, "float32"))
