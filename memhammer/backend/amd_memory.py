"""AMD's loads from a scalar base and 32-bit offsets, to registers or straight to LDS."""

from __future__ import annotations

from memhammer.backend.arithmetic import Value, i32, llvm_type
from memhammer.backend.llvm import GLOBAL, Generator
from memhammer.ir import dtypes

_BUFFER_BYTES, _RAW_BUFFER = (1 << 31) - 1, 0x20000  # a descriptor's size and format word


class AmdMemory(Generator):
    def offset_load(self, dtype: str, base: Value, step: Value, own: Value, guard: Value) -> Value:
        count = dtypes.size(dtype) // 4
        kind = llvm_type(dtypes.vector("int32", count))
        if "buffer_loads" in self.arch.features:
            place = self._descriptor(base), self._guarded(own, guard), step
            words = self.call(kind, "llvm.amdgcn.raw.ptr.buffer.load", *place, i32(0))
        else:
            # Hidden, or LLVM would add the lane's offset first, and the rest in every lane.
            start = self.scalar(self._advanced(base, step))
            start = self.make(
                GLOBAL, f'call {GLOBAL} asm "", "=s,0"({start}) nounwind memory(none)'
            )
            text = f"load {kind}, {self._advanced(start, own)}, align {4 * count}"
            words = self.make(kind, text + ", !invariant.load !0")
        return self.bitcast(words, llvm_type(dtype))

    def copy_to_lds(
        self, target: Value, base: Value, step: Value, own: Value, guard: Value
    ) -> Value:
        source = self._descriptor(base), target, i32(16)
        offsets = self._guarded(own, guard), step, i32(0), i32(0)
        done = self.call("void", "llvm.amdgcn.raw.ptr.buffer.load.lds", *source, *offsets)
        self.lines[-1] += ", !alias.scope !6"
        return done

    def scalar(self, value: Value) -> Value:
        return self.call(value.type, "llvm.amdgcn.readfirstlane", value)

    def _advanced(self, pointer: Value, offset: Value) -> Value:
        wide = self.make("i64", f"zext {offset} to i64")
        return self.make(GLOBAL, f"getelementptr i8, {pointer}, {wide}")

    def _descriptor(self, base: Value) -> Value:
        shape = Value("i16", "0"), Value("i64", str(_BUFFER_BYTES)), i32(_RAW_BUFFER)
        symbol = "llvm.amdgcn.make.buffer.rsrc"
        return self.call("ptr addrspace(8)", symbol, self.scalar(base), *shape)

    def _guarded(self, offset: Value, guard: Value) -> Value:
        """A buffer load gives zeros past the end of its descriptor."""
        return self.choose(guard, offset, i32(-(1 << 31)))
