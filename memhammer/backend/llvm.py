"""Per-thread TensorIR as LLVM IR text. A platform's subclass adds its intrinsics.

TVM's own code generators are not used: they widen bf16, leave barriers unfenced, turn some shared
accesses into global ones, and abort the process on an instruction that the target lacks.
"""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from typing import ClassVar

from memhammer.arch import Arch
from memhammer.backend.arithmetic import Value, llvm_type
from memhammer.backend.contraction import added_products
from memhammer.backend.packed import Packed
from memhammer.ir import dtypes, fp8, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, from_terms, terms
from memhammer.ir.lowered import MAY_UNROLL, Frame, memory_written
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Effect,
    For,
    Function,
    If,
    Jump,
    Let,
    Store,
    While,
)

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"


def kernel_name(function: Function) -> str:
    return re.sub(r"\W|^(?=\d)", "_", function.name, flags=re.ASCII)


class Generator(Packed):
    CONVENTION: ClassVar[str]
    PRIVATE_SPACE: ClassVar[int]
    SHARED_READ_NOTE: ClassVar[str] = ""  # metadata for each load of shared memory

    def __init__(self, function: Function, arch: Arch) -> None:
        super().__init__()
        self.function, self.arch, self.frame = function, arch, Frame.of(function)
        self.written = memory_written(self.frame.body)
        self.added_products = added_products(self.frame.body)
        # Until such a kernel's wait, others still write its inputs. Loads of what is declared
        # constant may move ahead of the wait, and come from a cache that it does not refresh.
        self.overlaps = any(
            isinstance(stmt, Effect) and stmt.value.value == intrinsics.AWAIT_STREAM
            for stmt in self.frame.body
        )
        self.values: ChainMap[Expr, Value] = ChainMap()
        self.definitions: dict[Expr, Expr] = {}
        self.pointers = {
            tile: Value(SHARED, f"getelementptr (i8, {SHARED} @lds, i32 {tile.offset})")
            for tile in self.frame.shared
        }
        self.ages: dict[Expr, int] = {}
        self.allocas: list[str] = []
        self.loops: list[tuple[str, str]] = []  # where `continue` and `break` go
        self.label = "entry"
        self._labels = itertools.count()

    def thread_index(self, thread: str) -> Value:
        raise NotImplementedError

    def intrinsic(self, call: Expr) -> Value:
        raise NotImplementedError

    def module_parts(self) -> tuple[str, str]:
        """The kernel's attributes, and text for the end of the module."""
        raise NotImplementedError

    def hidden_params(self) -> list[str]:
        """What the launcher passes after the function's own parameters."""
        return []

    def module(self) -> str:
        params = []
        for position, param in enumerate(self.function.params):
            name = f"%arg{position}"
            if isinstance(param, Buffer):
                self.pointers[param] = Value(GLOBAL, name)
                promises = "noalias " * (not self.overlaps) + "readonly " * self._is_constant(param)
                params.append(f"{GLOBAL} {promises}{name}")
            else:
                stored = Value(_stored_type(param.dtype), name)
                self.values[param] = self._from_memory(stored, param.dtype)
                params.append(str(stored))
        for thread, index in self.frame.indices.items():
            self.values[index] = self.convert(self.thread_index(thread), "int32", index.dtype)
        self.block(self.frame.body)
        attributes, tail = self.module_parts()
        name = kernel_name(self.function)
        params += self.hidden_params()
        head = f"define {self.CONVENTION} void @{name}({', '.join(params)}) #0 {{"
        lines = [head, "entry:", *self.allocas, *self.lines, "  ret void", "}"]
        lines += [f"attributes #0 = {{ convergent nounwind {attributes} }}", tail]
        return "\n".join(
            [*lines, "!0 = !{}", '!1 = !{!"llvm.loop.unroll.disable"}', *self.metadata, ""]
        )

    def _is_constant(self, buffer: Buffer) -> bool:
        return buffer.scope == "global" and buffer not in self.written and not self.overlaps

    def new_label(self) -> str:
        return f"block{next(self._labels)}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def block(self, body: Body) -> None:
        self.values = self.values.new_child()
        for stmt in body:
            match stmt:
                case Alloc(buffer) if buffer.in_registers:
                    self.pointers[buffer] = self._alloca(
                        f"[{buffer.count} x {_stored_type(buffer.dtype)}]"
                    )
                case Let(name, value):
                    self._define(name, value)
                case Store(buffer, (index,), value):
                    self.store(buffer, index, self.expr(value), value.dtype)
                case Effect(call) if call.value == intrinsics.PRINT:
                    pass  # the compiler warns of this
                case Effect(call) if call.value == intrinsics.ASSERTION_FAILED:
                    self.call("void", "llvm.trap")
                case Effect(call):
                    self.intrinsic(call)
                case If(condition, otherwise):
                    self._branch(self.expr(condition), stmt.body, otherwise)
                case For() | While():
                    self._loop(stmt)
                case Jump(kind):
                    self.do(
                        "ret void"
                        if kind == "exit"
                        else f"br label %{self.loops[-1][kind == 'break']}"
                    )
                    self.start(self.new_label())
        self.values = self.values.parents

    def _alloca(self, kind: str) -> Value:
        name = f"%private{len(self.allocas)}"
        self.allocas.append(f"  {name} = alloca {kind}, align 16, addrspace({self.PRIVATE_SPACE})")
        return Value(f"ptr addrspace({self.PRIVATE_SPACE})", name)

    def _branch(self, condition: Value, then: Body, otherwise: Body) -> None:
        yes, no, end = (self.new_label() for _ in range(3))
        self.do(f"br {condition}, label %{yes}, label %{no}")
        for label, body in ((yes, then), (no, otherwise)):
            self.start(label)
            self.block(body)
            self.do(f"br label %{end}")
        self.start(end)

    def _loop(self, loop: For | While) -> None:
        head, body, latch, end = (self.new_label() for _ in range(4))
        if isinstance(loop, For):
            extent = self.expr(loop.extent)
            counter = self._alloca(extent.type)
            self.do(f"store {extent.type} 0, {counter}")
        self.do(f"br label %{head}")
        self.start(head)
        self.values = self.values.new_child()
        if isinstance(loop, For):
            index = self.values[loop.var] = self.make(extent.type, f"load {extent.type}, {counter}")
            test = self.make("i1", f"icmp slt {index}, {extent.name}")
        else:
            test = self.expr(loop.condition)
        self.do(f"br {test}, label %{body}, label %{end}")
        self.start(body)
        self.loops.append((latch, end))
        self.block(loop.body)
        self.loops.pop()
        self.do(f"br label %{latch}")
        self.start(latch)
        if isinstance(loop, For):
            self.do(f"store {self.make(index.type, f'add nuw nsw {index}, 1')}, {counter}")
        number = 100 + len(self.metadata)
        rolled = ", !1" * (MAY_UNROLL not in self.function.attrs)
        self.metadata.append(f"!{number} = distinct !{{!{number}{rolled}}}")
        self.do(f"br label %{head}, !llvm.loop !{number}")
        self.values = self.values.parents
        self.start(end)

    def pointer(self, buffer: Buffer, index: Expr) -> Value:
        """The constant goes on last, where it can become an instruction's offset."""
        parts, constant = terms(index)
        pointer, size = self.pointers[buffer], dtypes.size(buffer.dtype)
        newest = max(parts, key=self._age, default=None)
        product = self._short_product(newest, parts[newest] * size) if newest else None
        if newest and product:
            del parts[newest]
        steps = [(self.expr(from_terms(parts, 0, index.dtype)), size)] if parts else []
        steps += [(product, 1)] if product else []
        steps += [(Value(llvm_type(index.dtype), str(constant)), size)] if constant else []
        for step, scale in steps:
            pointer = self.make(pointer.type, f"getelementptr i{8 * scale}, {pointer}, {step}")
        return pointer

    def _age(self, expr: Expr) -> int:
        """Variables are numbered as they are defined, so a higher number changes more often."""
        return max((self.ages.get(v, v.serial) for v in expr.vars), default=0)

    def _define(self, name: Expr, value: Expr) -> None:
        self.values[name], self.definitions[name] = self.expr(value), value
        if not value.buffers:
            self.ages[name] = self._age(value)

    def _short_product(self, atom: Expr, scale: int) -> Value | None:
        """`page * stride * scale` as one 32 x 32 -> 64-bit multiplication, if the factors fit."""
        least, greatest = dtypes.limits("int32")
        atom = self.definitions.get(atom, atom)
        if atom.op != "mul" or atom.buffers or atom.dtype != "int64":
            return None
        stride, page = sorted(atom.args, key=self._age)
        ends = (page.lo, page.hi, stride.lo * scale, stride.hi * scale)
        unsigned = min(ends) >= 0 and max(ends) < 1 << 32
        if not unsigned and (min(ends) < least or max(ends) > greatest):
            return None
        a, b = (self.convert(self.expr(x), "int64", "int32") for x in (page, stride))
        b = self.opaque(self.make("i32", f"mul {b}, {scale}"))
        a, b = (self.convert(x, "uint32" if unsigned else "int32", "int64") for x in (a, b))
        return self.make("i64", f"mul {a}, {b.name}")

    def opaque(self, word: Value) -> Value:
        """The same 32-bit value, in a form that LLVM cannot fold back into 64-bit arithmetic."""
        return self.make("i32", f"freeze {word}")

    def load(self, buffer: Buffer, index: Expr, dtype: str, guard: Value | None = None) -> Value:
        """Where `guard` fails, the buffer's start is read instead. Such a read is marked volatile,
        or LLVM would move it back under a branch."""
        kind, pointer = _stored_type(dtype), self.pointer(buffer, index)
        pointer = self.choose(guard, pointer, self.pointers[buffer]) if guard else pointer
        note = self.SHARED_READ_NOTE if buffer.scope == "shared" else ""
        if self._is_constant(buffer):
            note = ", !invariant.load !0"
        text = (
            f"load {'volatile ' * bool(guard)}{kind}, {pointer}, align {_alignment(buffer, dtype)}"
        )
        return self._from_memory(self.make(kind, text + note), dtype)

    def store(self, buffer: Buffer, index: Expr, value: Value, dtype: str) -> None:
        if dtype.startswith("bool"):
            value = self.make(_stored_type(dtype), f"zext {value} to {_stored_type(dtype)}")
        value = value if buffer.in_registers else self.for_memory(value)
        self.do(f"store {value}, {self.pointer(buffer, index)}, align {_alignment(buffer, dtype)}")

    def for_memory(self, value: Value) -> Value:
        return value

    def _from_memory(self, value: Value, dtype: str) -> Value:
        if dtype.startswith("bool"):
            return self.make(llvm_type(dtype), f"icmp ne {value}, zeroinitializer")
        return value

    def expr(self, expr: Expr) -> Value:
        if expr in self.values:
            return self.values[expr]
        value = self._compute(expr)
        if not expr.buffers and expr.op != "call":
            self.values[expr] = value
        return value

    def _compute(self, expr: Expr) -> Value:
        match expr.op:
            case "const":
                return self.constant(expr.value, expr.dtype)
            case "load":
                return self.load(expr.value, expr.args[0], expr.dtype)
            case "address":
                return self.pointer(expr.value, expr.args[0])
            case "call":
                return self.intrinsic(expr)
            case "sum":
                return self._sum(expr)
            case "pack":
                return self.pack(expr)
            case "extract" if dtypes.is_packed_bytes(expr.args[0].dtype):
                return self.extract_byte(expr)
            case "cast" if expr.args[0].dtype in fp8.FORMATS:
                return self.widen_fp8(expr.args[0], expr.dtype)
            case "select" if expr.args[1].buffers or expr.args[2].buffers:
                return self._lazy_select(*expr.args)
            case "and" | "or" if any(arg.buffers for arg in expr.args[1:]):
                rest = ops.rebuild(expr, expr.args[1:])
                sides = (rest, ops.FALSE) if expr.op == "and" else (ops.TRUE, rest)
                return self._lazy_select(expr.args[0], *sides)
        return self.operation(expr, [self.expr(arg) for arg in expr.args])

    def _sum(self, expr: Expr) -> Value:
        """Terms of the oldest variables first, so that a loop's invariant part is one value."""
        parts, constant = terms(expr)
        kind, result = llvm_type(expr.dtype), None
        for atom in sorted(parts, key=self._age):
            term = self.expr(atom)
            term = term if parts[atom] == 1 else self.make(kind, f"mul {term}, {parts[atom]}")
            result = self.make(kind, f"add {result}, {term.name}") if result else term
        assert result
        return self.make(kind, f"add {result}, {constant}") if constant else result

    def _lazy_select(self, condition: Expr, a: Expr, b: Expr) -> Value:
        yes, no, end = (self.new_label() for _ in range(3))
        self.do(f"br {self.expr(condition)}, label %{yes}, label %{no}")
        incoming = []
        for label, side in ((yes, a), (no, b)):
            self.start(label)
            self.values = self.values.new_child()
            incoming.append(f"[{self.expr(side).name}, %{self.label}]")
            self.values = self.values.parents
            self.do(f"br label %{end}")
        self.start(end)
        return self.make(llvm_type(a.dtype), f"phi {llvm_type(a.dtype)} {', '.join(incoming)}")


def _stored_type(dtype: str) -> str:
    return llvm_type(dtype).replace("i1>", "i8>") if dtype != "bool" else "i8"


def _alignment(buffer: Buffer, dtype: str) -> int:
    return dtypes.size(buffer.dtype if buffer.in_registers else dtype)
