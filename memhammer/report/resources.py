"""What a kernel takes of the chip, as its assembly states it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from memhammer.arch import Arch
from memhammer.errors import CompileWarning

_INSTRUCTION = re.compile(r"^[ \t{]+(?:@!?%?\w+ +)?([a-z][\w.]*)", re.MULTILINE)
_MATRIX = re.compile(r"v_mfma|v_wmma|v_dot2|mma\.sync|wgmma\.mma")
_HARMLESS_SPILLS = 32  # a few are mostly addresses, which are spilled outside the hot loop


class Resources(NamedTuple):
    registers: int
    scalar_registers: int
    spills: int
    scratch_bytes: int
    instructions: int
    matrix_instructions: dict[str, int]


def read_resources(assembly: str, arch: Arch) -> Resources:
    def number(pattern: str) -> int:
        return max(map(int, re.findall(pattern, assembly)))

    code = _INSTRUCTION.findall(assembly.partition(".amdhsa_kernel")[0])
    matrix = dict(Counter(filter(_MATRIX.match, code)))
    if arch.platform == "cuda":
        spills, stack = number(r"(\d+) bytes spill stores") // 4, number(r"(\d+) bytes stack frame")
        return Resources(number(r"Used (\d+) registers"), 0, spills, stack, len(code), matrix)
    vector, scalar, spills, scratch = (
        number(rf"\.{key}:\s+(\d+)")
        for key in ("vgpr_count", "sgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
    )
    # CDNA first spills into accumulator registers, which costs no memory.
    return Resources(vector, scalar, spills if scratch else 0, scratch, len(code), matrix)


def spill_warnings(assembly: str, arch: Arch) -> Iterator[CompileWarning]:
    roles = 2 if "setmaxnreg" in assembly else 1  # each has registers of its own
    if (spills := read_resources(assembly, arch).spills) > _HARMLESS_SPILLS * roles:
        cause = f"{spills} registers of each lane spill to scratch memory on {arch.name}"
        yield CompileWarning(cause, "use smaller register tiles, or shared ones", block="root")
