"""Programs that are safe for most values of an index or a scalar, but not for all."""

import re
import warnings

import numpy as np
import pytest

import memhammer as mh
from memhammer.compiler import start_build
from tests.compiler.tiles import check, data, ints, program
from tests.support import ARCHS, simulated


def numbers(*shape):
    return data(*shape, dtype="int32")


def floats(*values):
    return np.array(values, "float32")


LINE = {"A": numbers(512), "B": numbers(513)}
ROWS = {"A": numbers(4, 64), "B": numbers(4, 64) * 3}
NEAR_THE_TOP = np.full(64, 1_700_000_000, "int32")

# Waves meet in these, so they run one at a time.
MEETING = {
    "in a later iteration of an outer loop": (
        ROWS,
        "for s in range(3):\n waves:\n  for i in range(64):\n   B[ty, i] += B[(ty + s) % 4, i]",
    ),
    "in a later workgroup": (LINE, "waves:\n if ty <= bx:\n  B[bx] = B[bx] * 2 + A[ty]"),
    "at the end of a long loop": (
        LINE,
        "waves:\n for k in range(100):\n  B[ty * 100 + k + 1] = B[ty * 100 + k] + A[k]",
    ),
    "through a table": (
        ROWS | {"t": ints(1, 3, 1, 1)},
        "waves:\n for i in range(64):\n  B[t[ty], i] = A[ty, i]",
    ),
    "through run-time bounds": (
        LINE | {"t": ints(0, 40, 30, 90, 100)},
        "waves:\n for i in range(t[ty], t[ty] + 50):\n  B[i] = A[i + ty]",
    ),
    "in different iterations": (
        LINE,
        "waves:\n for k in range(4):\n  B[(k + 4 - ty) % 4] = A[k]\n  B[8 + ty] = B[8 + ty] + k",
    ),
    "past a partial reset": (
        LINE | {"n": 10},
        "waves:\n for i in range(n):\n  B[i] = 0\n for i in range(64):\n  B[i] += 1",
    ),
    "in a tile that some leave as it is": (
        {"A": -abs(numbers(4, 64)), "B": numbers(4, 64)},
        """
        S = shared(64, dtype="int32")
        waves:
          for i in range(64):
            if ty == 0 or A[ty, i] > -3:
              S[i] = A[ty, i]
          for i in range(64):
            B[ty, i] = S[i]
        """,
    ),
    "in a register tile": (
        LINE,
        """
        R = local(1, dtype="int32")
        waves:
          if ty == 0:
            R[0] = 1
          R[0] = R[0] * 2 + A[ty]
        B[0] = R[0]
        """,
    ),
}

