"""Our IR to TVM's TensorIR, in a form that prints and parses."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tvm
from tvm import tirx

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, terms
from memhammer.ir.read import CALL_PREFIX, LDS_OFFSET
from memhammer.ir.stmt import Alloc, Effect, For, Function, If, Jump, Let, Stmt, Store, While

_BINARY = {
    **{
        name.lower(): name
        for name in ["Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max"]
    },
    **{"lt": "LT", "le": "LE", "eq": "EQ", "shl": "LShift", "shr": "RShift"},
    **{"bitand": "BitwiseAnd", "bitor": "BitwiseOr", "xor": "BitwiseXor", "and": "And", "or": "Or"},
}
_JUMPS = {"break": "break_loop", "continue": "continue_loop", "exit": "thread_return"}
_SYNCS = {intrinsics.BARRIER: "shared", intrinsics.WAVE_SYNC: "warp"}
_PRIM_OPS = ("ceil", "clz", "log2", "if_then_else")
_THREAD_INDEX = 1


def write_function(function: Function) -> tirx.PrimFunc:
    writer = Writer()
    params = writer.params(function)
    checks = [tirx.Evaluate(call("assume", "bool", writer.expr(c))) for c in function.assumptions]
    body = sequence([*checks, *map(writer.statement, function.body)])
    func = tirx.PrimFunc(params, body, tvm.ir.TupleType([]))
    return func.with_attr({"global_symbol": function.name, **function.attrs})


def call(name: str, dtype: str, *args: Any) -> Any:
    family = "prim" if name in _PRIM_OPS else "tirx"
    return tvm.ir.Call(f"{family}.{name}", args, ret_ty=dtype)


def sequence(stmts: Iterable[Any]) -> Any:
    parts = [part for stmt in stmts for part in getattr(stmt, "seq", [stmt])]
    return tirx.SeqStmt(parts) if len(parts) > 1 else parts[0] if parts else tirx.Evaluate(0)


class Writer:
    def __init__(self) -> None:
        self.made: dict[Expr | Buffer, Any] = {}

    def params(self, function: Function) -> list[Any]:
        return [self.buffer(p) if isinstance(p, Buffer) else self.expr(p) for p in function.params]

    def buffer(self, buffer: Buffer) -> Any:
        if buffer not in self.made:
            self.made[buffer] = tirx.decl_buffer(
                [self.expr(size) for size in buffer.shape],
                buffer.dtype,
                buffer.name,
                strides=[self.expr(stride) for stride in buffer.strides],
                scope=buffer.scope,
                data_alignment=buffer.align if buffer.scope == "global" else -1,
            )
        return self.made[buffer]

    def statement(self, stmt: Stmt) -> Any:
        bodies = [sequence(map(self.statement, body)) for body in stmt.bodies()]
        match stmt:
            case Alloc(buffer):
                notes = {LDS_OFFSET: buffer.offset} if buffer.scope == "shared" else None
                return tirx.AllocBuffer(self.buffer(buffer), notes)
            case Let(name, value):
                return self._bind(name, self.expr(value))
            case Store(buffer, indices, value):
                where = self._indices(indices, value.dtype)
                return tirx.BufferStore(self.buffer(buffer), self.expr(value), where)
            case Effect(value):
                return tirx.Evaluate(self.expr(value))
            case Jump(kind):
                return tirx.Evaluate(call(_JUMPS[kind], "void"))
            case If(condition, otherwise):
                return tirx.IfThenElse(
                    self.expr(condition), bodies[0], bodies[1] if otherwise else None
                )
            case While(condition):
                return tirx.While(self.expr(condition), bodies[0])
            case For(index, extent, thread) if thread:
                size = self.expr(ops.cast(extent, index.dtype))
                axis = tirx.IterVar(tvm.ir.Range(0, size), self.expr(index), _THREAD_INDEX, thread)
                return tirx.AttrStmt(axis, "thread_extent", size, bodies[0])
            case For(index, extent):
                start, kind = self.expr(const(0, extent.dtype)), tirx.ForKind.SERIAL
                return tirx.For(self.expr(index), start, self.expr(extent), kind, bodies[0])
        raise TypeError(f"cannot write {stmt}")

    def _bind(self, name: Expr, value: Any) -> Any:
        element, count = dtypes.split(name.dtype)
        if count == 1 or (count > 2 and element not in ("bfloat16", "bool")):
            return tirx.Bind(self.expr(name), value)
        # TVMScript has no name for these vector types, so a variable holds their bits.
        bits = dtypes.vector(f"uint{dtypes.BITS[element]}", count)
        if count == 2:
            bits = {2: "uint16", 4: "uint32", 8: "uint64", 16: "uint32x4"}[dtypes.size(name.dtype)]
        holder = tvm.ir.Var(name.value, bits)
        self.made[name] = call("reinterpret", name.dtype, holder)
        return tirx.Bind(holder, call("reinterpret", bits, value))

    def _indices(self, indices: tuple[Expr, ...], dtype: str) -> list[Any]:
        nodes, count = [self.expr(index) for index in indices], dtypes.split(dtype)[1]
        if count > 1:
            nodes[-1] = tirx.Ramp(nodes[-1], self.expr(const(1, indices[-1].dtype)), count)
        return nodes

    def expr(self, expr: Expr) -> Any:
        if expr not in self.made:
            self.made[expr] = self._sum(expr) if expr.op == "sum" else self._node(expr)
        return self.made[expr]

    def _sum(self, expr: Expr) -> Any:
        parts, constant = terms(expr)
        result = None
        for atom, c in sorted(parts.items(), key=lambda term: term[1] < 0):
            scale = c if result is None else abs(c)
            term = self.expr(atom)
            if scale != 1:
                term = tirx.Mul(term, self.expr(const(scale, expr.dtype)))
            result = term if result is None else (tirx.Add if c > 0 else tirx.Sub)(result, term)
        return tirx.Add(result, self.expr(const(constant, expr.dtype))) if constant else result

    def _node(self, expr: Expr) -> Any:
        if expr.op in ("load", "address"):
            loaded = tirx.BufferLoad(self.buffer(expr.value), self._indices(expr.args, expr.dtype))
            return loaded if expr.op == "load" else tirx.address_of(loaded)
        args = [self.expr(arg) for arg in expr.args]
        match expr.op:
            case "const":
                return tirx.const(expr.value, expr.dtype)
            case "var":
                return tvm.ir.Var(expr.value, expr.dtype)
            case "cast":
                return tirx.Cast(expr.dtype, args[0])
            case "not":
                return tirx.Not(args[0])
            case "reinterpret":
                return call("reinterpret", expr.dtype, *args)
            case "select" if expr.buffers:
                return call("if_then_else", expr.dtype, *args)
            case "select":
                return tirx.Select(*args)
            case "pack" if len(set(expr.args)) == 1:
                return tirx.Broadcast(args[0], len(args))
            case "pack":
                return tirx.Shuffle(args, list(range(len(args))))
            case "extract":
                return tirx.Shuffle(args, [expr.value])
            case "call" if expr.value in _SYNCS:
                return tirx.op.tvm_storage_sync(_SYNCS[expr.value])
            case "call" if expr.value in intrinsics.MATH:
                return call(expr.value, expr.dtype, *args)
            case "call":
                name = tvm.ir.StringImm(CALL_PREFIX + expr.value)
                return call("call_extern", expr.dtype, name, *args)
        result = args[0]
        for arg in args[1:]:
            result = getattr(tirx, _BINARY[expr.op])(result, arg)
        return result
