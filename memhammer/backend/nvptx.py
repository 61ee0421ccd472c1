"""The intrinsics on NVIDIA chips."""

from __future__ import annotations

from collections.abc import Sequence

from memhammer.arch import MatrixInstruction
from memhammer.backend.arithmetic import Value, i32, llvm_type
from memhammer.backend.llvm import Generator
from memhammer.errors import CompileError
from memhammer.ir import dtypes, intrinsics
from memhammer.ir.expr import Expr, from_terms, terms

_ALL_LANES = i32(-1)
_NATIVE_MATH = {
    "exp2": "ex2.approx.ftz.f32",
    "log2": "lg2.approx.f32",
    "rsqrt": "rsqrt.approx.f32",
    "sin": "sin.approx.f32",
    "cos": "cos.approx.f32",
    intrinsics.RECIPROCAL: "rcp.approx.ftz.f32",
}
_PLAIN = {
    intrinsics.COPY_COMMIT: "cp.async.commit_group;",
    intrinsics.GROUP_COMMIT: "wgmma.commit_group.sync.aligned;",
    intrinsics.GROUP_PUBLISH: "fence.proxy.async.shared::cta;",
}
_SIGNALS = {  # @@ is the signal's address
    intrinsics.SIGNAL_OPEN: "mbarrier.init.shared::cta.b64 @@, $1;",
    intrinsics.SIGNAL_CLOSE: "mbarrier.inval.shared::cta.b64 @@;",
    intrinsics.SIGNAL_COPIES: "cp.async.mbarrier.arrive.noinc.shared::cta.b64 @@;",
    intrinsics.SIGNAL_READS: "mbarrier.arrive.shared::cta.b64 _, @@;",
    intrinsics.SIGNAL_WAIT: (
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, @@, $1; "
        "@!done bra again; }"
    ),
}
_CONSTRAINTS = {"float": "f", "i32": "r", "i64": "l"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


class NvidiaGenerator(Generator):
    CONVENTION = "ptx_kernel"
    PRIVATE_SPACE = 0

    def thread_index(self, thread: str) -> Value:
        if thread.startswith("blockIdx"):
            return self.call("i32", f"llvm.nvvm.read.ptx.sreg.ctaid.{thread[-1]}")
        size = self.frame.block["xyz".index(thread[-1])]
        return self.make(
            "i32", f"call range(i32 0, {size}) i32 @llvm.nvvm.read.ptx.sreg.tid.{thread[-1]}()"
        )

    def module_parts(self) -> tuple[str, str]:
        block = ",".join(map(str, self.frame.block))
        return (
            f'"nvvm.reqntid"="{block}"',
            "@lds = external addrspace(3) global [0 x i8], align 1024",
        )

    def assembly(
        self,
        text: str,
        inputs: Sequence[Value] = (),
        results: int = 0,
        tied: Sequence[Value] = (),
        pure: bool = False,
    ) -> list[Value]:
        """Inline PTX with float results first; `tied` values start out in those results' registers."""
        results = results or len(tied)
        kind = (
            "void"
            if not results
            else "float"
            if results == 1
            else f"{{{', '.join(['float'] * results)}}}"
        )
        constraints = (
            ["=f"] * results
            + [_CONSTRAINTS[x.type] for x in inputs]
            + [str(i) for i in range(len(tied))]
        )
        memory = ["~{memory}"] * (not pure and not results)
        args = ", ".join(map(str, (*inputs, *tied)))
        flags = "memory(none) nounwind" if pure else "convergent nounwind"
        code = f'asm {"" if pure else "sideeffect "}"{text}", "{",".join(constraints + memory)}"'
        result = self.make(kind, f"call {kind} {code}({args}) {flags}")
        return (
            [result]
            if results < 2
            else [self.make("float", f"extractvalue {result}, {i}") for i in range(results)]
        )

    def intrinsic(self, call: Expr) -> Value:
        name = call.value
        if name in (intrinsics.GROUP_BEGIN, intrinsics.GROUP_WAIT, intrinsics.GROUP_PRODUCT):
            return self._group(name, call.args)
        if name == intrinsics.COPY_ASYNC:
            return self._copy(*call.args)
        if name in _SIGNALS:
            base, offset = self._address(call.args[0], "i32")
            inputs = [base, *map(self.expr, call.args[1:])]
            return self.assembly(_SIGNALS[name].replace("@@", f"[$0+{offset}]"), inputs)[0]
        args = [self.expr(arg) for arg in call.args]
        for instruction in self.arch.matrix:
            if instruction.name == name:
                return self._matrix(instruction, *args)
        for load in self.arch.collective_loads:
            if load.name == name:
                words = self.call("{i32, i32, i32, i32}", load.symbol, *args)
                parts = [self.make("i32", f"extractvalue {words}, {i}") for i in range(4)]
                return self.bitcast(self.vector(parts), llvm_type(call.dtype))
        match name:
            case intrinsics.BARRIER | intrinsics.GLOBAL_BARRIER:
                return self.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", i32(0))
            case intrinsics.WAVE_SYNC:
                return self.call("void", "llvm.nvvm.bar.warp.sync", _ALL_LANES)
            case intrinsics.UNIFORM | intrinsics.SHUFFLE:
                word, lane = (*args, i32(0))[:2]
                return self.call(
                    "i32", "llvm.nvvm.shfl.sync.idx.i32", _ALL_LANES, word, lane, i32(31)
                )
            case intrinsics.SHUFFLE_XOR:
                return self.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", _ALL_LANES, *args, i32(31))
            case intrinsics.ANY:
                return self.call("i1", "llvm.nvvm.vote.any.sync", _ALL_LANES, *args)
            case intrinsics.COPY_WAIT:
                return self.assembly(f"cp.async.wait_group {call.args[0].value};")[0]
        if name in _PLAIN:
            return self.assembly(_PLAIN[name])[0]
        if name in _NATIVE_MATH:
            return self.assembly(f"{_NATIVE_MATH[name]} $0, $1;", args, 1, pure=True)[0]
        if name in intrinsics.MATH:
            return self.math(name, args)
        raise CompileError(
            f"{self.arch.name} has no '{name}'", "lower the program for this architecture"
        )

    def opaque(self, word: Value) -> Value:
        return self.make(
            "i32", f'call i32 asm "mov.b32 $0, $1;", "=r,r"({word}) memory(none) nounwind'
        )

    def _words(self, vector: Value, count: int) -> list[Value]:
        return self.elements(self.bitcast(vector, f"<{count // 2} x i32>"))

    def _matrix(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        operands = [*self._words(a, instruction.a.count), *self._words(b, instruction.b.count)]
        text = f"{instruction.symbol} {_registers(0, 4)}, {_registers(4, 4)}, {_registers(8, 2)}, {_registers(0, 4)};"
        return self.vector(self.assembly(text, operands, tied=self.elements(c)))

    def _address(self, address: Expr, kind: str) -> tuple[Value, int]:
        """An address as an integer and a constant number of bytes."""
        parts, constant = terms(address.args[0])
        pointer = self.pointer(address.value, from_terms(parts, 0, address.args[0].dtype))
        return self.make(kind, f"ptrtoint {pointer} to {kind}"), constant * dtypes.size(
            address.value.dtype
        )

    def _copy(self, target: Expr, source: Expr, size: Expr, present: Expr) -> Value:
        (tile, offset), (memory, step) = self._address(target, "i32"), self._address(source, "i64")
        inputs = [tile, self.make("i64", f"add {memory}, {step}")]
        text = f"cp.async.{'cg' if size.value == 16 else 'ca'}.shared.global [$0+{offset}], [$1], {size.value}"
        if present.value != 1:
            inputs.append(self.choose(self.expr(present), i32(size.value), i32(0)))
        return self.assembly(text + (", $2;" if inputs[2:] else ";"), inputs)[0]

    def _descriptor(self, address: Expr, width: int, rows: int, panels: int) -> Value:
        base, offset = self._address(address, "i32")
        start = self.make("i32", f"lshr {self.make('i32', f'and {base}, 262143')}, 4")
        low = self.make("i32", f"add {start}, {(offset >> 4) + (panels >> 4 << 16)}")
        high = i32(dtypes.wrap(rows >> 4 | _SWIZZLE_MODES[width] << 30, "int32"))
        return self.bitcast(self.vector([low, high]), "i64")

    def _group(self, name: str, args: Sequence[Expr]) -> Value:
        """Accumulators pass through each step, so that LLVM moves no use of them across it."""
        count = {intrinsics.GROUP_BEGIN: 0, intrinsics.GROUP_WAIT: 1}.get(
            name, len(intrinsics.GROUP_ARGUMENTS)
        )
        registers = [(address.value, address.args[0]) for address in args[count:]]
        adds = name != intrinsics.GROUP_PRODUCT or args[0].value
        old = [self.load(*register, "float32") for register in registers if adds]
        if name == intrinsics.GROUP_PRODUCT:
            new = self._product(
                dict(zip(intrinsics.GROUP_ARGUMENTS, args, strict=False)), old, len(registers)
            )
        else:
            if name == intrinsics.GROUP_WAIT:
                self.assembly(f"wgmma.wait_group.sync.aligned {args[0].value};")
            new = self.assembly("", tied=old)
            if name == intrinsics.GROUP_BEGIN:
                self.assembly("wgmma.fence.sync.aligned;")
        for register, value in zip(registers, new, strict=False):
            self.store(*register, value, "float32")
        return new[0]

    def _product(self, given: dict[str, Expr], old: list[Value], count: int) -> list[Value]:
        a, b = given["a"], given["b"]
        number = {name: expr.value for name, expr in given.items()}
        if a.op == "address":
            inputs, flags = [self._descriptor(a, number["a_width"], number["a_rows"], 16)], "0, "
        else:
            inputs, flags = self._words(self.expr(a), 8), ""
        first = f"${count}" if a.op == "address" else _registers(count, 4)
        inputs.append(self._descriptor(b, number["b_width"], number["b_rows"], number["b_panels"]))
        kind = "f16" if b.value.dtype == "float16" else "bf16"
        text = (
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {_registers(0, count)}, "
            f"{first}, ${count + len(inputs) - 1}, {number['accumulate']}, 1, 1, {flags}{number['b_transposed']};"
        )
        return self.assembly(text, inputs, count, old)
