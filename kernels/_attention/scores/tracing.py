"""Turn a small Python function of numbers into a `Term`, by calling it on `Value`s.

A term is plain data. Equal functions give equal terms, and so share a compiled kernel.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

_WIDENING = ("bool", "int32", "int64", "float32")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE = ("and", "or", "xor")
FUNCTIONS = (
    *("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf"),
    *("sin", "cos", "floor", "ceil"),
)
_READABLE = {
    "bool": "bool",
    "int64": "int64",
    **dict.fromkeys(("int8", "uint8", "int16", "int32"), "int32"),
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float32"),
}


class Term(NamedTuple):
    op: str
    dtype: str
    args: tuple[Term, ...] = ()
    text: str = ""  # a constant's digits, or the name of an input or a table


class Table(NamedTuple):
    """A tensor that terms read, of any shape and strides."""

    name: str
    dtype: str
    rank: int

    def read(self, *indices: Any) -> Value:
        """An index outside the table reads the nearest element."""
        args = tuple(as_value(index).term for index in indices)
        return Value(Term("read", _READABLE[self.dtype], args, self.name))

    def size(self, axis: int) -> Value:
        return named(f"{self.name}_size{axis}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named(name: str, dtype: str = "int32") -> Value:
    return Value(Term("input", dtype, text=name))


def _operator(op: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: _apply(op, b, a) if swapped else _apply(op, a, b)


class Value:
    """A number that only the kernel will know. It works with operators and torch's functions."""

    __slots__ = ("term", "tracer")
    __array_ufunc__ = None  # NumPy scalars leave their operators to us

    def __init__(self, term: Term, tracer: Tracer | None = None) -> None:
        self.term, self.tracer = term, tracer

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, _COMPARISONS[:4])
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return _apply("mul", self, -1)

    def __abs__(self) -> Value:
        return _apply("max", self, self * -1)

    def __invert__(self) -> Value:
        return _apply("xor", self, True if self.term.dtype == "bool" else -1)

    def __bool__(self) -> bool:
        raise TypeError(
            "a score or position is not known until the kernel runs: write &, | and ~ for "
            "'and', 'or' and 'not', torch.where for 'if', and torch.minimum for min"
        )

    def __float__(self) -> float:
        raise TypeError("a score or position is not a Python number: use torch's functions on it")

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in _TORCH:
            raise AttributeError(f"a score function cannot use '{name}'")
        return lambda *args, **kwargs: _TORCH[name](self, *args, **kwargs)

    def where(self, condition: Any, other: Any) -> Value:
        return where(condition, self, other)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Value:
        return apply_by_name(func.__name__, args, kwargs or {})


def apply_by_name(function: str, args: Sequence[Any], options: Mapping[str, Any]) -> Value:
    """A function of torch, or a tensor's method, also in its reflected and in-place forms."""
    name = function.strip("_")
    if name not in _TORCH and name[0] in "ri" and name[1:] in _TORCH:
        name, args = name[1:], args[::-1] if name[0] == "r" else args
    if name not in _TORCH:
        raise TypeError(f"a score function cannot use torch's '{name}'")
    return _TORCH[name](*args, **options)