# These need no such fallback.
APART = {
    "rows of a run-time length": (
        LINE | {"n": 37},
        "waves:\n for i in range(n):\n  B[ty * n + i] += A[i]",
    ),
    "even shares of a run-time length": (
        LINE | {"n": 203},
        """
        waves:
          for i in range(ty * T.ceildiv(n, 4), T.min((ty + 1) * T.ceildiv(n, 4), n)):
            B[i] += A[i]
        """,
    ),
    "digits in a run-time base": (
        {"A": numbers(64), "B": numbers(16, 16), "n": 5},
        "waves:\n for i in range(16):\n  B[(ty * 16 + i) // n, (ty * 16 + i) % n] += A[i]",
    ),
    "a term that is added twice": (
        ROWS | {"n": 1},
        "for k, i in T.grid(2, 4):\n if i <= n:\n  B[0, 3 - i] += A[0, i]",
    ),
    "a product with a loop's index, which is no stride": (
        ROWS,
        "for k in range(3):\n copy c: i in 4\n   B[0, i * k] = A[k, i]",
    ),
    "a scatter that promises no repeats": (
        ROWS | {"t": ints(1, 3, 0, 2)},
        "waves:\n copy c: i in 64\n   B[t[ty], i] = A[ty, i]",
    ),
    "waves that write the same values": (
        ROWS,
        "waves:\n for i in range(64):\n  B[ty // 2, i] = A[ty // 2, i]",
    ),
    "iterations that collide for one scalar": (
        LINE | {"n": 992},
        "for i in range(16):\n B[i - (i + n) // 1000 + 5] += i",
    ),
    "a window that keeps its older half": (
        {"A": numbers(64), "B": numbers(4, 16)},
        """
        S = shared(64, dtype="int32")
        for k in range(4):
          copy c: i in 16
            if i >= T.min(k, 1) * 8:
              S[k * 8 + i] = A[k * 8 + i]
          for i in range(16):
            B[k, i] = S[k * 8 + i]
        """,
    ),
    "a reduction of which only some rows have terms": (
        {"A": numbers(70), "B": numbers(5)},
        "for i, k in T.grid(8, 16):\n if i * 16 + k < 70:\n  B[i] = T.max(B[i], A[i * 16 + k])",
    ),
    "a reduction whose terms the data picks": (
        {"A": numbers(4, 16), "B": numbers(2), "t": ints(0, 1, 2, 2)},
        "for i, k in T.grid(4, 16):\n if k * t[i] > 20:\n  B[i - 2] += A[i, k]",
    ),
    "two loops that move one window": (
        LINE,
        """
        for p in range(3):
          for q in range(3):
            B[512] = B[512] * 2
            copy c: i in 256
              B[(p + q) * 64 + i] = A[p * 3 + q + i]
        """,
    ),
    "a cast that truncates": (
        {"B": numbers(64)},
        "for i in range(64):\n B[i] = T.int32(T.int64(i) * T.int64(1103515245) + 12345) >> 16",
    ),
    "a remainder of a small difference of large numbers": (
        {"A": NEAR_THE_TOP + numbers(64), "C": NEAR_THE_TOP, "B": numbers(64)},
        "for i in range(64):\n B[i] = (A[i] - C[i]) * 10 % 7 + (A[i] - C[i] - 1) // 3",
    ),
    "reads that guard each other": (
        LINE | {"n": 1},
        """
        for i in range(64):
          B[i] = T.int32(
            T.if_then_else(i < n * 9, A[i] > 0 and A[i + 64] > 0, A[i + 64] < 0 and A[i] < 0)
          )
        """,
    ),
}


@pytest.mark.parametrize("name", MEETING)
def test_waves_that_meet_run_in_order_and_say_so(name):
    arguments, body = MEETING[name]
    func = program(body, arguments, waves=4, groups=3 if "<= bx" in body else 1)
    with pytest.warns(mh.CompileWarning, match="one at a time"):
        check(func, arguments, *ARCHS[:2])


@pytest.mark.parametrize("name", APART)
def test_right_without_a_warning(name):
    arguments, body = APART[name]
    with warnings.catch_warnings():
        warnings.simplefilter("error", mh.CompileWarning)
        check(program(body, arguments, waves=4), arguments, *ARCHS[:2])


@pytest.mark.parametrize("stride", [0, 1, 63, 64, 100])
def test_a_run_time_stride_chooses_between_two_versions(stride):
    arguments = LINE | {"n": stride}
    func = program("waves:\n for i in range(64):\n  B[ty * n + i] = A[ty + i]", arguments, waves=4)
    check(func, arguments, "gfx942")
    plan = start_build(func, "gfx942").plan
    assert not plan.warnings and "one at a time, if" in plan.notes[0]


def test_a_repeated_update_is_named_also_from_the_cache():
    func = program("waves:\n copy residual: i in 512\n   B[i] += A[i]", LINE)
    for _ in range(2):
        with pytest.warns(mh.CompileWarning, match="'residual', buffer 'B'.*once for each"):
            mh.compile(func, "gfx942")


def test_return_ends_one_workgroup_and_says_so():
    func = program("if bx == 1:\n T.thread_return()\nB[bx] = 7", LINE, groups=3)
    with pytest.warns(mh.CompileWarning, match="only the workgroup"):
        (_, got), _ = simulated(func, "gfx942", *LINE.values())
    assert got[:3].tolist() == [7, LINE["B"][1], 7]


