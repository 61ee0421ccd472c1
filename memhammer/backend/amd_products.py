"""Keep a product's instructions beside the loads of its operands.

If a result is first used after a branch, such as the one round a mask, LLVM sinks its instructions
past that. Their loads from LDS cannot follow, so all the operands would be in registers at once.
LLVM's scheduler also hoists those loads until the registers are full, and allocation then spills.
And it works out every lane's addresses before a loop, where each takes a register throughout.
"""

from __future__ import annotations

from memhammer.arch import Arch
from memhammer.backend.arithmetic import Value, i32
from memhammer.backend.llvm import Generator
from memhammer.ir.stmt import Body, For, Function, While

_AT_ONCE, _AT_ONCE_BY_LANES = 2, 32  # instructions whose loads are in flight together, if frugal


class AmdProducts(Generator):
    is_frugal = False  # keep loads behind earlier products, and lanes' addresses inside loops

    def __init__(self, function: Function, arch: Arch) -> None:
        super().__init__(function, arch)
        self._sums: dict[str, Value] = {}  # the last of each chain in this basic block
        self.chained_products = 0
        self._loop_body: Body | None = None

    def chained(self, new: Value, old: Value) -> Value:
        """Note that an instruction has added to a product's sum."""
        self._sums.pop(old.name, None)
        self._sums[new.name] = new
        self.chained_products += 1
        group = _AT_ONCE_BY_LANES if self.arch.matrix[0].is_by_lanes else _AT_ONCE
        if self.is_frugal and not self.chained_products % group:
            self.call("void", "llvm.amdgcn.sched.barrier", i32(0))
        return new

    def _loop(self, loop: For | While) -> None:
        self._loop_body = loop.body
        super()._loop(loop)

    def block(self, body: Body) -> None:
        if not (self.is_frugal and body is self._loop_body):
            return super().block(body)
        # LLVM cannot tell that the lane is the same in each iteration, and so hoists nothing.
        lane = self.frame.indices["threadIdx.x"]
        old = self.values[lane]
        new = self.make(old.type, f'call {old.type} asm sideeffect "", "=v,0"({old})')
        new = self.make(old.type, f"and {new}, {(1 << lane.hi.bit_length()) - 1}")
        self.values = self.values.new_child({lane: new})
        super().block(body)
        self.values = self.values.parents

    def do(self, text: str) -> None:
        if text.startswith(("br ", "ret ")):
            for value in self._sums.values():
                super().do(f'call void asm sideeffect "", "v"({value})')
            self._sums.clear()
        super().do(text)
