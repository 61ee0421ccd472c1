"""The accuracy, range and special values of each function, as docs/language.md states them."""

import functools
import itertools
import math

import numpy as np
import pytest

from tests.support import emulator, parse, simulated

POINTS = 4096
SMALLEST = float(np.finfo("float32").tiny)
# The reference, the range of |x|, and the bound on the relative error or the absolute error.
FUNCTIONS = {
    "exp2": (np.exp2, 126, {"rtol": 2e-7}),
    "exp": (np.exp, 87, {"rtol": 6e-6}),
    "exp10": (lambda x: 10**x, 37, {"rtol": 6e-6}),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 87, {"rtol": 6e-6}),
    "log2": (np.log2, 3e38, {"rtol": 4e-7}),
    "log": (np.log, 3e38, {"rtol": 4e-7}),
    "log10": (np.log10, 3e38, {"rtol": 4e-7}),
    "log1p": (np.log1p, 3e38, {"rtol": 2e-6}),
    "sqrt": (np.sqrt, 3e38, {"rtol": 6e-8}),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 3e38, {"rtol": 2e-7}),
    "tanh": (np.tanh, 3e38, {"rtol": 2e-6}),
    "erf": (np.vectorize(math.erf), 3e38, {"rtol": 1e-6}),
    "sin": (np.sin, 1e6, {"atol": 1e-6}),
    "cos": (np.cos, 1e6, {"atol": 1e-6}),
    "tan": (np.tan, 1.5, {"rtol": 1e-5}),
    "sinh": (np.sinh, 89, {"rtol": 6e-6}),
    "cosh": (np.cosh, 89, {"rtol": 6e-6}),
    "asin": (np.arcsin, 1, {"rtol": 5e-7}),
    "acos": (np.arccos, 1, {"rtol": 5e-7}),
    "atan": (np.arctan, 3e38, {"rtol": 5e-7}),
    "asinh": (np.arcsinh, 3e38, {"rtol": 2e-6}),
    "acosh": (np.arccosh, 3e38, {"rtol": 2e-6}),
    "atanh": (np.arctanh, 1, {"rtol": 2e-6}),
}
SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], "float32")
EXECUTORS = [
    ("gfx942", False),
    ("sm_90a", False),
    pytest.param("gfx1151", True, marks=pytest.mark.machine_code),
]
each_executor = pytest.mark.parametrize(("arch", "emulated"), EXECUTORS)


def evaluate(formulas, x, y, arch, emulated):
    """Row `n` of the result is formula `n` of row `n` of `x`, and of `y`."""
    stores = (
        f"Z[{n}, i] = " + formula.format(x=f"X[{n}, i]", y=f"Y[{n}, i]")
        for n, formula in enumerate(formulas)
    )
    tensor = f'T.Buffer({x.shape}, "float32")'
    func = parse(f"""
@T.prim_func(s_tir=True)
def f(X: {tensor}, Y: {tensor}, Z: {tensor}):
    for bx in T.thread_binding({x.shape[1] // 64}, thread="blockIdx.x"):
        for t in T.thread_binding(64, thread="threadIdx.x"):
            i = T.meta_var(bx * 64 + t)
            {"; ".join(stores)}
""")
    launcher = emulator() if emulated else None
    return simulated(func, arch, x, y, np.zeros_like(x), launcher=launcher)[0][2]


@functools.cache
def sweep(arch, emulated):
    """For each function, its arguments and results: the special values, then the whole range."""
    rng, rows = np.random.default_rng(0), []
    for _, limit, _ in FUNCTIONS.values():
        spans = ((2 * SMALLEST, limit), (1e-3, min(limit, 100)))
        sizes = np.concatenate([np.exp(rng.uniform(*np.log(span), POINTS // 2)) for span in spans])
        rows.append([*SPECIAL, *(sizes * rng.choice([-1, 1], POINTS))[len(SPECIAL) :]])
    x = np.array(rows, "float32")
    results = evaluate([f"T.{name}({{x}})" for name in FUNCTIONS], x, x, arch, emulated)
    return dict(zip(FUNCTIONS, zip(x, results, strict=True), strict=True))


def assert_close_with_signs(got, want, rtol=0, atol=0, name=""):
    np.testing.assert_allclose(got, want, rtol, atol, err_msg=name)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]), name)


@each_executor
def test_accuracy_and_special_values(arch, emulated):
    for name, (x, got) in sweep(arch, emulated).items():
        reference, _, bound = FUNCTIONS[name]
        with np.errstate(all="ignore"):
            want = reference(x.astype("float64"))
        assert_close_with_signs(got, want, **bound, name=name)
        if name in ("sin", "tan"):
            small = abs(x) < 0.25
            np.testing.assert_allclose(got[small], want[small], 1e-6, err_msg=name)


@each_executor
def test_pow_is_cs(arch, emulated):
    values = [*SPECIAL, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5, 1e30, -1e30]
    rng = np.random.default_rng(0)
    pairs = [*itertools.product(values, repeat=2), (-1, 2**24 - 1), (1e-40, 0.5)]
    bases = np.exp(rng.uniform(-80, 80, 1024 - len(pairs)))
    pairs += zip(bases, rng.uniform(-87, 87, len(bases)) / np.log(bases), strict=True)
    x, y = np.array(pairs, "float32").T.copy()[:, None]
    with np.errstate(all="ignore"):
        want = (x.astype("float64") ** y).astype("float32")
    assert_close_with_signs(evaluate(["T.pow({x}, {y})"], x, y, arch, emulated), want, 2e-5)


@each_executor
def test_the_other_functions_of_two_arguments_are_cs(arch, emulated):
    def ldexp(x, y):
        return np.ldexp(x, np.nan_to_num(y).clip(-999, 999).astype(int))

    cases = {
        "T.atan2({x}, {y})": (np.arctan2, 5e-7),
        "T.hypot({x}, {y})": (np.hypot, 3e-7),
        "T.fmod({x}, {y})": (np.fmod, 0),
        "T.nextafter({x}, {y})": (np.nextafter, 0),
        "T.ldexp({x}, T.Select({y} == {y}, {y}, T.float32(0)))": (ldexp, 0),
    }
    pairs = [*itertools.product([*SPECIAL, 1, -1, 2.5, -3, 140, -140, 1e30], repeat=2)]
    pairs += list(np.random.default_rng(0).uniform(-50, 50, (512 - len(pairs), 2)))
    x, y = np.array(pairs, "float32").T[:, None].repeat(len(cases), 1)
    results = evaluate(cases, x, y, arch, emulated)
    for got, (name, (reference, error)) in zip(results, cases.items(), strict=True):
        with np.errstate(all="ignore"):
            assert_close_with_signs(got, reference(x[0], y[0]), error, name=name)


@each_executor
def test_which_functions_flush_subnormals(arch, emulated):
    tiny = 2.0**-140
    cases = {
        "exp2": (-140, 0),
        "sigmoid": (-88, 0),
        "rsqrt": (tiny, 2.0**70 if arch == "sm_90a" else np.inf),
        "log2": (tiny, -140),
        "sqrt": (tiny, 2.0**-70),
        **dict.fromkeys(("tanh", "sin", "log1p"), (tiny, tiny)),
    }
    x, want = np.array(list(cases.values()), "float32").T[:, :, None].repeat(64, 2)
    got = evaluate([f"T.{name}({{x}})" for name in cases], x, x, arch, emulated)
    np.testing.assert_array_equal(got, want)