@pytest.mark.parametrize(
    "bounds", [(10, 0, -1), (10, 0, -3), (0, 10, -1), (9, -1, -2), (3, 3, 2), (1, 12, 5)]
)
@pytest.mark.parametrize("constant", [True, False])
def test_loops_count_as_python_does(bounds, constant):
    arguments = {"B": np.zeros(16, "int32")} | dict(zip("pqr", bounds, strict=True))
    header = f"T.serial({', '.join(map(str, bounds[:2]) if constant else 'pq')}"
    step = bounds[2] if constant else "r"
    body = f"for i in {header}, step={step}):\n B[i] = B[15] + 1\n B[15] += 1"
    (got, *_), _ = simulated(program(body, arguments), "gfx1151", *arguments.values())
    want = np.zeros(16, "int32")
    for i in range(*bounds):
        want[i] = want[15] = want[15] + 1
    np.testing.assert_array_equal(got, want)


def test_an_offset_that_all_waves_work_out_alike_keeps_them_apart():
    body = """
        start = local(1, dtype="int32")
        waves:
          start[0] = 0
          while A[start[0]] < 7:
            start[0] += 1
          for i in range(16):
            B[start[0] + ty * 16 + i] += 1
        """
    assert not start_build(program(body, LINE, waves=4), "gfx942").plan.warnings


def test_a_pipelined_loop_reads_its_bound_once():
    body = """
        S = shared(64, dtype="int32")
        for k in T.serial(N[0], annotations={"num_stages": 2}):
          copy c: i in 64
            S[i] = A[k, i]
          for i in range(64):
            B[k, i] = S[63 - i]
          N[0] -= 1
        """
    arguments = ROWS | {"N": ints(4)}
    (a, got, _), _ = simulated(program(body, arguments), "gfx942", *arguments.values())
    np.testing.assert_array_equal(got, a[:, ::-1])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "uint64"])
@pytest.mark.parametrize(("start", "stop"), [(2, 6), (6, 2)])
def test_loop_bounds_of_any_integer_type(dtype, start, stop):
    arguments = {"B": np.zeros(8, "int32"), "t": np.array([start, stop], dtype)}
    func = program("for i in range(t[0], t[1]):\n B[i] = 1", arguments)
    (got, _), _ = simulated(func, "gfx942", *arguments.values())
    assert np.flatnonzero(got).tolist() == list(range(start, stop))


@pytest.mark.parametrize("op", ["min", "max"])
def test_an_extreme_of_nans_is_nan(op):
    arguments = {"A": floats(*[np.nan] * 20), "B": floats(np.nan)}
    func = program(f"for k in range(20):\n B[0] = T.{op}(B[0], A[k])", arguments)
    assert np.isnan(simulated(func, "gfx942", *arguments.values())[0][1]).all()


RUNNING_SUM = """
    L, X = local(16, dtype="float32"), local(16, 64, dtype="float32")
    old, new = local(16, dtype="float32"), local(16, dtype="float32")
    for i in range(16):
      L[i] = T.float32(1)
      new[i] = T.float32(0)
    for s in range(n):
      for i, k in T.grid(16, 64):
        X[i, k] = A[s, i, k]
      for i in range(16):
        old[i] = new[i]
      for i, k in T.grid(16, 64):
        new[i] = T.max(new[i], X[i, k])
      for i in range(16):
        L[i] *= {}
      for i, k in T.grid(16, 64):
        L[i] += X[i, k]
    for i in range(16):
      B[i] = L[i]
    """


@pytest.mark.parametrize("unit_axis", [False, True])
def test_a_sum_stays_in_parts_only_under_a_finite_factor(unit_axis):
    arguments = {"A": np.full((2, 16, 64), 200, "float32"), "B": np.zeros(16, "float32"), "n": 2}
    for factor, want, deferred in [
        ("T.exp2(old[i] - new[i])", 25600, True),
        ("T.exp2(new[i] - old[i])", np.inf, False),
    ]:
        source = RUNNING_SUM.format(factor)
        if unit_axis:  # as decode has for its one kv head
            source = re.sub(r"\b(L|X|old|new)\[", r"\1[0, ", source).replace("local(", "local(1, ")
        func = program(source, arguments)
        assert (simulated(func, "gfx942", *arguments.values())[0][1] == want).all()
        tiles = start_build(func, "gfx942").plan.registers
        assert any(placed.partial for placed in tiles.values()) == deferred
