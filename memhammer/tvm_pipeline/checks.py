"""The parameters of TVM's host function, and a signature's requirements as its assertions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tirx

from memhammer.errors import CompileError
from memhammer.ir.write import call
from memhammer.runtime.formulas import Fact, Formula, Values
from memhammer.runtime.requirements import requirements_of
from memhammer.runtime.signature import Param, Signature
from memhammer.runtime.tensors import item_size

_POINTER, _ADDRESS = "memhammer.pointer", "memhammer.address"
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


def checked_params(
    signature: Signature,
) -> tuple[list[Any], dict[int, Any], dict[Any, Any], list[Any]]:
    """The parameters; each tensor's pointer, by position; the values that formulas read; and
    statements that check the requirements.

    Overlap is not checked: deciding it for strided tensors takes a solver that the host lacks.
    """
    needs, params, pointers = requirements_of(signature), [], {}
    values: dict[Any, Any] = {}
    for position, param in enumerate(signature.params):
        if param.shape is not None:
            params.append(tensor := _tensor(position, param, values))
            skipped = tensor.ty.elem_offset * item_size(param.dtype)
            pointers[position] = _placeholder(_POINTER, "handle", tensor.data, skipped)
        elif param.dtype in _LAUNCH_SCALARS:
            params.append(tvm.ir.Var(param.name, param.dtype))
            values[param.name] = tirx.Cast(_widest(param.dtype), params[-1])
        else:
            cause = f"TVM's launcher cannot pass '{param.name}', a {param.dtype} scalar"
            raise CompileError(cause, "make it 32 bits wide, or use memhammer.compile")
    for name, origin in needs.sources.items():
        values[name] = expression(origin.value(keep_idle=True), values)
    stmts = [
        _require(expression(condition.holds, values), condition.demand)
        for condition in (*needs.conditions, *needs.limits)
    ]
    for position, align in needs.alignments.items():
        address = _placeholder(_ADDRESS, "uint64", pointers[position])
        aligned = tirx.EQ(address % align, tirx.const(0, "uint64"))
        demand = f"'{needs.tensors[position].name}' must be aligned to {align} bytes"
        stmts.append(_require(aligned, demand))
    return params, pointers, values, stmts


def _tensor(position: int, param: Param, values: dict[Any, Any]) -> Any:
    """Declare a tensor, and add its facts to `values`.

    TVM's own binding fails on sizes and strides of different types, so it sees only int64 names.
    It checks the constant ones itself, and that a tensor without strides is contiguous.
    """

    def named(sizes: Sequence[Formula]) -> list[Any]:
        return [
            tirx.const(size, "int64") if isinstance(size, int) else tvm.ir.Var("size", "int64")
            for size in sizes
        ]

    shape, strides = named(param.shape or ()), named(param.strides)
    values.update({Fact("size", position, dim): size for dim, size in enumerate(shape)})
    values.update({Fact("stride", position, dim): step for dim, step in enumerate(strides)})
    values[Fact("is_contiguous", position)] = _TRUE
    values[Fact("has_elements", position)] = tirx.all(_TRUE, *(size > 0 for size in shape))
    offset = tvm.ir.Var("offset", "int64")
    # TVM would take a declared alignment for granted, and drop our check of it.
    return tirx.decl_buffer(
        shape, param.dtype, param.name, strides=strides, elem_offset=offset, data_alignment=1
    )


def _widest(dtype: str) -> str:
    return "float64" if "float" in dtype else "int64"


def expression(formula: Formula, values: Values) -> Any:
    if isinstance(formula, str | Fact):
        return values[formula]
    if not isinstance(formula, list):
        kind = type(formula).__name__
        return tirx.const(formula, kind if kind == "bool" else _widest(kind))
    name, parts = formula[0], [expression(part, values) for part in formula[1:]]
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


def _placeholder(name: str, dtype: str, *args: Any) -> Any:
    """The legalizing passes fail on arithmetic with pointers, so a call holds its place."""
    return tirx.call_extern(dtype, name, *args)


def fill_placeholder(node: Any) -> Any:
    name = getattr(node.args[0], "value", None) if node.args else None
    if name == _POINTER:
        return tirx.op.handle_add_byte_offset(*node.args[1:])
    return call("reinterpret", "uint64", node.args[1]) if name == _ADDRESS else node
