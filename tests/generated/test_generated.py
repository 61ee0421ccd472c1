"""Random tile programs against their serial reading.

For a longer run, set MEMHAMMER_PROGRAMS (on the simulator) and MEMHAMMER_EMULATED_PROGRAMS.
"""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st

import memhammer as mh
from memhammer.arch import AMD_FAMILIES
from memhammer.compiler import start_build
from memhammer.runtime.program import Program
from tests.generated.programs import generate
from tests.support import emulator, in_order

ARCHITECTURES = (*AMD_FAMILIES, "sm_80", "sm_90a")
BATCH = 10


def batches(variable, default):
    return pytest.mark.parametrize("batch", range(int(os.environ.get(variable, default)) // BATCH))


def for_each_program(batch, check):
    """A seed is the whole choice, so there is nothing to shrink."""

    @seed(batch)
    @settings(max_examples=BATCH, phases=[Phase.generate], derandomize=False)
    @given(st.integers(0, 1 << 32))
    def run(choice):
        program = generate(batch << 33 | choice)
        note(f"generate({batch << 33 | choice}):\n{program.text}")
        check(program)

    run()


def assert_serial_reading(program, results):
    for name, got, want in zip(program.arguments, results, program.in_order(), strict=True):
        np.testing.assert_array_equal(got, want, err_msg=name)


def launched(program, arch, launcher=None):
    args = program.args()
    with mh.simulate(arch, launcher):
        Program(start_build(program.func(), arch))(*args)
    return args


@batches("MEMHAMMER_PROGRAMS", 80)
def test_on_the_simulator(batch):
    arch = ARCHITECTURES[batch % len(ARCHITECTURES)]
    for_each_program(batch, lambda p: assert_serial_reading(p, launched(p, arch)))


@batches("MEMHAMMER_EMULATED_PROGRAMS", 10)
def test_as_machine_code(batch):
    arch, launcher = AMD_FAMILIES[-1 - batch % len(AMD_FAMILIES)], emulator()
    for_each_program(1000 + batch, lambda p: assert_serial_reading(p, launched(p, arch, launcher)))


def test_the_serial_reading_is_what_tvm_computes():
    def check(program):
        args = program.args()
        plain = "bfloat16" not in program.text and "strides" not in program.text
        if plain:
            assert_serial_reading(program, in_order(program.func(), *args))

    for_each_program(2000, check)
