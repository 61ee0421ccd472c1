"""Programs that name no wave, tile or copy are right, move whole vectors, and stay small."""

import warnings

import numpy as np
import pytest

import memhammer as mh
from memhammer.arch import AMD_FAMILIES, OLDER_FAMILIES, lookup
from tests.compiler.natural import PROGRAMS, RESULT, ROWS, Natural
from tests.compiler.tiles import Lowered, check, data, ints, program
from tests.support import ARCHS, emulator, in_order, simulated

pytestmark = pytest.mark.filterwarnings("error::memhammer.CompileWarning")


def assert_right(func, arch, arrays, launcher=None):
    got, launch = simulated(func, arch, *arrays, launcher=launcher)
    for actual, wanted in zip(got, in_order(func, *arrays), strict=True):
        if actual.dtype.kind == "f" and (wanted % 1).any():
            np.testing.assert_allclose(actual, wanted, rtol=2e-3 if actual.itemsize == 2 else 1e-4)
        else:
            np.testing.assert_array_equal(actual, wanted)
    return launch


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_row_in_registers(name):
    natural, arch = PROGRAMS[name], ARCHS[len(name) % 3]
    func = natural.func(3, 2048)
    launch = assert_right(func, arch, natural.values(3, 2048))
    assert launch.block[0] >= 128
    assert {"float32x4", "float16x8", "int32x4"} & Lowered(func, "sm_90a").load_types("X")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_length_known_only_at_run_time(name):
    natural, arch = PROGRAMS[name], ARCHS[(len(name) + 1) % 3]
    func = natural.func(2)
    compiled = mh.jit(lambda _: func)(arch)
    for columns in (3, 16400 + len(name) % 8):
        arrays, reference = natural.values(2, columns), natural.func(2, columns)
        got, _ = simulated(compiled, arch, *arrays)
        for actual, wanted in zip(got, in_order(reference, *arrays), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=2e-3 if actual.itemsize == 2 else 2e-4)


@pytest.mark.parametrize("columns", [None, 50257])
def test_rows_of_any_alignment_move_whole_vectors(columns):
    lowered = Lowered(PROGRAMS["gate"].func(1000, columns), "gfx942")
    assert "float16x8" in lowered.load_types("X") & lowered.load_types("Up")
    assert "float16x8" in lowered.store_types("Y")


def test_a_row_that_fits_is_read_once():
    lowered = Lowered(PROGRAMS["residual norm"].func(1000, 4096), "gfx942")
    assert lowered.frame.threads * 8 * len(lowered.loads("Res")) == 4096


@pytest.mark.parametrize("name", ["softmax", "first maximum", "running sum"])
def test_code_does_not_grow_with_the_length(name):
    short, long = (Lowered(PROGRAMS[name].func(1 << 16, n), "gfx942") for n in (1 << 15, 1 << 20))
    assert len(long.statements) == len(short.statements)


def test_named_waves_spread_their_rows_too():
    body = """
        waves:
         with T.sblock():
          total = local(1, dtype="float32")
          total[0] = T.float32(0)
          for j in range(5000):
           total[0] += X[ty, j]
          Y[ty] = total[0]
    """
    arguments = {"X": data(2, 5000, dtype="float32"), "Y": np.zeros(2, "float32")}
    func = program(body, arguments)
    check(func, arguments, "gfx1151")
    lowered = Lowered(func, "gfx1151")
    assert lowered.load_types("X") == {"float32x4"} and len(lowered.loads("X")) <= 16


@pytest.mark.parametrize("arch", ARCHS)
def test_products_get_waves_too(arch):
    body = """
        As = shared(64, 32)
        Bs = shared(32, 32)
        Z = accumulator(64, 32, dtype="float32")
        top = local(64, dtype="float32")
        for i, j in T.grid(64, 32):
         Z[i, j] = T.float32(0)
        for step in T.serial(3, annotations={"num_stages": 2}):
         copy left: i, k in 64, 32
           As[i, k] = A[i, step * 32 + k]
         copy right: j, k in 32, 32
           Bs[j, k] = B[j, step * 32 + k]
         for i, j, k in T.grid(64, 32, 32):
          Z[i, j] += T.float32(As[i, k]) * T.float32(Bs[j, k])
        for i in range(64):
         top[i] = T.float32(i)
        for i, j in T.grid(64, 32):
         top[i] = T.max(top[i], Z[i, j])
        for i, j in T.grid(64, 32):
         C[i, j] = Z[i, j] - top[i]
        C[0, 0] += T.float32(1)
    """
    arguments = {"A": data(64, 96), "B": data(32, 96), "C": np.zeros((64, 32), "float32")}
    (launch,) = check(program(body, arguments), arguments, arch)
    assert launch.block[1] >= 4


