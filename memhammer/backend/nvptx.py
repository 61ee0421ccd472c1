"""The intrinsics on NVIDIA chips."""

from __future__ import annotations

from typing import ClassVar

from memhammer.arch import MatrixInstruction
from memhammer.backend.arithmetic import Value, i32, llvm_type
from memhammer.backend.atomics import Atomics
from memhammer.backend.llvm import GLOBAL
from memhammer.backend.ptx import operands
from memhammer.backend.ptx_conversions import PtxConversions
from memhammer.backend.wgmma import GroupProducts
from memhammer.errors import CompileError
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr

_ALL_LANES = i32(-1)
_COUNTERS = "\n@counters = internal addrspace(1) global [8192 x i32] zeroinitializer"
_MAP_BYTES, _LOW_BITS = 128, 30  # of a tensor map, and of an address in its first coordinate
_FLOAT_KINDS = {"half": ("f16", "h"), "float": ("f32", "f"), "double": ("f64", "d")}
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
    intrinsics.WGMMA_COMMIT: "wgmma.commit_group.sync.aligned;",
    intrinsics.ASYNC_PROXY_FENCE: "fence.proxy.async.shared::cta;",
}
_MBARRIERS = {  # @@ is the mbarrier's address
    intrinsics.MBARRIER_INIT: "mbarrier.init.shared::cta.b64 @@, $1;",
    intrinsics.MBARRIER_INVAL: "mbarrier.inval.shared::cta.b64 @@;",
    intrinsics.MBARRIER_ARRIVE_COPIES: "cp.async.mbarrier.arrive.noinc.shared::cta.b64 @@;",
    intrinsics.MBARRIER_ARRIVE: "mbarrier.arrive.shared::cta.b64 _, @@;",
    intrinsics.MBARRIER_WAIT: (
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, @@, $1; "
        "@!done bra again; }"
    ),
}


