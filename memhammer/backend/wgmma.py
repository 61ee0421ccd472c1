"""Hopper's wgmma as inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from memhammer.backend.arithmetic import Value, i32
from memhammer.backend.ptx import InlinePtx, operands
from memhammer.backend.ptx_conversions import FP8_NAMES
from memhammer.ir import dtypes, intrinsics
from memhammer.ir.expr import Expr

_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", **FP8_NAMES}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # by a panel's width in bytes
# ptxas moves a wait to the top of its basic block. This branch, never taken, starts a new one.
_NEW_BLOCK = "{ .reg .pred p; .reg .u32 n; mov.u32 n, %nctaid.x; setp.eq.u32 p, n, 0; @p trap; }"


class GroupProducts(InlinePtx):
    def _descriptor(self, address: Expr, width: int, rows: int, panels: int) -> Value:
        base, offset = self.address(address, "i32")
        start = self.make("i32", f"lshr {self.make('i32', f'and {base}, 262143')}, 4")
        low = self.make("i32", f"add {start}, {(offset >> 4) + (panels >> 4 << 16)}")
        high = i32(dtypes.wrap(rows >> 4 | _SWIZZLE_MODES[width] << 30, "int32"))
        return self.bitcast(self.vector([low, high]), "i64")

    def wgmma_step(self, name: str, args: Sequence[Expr]) -> Value:
        """Accumulators pass through each step, so that LLVM moves no use of them across it."""
        count = {intrinsics.WGMMA_FENCE: 0, intrinsics.WGMMA_WAIT: 1}.get(
            name, len(intrinsics.WGMMA_ARGUMENTS)
        )
        registers = [(address.value, address.args[0]) for address in args[count:]]
        adds = name != intrinsics.WGMMA or args[0].value
        old = [self.load(*register, register[0].dtype) for register in registers if adds]
        if name == intrinsics.WGMMA:
            new = self._product(
                dict(zip(intrinsics.WGMMA_ARGUMENTS, args, strict=False)), old, len(registers)
            )
        else:
            if name == intrinsics.WGMMA_WAIT:
                self.assembly(f"wgmma.wait_group.sync.aligned {args[0].value};")
            new = self.assembly("", tied=old)
            if name == intrinsics.WGMMA_FENCE:
                self.assembly("wgmma.fence.sync.aligned;")
        for register, value in zip(registers, new, strict=False):
            self.store(*register, value, register[0].dtype)
        return new[0]

    def schedule_fence(self, addresses: Sequence[Expr]) -> Value:
        registers = [(address.value, address.args[0]) for address in addresses]
        old = [self.load(*register, "float32") for register in registers]
        new = self.assembly(_NEW_BLOCK, tied=old)
        for register, value in zip(registers, new, strict=False):
            self.store(*register, value, "float32")
        return new[0]

    def _product(self, given: dict[str, Expr], old: list[Value], count: int) -> list[Value]:
        a, b = given["a"], given["b"]
        number = {name: expr.value for name, expr in given.items()}
        if a.op == "address":
            inputs, flags = [self._descriptor(a, number["a_width"], number["a_rows"], 16)], "0, "
        else:
            inputs, flags = self.words(self.expr(a), 4), ""
        first = f"${count}" if a.op == "address" else operands(count, 4)
        inputs.append(self._descriptor(b, number["b_width"], number["b_rows"], number["b_panels"]))
        kinds = [dtypes.split(a.dtype)[0] if a.op != "address" else a.value.dtype, b.value.dtype]
        is_integer, size = kinds[0] == "int8", dtypes.size(kinds[0])
        types = ".".join(["s32" if is_integer else "f32", *(_TYPES[kind] for kind in kinds)])
        signs = "" if is_integer else ", 1, 1"
        transposes = f", {flags}{number['b_transposed']}" if size == 2 else ""
        text = (
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 // size}.{types} "
            f"{operands(0, count)}, {first}, ${count + len(inputs) - 1}, "
            f"{number['accumulate']}{signs}{transposes};"
        )
        return self.assembly(text, inputs, count, old, result_type="i32" if is_integer else "float")
