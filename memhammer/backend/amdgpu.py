"""The intrinsics on AMD chips."""

from __future__ import annotations

import math

from memhammer.arch import MatrixInstruction
from memhammer.backend.amd_lanes import AmdLanes
from memhammer.backend.arithmetic import Value, i32, llvm_type
from memhammer.errors import CompileError
from memhammer.ir import intrinsics
from memhammer.ir.expr import Expr

_NO = Value("i1", "false")
_NATIVE_MATH = {"exp2": "exp2", intrinsics.RECIPROCAL: "rcp", "rsqrt": "rsq"}


class AmdGenerator(AmdLanes):
    CONVENTION = "protected amdgpu_kernel"
    PRIVATE_SPACE = 5

    def thread_index(self, thread: str) -> Value:
        if thread.startswith("blockIdx"):
            return self.call("i32", f"llvm.amdgcn.workgroup.id.{thread[-1]}")
        size = self.frame.block["xyz".index(thread[-1])]
        return self.make(
            "i32", f"call range(i32 0, {size}) i32 @llvm.amdgcn.workitem.id.{thread[-1]}()"
        )

    def module_parts(self) -> tuple[str, str]:
        threads = self.frame.threads
        attributes = (
            f'"amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true"'
        )
        tail = (
            f"@lds = internal addrspace(3) global [{self.frame.lds_bytes} x i8] poison, align 16",
            "!llvm.module.flags = !{!2}",
            '!2 = !{i32 1, !"amdhsa_code_object_version", i32 500}',
            '!3 = !{!"amdgpu-synchronize-as", !"local"}',
        )
        return attributes, "\n".join(tail)

    def intrinsic(self, call: Expr) -> Value:
        name, args = call.value, [self.expr(arg) for arg in call.args]
        for instruction in self.arch.matrix:
            if instruction.name == name:
                return self._matrix(instruction, *args)
        for load in self.arch.collective_loads:
            if load.name == name:
                return self.bitcast(
                    self.call(f"<{load.count} x i16>", load.symbol, *args), llvm_type(call.dtype)
                )
        match name:
            case intrinsics.BARRIER | intrinsics.GLOBAL_BARRIER:
                only_lds = ", !mmra !3" * (name == intrinsics.BARRIER)
                return self._fenced("workgroup", "llvm.amdgcn.s.barrier", only_lds)
            case intrinsics.WAVE_SYNC:
                return self._fenced("wavefront", "llvm.amdgcn.wave.barrier", "")
            case intrinsics.UNIFORM:
                return self.call("i32", "llvm.amdgcn.readfirstlane", *args)
            case intrinsics.SHUFFLE:
                return self.permute(*args)
            case intrinsics.SHUFFLE_XOR:
                return self.swap(args[0], call.args[1].value)
            case intrinsics.ANY:
                mask = self.call(f"i{self.arch.wave}", "llvm.amdgcn.ballot", *args)
                return self.make("i1", f"icmp ne {mask}, 0")
            case intrinsics.DOT2 if call.args[0].dtype == "float16x2":
                return self.call("float", "llvm.amdgcn.fdot2", *args, _NO)
            case intrinsics.DOT2 if "bfloat16" in self.arch.dot2:
                a, b = (self.bitcast(pair, "<2 x bfloat>") for pair in args[:2])
                return self.call("float", "llvm.amdgcn.fdot2.f32.bf16", a, b, args[2], _NO)
            case "sin" | "cos":  # the instructions take turns, not radians
                turns = self._float("mul", args[0], self.constant(0.5 / math.pi, "float32"))
                return self.call(
                    "float", f"llvm.amdgcn.{name}", self.call("float", "llvm.amdgcn.fract", turns)
                )
        if name in _NATIVE_MATH:
            return self.call("float", f"llvm.amdgcn.{_NATIVE_MATH[name]}", *args)
        if name in intrinsics.MATH:
            return self.math(name, args)
        raise CompileError(
            f"{self.arch.name} has no '{name}'", "lower the program for this architecture"
        )

    def _fenced(self, scope: str, barrier: str, note: str) -> Value:
        """Without the fences, nothing waits for a store before the barrier."""
        self.do(f'fence syncscope("{scope}") release{note}')
        done = self.call("void", barrier)
        self.do(f'fence syncscope("{scope}") acquire{note}')
        return done

    def _matrix(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        a, b = (self.bitcast(x, f"<{instruction.a.count} x {instruction.carrier}>") for x in (a, b))
        modifiers = [i32(0)] * 3 * ("mfma" in instruction.name)
        return self.call(c.type, instruction.symbol, a, b, c, *modifiers)
