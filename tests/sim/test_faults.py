"""Each fault is planted, in a program or in its lowered text, and must be caught."""

import re

import numpy as np
import pytest

import memhammer as mh
from tests.compiler.test_copies import PRODUCT, SQUARES, through_shared
from tests.compiler.tiles import data, ints, program
from tests.support import ARCHS, parse, simulated

each_arch = pytest.mark.parametrize("arch", ARCHS)
FLIP = through_shared(store="B[i, j] = S[63 - i, j]")
BARRIER = r'T\.tvm_storage_sync\("shared".*'


def edited(func, arch, pattern, replacement):
    text, count = re.subn(pattern, replacement, mh.lower(func, arch)["main"].script())
    assert count
    return parse(text)


def assert_caught(func, arch, arguments, what, buffer=None):
    with pytest.raises(mh.SimulationError, match=what) as caught:
        simulated(func, arch, *arguments.values())
    assert re.search(r"thread \(\d+, \d+, \d+\) \(wave \d+, lane \d+\)", str(caught.value))
    assert not buffer or re.search(rf"buffer '{buffer}', index -?\d+", str(caught.value))


IN_PROGRAMS = {
    "read past the end": ("copy c: j in 64\n  B[0, j] = A[t[0], j]", "out-of-bounds read", "A"),
    "write before the start": (
        "copy c: j in 64\n  B[t[1], j] = A[0, j]",
        "out-of-bounds write",
        "B",
    ),
    "past a tile": (through_shared(store="B[i, j] = S[i + t[0], j]"), "out-of-bounds read", "S"),
    "part of a tile unwritten": (through_shared("if i < 60: S[i, j] = A[i, j]"), "unwritten", "S"),
    "a tile never written": ("S = shared(64)\ncopy c: j in 64\n  B[0, j] = S[j]", "unwritten", "S"),
    "a table that repeats": ("copy c: i, j in 2, 64\n  B[t[i + 2], j] = A[i, j]", "race", "B"),
    "workgroups that overlap": ("copy c: j in 16\n  B[0, bx * 8 + j] = A[bx, j]", "race", "B"),
}


@each_arch
@pytest.mark.parametrize("name", IN_PROGRAMS)
def test_fault_in_a_program(name, arch):
    (body, what, buffer), arguments = IN_PROGRAMS[name], SQUARES | {"t": ints(64, -1, 5, 5)}
    assert_caught(program(body, arguments, groups=2), arch, arguments, what, buffer)


@each_arch
@pytest.mark.parametrize(
    ("pattern", "replacement", "what", "buffer"),
    [
        (BARRIER, "T.evaluate(0)", "race: read of what another wave wrote", "S"),
        (f"( +)({BARRIER})", r"\1if ty == 0:\n\1    \2", "barrier that not all waves reach", None),
        (r"= A\[T\.Ramp\(", "= A[T.Ramp(1 + ", "misaligned 16-byte read", "A"),
    ],
)
def test_fault_in_lowered_text(arch, pattern, replacement, what, buffer):
    func = edited(program(FLIP, SQUARES), arch, pattern, replacement)
    assert_caught(func, arch, SQUARES, what, buffer)


@pytest.mark.parametrize(
    ("arch", "wait", "what"),
    [
        ("sm_80", "copy_wait", "before its asynchronous copy was waited for"),
        ("sm_90a", "wgmma_wait", "running product's result|what other waves read"),
    ],
)
def test_missing_wait(arch, wait, what):
    arguments = {"A": data(64, 96), "B": data(96, 32), "bias": data(32, dtype="float32")}
    arguments |= {"C": data(64, 32), "D": data(64, 32, dtype="float32")}
    func = program(PRODUCT.format("float16", 2), arguments, waves=4)
    func = edited(func, arch, rf'T\.call_extern\(.*"mh_{wait}".*', "T.evaluate(0)")
    assert_caught(func, arch, arguments, what)


@pytest.mark.parametrize(("stride", "passes"), [(0, 1), (1, 1), (2, 2), (32, 32), (33, 1)])
def test_bank_conflicts_are_counted(stride, passes):
    """Threads that read words `stride` apart, from a tile that is not swizzled."""
    arguments = {"A": data(2048, dtype="float32"), "B": np.zeros(32, "float32")}
    body = """
        S = shared(2048, dtype="float32")
        copy load: i in 2048
          S[i] = A[i]
        for tx in T.thread_binding(32, thread="threadIdx.x"):
          B[tx] = S[31 - tx]
        """
    func = program(body, arguments)
    func = edited(func, "gfx1201", r"= S\[.*\]", f"= S[tx * {stride}]")
    (_, b), launch = simulated(func, "gfx1201", *arguments.values())
    assert launch.lds_conflicts == passes - 1
    np.testing.assert_array_equal(b, arguments["A"][np.arange(32) * stride])
