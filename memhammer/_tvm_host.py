"""The parameters of TVM's host function, and a signature's requirements as its assertions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from memhammer.errors import CompileError
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.lowered import symbols_of
from memhammer.ir.stmt import Function
from memhammer.ir.write import Writer, call
from memhammer.runtime.formulas import Fact, Formula, Values
from memhammer.runtime.requirements import requirements_of
from memhammer.runtime.signature import Signature

_ADDRESS = "memhammer.address"
_LAUNCH_SCALARS = ("int32", "int64", "uint32", "float32", "float64")
_TRUE, _FALSE = tirx.const(True, "bool"), tirx.const(False, "bool")

# Each takes two operands, or is folded over more. `and` and `or` skip what may divide by zero.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div, "mod": tirx.Mod},
    **{"floordiv": tirx.FloorDiv, "floormod": tirx.FloorMod, "min": tirx.Min, "max": tirx.Max},
    **{"shl": tirx.LShift, "shr": tirx.RShift, "xor": tirx.BitwiseXor},
    **{"bitand": tirx.BitwiseAnd, "bitor": tirx.BitwiseOr},
    **{"lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ},
    "and": lambda a, b: tirx.if_then_else(a, b, _FALSE),
    "or": lambda a, b: tirx.if_then_else(a, _TRUE, b),
}


def host_params(
    source: Function, signature: Signature, writer: Writer
) -> tuple[list[Any], list[Any]]:
    """The parameters, and statements that bind their symbols and check the requirements.

    Overlap is not checked: deciding it for strided tensors takes a solver that the host lacks.
    """
    needs, params = requirements_of(signature), []
    values: dict[Any, Any] = {}
    for position, param in enumerate(source.params):
        if isinstance(param, Buffer):
            params.append(_tensor(position, param, writer, values))
        elif param.dtype in _LAUNCH_SCALARS:
            params.append(writer.expr(param))
            values[param.value] = tirx.Cast(_widest(param.dtype), params[-1])
        else:
            cause = f"TVM's launcher cannot pass '{param.value}', a {param.dtype} scalar"
            raise CompileError(cause, "make it 32 bits wide, or use memhammer.compile")
    for name, origin in needs.sources.items():
        values[name] = _expression(origin.value(keep_idle=True), values)
    stmts = [
        _require(_expression(condition.holds, values), condition.demand)
        for condition in (*needs.conditions, *needs.limits)
    ]
    for position, align in needs.alignments.items():
        address = call("call_extern", "uint64", tvm.ir.StringImm(_ADDRESS), params[position].data)
        aligned = tirx.EQ(address % align, tirx.const(0, "uint64"))
        demand = f"'{needs.tensors[position].name}' must be aligned to {align} bytes"
        stmts.append(_require(aligned, demand))
    for symbol in symbols_of(source):
        stmts.append(tirx.Bind(writer.expr(symbol), tirx.Cast(symbol.dtype, values[symbol.value])))
    return params, stmts


def _tensor(position: int, param: Buffer, writer: Writer, values: dict[Any, Any]) -> Any:
    """Declare a tensor, and add its facts to `values`.

    TVM's own binding fails on sizes and strides of different types, so it sees only int64 names.
    It checks the constant ones itself, and that a tensor without strides is contiguous.
    """

    def named(sizes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(const(s.value, "int64") if s.is_const else var("size", "int64") for s in sizes)

    shape, strides = named(param.shape), named(param.strides)
    values.update({Fact("size", position, d): writer.expr(n) for d, n in enumerate(shape)})
    values.update({Fact("stride", position, d): writer.expr(n) for d, n in enumerate(strides)})
    values[Fact("is_contiguous", position)] = _TRUE
    values[Fact("has_elements", position)] = tirx.all(_TRUE, *(writer.expr(n) > 0 for n in shape))
    # TVM would take a declared alignment for granted, and drop our check of it.
    return writer.buffer(dataclasses.replace(param, shape=shape, strides=strides, align=1))


def _widest(dtype: str) -> str:
    return "float64" if "float" in dtype else "int64"


def _expression(formula: Formula, values: Values) -> Any:
    if isinstance(formula, str | Fact):
        return values[formula]
    if not isinstance(formula, list):
        kind = type(formula).__name__
        return tirx.const(formula, kind if kind == "bool" else _widest(kind))
    name, parts = formula[0], [_expression(part, values) for part in formula[1:]]
    if name == "not":
        return tirx.Not(_as("bool", parts[0]))
    if name == "select":
        return tirx.if_then_else(_as("bool", parts[0]), *_alike(parts[1:]))
    logical = name in ("and", "or")
    operands = [_as("bool", part) for part in parts] if logical else _alike(parts)
    return functools.reduce(_OPERATIONS[name], operands)


def _alike(parts: list[Any]) -> list[Any]:
    """Formulas leave casts out, so operands meet in the widest of their types."""
    dtype = _widest(" ".join(str(part.ty.dtype) for part in parts))
    return [_as(dtype, part) for part in parts]


def _as(dtype: str, value: Any) -> Any:
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def _require(condition: Any, message: str) -> Any:
    error, parts = tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)]
    return tirx.AssertStmt(_as("bool", condition), error, parts)


def address_as_number(node: Any) -> Any:
    """The legalizing passes fail on a reinterpreted pointer, so a call holds its place till now."""
    marked = len(node.args) == 2 and getattr(node.args[0], "value", None) == _ADDRESS
    return call("reinterpret", "uint64", node.args[1]) if marked else node