def test_a_reduction_that_no_tile_spreads_is_not_repeated():
    body = "for i, j in T.grid(64, 64):\n Y[0] += X[0, i] * X[1, j]"
    arguments = {"X": data(2, 64, dtype="float32"), "Y": np.zeros(1, "float32")}
    check(func := program(body, arguments), arguments, "gfx1151")
    assert [copy.repeats for copy in mh.compile(func, "gfx1151").report.copies] == [1]


def test_spills_are_said_aloud():
    body = """
        waves:
         with T.sblock():
          R = local(300, 32, dtype="float32")
          for i, j in T.grid(300, 32):
           R[i, j] = X[i, j]
          for step in range(n):
           for i, j in T.grid(300, 32):
            R[i, j] = R[i, j] * X[step, j]
          for i, j in T.grid(300, 32):
           Y[i, j] = R[i, j]
    """
    arguments = {name: np.zeros((300, 32), "float32") for name in "XY"} | {"n": 1}
    with pytest.warns(mh.CompileWarning, match="spill to scratch memory"):
        mh.compile(program(body, arguments, waves=1), "gfx1151")


def test_only_updates_that_may_meet_are_atomic():
    private = Natural("for j in range(N):\n Y[r, j] += X[r, j]", ROWS)
    assert not Lowered(private.func(4, 256), "gfx942").calls("atomic")
    assert Lowered(PROGRAMS["scatter of rows"].func(4, 256), "gfx942").calls("atomic")


def test_waves_that_meet_update_atomically():
    arguments = {
        "X": data(4, 64, dtype="int32"),
        "Rows": ints(1, 0, 1, 1),
        "Y": np.ones((2, 64), "int32"),
    }
    func = program(
        "waves:\n for j in range(64):\n  Y[Rows[ty], j] = Y[Rows[ty], j] ^ X[ty, j]",
        arguments,
        waves=4,
    )
    check(func, arguments, "gfx942")
    assert not Lowered(func, "gfx942").calls("barrier", "global_barrier")


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx942", "global_atomic_add_f32"),
        ("gfx1151", "global_atomic_add_f32"),
        ("sm_90a", ".v4.f32"),
    ],
)
def test_atomics_use_the_chips_instruction(arch, instruction):
    assembly = mh.compile(PROGRAMS["scatter of rows"].func(4, 1024), arch).assembly
    assert instruction in assembly and "cmpswap" not in assembly


def test_workgroups_may_not_set_what_they_all_update():
    body = "if r == 0:\n Y[0] = T.float32(0)\nfor j in range(N):\n Y[0] += X[r, j]"
    with pytest.raises(mh.CompileError, match="in no order"):
        mh.lower(Natural(body, RESULT).func(4, 256), "gfx942")


SERIAL = {
    "a value passes": "h = T.float32(0)\nfor j in range(N):\n h = X[r, j] - h\nY[r] = h",
    "left early": "for j in range(N):\n if X[r, j] > 7:\n  Y[r] = T.float32(j)\n  break",
}


@pytest.mark.parametrize("cause", SERIAL)
def test_a_loop_that_stays_serial_is_said_aloud(cause):
    natural = Natural(SERIAL[cause], RESULT)
    with pytest.warns(mh.CompileWarning, match=f"'j' runs one iteration at a time.*{cause}"):
        assert_right(natural.func(2, 300), "gfx942", natural.values(2, 300))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "every lane repeats" in repr(mh.compile(natural.func(2, 300), "gfx942").report)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_as_machine_code(name, arch):
    natural = PROGRAMS[name]
    launch = assert_right(natural.func(2, 4096), arch, natural.values(2, 4096), emulator())
    assert launch.result["instructions"] * lookup(arch).wave <= 40 * natural.values(2, 4096)[0].size


@pytest.mark.parametrize("arch", [*AMD_FAMILIES, *OLDER_FAMILIES, "sm_80", "sm_90a"])
def test_every_atomic_builds(arch):
    forms = {
        "float16": ["{} + {}", "T.max({}, {})", "T.float16(T.float32({}) + T.float32({}))"],
        "bfloat16": ["{} + {}", "T.min({}, {})"],
        "float32": ["T.max({}, {})", "T.Select({1} < {0}, {1}, {0})"],
        "float64": ["{} + {}"],
        "int8": ["{} + {}"],
        "uint32": ["T.min({}, {})"],
        "int64": ["{} | {}"],
    }
    cases = list(enumerate((dtype, form) for dtype in forms for form in forms[dtype]))
    lines = [f" Y{i}[j] = " + form.format(f"Y{i}[j]", f"X{i}[r, j]") for i, (_, form) in cases]
    arguments = ";".join(f"X{i} {dtype} R, N; Y{i} {dtype} N" for i, (dtype, _) in cases)
    func = Natural("\n".join(["for j in range(N):", *lines]), arguments).func(2, 128)
    assert mh.compile(func, arch).binary
