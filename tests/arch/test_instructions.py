"""Instruction layouts against AMD's matrix instruction calculator."""

import json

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
    for instruction in chip.matrix:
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


def test_every_fragment_covers_its_matrix():
    for instruction in {i for chip in ARCHITECTURES.values() for i in chip.matrix}:
        for matrix, (rows, columns) in ROLES.items():
            held = {tuple(element) for lane in table(instruction, matrix) for element in lane}
            assert len(held) == instruction.size(rows) * instruction.size(columns)
