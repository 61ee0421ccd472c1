"""How fast a kernel is likely to be, from its assembly alone."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_ENOUGH_WAVES = 2  # on each SIMD, for one to compute while another waits
_LABEL = re.compile(r"([.$\w]+):")
_BRANCH = re.compile(r"(?:s_c?branch\w*|bra(?:\.uni)?)\s+([.$\w]+)")
_INSTRUCTION = re.compile(r"[ \t{]+(?:@!?%?\w+ +)?([a-z].*)")
_PRODUCT = re.compile(r"(?:v_mfma|v_wmma|mma|wgmma)\S*?[_m](\d+)[xn](\d+)[xk](\d+)")
_WAVES_IN_A_GROUP = 4  # each of which issues the same wgmma
_LOAD = re.compile(r"(?:global_load|buffer_load|ld\.global|cp\.async\.c)\S*")
_LOADED_BYTES = {
    r"x4|b128|\.v4\.\w32|\.v2\.\w64|cp\.async": 16,
    r"x3|b96": 12,
    r"x2|\w64|\.v2\.\w32|\.v4\.\w16": 8,
    r"dword|\w32|\.v2\.\w16": 4,
    r"byte|\w8": 1,
    r"": 2,
}


@dataclass(frozen=True)
class Estimate:
    spills: int
    occupancy: float
    instructions: float  # for each unit of work
    unit: str

    @property
    def rank(self) -> tuple[float, ...]:
        """Less is better."""
        return self.spills, -min(self.occupancy, _ENOUGH_WAVES), self.instructions


def _multiply_adds(instruction: str) -> float:
    shape = _PRODUCT.match(instruction)
    sharers = _WAVES_IN_A_GROUP if instruction.startswith("wgmma") else 1
    return math.prod(map(int, shape.groups())) / sharers if shape else 0


def _loaded_bytes(instruction: str) -> float:
    load = _LOAD.match(instruction)
    return next(n for form, n in _LOADED_BYTES.items() if re.search(form, load[0])) if load else 0


def _loops_then_all(assembly: str) -> Iterator[Sequence[str]]:
    code: list[str] = []
    labels: dict[str, int] = {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif instruction := _INSTRUCTION.match(line):
            code.append(instruction[1])
            if (branch := _BRANCH.match(code[-1])) and branch[1] in labels:
                yield code[labels[branch[1]] :]
    yield code


def leanest_loop(assembly: str) -> tuple[float, str]:
    """Instructions for a unit of work in the loop that needs fewest, and that unit.

    Edge tiles run in other loops, with masks, so the leanest is the steady one. The work is matrix
    products or, in a kernel without any, loads.
    """
    loops = list(_loops_then_all(assembly))
    units = ((_multiply_adds, 1e6, "million multiply-adds"), (_loaded_bytes, 16, "16-byte load"))
    for work_of, size, unit in units:
        costs = [size * len(loop) / work for loop in loops if (work := sum(map(work_of, loop)))]
        if costs:
            return min(costs), unit
    return len(loops[-1]), "wave"
