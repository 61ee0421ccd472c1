"""Instruction layouts against AMD's matrix instruction calculator."""

import json
import re
import runpy

import pytest

from memhammer.arch import ARCHITECTURES, lookup
from tests.support import outside_file

ROLES = {"A": "mk", "B": "kn", "D": "mn"}


def table(instruction, matrix):
    fragment = getattr(instruction, matrix.lower())
    return [
        [
            [fragment.coordinate(r, lane, slot) for r in ROLES[matrix]]
            for slot in range(fragment.count)
        ]
        for lane in range(1 << len(fragment.lanes))
    ]


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_layouts_match_the_calculator(arch):
    chip = lookup(arch)
    layouts = outside_file("matrix_layouts.json", "tables from AMD's matrix instruction calculator")
    known = json.loads(layouts.read_text())["archs"][chip.family]
    for instruction in (x for x in chip.matrix if "16" in x.dtype):
        shape = [instruction.size(role) for role in "mnk"]
        entries = [
            entry
            for name, entry in known.items()
            if [entry[role] for role in "mnk"] == shape
            and entry["wave"] == chip.wave
            and ("bf16" in name) == (instruction.dtype == "bfloat16")
        ]
        assert entries, instruction.name
        for matrix in ROLES:
            assert table(instruction, matrix) == entries[0][matrix], (instruction.name, matrix)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_layouts_of_bytes_match_the_calculator(arch):
    pytest.importorskip("tabulate")
    chip, what = lookup(arch), "AMD's matrix instruction calculator"
    tool = runpy.run_path(str(outside_file("matrix_calculator.py", what)))
    generation = {"rdna3": "Gfx11", "rdna4": "Gfx12"}.get(chip.family, "Gfx9")
    for instruction in (x for x in chip.matrix if "8" in x.dtype):
        name = instruction.symbol.replace("llvm.amdgcn", "v").replace(".", "_")
        known = tool["InstCalc" + generation](
            name, tool["dict_insts"][chip.family][name], chip.wave
        )
        for matrix, roles in ROLES.items():
            for lane, elements in enumerate(table(instruction, matrix)):
                for slot, element in enumerate(elements):
                    at = dict.fromkeys("mnk", 0) | dict(zip(roles, element, strict=True))
                    _, place, lanes = known._get_reg_lanes(matrix.lower(), *at.values(), *[0] * 5)
                    register, bit = re.fullmatch(r"v(\d+)(?:\.\[\d+:(\d+)])?", place).groups()
                    assert lane in lanes, (name, matrix)
                    assert slot == (4 * int(register) + int(bit) // 8 if bit else int(register))


def test_every_fragment_covers_its_matrix():
    for instruction in {i for chip in ARCHITECTURES.values() for i in chip.matrix}:
        for matrix, (rows, columns) in ROLES.items():
            held = {tuple(element) for lane in table(instruction, matrix) for element in lane}
            assert len(held) == instruction.size(rows) * instruction.size(columns)