class NvidiaGenerator(GroupProducts, PtxConversions, Atomics):
    CONVENTION = "ptx_kernel"
    PRIVATE_SPACE = 0
    has_tensor_maps = False  # whether the launcher passes them
    SCOPES: ClassVar = {"global": "device", "shared": "block"}

    def thread_index(self, thread: str) -> Value:
        if thread.startswith("blockIdx"):
            return self.call("i32", f"llvm.nvvm.read.ptx.sreg.ctaid.{thread[-1]}")
        size = self.frame.block["xyz".index(thread[-1])]
        return self.make(
            "i32", f"call range(i32 0, {size}) i32 @llvm.nvvm.read.ptx.sreg.tid.{thread[-1]}()"
        )

    def module_parts(self) -> tuple[str, str]:
        block = ",".join(map(str, self.frame.block))
        limits = {call.args[1].value for call in self.frame.calls(intrinsics.SET_REGISTERS)}
        return (
            f'"nvvm.reqntid"="{block}"' + "".join(f' "nvvm.maxnreg"="{n}"' for n in limits),
            "@lds = external addrspace(3) global [0 x i8], align 1024"
            + _COUNTERS * (self.frame.is_resident and self.has_tensor_maps),
        )

    def hidden_params(self) -> list[str]:
        maps = len({call.args[0] for call in self.frame.calls(intrinsics.COPY_BOX)})
        kind = f'ptr byval([{maps * _MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'
        params = ["i32 %counter"] * self.frame.is_resident + [f"{kind} %maps"] * bool(maps)
        return params if self.has_tensor_maps else []

    def intrinsic(self, call: Expr) -> Value:
        name = call.value
        if name in (intrinsics.WGMMA_FENCE, intrinsics.WGMMA_WAIT, intrinsics.WGMMA):
            return self.wgmma_step(name, call.args)
        if name == intrinsics.SCHEDULE_FENCE:
            return self.schedule_fence(call.args)
        if name == intrinsics.HAS_TENSOR_MAPS:
            return Value("i1", str(self.has_tensor_maps).lower())
        if name == intrinsics.COPY_BOX:
            return self._copy_box(*call.args) if self.has_tensor_maps else Value("void", "")
        if name == intrinsics.ATOMIC:
            packed = dtypes.split(call.args[1].dtype)[1] > 1
            return self._add_vector(*call.args[:2]) if packed else self.atomic(*call.args)
        if name == intrinsics.COPY_ASYNC:
            return self._copy(*call.args)
        if name == intrinsics.AWAIT_STREAM:
            return self._await_stream()
        if name in _MBARRIERS:
            base, offset = self.address(call.args[0], "i32")
            inputs = [base, *map(self.expr, call.args[1:])]
            return self.assembly(_MBARRIERS[name].replace("@@", f"[$0+{offset}]"), inputs)[0]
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
            case intrinsics.NAMED_BARRIER | intrinsics.NAMED_ARRIVE:
                kind = "sync" if name == intrinsics.NAMED_BARRIER else "arrive"
                return self.assembly(f"bar.{kind} $0, {call.args[1].value};", args[:1])[0]
            case intrinsics.AFRESH:
                kind, register = args[0].type, "r" if call.dtype == "int32" else "l"
                code = f'asm sideeffect "mov.b{kind[1:]} $0, $1;", "={register},{register}"'
                return self.make(kind, f"call {kind} {code}({args[0]})")
            case intrinsics.DRAW_TASK:
                return self._draw_task(*args)
            case intrinsics.SET_REGISTERS:
                count, at_launch = (arg.value for arg in call.args)
                change = "inc" if count > at_launch else "dec"
                return self.assembly(f"setmaxnreg.{change}.sync.aligned.u32 {count};")[0]
            case intrinsics.WAVE_SYNC:
                return self.call("void", "llvm.nvvm.bar.warp.sync", _ALL_LANES)
            case intrinsics.ACTIVE_SYNC:
                active = self.call("i32", "llvm.nvvm.activemask")
                return self.call("void", "llvm.nvvm.bar.warp.sync", active)
            case intrinsics.UNIFORM | intrinsics.SHUFFLE:
                word, lane = (*args, i32(0))[:2]
                return self.call(
                    "i32", "llvm.nvvm.shfl.sync.idx.i32", _ALL_LANES, word, lane, i32(31)
                )
            case intrinsics.SHUFFLE_ACTIVE:
                active = self.call("i32", "llvm.nvvm.activemask")
                return self.call("i32", "llvm.nvvm.shfl.sync.idx.i32", active, *args, i32(31))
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

    def _add_vector(self, address: Expr, vector: Expr) -> Value:
        (base, offset), words = self.address(address, "i64"), dtypes.size(vector.dtype) // 4
        kind = {"float32": "f32", "float16": "f16x2", "bfloat16": "bf16x2"}[address.value.dtype]
        parts = self.expr(vector)
        if kind != "f32":
            parts = self.bitcast(parts, llvm_type(dtypes.vector("int32", words)))
        name = (
            "red.relaxed.gpu.global.add" + ".noftz" * (kind != "f32") + f".v{words}" * (words > 1)
        )
        text = f"{name}.{kind} [$0+{offset}], {operands(1, words) if words > 1 else '$1'};"
        return self.assembly(text, [base, *self.elements(parts)])[0]

    def _await_stream(self) -> Value:
        """First bring the arguments into their cache, by a use that ptxas cannot drop."""
        params, mixed = self.function.params, i32(0)
        for param in (*params[::4], *params[-1:]):
            if isinstance(param, Buffer):
                word = self.make("i32", f"ptrtoint {self.pointers[param]} to i32")
            else:
                word = self.convert(self.values[param], param.dtype, "int32")
            mixed = self.make("i32", f"xor {mixed}, {self.make('i32', f'freeze {word}').name}")
        self.assembly("{ .reg .pred p; setp.eq.u32 p, $0, 1; @p nanosleep.u32 0; }", [mixed])
        return self.assembly("griddepcontrol.wait; griddepcontrol.launch_dependents;")[0]

    def unfused_product(self, a: Value, b: Value) -> Value:
        """ptxas fuses too, unless the rounding is spelled out."""
        suffix, register = _FLOAT_KINDS[a.type]
        code = f'asm "mul.rn.{suffix} $0, $1, $2;", "={register},{register},{register}"'
        return self.make(a.type, f"call {a.type} {code}({a}, {b}) memory(none) nounwind")

    def opaque(self, word: Value) -> Value:
        return self.make(
            "i32", f'call i32 asm "mov.b32 $0, $1;", "=r,r"({word}) memory(none) nounwind'
        )

    def for_memory(self, value: Value) -> Value:
        """Told to store the low bits of a float's register, ptxas 13.0 converts its value instead.
        It does not once they have been moved to another."""
        if value.type not in ("i8", "i16", "i32"):
            return value
        if value.type == "i32":
            return self.opaque(value)
        word = self.opaque(self.make("i32", f"zext {value} to i32"))
        return self.make(value.type, f"trunc {word} to {value.type}")

    def _matrix(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        inputs = [*self.words(a, 4), *self.words(b, 2)]
        lists = ", ".join([operands(0, 4), operands(4, 4), operands(8, 2), operands(0, 4)])
        text = f"{instruction.symbol} {lists};"
        return self.vector(self.assembly(text, inputs, tied=self.elements(c)))

    def _copy_box(
        self, number: Expr, target: Expr, source: Expr, full: Expr, *shape: Expr
    ) -> Value:
        """The coordinates are parts of the address; see `runtime/tensor_maps.py`. The map ends with
        the box's last row, so a box that starts further down it gets zeros for as many rows."""
        tile, mbarrier = (
            self.make("i32", f"ptrtoint {self.expr(x)} to i32") for x in (target, full)
        )
        address = self.make("i64", f"ptrtoint {self.expr(source)} to i64")
        address = self.integer("sub", address, self.expr(shape[0] * ops.cast(shape[3], "int64")))
        parts = f"and {address}, {(1 << _LOW_BITS) - 1}", f"lshr {address}, {_LOW_BITS}"
        low, high = (self.make("i32", f"trunc {self.make('i64', part)} to i32") for part in parts)
        tensor_map = self.make(
            "ptr", f"getelementptr i8, ptr %maps, i32 {number.value * _MAP_BYTES}"
        )
        text = (
            "{ .reg .pred p; elect.sync _|p, -1; "
            f"@p mbarrier.expect_tx.shared::cta.b64 [$1], {shape[1].value * shape[2].value}; "
            "@p cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[$0], [$2, {$3, $5, $4}], [$1]; }"
        )
        return self.assembly(text, [tile, mbarrier, tensor_map, low, high, self.expr(shape[3])])[0]

    def _draw_task(self, earlier: Value, tasks: Value) -> Value:
        """Each task is followed by one draw, so the last one wraps the counter round to zero."""
        drawn = tasks
        if self.has_tensor_maps:
            counter = self.make(GLOBAL, f"getelementptr i32, {GLOBAL} @counters, i32 %counter")
            text = (
                "{ .reg .pred p; .reg .u32 n; elect.sync n|p, -1; mov.u32 $0, $2; "
                "setp.ge.and.s32 p, $3, 0, p; setp.gt.and.s32 p, $4, 0, p; .reg .u32 last; "
                "sub.u32 last, $2, 1; @p atom.relaxed.gpu.global.inc.u32 $0, [$1], last; "
                "shfl.sync.idx.b32 $0, $0, n, 31, -1; "
                "mov.u32 n, %nctaid.x; add.u32 $0, $0, n; min.u32 $0, $0, $2; }"
            )
            args = f"{counter}, {tasks}, i32 %counter, {earlier}"
            code = f'asm sideeffect "{text}", "=&r,l,r,r,r"'
            drawn = self.make("i32", f"call i32 {code}({args}) convergent")
        is_first = self.make("i1", f"icmp eq {earlier}, 0")
        return self.choose(is_first, self.thread_index("blockIdx.x"), drawn)

    def _copy(self, target: Expr, source: Expr, size: Expr, present: Expr) -> Value:
        (tile, offset), (memory, step) = self.address(target, "i32"), self.address(source, "i64")
        inputs = [tile, self.make("i64", f"add {memory}, {step}")]
        level = "cg" if size.value == 16 else "ca"  # only 16 bytes may bypass L1
        text = f"cp.async.{level}.shared.global [$0+{offset}], [$1], {size.value}"
        if present is not ops.TRUE:
            inputs.append(self.expr(ops.negate(present)))  # PTX's ignore-src, which writes zeros
        return self.assembly(text + (", $2;" if inputs[2:] else ";"), inputs)[0]
