"""The intrinsics on AMD chips."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

from memhammer.arch import Arch, MatrixInstruction
from memhammer.backend.amd_conversions import AmdConversions
from memhammer.backend.amd_lanes import AmdLanes
from memhammer.backend.amd_loops import calls
from memhammer.backend.amd_memory import AmdMemory
from memhammer.backend.amd_products import AmdProducts
from memhammer.backend.amd_waits import barrier_note
from memhammer.backend.arithmetic import Value, i32, llvm_type
from memhammer.backend.atomics import Atomics
from memhammer.errors import CompileError
from memhammer.ir import dtypes, intrinsics
from memhammer.ir.expr import Expr
from memhammer.ir.stmt import Effect, Function, statements

_NO = Value("i1", "false")
_MOST_LOADS = 62  # that a wait can leave in flight
_CLOBBERS = '"~{memory}"() convergent nounwind'
# Operands of s_waitcnt: vmcnt(0) or lgkmcnt(0), with the other counters at their maximum.
_NO_LOADS_LEFT, _NO_LDS_LEFT, _GFX11_NO_LDS_LEFT = 0x0F70, 0xC07F, 0xFC07
# We place the waits for copies to LDS. Unless told so, LLVM waits for all of them at every read.
_NOT_A_COPY = ", !alias.scope !8, !noalias !6"
_NAN, _UPPER_HALVES = 0x7FC00000, 0x07060302
_NATIVE_MATH = {"exp2": "exp2", intrinsics.RECIPROCAL: "rcp", "rsqrt": "rsq"}


class AmdGenerator(AmdLanes, AmdProducts, AmdConversions, AmdMemory, Atomics):
    CONVENTION = "protected amdgpu_kernel"
    PRIVATE_SPACE = 5
    SCOPES: ClassVar = {"global": "agent", "shared": "workgroup"}
    # Without these, LLVM allows for host memory and subnormals, with a loop for each float.
    ATOMIC_NOTE = "".join(
        f", !amdgpu.{note} !0"
        for note in ("no.fine.grained.memory", "no.remote.memory", "ignore.denormal.mode")
    )
    SHARED_READ_NOTE = _NOT_A_COPY

    def __init__(
        self, function: Function, arch: Arch, waves: int = 1, interleaves: bool = False
    ) -> None:
        """Leave registers for `waves` on a SIMD. `interleaves` says that loops are scheduled."""
        super().__init__(function, arch)
        self.waves, self.interleaves = waves, interleaves

    def thread_index(self, thread: str) -> Value:
        if thread.startswith("blockIdx"):
            return self.call("i32", f"llvm.amdgcn.workgroup.id.{thread[-1]}")
        size = self.frame.block["xyz".index(thread[-1])]
        return self.make(
            "i32", f"call range(i32 0, {size}) i32 @llvm.amdgcn.workitem.id.{thread[-1]}()"
        )

    def module_parts(self) -> tuple[str, str]:
        threads = self.frame.threads
        # LLVM would widen what we kept narrow, and its half registers ran wrong in emulation.
        features = "-unaligned-access-mode,-real-true16"
        attributes = (
            f'"amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true"'
        )
        if self.waves > 1:
            attributes += f' "amdgpu-waves-per-eu"="{self.waves}"'
        if self.interleaves:
            features += ",-packed-fp32-ops"  # they cannot run beside a matrix instruction
            attributes += ' "amdgpu-ieee"="false"'  # or a maximum first quiets each operand
        attributes += f' "target-features"="{features}"'
        tail = (
            f"@lds = internal addrspace(3) global [{self.frame.lds_bytes} x i8] poison, align 16",
            "!llvm.module.flags = !{!2}",
            '!2 = !{i32 1, !"amdhsa_code_object_version", i32 500}',
            '!3 = !{!"amdgpu-synchronize-as", !"local"}',
            '!4 = !{!"lds"}\n!5 = !{!"copies", !4}\n!6 = !{!5}\n!7 = !{!"reads", !4}\n!8 = !{!7}',
        )
        return attributes, "\n".join(tail)

    def intrinsic(self, call: Expr) -> Value:
        if call.value == intrinsics.ATOMIC:
            return self.atomic(*call.args)
        name, args = call.value, [self.expr(arg) for arg in call.args]
        for instruction in self.arch.matrix:
            if instruction.name == name and not instruction.is_by_lanes:
                result = self._matrix(instruction, *args)  # LLVM never sinks an MFMA
                return result if "mfma" in name else self.chained(result, args[2])
        for load in self.arch.collective_loads:
            if load.name == name:
                words = self.call(f"<{load.count} x i16>", load.symbol, *args)
                self.lines[-1] += _NOT_A_COPY
                return self.bitcast(words, llvm_type(call.dtype))
        match name:
            case intrinsics.BARRIER | intrinsics.GLOBAL_BARRIER:
                return self._barrier(publishes_global=name == intrinsics.GLOBAL_BARRIER)
            case intrinsics.COUNTED_BARRIER | intrinsics.TURN_PASS:
                return self._counted_barrier(call.args[0].value)
            case intrinsics.WAVE_SYNC | intrinsics.ACTIVE_SYNC:
                self.do('fence syncscope("wavefront") release')
                self.call("void", "llvm.amdgcn.wave.barrier")
                return self.make("void", 'fence syncscope("wavefront") acquire')
            case intrinsics.COPY_IN_ORDER:
                target, base, step, guard = args
                own = self.integer("mul", step, dtypes.size(call.args[0].value.dtype))
                return self.copy_to_lds(self.scalar(target), base, i32(0), own, guard)
            case calls.OFFSET_COPY:
                return self.copy_to_lds(*args)
            case calls.OFFSET_LOAD:
                return self.offset_load(call.dtype, *args)
            case calls.KEEP_ORDER:
                return self.call("void", "llvm.amdgcn.sched.barrier", i32(0))
            case calls.COMPUTED:
                return self._pin(args[0], call.args[0].dtype)
            case calls.OPAQUE:
                return self.make("i32", f'call i32 asm sideeffect "", "=v,0"({args[0]})')
            case calls.OPAQUE_SCALAR:
                return self.make(args[0].type, f'call {args[0].type} asm "", "=s,0"({args[0]})')
            case calls.UNLIKELY:
                return self.call("i1", "llvm.expect", *args, _NO)
            case intrinsics.PRIORITY:
                return self.call("void", "llvm.amdgcn.s.setprio", Value("i16", args[0].name))
            case intrinsics.COPY_COMMIT:
                return Value("void", "")
            case intrinsics.COPY_WAIT:  # the hardware counts all loads together, not groups
                return self.call("void", "llvm.amdgcn.s.waitcnt", i32(_NO_LOADS_LEFT))
            case intrinsics.ROUND_TIES_UP:
                return self.bitcast(self._with_ties_up(self.constant(0, "float32"), *args), "float")
            case intrinsics.UNIFORM:
                return self.call("i32", "llvm.amdgcn.readfirstlane", *args)
            case intrinsics.SHUFFLE | intrinsics.SHUFFLE_ACTIVE:
                return self.permute(*args)
            case intrinsics.SHUFFLE_XOR:
                return self.swap(args[0], call.args[1].value)
            case intrinsics.QUAD_BROADCAST:
                return self.broadcast_in_quads(args[0], call.args[1].value)
            case intrinsics.ANY:
                mask = self.call(f"i{self.arch.wave}", "llvm.amdgcn.ballot", *args)
                return self.make("i1", f"icmp ne {mask}, 0")
            case intrinsics.DOT2 if call.args[0].dtype == "float16x2":
                return self.chained(self.call("float", "llvm.amdgcn.fdot2", *args, _NO), args[2])
            case "fma" if self.arch.matrix[0].is_by_lanes and call.dtype == "float32":
                return self.chained(self.math(name, args), args[2])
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

    def _pin(self, value: Value, dtype: str) -> Value:
        """An empty instruction that reads a value, if that fills whole vector registers."""
        count, rest = divmod(dtypes.size(dtype), 4)
        if rest or dtype.startswith("bool"):
            return Value("void", "")
        words = self.bitcast(value, llvm_type(dtypes.vector("int32", count)))
        return self.make("void", f'call void asm sideeffect "", "v"({words})')

    def _compute(self, expr: Expr) -> Value:
        if expr.op == "select" and _is_guarded_shared_read(expr):
            return self._guarded_shared_read(*expr.args)
        return super()._compute(expr)

    def _guarded_shared_read(self, condition: Expr, read: Expr, otherwise: Expr) -> Value:
        """Without a branch for each, a batch of reads is in flight together."""
        guard = self.expr(condition)
        # This emits no code, but LLVM will not copy a block that holds it into earlier branches.
        self.call("void", "llvm.amdgcn.wave.barrier")
        value = self.load(read.value, read.args[0], read.dtype, guard)
        return self.choose(guard, value, self.expr(otherwise))

    def narrow_pair(self, pair: Sequence[Expr], dtype: str) -> Value:
        if dtype != "bfloat16" or "bf16_convert" in self.arch.features:
            return super().narrow_pair(pair, dtype)
        sources = [self.definitions.get(value, value) for value in pair]
        if all(
            source.op == "call" and source.value == intrinsics.ROUND_TIES_UP for source in sources
        ):
            return self._with_ties_up(*(self.expr(source.args[0]) for source in sources))
        low, high = map(self._rounded_to_bf16, pair)
        return self.call("i32", "llvm.amdgcn.perm", high, low, i32(_UPPER_HALVES))

    def _with_ties_up(self, *pair: Value) -> Value:
        """Neither is negative, so whatever comes to lie above infinity was a NaN."""
        words = (self.bitcast(value, "i32") for value in pair)
        low, high = (self.call("i32", "llvm.uadd.sat", word, i32(0x8000)) for word in words)
        both = self.call("i32", "llvm.amdgcn.perm", high, low, i32(_UPPER_HALVES))
        nans = Value("<2 x i16>", f"splat (i16 {_NAN >> 16})")
        halves = self.call(nans.type, "llvm.umin", self.bitcast(both, nans.type), nans)
        return self.bitcast(halves, "i32")

    def _rounded_to_bf16(self, expr: Expr) -> Value:
        """To nearest even, in the word's upper half. A NaN must not be rounded into a number."""
        value = self.expr(expr)
        bits = self.bitcast(value, "i32")
        odd = self.make("i32", f"and {self.make('i32', f'lshr {bits}, 16')}, 1")
        rounded = self.make("i32", f"add {self.make('i32', f'add {bits}, {odd.name}')}, 32767")
        return self.choose(self.make("i1", f"fcmp uno {value}, 0.0"), i32(_NAN), rounded)

    def _barrier(self, publishes_global: bool) -> Value:
        """The fences keep LLVM from moving accesses across it."""
        only_lds = "" if publishes_global else ", !mmra !3"
        self.do(f'fence syncscope("workgroup") release{only_lds}')
        if self.frame.threads > self.arch.wave:  # a single wave's barrier leaves no instruction
            self._wait_for_accesses(publishes_global)
        self.call("void", "llvm.amdgcn.s.barrier")
        return self.make("void", f'fence syncscope("workgroup") acquire{only_lds}')

    def _counted_barrier(self, in_flight: int) -> Value:
        """A fence would wait for every copy, so empty assembly keeps accesses from crossing."""
        count = min(in_flight, _MOST_LOADS)
        loads = _NO_LOADS_LEFT | count & 15 | count >> 4 << 14  # the field is in two pieces
        counts = _NO_LDS_LEFT & loads if self._copies_to_lds else _NO_LDS_LEFT
        self.do(f'call void asm sideeffect "{barrier_note(copies_in_flight=count)}", {_CLOBBERS}')
        self.call("void", "llvm.amdgcn.sched.barrier", i32(0))
        self.call("void", "llvm.amdgcn.s.waitcnt", i32(counts))
        self.call("void", "llvm.amdgcn.s.barrier")
        self.call("void", "llvm.amdgcn.sched.barrier", i32(0))
        return self.make("void", f'call void asm sideeffect "", {_CLOBBERS}')

    def _wait_for_accesses(self, publishes_global: bool) -> None:
        """A fence implies these waits, but LLVM 22 drops them where the barrier heads a loop."""
        if "split_counters" in self.arch.features:
            self.call("void", "llvm.amdgcn.s.wait.dscnt", Value("i16", "0"))
            global_waits = ["s_wait_loadcnt 0x0", "s_wait_storecnt 0x0"]
        elif "store_counter" in self.arch.features:
            old = "old_wait_fields" in self.arch.features  # RDNA 2 only widens the LDS counter
            counts = _NO_LDS_LEFT if old else _GFX11_NO_LDS_LEFT
            self.call("void", "llvm.amdgcn.s.waitcnt", i32(counts))
            global_waits = ["s_waitcnt vmcnt(0)", "s_waitcnt_vscnt null, 0x0"]
        else:
            counts = _NO_LDS_LEFT & _NO_LOADS_LEFT if self._copies_to_lds else _NO_LDS_LEFT
            self.call("void", "llvm.amdgcn.s.waitcnt", i32(counts))
            global_waits = []  # a workgroup's waves share one cache, which keeps their order
        if publishes_global and global_waits:
            text = "\\0A\\09".join([*global_waits, barrier_note(publishes_global=True)])
            self.do(f'call void asm sideeffect "{text}", "~{{memory}}"() convergent nounwind')

    @functools.cached_property
    def _copies_to_lds(self) -> bool:
        effects = (stmt for stmt in statements(self.frame.body) if isinstance(stmt, Effect))
        return any(effect.value.value == intrinsics.COPY_IN_ORDER for effect in effects)

    def _matrix(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        if dtypes.size(instruction.dtype) == 1:
            return self.multiply_bytes(instruction, a, b, c)
        a, b = (self.bitcast(x, f"<{instruction.a.count} x {instruction.carrier}>") for x in (a, b))
        modifiers = [i32(0)] * 3 * ("mfma" in instruction.name)
        return self.call(c.type, instruction.symbol, a, b, c, *modifiers)


def _is_guarded_shared_read(choice: Expr) -> bool:
    _, read, otherwise = choice.args
    plain = read.op == "load" and not read.args[0].buffers and not otherwise.buffers
    return plain and read.value.scope == "shared"