class Tracer:
    """Collects the tensors that the traced functions read."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.tensors: list[torch.Tensor] = []

    def input(self, name: str, dtype: str = "int32") -> Value:
        return Value(named(name, dtype).term, self)

    def table(self, tensor: torch.Tensor) -> Table:
        for table, known in zip(self.tables, self.tensors, strict=True):
            if known is tensor:
                return table
        if dtype_name(tensor.dtype) not in _READABLE or not tensor.numel():
            raise TypeError(
                f"a score function cannot read a {tensor.dtype} tensor of shape {(*tensor.shape,)}"
            )
        name = f"captured{len(self.tables)}"
        self.tables.append(Table(name, dtype_name(tensor.dtype), tensor.dim()))
        self.tensors.append(tensor)
        return self.tables[-1]


def _tracer_of(operands: Sequence[Any]) -> Tracer | None:
    return next((x.tracer for x in operands if isinstance(x, Value) and x.tracer), None)


def as_value(x: Any, tracer: Tracer | None = None) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, bool):
        return Value(Term("const", "bool", text=str(int(x))))
    if isinstance(x, numbers.Integral):
        return Value(Term("const", "int32" if abs(int(x)) < 1 << 31 else "int64", text=str(x)))
    if isinstance(x, numbers.Real):
        return Value(Term("const", "float32", text=repr(float(x))))
    if isinstance(x, torch.Tensor) and tracer and x.numel() == 1:
        return tracer.table(x).read(*[0] * x.dim())
    if isinstance(x, torch.Tensor):
        raise TypeError(f"index the tensor of shape {(*x.shape,)} down to one element")
    raise TypeError(f"a score function computes with numbers, not with {type(x).__name__}")


def converted(term: Term, dtype: str) -> Term:
    return term if term.dtype == dtype else Term("cast", dtype, (term,))


def _common(operands: Sequence[Any], least: str, tracer: Tracer | None) -> tuple[Term, ...]:
    terms = [as_value(x, tracer).term for x in operands]
    dtype = max(least, *(term.dtype for term in terms), key=_WIDENING.index)
    return tuple(converted(term, dtype) for term in terms)


def _apply(op: str, *operands: Any) -> Value:
    tracer = _tracer_of(operands)
    real = op in (*FUNCTIONS, "truediv", "pow")
    args = _common(operands, "float32" if real else "bool" if op in _BITWISE else "int32", tracer)
    if op in _BITWISE and args[0].dtype == "float32":
        raise TypeError("&, |, ^ and ~ need conditions or integers: put comparisons in brackets")
    if op in ("floordiv", "mod") and args[0].dtype == "float32":
        a, b = (Value(arg, tracer) for arg in args)
        return (a / b).floor() if op == "floordiv" else a - (a / b).floor() * b
    return Value(Term(op, "bool" if op in _COMPARISONS else args[0].dtype, args), tracer)


def where(condition: Any, a: Any, b: Any) -> Value:
    tracer = _tracer_of((condition, a, b))
    args = _common((a, b), "bool", tracer)
    test = converted(as_value(condition, tracer).term, "bool")
    return Value(Term("where", args[0].dtype, (test, *args)), tracer)


def _index(tensor: torch.Tensor, index: Any) -> Value:
    indices = index if isinstance(index, tuple) else (index,)
    tracer = _tracer_of(indices)
    if tracer is None or len(indices) != tensor.dim():
        raise TypeError(f"index the tensor of shape {(*tensor.shape,)} in one step, as t[i, j]")
    table, values = tracer.table(tensor), [as_value(i, tracer) for i in indices]
    if any(value.term.dtype not in ("int32", "int64") for value in values):
        raise TypeError("a tensor's indices must be integers")
    from_the_end = (where(i < 0, i + table.size(axis), i) for axis, i in enumerate(values))
    return Value(table.read(*from_the_end).term, tracer)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else _apply("max", x, min)
    return as_value(x) if max is None else _apply("min", x, max)


def _to(x: Value, dtype: torch.dtype) -> Value:
    """Floats stay float32, and integers have at least 32 bits."""
    return Value(converted(x.term, _READABLE[dtype_name(dtype)]), x.tracer)


def _function(op: str) -> Callable[..., Value]:
    return lambda *operands: _apply(op, *operands)


_TORCH: dict[str, Callable[..., Value]] = {
    **{op: _function(op) for op in (*FUNCTIONS, *_COMPARISONS, *_BITWISE)},
    **{op: _function(op) for op in ("add", "sub", "mul", "pow", "floordiv", "mod", "truediv")},
    **{f"bitwise_{op}": _function(op) for op in _BITWISE},
    "div": _function("truediv"),
    "remainder": _function("mod"),
    "floor_divide": _function("floordiv"),
    "minimum": _function("min"),
    "maximum": _function("max"),
    "logical_and": lambda a, b: _apply("and", a != 0, b != 0),
    "logical_or": lambda a, b: _apply("or", a != 0, b != 0),
    "logical_not": lambda x: x == 0,
    "abs": Value.__abs__,
    "neg": Value.__neg__,
    "invert": Value.__invert__,
    "bitwise_not": Value.__invert__,
    "square": lambda x: x * x,
    "relu": lambda x: _apply("max", x, 0),
    "clamp": _clamp,
    "where": where,
    "masked_fill": lambda x, condition, value: where(condition, value, x),
    "getitem": _index,
    "to": _to,
    "float": lambda x: _to(x, torch.float32),
    "int": lambda x: _to(x, torch.int32),
    "long": lambda x: _to(x, torch.int64),
}
