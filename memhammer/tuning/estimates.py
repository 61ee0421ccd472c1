"""How fast a kernel is likely to be, from its assembly alone."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

ENOUGH_WAVES = 2  # on each SIMD, for one to compute while another waits
_LABEL = re.compile(r"([.$\w]+):")
_BRANCH = re.compile(r"(?:@\S+\s+)?(?:s_c?branch\w*|bra(?:\.uni)?)\s+([.$\w]+).*")
_JUMPS = ("s_branch", "s_endpgm", "bra", "ret")  # after which the next instruction does not run
_INSTRUCTION = re.compile(r"[ \t{]+([@a-z].*)")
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
    cost: float  # for each unit of work: cycles where they are modelled, else instructions
    unit: str
    stall: str = ""  # what the modelled waves mostly wait for

    @property
    def rank(self) -> tuple[float, ...]:
        """Less is better."""
        waves = ENOUGH_WAVES if self.stall else min(self.occupancy, ENOUGH_WAVES)
        return self.spills, -waves, self.cost


def estimate(launch: Any, streams: bool) -> Estimate:
    """`streams` says that the problem's work is its bytes, and not its products."""
    report = launch.report
    if not (cycles := report.cycles):
        cost, unit = leanest_loop(launch.assembly)
        return Estimate(report.spills, report.occupancy, cost, f"instructions a {unit}")
    if cycles.loaded_bytes and (streams or not cycles.matrix_busy):
        cost, unit = 1024 / cycles.loaded_bytes, "cycles a KiB"
    else:
        cost, unit = 100 / cycles.matrix_busy, "cycles for 100 of products"
    return Estimate(report.spills, report.occupancy, cost, unit, cycles.main_stall)


def _multiply_adds(instruction: str) -> float:
    shape = _PRODUCT.match(instruction)
    sharers = _WAVES_IN_A_GROUP if instruction.startswith("wgmma") else 1
    return math.prod(map(int, shape.groups())) / sharers if shape else 0


def _loaded_bytes(instruction: str) -> float:
    load = _LOAD.search(instruction)
    return next(n for form, n in _LOADED_BYTES.items() if re.search(form, load[0])) if load else 0


def _parse(assembly: str) -> tuple[list[str], dict[int, int]]:
    """The instructions, and where each branch among them leads."""
    code: list[str] = []
    labels: dict[str, int] = {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif instruction := _INSTRUCTION.match(line):
            code.append(instruction[1])
    branches = {place: _BRANCH.fullmatch(text) for place, text in enumerate(code)}
    return code, {place: labels[branch[1]] for place, branch in branches.items() if branch}


def _shortest_pass(
    code: Sequence[str], targets: Mapping[int, int], works: Sequence[float], first: int, last: int
) -> tuple[float, int]:
    """The work and the length of the shortest way forwards that leaves no work out."""
    best = {first: (0.0, 0)}  # on arrival: work done, and instructions taken, negated
    for place in range(first, last):
        if place in best:
            after = best[place][0] + works[place], best[place][1] - 1
            onwards = [] if code[place].startswith(_JUMPS) else [place + 1]
            for successor in (*onwards, targets.get(place, place)):
                if successor > place:
                    best[successor] = max(best.get(successor, after), after)
    work, length = best.get(last, (0, 0))
    return work + works[last] * (last in best), 1 - length


def leanest_loop(assembly: str) -> tuple[float, str]:
    """Instructions for a unit of work in the loop that needs fewest, and that unit.

    Edge tiles take other loops and branches, with masks, so the leanest way is the steady one. The
    work is matrix products or, in a kernel without any, loads.
    """
    code, targets = _parse(assembly)
    loops = [(target, place) for place, target in targets.items() if target <= place]
    units = ((_multiply_adds, 1e6, "million multiply-adds"), (_loaded_bytes, 16, "16-byte load"))
    for work_of, size, unit in units:
        works = [work_of(instruction) for instruction in code]
        passes = [_shortest_pass(code, targets, works, *loop) for loop in loops]
        if costs := [
            size * length / work for work, length in (*passes, (sum(works), len(code))) if work
        ]:
            return min(costs), unit
    return len(code), "wave"
