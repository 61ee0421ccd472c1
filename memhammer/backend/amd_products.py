"""Keep a product's instructions beside the loads of its operands.

If a result is first used after a branch, such as the one round a mask, LLVM sinks its instructions
past that. Their loads from LDS cannot follow, so all the operands would be in registers at once.
"""

from __future__ import annotations

from memhammer.arch import Arch
from memhammer.backend.arithmetic import Value
from memhammer.backend.llvm import Generator
from memhammer.ir.stmt import Body, Function


class AmdProducts(Generator):
    def __init__(self, function: Function, arch: Arch) -> None:
        super().__init__(function, arch)
        self._sums: dict[str, Value] = {}  # the last of each chain in this basic block

    def chained(self, new: Value, old: Value) -> Value:
        """Note that an instruction has added to a product's sum."""
        self._sums.pop(old.name, None)
        self._sums[new.name] = new
        return new

    def start(self, label: str) -> None:
        self._sums.clear()
        super().start(label)

    def _branch(self, condition: Value, then: Body, otherwise: Body) -> None:
        for value in self._sums.values():
            self.do(f'call void asm sideeffect "", "v"({value})')
        super()._branch(condition, then, otherwise)
