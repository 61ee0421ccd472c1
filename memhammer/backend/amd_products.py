"""Keep a product's instructions beside the loads of its operands.

If a result is first used after a branch, such as the one round a mask, LLVM sinks its instructions
past that. Their loads from LDS cannot follow, so all the operands would be in registers at once.
LLVM's scheduler also hoists those loads until the registers are full, and allocation then spills.
"""

from __future__ import annotations

from memhammer.arch import Arch
from memhammer.backend.arithmetic import Value, i32
from memhammer.backend.llvm import Generator
from memhammer.ir.stmt import Function

_AT_ONCE, _AT_ONCE_BY_LANES = 2, 32  # instructions whose loads are in flight together, if frugal


class AmdProducts(Generator):
    is_frugal = False  # keep loads from moving up past earlier products

    def __init__(self, function: Function, arch: Arch) -> None:
        super().__init__(function, arch)
        self._sums: dict[str, Value] = {}  # the last of each chain in this basic block
        self.chained_products = 0

    def chained(self, new: Value, old: Value) -> Value:
        """Note that an instruction has added to a product's sum."""
        self._sums.pop(old.name, None)
        self._sums[new.name] = new
        self.chained_products += 1
        group = _AT_ONCE_BY_LANES if self.arch.matrix[0].is_by_lanes else _AT_ONCE
        if self.is_frugal and not self.chained_products % group:
            self.call("void", "llvm.amdgcn.sched.barrier", i32(0))
        return new

    def do(self, text: str) -> None:
        if text.startswith(("br ", "ret ")):
            for value in self._sums.values():
                super().do(f'call void asm sideeffect "", "v"({value})')
            self._sums.clear()
        super().do(text)
