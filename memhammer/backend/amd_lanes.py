"""Moving words between the lanes of an AMD wave."""

from __future__ import annotations

from memhammer.backend.arithmetic import Value, i32
from memhammer.backend.llvm import Generator

_NO, _YES = Value("i1", "false"), Value("i1", "true")
_QUAD_PERMUTES = {1: 0xB1, 2: 0x4E}  # DPP controls that swap lanes 1 and 2 apart
_REVERSE_FOURS, _REVERSE_EIGHTS, _ROW_ROTATE, _ROW_XMASK = 0x1B, 0x141, 0x120, 0x160


class AmdLanes(Generator):
    def permute(self, word: Value, lane: Value) -> Value:
        return self.call("i32", "llvm.amdgcn.ds.bpermute", self.make("i32", f"shl {lane}, 2"), word)

    def swap(self, word: Value, mask: int) -> Value:
        """The cheapest way to read lane ^ mask: within an arithmetic instruction, if possible."""
        control = _QUAD_PERMUTES.get(mask)
        if mask in (4, 8) and "row_xmask" in self.arch.features:
            control = _ROW_XMASK + mask
        elif mask == 8:
            control = _ROW_ROTATE + 8
        elif mask == 4:  # lane ^ 3 ^ 7
            word, control = self._dpp(word, _REVERSE_FOURS), _REVERSE_EIGHTS
        if control:
            return self._dpp(word, control)
        if mask == 16 and "permlanex16" in self.arch.features:
            same = i32(0x76543210), i32(0xFEDCBA98 - (1 << 32))
            return self.call(
                "i32", "llvm.amdgcn.permlanex16", Value("i32", "poison"), word, *same, _NO, _NO
            )
        if mask in (16, 32) and "permlane_swap" in self.arch.features:
            symbol = f"llvm.amdgcn.permlane{mask}.swap"
            both = self.call("{ i32, i32 }", symbol, word, word, _NO, _NO)
            lower, upper = (self.make("i32", f"extractvalue {both}, {i}") for i in range(2))
            is_lower = self.make("i1", f"icmp eq {self.integer('and', self._lane(), mask)}, 0")
            return self.choose(is_lower, upper, lower)
        if mask < 32:
            return self.call("i32", "llvm.amdgcn.ds.swizzle", word, i32(mask << 10 | 31))
        return self.permute(word, self.integer("xor", self._lane(), mask))

    def _lane(self) -> Value:
        low = self.call("i32", "llvm.amdgcn.mbcnt.lo", i32(-1), i32(0))
        return self.call("i32", "llvm.amdgcn.mbcnt.hi", i32(-1), low)

    def broadcast_in_quads(self, word: Value, lane: int) -> Value:
        return self._dpp(word, 0x55 * lane)  # two bits name the source of each lane of a quad

    def _dpp(self, word: Value, control: int) -> Value:
        everywhere = i32(15), i32(15), _YES
        return self.call("i32", "llvm.amdgcn.update.dpp", i32(0), word, i32(control), *everywhere)
