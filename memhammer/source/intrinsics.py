"""Refuse the intrinsics that we don't take, and fit those that we do into the language."""

from __future__ import annotations

import dataclasses
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from memhammer.errors import CompileError
from memhammer.frontend.scalars import BARRIERS
from memhammer.ir import cross_thread, ops
from memhammer.ir.read import op_name
from memhammer.ir.read_intrinsics import WMMA
from memhammer.ir.stmt import (
    Body,
    Effect,
    For,
    Function,
    Stmt,
    buffers_read,
    buffers_written,
    rewrite,
    statements,
)

_TAKEN = {*WMMA, cross_thread.ALLREDUCE, "tvm_storage_sync"}
_TAKEN |= {"buffer_data", "call_extern", "call_pure_extern"}  # the reader judges these


def refuse_intrinsics(func: tirx.PrimFunc) -> None:
    """Those that take more than numbers, before their pointers or scopes get the blame.

    A function of numbers that we lack is refused where it is lowered."""
    refused: list[str] = []

    def visit(call: Any) -> Any:
        name = op_name(call)
        if name in _TAKEN:
            return tvm_ffi.WalkResult.SKIP
        if name.startswith("call_llvm"):
            known = tvm.target.codegen.llvm_get_intrinsic_name(int(call.args[0]))
            refused.append(f"'{known}', in {name},")
        elif not name:
            refused.append(f"'{getattr(call.op, 'name_hint', call.op)}', a function,")
        elif "." in name or not all(isinstance(arg.ty, tvm.ir.PrimType) for arg in call.args):
            refused.append(f"'{name}'")
        return None

    tvm_ffi.structural_walk(func.body, (tvm.ir.Call, visit), order="pre")
    if refused:
        fix = "the compiler picks instructions; write plain loops"
        raise CompileError(f"the call of {refused[0]} is not supported", fix)


def for_whole_waves(function: Function) -> Function:
    """A tensorized program's threadIdx.x counts the lanes of NVIDIA's warp. Ours belong to the
    compiler, so its loops round copies become plain ones, and those round fragments go."""

    def change(stmt: Stmt) -> Body:
        if not (isinstance(stmt, For) and stmt.thread == "threadIdx.x"):
            return (stmt,)
        inner, fix = list(statements(stmt.body)), "bind threadIdx.x in the copies' own loops only"
        if any(
            isinstance(s, Effect) and s.value.value in BARRIERS for s in statements(function.body)
        ):
            cause = "a function with wmma intrinsics binds threadIdx.x and has barriers of its own"
            raise stmt.site.error(cause, "remove the barriers; the compiler places them")
        touched = buffers_read(*inner) | buffers_written(*inner)
        if not any(buffer.scope.startswith("wmma") for buffer in touched):
            return (
                dataclasses.replace(stmt, thread="", extent=ops.cast(stmt.extent, stmt.var.dtype)),
            )
        if any(stmt.var in expr.vars for s in inner for expr in s.exprs()):
            raise stmt.site.error("lanes differ in a loop that holds a wmma intrinsic", fix)
        return stmt.body

    return dataclasses.replace(function, body=rewrite(function.body, change))
