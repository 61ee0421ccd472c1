"""TVM's TensorIR to ours. Blocks dissolve: each statement remembers its block in its site."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

from memhammer.ir import dtypes, intrinsics, ops, probes
from memhammer.ir.expr import Buffer, Expr, const, like, var, var_like
from memhammer.ir.expr import node as new_node
from memhammer.ir.stmt import (
    STAGES,
    Alloc,
    Body,
    Effect,
    For,
    Function,
    If,
    Jump,
    Let,
    Site,
    Stmt,
    Store,
    While,
    buffers_written,
    statements,
)

CALL_PREFIX = "mh_"
LDS_OFFSET = "lds_offset"
SCOPES = ("global", "shared", "local", "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
_BINARY = {
    **{
        name: name.lower()
        for name in ["Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max"]
    },
    **{"LT": "lt", "LE": "le", "EQ": "eq", "LShift": "shl", "RShift": "shr"},
    **{"BitwiseAnd": "bitand", "BitwiseOr": "bitor", "BitwiseXor": "xor"},
}
_JUMPS = {"break_loop": "break", "continue_loop": "continue", "thread_return": "exit"}
_SYNCS = {
    "shared": intrinsics.BARRIER,
    "shared.dyn": intrinsics.BARRIER,
    "warp": intrinsics.WAVE_SYNC,
}
REDUCTION_AXIS = 2

View = Callable[[Sequence[Expr]], tuple[Buffer, tuple[Expr, ...]]]


def read_function(func: tirx.PrimFunc, name: str = "main") -> Function:
    return Reader().function(func, name)


def op_name(node: Any) -> str:
    is_call = isinstance(node, tvm.ir.Call) and isinstance(node.op, tvm.ir.Op)
    return str(node.op.name).partition(".")[2] if is_call else ""


def _is_print(node: Any) -> bool:
    return op_name(node) == "call_extern" and node.args[0].value == probes.PRINT


def dtype_of(node: Any) -> str:
    return str(getattr(node.ty, "dtype", "")) or "void"


def _leading_assumptions(node: Any) -> Iterator[Any]:
    """The conditions of `T.assume` and `assert` statements outside every loop and branch."""
    match type(node).__name__:
        case "SeqStmt":
            for child in node.seq:
                yield from _leading_assumptions(child)
        case "SBlockRealize":
            yield from _leading_assumptions(node.block.body)
        case "AssertStmt":
            yield node.condition
        case "Evaluate" if op_name(node.value) == "assume":
            yield node.value.args[0]


class Reader:
    def __init__(self) -> None:
        self.values: dict[Any, Expr] = {}
        self.views: dict[Any, View] = {}
        self.site = Site()
        self.assumed: list[Any] = []
        self.facts: dict[str, dict[str, int]] = {}
        self.threads: dict[Expr, str] = {}  # the variables of threadIdx loops, and their axes

    def function(self, func: tirx.PrimFunc, name: str) -> Function:
        self.assumed = list(_leading_assumptions(func.body))
        # Read the header twice: what it assumes of a symbol is part of that symbol.
        self._params(func)
        for condition in self.assumed:
            for part in ops.conjuncts(self.expr(condition)):
                self._learn(part)
        facts, self.facts, self.values = self.facts, {}, {}
        self._params(func)
        plain = dict(self.values)
        checks = tuple(self.expr(condition) for condition in self.assumed)
        self.facts, self.values = facts, {}
        params = self._params(func)
        rename = {plain[key]: self.values[key] for key in plain}
        attrs = {str(key): value for key, value in (func.attrs or {}).items()}
        assumptions = tuple(_renamed(check, rename) for check in checks if check is not ops.TRUE)
        name = str(attrs.get("global_symbol", name))
        return Function(
            name, params, probes.reports_as_stores(self.body(func.body)), assumptions, attrs
        )

    def _learn(self, condition: Expr) -> None:
        if condition.op not in ops.COMPARISONS:
            return
        a, b = (x.args[0] if x.op == "cast" and x.dtype == "int64" else x for x in condition.args)
        if a.dtype not in dtypes.INDEX_TYPES:
            return
        if condition.op == "eq" and a.op == "floormod" and b.is_const and b.value == 0:
            symbol, by = a.args
            if symbol.op == "var" and by.is_const and by.value:
                known = self.facts.setdefault(symbol.value, {})
                known["multiple"] = math.lcm(known.get("multiple", 1), by.value)
        elif condition.op != "eq" and {a.op, b.op} == {"var", "const"}:
            strict = condition.op == "lt"
            if a.is_const:
                self.facts.setdefault(b.value, {})["lo"] = a.value + strict
            else:
                self.facts.setdefault(a.value, {})["hi"] = b.value - strict

    def _symbol(self, node: Any, lo: int | None = None) -> Expr:
        if node not in self.values:
            taken = {value.value for value in self.values.values()}
            name = next(n for i in range(99) if (n := node.name + "_" * i) not in taken)
            facts: dict[str, Any] = {"lo": lo, **self.facts.get(name, {})}
            self.values[node] = var(name, self._checked(dtype_of(node)), **facts)
        return self.values[node]

    def _params(self, func: tirx.PrimFunc) -> tuple[Buffer | Expr, ...]:
        buffers = [param for param in func.params if tirx.buffer.is_buffer_var(param)]
        for param in buffers:
            for size in param.ty.shape:
                if isinstance(size, tvm.ir.Var):
                    self._symbol(size, lo=0)
        for param in func.params:
            if not tirx.buffer.is_buffer_var(param):
                if not isinstance(param.ty, tvm.ir.PrimType):
                    fix = "declare it with T.Buffer or T.match_buffer"
                    raise self.site.error(f"parameter '{param.name}' is a bare handle", fix)
                self._symbol(param)
        for param in buffers:
            for stride in param.ty.strides:
                if isinstance(stride, tvm.ir.Var):
                    self._symbol(stride)
        return tuple(self.values.get(p) or self._buffer(p) for p in func.params)

    def _checked(self, dtype: str) -> str:
        if dtypes.split(dtype)[0] not in dtypes.BITS:
            fix = f"use one of {', '.join(dtypes.BITS)}"
            raise self.site.error(f"the data type '{dtype}' is not supported", fix)
        return dtype

    def _buffer(self, node: Any, offset: int = 0) -> Buffer:
        kind = node.ty
        scope = {"shared.dyn": "shared", "": "global"}.get(kind.storage_scope, kind.storage_scope)
        dtype, lanes = dtypes.split(str(kind.dtype.dtype))
        dtype = self._checked(dtype)
        shape, strides = tuple(map(self.expr, kind.shape)), tuple(map(self.expr, kind.strides))
        shape += (const(lanes),) * (lanes > 1)
        align = max(min(int(kind.data_alignment), 16), dtypes.size(dtype))
        buffer = Buffer(str(node.name), dtype, shape, str(scope), strides, align, offset)
        if scope not in SCOPES:
            fix = f"use one of {', '.join(SCOPES)}"
            raise self.site.error(f"the scope '{scope}' is unknown", fix, buffer)
        if lanes > 1 and (scope == "global" or strides):
            fix = "make the vector a last dimension; copies are vectorized for you"
            raise self.site.error(f"its elements are vectors ({dtype}x{lanes})", fix, buffer)
        if isinstance(kind.elem_offset, tvm.ir.Var):
            self.values[kind.elem_offset] = const(0, dtype_of(kind.elem_offset))
        elif self.expr(kind.elem_offset).value != 0:
            raise self.site.error("it has an elem_offset", "add the offset to the indices", buffer)
        self.views[node] = lambda indices: (buffer, tuple(indices))
        return buffer

    def body(self, node: Any) -> Body:
        if node is None:
            return ()
        outer = self.site
        if getattr(node.span, "source_name", None) is not None:
            file, line = str(node.span.source_name.name), int(node.span.line)
            self.site = dataclasses.replace(outer, file=file, line=line)
        body = tuple(self._statement(node))
        self.site = outer
        return body

    def _statement(self, node: Any) -> Iterator[Stmt]:
        site = self.site
        match kind := type(node).__name__:
            case "SeqStmt":
                for child in node.seq:
                    yield from self.body(child)
            case "SBlockRealize":
                yield from self._block(node)
            case "For":
                thread = str(getattr(node.thread_binding, "thread_tag", ""))
                yield from self._loop(node, thread)
            case "AttrStmt" if node.attr_key == "thread_extent":
                extent, thread = _signed(self.expr(node.value)), str(node.node.thread_tag)
                index = self._counter(node.node.var.name, extent, thread)
                self.values[node.node.var] = ops.cast(index, dtype_of(node.node.var))
                yield For(index, extent, thread, body=self.body(node.body), site=site)
            case "AttrStmt":
                yield from self.body(node.body)
            case "While":
                yield While(self.expr(node.condition), body=self.body(node.body), site=site)
            case "IfThenElse":
                then, otherwise = self.body(node.then_case), self.body(node.else_case)
                yield If(self.expr(node.condition), otherwise, body=then, site=site)
            case "Bind":
                bits = value = self.expr(node.value)
                if bits.op == "reinterpret" and dtypes.split(bits.args[0].dtype)[1] == 2:
                    value = bits.args[0]  # TVMScript has no variables for pairs
                name = var_like(str(node.var.name), value)
                self.values[node.var] = ops.reinterpret(name, bits.dtype)
                yield Let(name, value, site=site)
            case "AllocBuffer":
                offset = int(node.annotations.get(LDS_OFFSET, 0))
                yield Alloc(self._buffer(node.buffer, offset), site=site)
            case "BufferStore":
                buffer, indices, _ = self._element(node.buffer, node.indices)
                yield Store(buffer, indices, self.expr(node.value), site=site)
            case "Break" | "Continue" | "Return":
                yield Jump("exit" if kind == "Return" else kind.lower(), site=site)
            case "Evaluate" if op_name(node.value) in _JUMPS:
                yield Jump(_JUMPS[op_name(node.value)], site=site)
            case "AssertStmt" if not any(map(node.condition.same_as, self.assumed)):
                message = "".join(str(part.value) for part in node.message_parts)
                failure = probes.Report(message, fails=True, site=site)
                yield If(ops.negate(self.expr(node.condition)), body=(failure,), site=site)
            case "Evaluate" if _is_print(node.value):
                _, text, *values = node.value.args
                yield probes.printed(str(text.value), tuple(map(self.expr, values)), site)
            case "AssertStmt" | "Evaluate" if (
                kind == "AssertStmt" or op_name(node.value) == "assume"
            ):
                condition = node.condition if kind == "AssertStmt" else node.value.args[0]
                if not any(condition.same_as(known) for known in self.assumed):
                    fix = "move it before the grid's loops, where it is checked at launch"
                    raise site.error("an assumption inside a loop or branch cannot be checked", fix)
            case "Evaluate":
                if (value := self.expr(node.value)).op == "call":
                    yield Effect(value, site=site)
            case _:
                raise site.error(
                    f"{kind} statements are not supported", "use plain loops and buffers"
                )

    def _loop(self, node: Any, thread: str) -> Iterator[Stmt]:
        name = node.loop_var
        start, extent = self.expr(node.min), self.expr(node.extent)
        step = like(1, extent) if node.step is None else self.expr(node.step)
        if step.is_const and not step.value:
            raise self.site.error("this loop's step is 0", "use a step that reaches the end")
        if extent.dtype not in dtypes.INDEX_TYPES:
            # TVM keeps `stop - start`, which wraps in such a type.
            stop = ops.binary("add", start, extent) if start.value != 0 else extent
            start, step = _signed(start), _signed(step)
            extent = _signed(stop) - start
        start, step = (ops.cast(part, extent.dtype) for part in (start, step))
        count = _iterations(extent, step)
        index = self._counter(name.name, count, thread)
        if thread and (start.buffers or step.buffers):
            raise self.site.error("this loop's start or step is a load", "count from 0 by 1")
        once = {part: var_like("bound", part) for part in (start, step) if part.buffers}
        yield from (Let(named, part, site=self.site) for part, named in once.items())
        position = once.get(start, start) + index * once.get(step, step)
        self.values[name] = ops.cast(position, dtype_of(name))
        stages = int(node.annotations.get(STAGES, 1))
        if stages < 1:
            raise self.site.error(f"{STAGES} is {stages}", "use 1 or more")
        yield For(index, count, thread, stages, body=self.body(node.body), site=self.site)

    def _counter(self, name: Any, extent: Expr, thread: str) -> Expr:
        index = var(str(name), extent.dtype, 0, max(extent.hi - 1, 0))
        if thread.startswith("threadIdx"):
            self.threads[index] = thread
        return index

    def _block(self, realize: Any) -> Iterator[Stmt]:
        block, outer = realize.block, self.site
        notes = block.annotations
        self.site = site = dataclasses.replace(
            outer,
            block=str(block.name_hint) or outer.block,
            auto_copy=bool(int(notes.get("auto_copy", outer.auto_copy))),
            vector_bytes=int(notes.get("vector_bytes", outer.vector_bytes)),
            local_stage=bool(int(notes.get("local_stage", outer.local_stage))),
            keep_subnormals=bool(int(notes.get("keep_subnormals", outer.keep_subnormals))),
        )
        if site.vector_bytes < 1:
            raise site.error(f"vector_bytes is {site.vector_bytes}", "use 1, 2, 4, 8 or 16")
        body: list[Stmt] = []
        first = []
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            index = self.values[axis.var] = ops.cast(self.expr(value), dtype_of(axis.var))
            if axis.iter_type == REDUCTION_AXIS:
                if not index.vars.isdisjoint(self.threads):
                    self.site = site = dataclasses.replace(site, reduces_threads=True)
                first.append(ops.eq(index, ops.cast(self.expr(axis.dom.min), index.dtype)))
        body += [Alloc(self._buffer(buffer), site=site) for buffer in block.alloc_buffers]
        for match in block.match_buffers:
            self._match(match)
        if block.init is not None:
            body.append(If(ops.all_of(first), body=self.body(block.init), site=site))
        body += self.body(block.body)
        bound = [self.values[axis.var] for axis in block.iter_vars]
        bound += [self.expr(part.min) for m in block.match_buffers for part in m.source.region]
        if tables := {buffer for index in bound for buffer in index.buffers}:
            if changed := tables & buffers_written(*statements(body)):
                cause = "an axis or a window of the block is read from a buffer that it writes"
                raise site.error(cause, "read it into a scalar before the block", changed.pop())
        predicate = self.expr(realize.predicate)
        yield from body if predicate is ops.TRUE else [If(predicate, body=tuple(body), site=site)]

    def _match(self, match: Any) -> None:
        whole = self.views[match.source.source]
        corner = [self.expr(part.min) for part in match.source.region]

        def view(indices: Sequence[Expr]) -> tuple[Buffer, tuple[Expr, ...]]:
            steps = [const(0)] * (len(corner) - len(indices)) + list(indices)
            return whole([a + ops.cast(b, a.dtype) for a, b in zip(corner, steps, strict=True)])

        self.views[match.buffer] = view

    def _element(self, source: Any, nodes: Any) -> tuple[Buffer, tuple[Expr, ...], int]:
        nodes, count = list(nodes), 1
        if nodes and type(nodes[-1]).__name__ == "Ramp":
            if self.expr(nodes[-1].stride).value != 1:
                raise self.site.error("a ramp has a stride other than 1", "write it as a loop")
            nodes[-1], count = nodes[-1].base, int(nodes[-1].lanes)
        indices = [self.expr(index) for index in nodes]
        indices = [i if i.dtype in dtypes.INDEX_TYPES else ops.cast(i, "int64") for i in indices]
        return (*self.views[source](indices), count)

    def expr(self, node: Any) -> Expr:
        kind = type(node).__name__
        if kind in _BINARY:
            return self._binary(_BINARY[kind], node.a, node.b)
        match kind:
            case "Var":
                if node not in self.values:
                    fix = "make it a parameter, or a whole size or stride of one"
                    raise self.site.error(f"nothing gives '{node.name}' a value", fix)
                return self.values[node]
            case "IntImm" | "FloatImm":
                return const(node.value, self._checked(dtype_of(node)))
            case "TensorLoad":
                return ops.load(*self._element(node.source, node.indices))
            case "Cast":
                return ops.cast(self.expr(node.value), self._checked(dtype_of(node)))
            case "GT" | "GE":
                return self._binary("lt" if kind == "GT" else "le", node.b, node.a)
            case "NE":
                return ops.negate(self._binary("eq", node.a, node.b))
            case "And" | "Or":
                return (ops.all_of if kind == "And" else ops.any_of)(
                    map(self.expr, (node.a, node.b))
                )
            case "Not" | "BitwiseNot":
                a = self.expr(node.a)
                return ops.negate(a) if a.dtype == "bool" else ops.binary("sub", like(-1, a), a)
            case "Select":
                return ops.select(
                    *map(self.expr, (node.condition, node.true_value, node.false_value))
                )
            case "Let":
                self.values[node.var] = self.expr(node.value)
                return self.expr(node.body)
            case "Broadcast":
                return ops.pack([self.expr(node.value)] * int(node.lanes))
            case "Shuffle":
                parts = [self.expr(vector) for vector in node.vectors]
                where = [(v, i) for v in parts for i in range(dtypes.split(v.dtype)[1])]
                return ops.pack([ops.extract(*where[int(i)]) for i in node.indices])
            case "Call" if op_name(node):
                return self._call(op_name(node), list(node.args), dtype_of(node))
        raise self.site.error(f"{kind} expressions are not supported", "use plain arithmetic")

    def _binary(self, op: str, left: Any, right: Any) -> Expr:
        a, b = self.expr(left), self.expr(right)
        if dtypes.split(a.dtype)[1] > 1:
            raise self.site.error("arithmetic on vectors is not supported", "write it as a loop")
        return ops.binary(op, a, ops.cast(b, a.dtype))  # a shift's count may have another type

    def _call(self, name: str, args: list[Any], dtype: str) -> Expr:
        if name == "tvm_storage_sync":
            return ops.call(_SYNCS.get(str(args[0].value), name), "void")
        if name in ("call_extern", "call_pure_extern"):
            name = str(args.pop(0).value).removeprefix(CALL_PREFIX)
            name = intrinsics.FORMER_NAMES.get(name, name)
        if any(isinstance(arg, tvm.ir.StringImm) for arg in args):
            raise self.site.error(f"the call '{name}' is not supported", "use plain arithmetic")
        values = [self.expr(arg) for arg in args]
        match name:
            case "if_then_else":
                return ops.select(*values)
            case "likely":
                return values[0]
            case "reinterpret":
                return ops.reinterpret(values[0], self._checked(dtype))
            case "address_of":
                return ops.address(values[0].value, values[0].args[0])
        return ops.call(name, dtype, *values)


def _signed(value: Expr) -> Expr:
    """An integer of any type as an index."""
    if value.dtype in dtypes.INDEX_TYPES:
        return value
    return ops.cast(value, "int32" if dtypes.size(value.dtype) < 4 else "int64")


def _iterations(extent: Expr, step: Expr) -> Expr:
    """As in Python's `range`. The count of an empty loop may be negative."""
    upwards = (extent - 1) // step + 1 if step.hi > 0 else like(0, extent)
    downwards = (extent + 1) // step + 1 if step.lo < 0 else like(0, extent)
    if step.is_const:
        return upwards if step.value > 0 else downwards
    otherwise = ops.select(ops.lt(step, 0), downwards, like(0, extent))
    return ops.select(ops.lt(like(0, step), step), upwards, otherwise)


def _renamed(expr: Expr, names: dict[Expr, Expr]) -> Expr:
    """Swap variables without simplifying, which would turn an assumption into "true"."""
    if expr.op == "var":
        return names[expr]
    return (
        new_node(expr.op, expr.dtype, tuple(_renamed(a, names) for a in expr.args), expr.value)
        if expr.args
        else expr
    )
