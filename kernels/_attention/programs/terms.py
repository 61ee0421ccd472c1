"""The tensors that scores and masks read, and the expressions that their terms stand for."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.lengths import Expr, clamp
from memhammer.kernels._attention.scores.tracing import FUNCTIONS, Table, Term

_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "gt", "ge")},
    **{op: getattr(T, op) for op in (*FUNCTIONS, "min", "max", "pow", "floordiv")},
    **{"truediv": tirx.Div, "mod": T.floormod, "eq": tirx.EQ, "ne": tirx.NE},
    **{"and": T.bitwise_and, "or": T.bitwise_or, "xor": T.bitwise_xor, "where": T.if_then_else},
    "bit": lambda word, place: tirx.NE((word >> place) & 1, 0),
}
_LOGIC: dict[str, Callable[..., Expr]] = {
    "and": tirx.And,
    "or": tirx.Or,
    "xor": lambda a, b: tirx.NE(T.cast(a, "int32"), T.cast(b, "int32")),
}


class Terms:
    def __init__(self) -> None:
        self._inputs: dict[str, Expr] = {}
        self._tables: dict[str, Any] = {}

    def _declare_tables(self, tables: Iterable[Table]) -> None:
        for name, dtype, rank in tables:
            shape = [self._size(f"{name}_size{axis}") for axis in range(rank)]
            kind = T.Buffer(shape, dtype, strides=self._strides(name, rank), align=1)
            self._tables[name] = T.arg(name, kind)

    def _size(self, name: str) -> Expr:
        return self._inputs.setdefault(name, tirx.Var(name, "int32"))

    def _strides(self, name: str, count: int) -> list[Expr]:
        return [tirx.Var(f"{name}_stride{axis}", "int64") for axis in range(count)]

    def _scalar(self, name: str) -> Expr:
        if name not in self._tables:
            return T.float32(1)
        return self._read(name, [T.int32(0)] * len(self._tables[name].ty.shape), "float32")

    def _read(self, name: str, indices: Sequence[Expr], dtype: str) -> Expr:
        table = self._tables[name]
        inside = (clamp(i, n - 1) for i, n in zip(indices, table.ty.shape, strict=True))
        return T.cast(table[(*inside,)], dtype)

    def _evaluate(self, term: Term, inputs: Mapping[str, Expr]) -> Expr:
        @functools.cache
        def value(term: Term) -> Expr:
            args = [value(arg) for arg in term.args]
            match term.op:
                case "input":
                    return inputs[term.text]
                case "const":
                    number = float(term.text) if term.dtype == "float32" else int(term.text)
                    return tirx.const(number, term.dtype)
                case "cast":
                    return T.cast(args[0], term.dtype)
                case "read" if term.text in inputs:  # the whole table stands for one value
                    return inputs[term.text]
                case "read":
                    return self._read(term.text, args, term.dtype)
                case op if op in _LOGIC and term.dtype == "bool":
                    return _LOGIC[op](*args)
            return _OPERATIONS[term.op](*args)

        return value(term)
