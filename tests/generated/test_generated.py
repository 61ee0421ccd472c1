"""A slice of the generated programs against their serial reading. campaign.py runs any range."""

import contextlib
import re

import numpy as np
import pytest

from memhammer.arch import AMD_FAMILIES
from tests.generated.programs import KINDS, generate, kind_of
from tests.generated.trial import ARCHITECTURES, Worker
from tests.support import emulator, in_order

SEEDS = range(480)
BATCH = 80


def failures(seeds, archs, launcher=None):
    with contextlib.closing(Worker(launcher=launcher)) as worker:
        for seed in seeds:
            program, arch = generate(seed), archs[seed % len(archs)]
            outcome = worker.judge(program, arch)
            if outcome.verdict not in ("right", "warned"):
                yield f"campaign --shrink --seeds {seed} --arch {arch}: {outcome}"


def test_the_slice_holds_every_kind():
    assert set(map(kind_of, SEEDS)) == set(KINDS)


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_on_the_simulator(first):
    assert list(failures(SEEDS[first : first + BATCH], ARCHITECTURES)) == []


def test_as_machine_code():
    assert list(failures([275, *range(1000, 1004)], AMD_FAMILIES, emulator())) == []


def test_the_serial_reading_is_what_tvm_computes():
    """On programs that TVM's own build takes: it mishandles NaN, steps and bfloat16."""
    programs = (generate(seed) for seed in range(2000, 2040))
    plain = [
        program
        for program in programs
        if program.kind in ("tiles", "integers", "neighbours", "colliding")
        and not program.pitches
        and "bfloat16" not in program.text
        and not re.search(r"range\(.*,", program.text)
        and all(np.isfinite(value).all() for value in program.arguments.values())
    ]
    assert len(plain) >= 8
    for program in plain:
        results = in_order(program.func(), *program.arguments.values())
        for name, got in zip(program.arguments, results, strict=True):
            np.testing.assert_array_equal(got, program.expected.get(name, got), program.text)
