"""Find the instructions of one steady trip through an AMD kernel's main loop."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

_LINE = re.compile(r"^(?:(?P<label>[.$\w]+):|[ \t]+(?P<text>[a-z][^;\n]*))", re.MULTILINE)
_KINDS = {  # the first that matches
    "matrix": "v_mfma|v_wmma",
    "transcendental": "v_(exp|log|rcp|rsq|sqrt|sin|cos)_",
    "vector": "v_",
    "lds": "ds_",
    "memory": "(buffer|global|flat|scratch)_(load|store|atomic)",
    "scalar load": "s_(buffer_)?load",
    "hint": "s_(delay_alu|clause|wait_alu|waitcnt_depctr|barrier_signal)",
    "wait": "s_wait",
    "barrier": "s_barrier",
    "nop": "s_nop",
    "scalar": "",
}
_COUNTERS = {"vm": "memory", "load": "memory", "lgkm": "lds", "ds": "lds", "km": "scalar load"}
_REGISTERS = re.compile(r"\bv(?:(\d+)|\[(\d+):(\d+)\])")


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: str
    kind: str
    jumps: bool = False  # on this trip

    @staticmethod
    def of(text: str) -> Instruction:
        name, _, operands = text.strip().partition(" ")
        return Instruction(name, operands, next(k for k in _KINDS if re.match(_KINDS[k], name)))

    @property
    def multiply_adds(self) -> int:
        """As many of 16-bit factors as would take the same time."""
        shape = re.search(r"(\d+)x(\d+)x(\d+)", self.name)
        count = math.prod(map(int, shape.groups())) if shape else 0
        return count // 2 if re.search("[fb][fp]8|iu?8", self.name) else count

    @property
    def lane_bytes(self) -> int:
        bits = re.search(r"_[biu](\d+)", self.name)
        words = re.search(r"dword(?:x(\d))?", self.name)
        size = int(bits[1]) // 8 if bits else 4 * int(words[1] or 1) if words else 2
        return size * 2 if re.search("read2|write2|2addr", self.name) else size

    @property
    def loaded_bytes(self) -> int:
        """By each lane, from global memory."""
        return self.lane_bytes * bool(re.match("(buffer|global|flat)_load", self.name))

    @property
    def registers(self) -> tuple[list[int], list[int]]:
        """The vector registers that it writes, and those that it reads."""
        found = _REGISTERS.findall(self.operands)
        spans = [range(int(one or low), int(one or high) + 1) for one, low, high in found]
        written = spans.pop(0) if _REGISTERS.match(self.operands) else ()
        return list(written), [register for span in spans for register in span]

    @property
    def awaits(self) -> dict[str, int]:
        """How many accesses of each kind a wait leaves in flight."""
        counts = {name: int(n) for name, n in re.findall(r"(\w+)cnt\((\d+)\)", self.operands)}
        if self.kind == "wait" and self.name.startswith("s_wait_"):  # a byte for each counter
            names = reversed(re.findall(r"([a-z]+)cnt", self.name))
            counts = {name: int(self.operands, 0) >> 8 * i & 63 for i, name in enumerate(names)}
        return {_COUNTERS[name]: n for name, n in counts.items() if name in _COUNTERS}


class _Blocks:
    """Runs of instructions that are only entered at their start and left at their end."""

    def __init__(self, assembly: str) -> None:
        self.blocks: list[list[Instruction]] = [[]]
        self.labels: dict[str, int] = {}
        for line in _LINE.finditer(assembly.partition(".amdhsa_kernel")[0]):
            if line["text"]:
                self.blocks[-1].append(Instruction.of(line["text"]))
            if line["label"] or "branch" in self.blocks[-1][-1].name:
                self.blocks.append([])
            if line["label"]:
                self.labels[line["label"]] = len(self.blocks) - 1
        self.worth = [
            (
                sum(i.multiply_adds for i in block),
                sum(i.loaded_bytes for i in block),
                sum(i.kind == "barrier" for i in block),
                -len(block),
            )
            for block in self.blocks
        ]

    def successors(self, number: int) -> list[int]:
        last = self.blocks[number][-1] if self.blocks[number] else Instruction.of("s_nop 0")
        goes_on = last.name not in ("s_branch", "s_endpgm", "s_setpc_b64", "s_cbranch_execnz")
        jumps = "branch" in last.name and last.name != "s_cbranch_execz"  # all lanes are active
        targets = [self.labels[last.operands]] if jumps and last.operands in self.labels else []
        return [*[number + 1][: goes_on and number + 1 < len(self.blocks)], *targets]

    def trip_from(self, head: int) -> list[int]:
        """The shortest way round that leaves out no product, load or barrier, if there is one."""
        best: dict[int, tuple[tuple[int, ...], int] | None] = {}  # from each block back to the head
        stack = [(head, False)]
        while stack:
            number, visited = stack.pop()
            if visited:
                nothing: tuple[int, ...] = (0,) * 4
                ways = [(nothing, head)] * (head in self.successors(number))
                ways += [(way[0], n) for n in self.successors(number) if (way := best.get(n))]
                if ways:
                    rest, following = max(ways)
                    total = tuple(a + b for a, b in zip(self.worth[number], rest, strict=True))
                    best[number] = total, following
            elif number not in best:
                best[number] = None
                stack += [(number, True), *((n, False) for n in self.successors(number))]
        trip = [head]
        while (way := best[trip[-1]]) and way[1] != head:
            trip.append(way[1])
        return trip if way else []

    def instructions(self, trip: list[int]) -> list[Instruction]:
        found: list[Instruction] = []
        for number, following in zip(trip, trip[1:] + trip[:1], strict=True):
            found += self.blocks[number]
            if following != number + 1:
                found[-1] = replace(found[-1], jumps=True)
        return found


def hot_loop(assembly: str) -> list[Instruction]:
    """Of the loops that multiply, or else of those that load, the one with the least overhead.

    Edge tiles take other loops and branches, with masks, so the leanest way is the steady one.
    """
    code = _Blocks(assembly)
    numbers = range(len(code.blocks))
    heads = {after for number in numbers for after in code.successors(number) if after <= number}
    trips = [trip for head in sorted(heads) if (trip := code.trip_from(head))]

    def rank(trip: list[int]) -> tuple[bool, bool, float]:
        products, loads, _, length = map(sum, zip(*(code.worth[n] for n in trip), strict=True))
        return bool(loads), bool(products), (products or loads) / -length

    trip = max(trips, key=rank, default=[])
    return code.instructions(trip) if trip and any(rank(trip)) else []
