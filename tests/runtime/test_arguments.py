import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import memhammer as mh
from memhammer.runtime.formulas import evaluate
from memhammer.runtime.full_check import geometry_of
from memhammer.runtime.overlap import overlap, overlaps_itself
from memhammer.runtime.signature import Param, Signature, scalar
from memhammer.runtime.tensors import CPU, TensorType
from tests.runtime.programs import scale

ROWS = torch.arange(3 * 64.0).view(3, 64)


@pytest.fixture(scope="module")
def run():
    program = scale()

    def simulated(*args):
        with mh.simulate("gfx942"):
            program(*args)

    return simulated


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("a", "error", "text"),
    [
        (ROWS.double(), TypeError, "'A' must be float32, not float64"),
        (ROWS[0], ValueError, "'A' must have 2 dimensions"),
        (ROWS[:, :60], ValueError, r"'A' must have shape \(3, 64\)"),
        (ROWS.t().contiguous().t(), ValueError, "'A' must have strides"),
        (torch.ones(3, 66)[:, :64], ValueError, r"assumes .* s = 66 \(from 'A'\)"),
        (ROWS.tolist(), TypeError, "'A' must be a PyTorch tensor or a NumPy array, not list"),
        (None, TypeError, "'A' must be a PyTorch tensor"),
        (ROWS.to("meta"), ValueError, "'A' is on the device 'meta'"),
        (ROWS.to_sparse(), TypeError, "'A' must be an ordinary strided tensor"),
        (torch._neg_view(ROWS), ValueError, "resolve_neg"),
        (ROWS.numpy()[::-1], ValueError, "'A' has negative or fractional strides"),
        (ROWS.numpy().astype(">f4"), TypeError, "'A' has the type >f4"),
        (np.empty((3, 64), object), TypeError, "'A' must be float32, not object"),
        (np.zeros(769, "u1")[1:].view("f4").reshape(3, 64), ValueError, "'A' must be aligned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_is_named_and_nothing_is_written(run, a, error, text):
    b = torch.zeros(3, 64)
    with pytest.raises(error, match=text):
        run(a, 2.0, b, 3)
    assert not b.any()


@pytest.mark.parametrize(
    ("b", "text"),
    [
        (read_only(np.zeros((3, 64), "f4")), "'B' is read-only"),
        (torch.zeros(64).expand(3, 64), "'B' is written, but it overlaps itself"),
        (torch.zeros(128).unfold(0, 64, 32), "'B' is written, but it overlaps itself"),
        (ROWS, "'A' and 'B' overlap"),
    ],
    ids=["read-only", "broadcast", "windows", "the input"],
)
def test_an_output_must_be_memory_of_its_own(run, b, text):
    with pytest.raises(ValueError, match=text):
        run(ROWS, 2.0, b, 3)


def test_strided_tensors_may_interleave_but_not_overlap(run):
    both = torch.ones(3, 128)
    run(both[:, :64], 2.0, both[:, 64:], 3)
    assert both.sum() == 3 * 64 * 3
    with pytest.raises(ValueError, match="overlap in memory"):
        run(both[:, :64], 2.0, both[:, 60:124], 3)


def test_a_tensor_whose_storage_was_shrunk_is_refused(run):
    a = ROWS.clone()
    a.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="'A' reaches beyond its storage"):
        run(a, 2.0, torch.zeros(3, 64), 3)


def test_other_kinds_of_tensor_are_used_in_place(run):
    import tvm

    b = tvm.runtime.tensor(np.zeros((3, 64), "f4"))
    run(torch.nn.Parameter(ROWS), np.float16(2), b, np.int64(3))
    assert np.array_equal(b.numpy(), ROWS * 2)
    flat = torch.zeros(3 * 128)
    run(read_only(ROWS.numpy().copy()), 3, mh.interpret_memory(flat, [3, 64], [128, 1]), 3)
    assert torch.equal(flat.view(3, 128)[:, :64], ROWS * 3)


def test_strides_that_no_index_multiplies_do_not_matter(run):
    b = torch.zeros(1, 67)[:, :64]
    run(ROWS.numpy()[::-1][:1], 1.0, b, 1)
    assert torch.equal(b[0], ROWS[2])
    run(np.empty((0, 64), "f4"), 1.0, torch.empty(0, 64), 0)
    matrix = Param("X", "float32", ("n", 4), ("s", 1))
    pitched = Signature((matrix,), (Param("s", "int64"),), (["le", 4, "s"],), (1, 1, 1))
    assert geometry_of(pitched, (TensorType("float32", (1, 4), (4, 1), CPU),)).symbols == (4,)


def test_a_cpu_tensor_outside_a_simulation_points_at_simulate():
    with pytest.raises(ValueError, match=r"'A' is on the CPU.*simulate"):
        scale()(ROWS, 2.0, torch.zeros(3, 64), 3)


def test_a_size_must_fit_its_variable_and_the_grid_its_limit():
    size, kind = Param("n", "int32"), TensorType("int8", (1 << 31,), (1,), CPU)
    with pytest.raises(ValueError, match=r"'n' \(from 'X'\) is 2147483648"):
        geometry_of(Signature((Param("X", "int8", ("n",)),), (size,), (), (1, 1, 1)), (kind,))
    with pytest.raises(ValueError, match=r"need a grid of \(1, 65536, 1\)"):
        geometry_of(Signature((size,), (), (), (1, "n", 1)), (65536,))


@pytest.mark.parametrize(
    ("dtype", "fits", "too_much"),
    [
        ("int8", -128, -129),
        ("uint64", (1 << 64) - 1, -1),
        ("int32", True, 10**400),
        ("bool", 1, 2),
        ("float16", float("-inf"), 70000.0),
        ("float32", 3.4028235e38, 10**400),
        ("bfloat16", 1e38, 1e39),
        ("float8_e4m3fn", 448, 1000),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_scalar_is_never_wrapped_or_made_infinite(dtype, fits, too_much):
    assert float(scalar(Param("x", dtype), fits)) == pytest.approx(float(fits), rel=0.01)
    with pytest.raises(ValueError, match=f"does not fit {dtype}"):
        scalar(Param("x", dtype), too_much)


def test_formulas_divide_as_c_does_and_only_where_they_must():
    big = (1 << 62) + 1
    assert [evaluate([op, -big, 2], {}) for op in ("div", "mod")] == [-(1 << 61), -1]
    quotient = ["floordiv", 8, "k"]
    assert evaluate(["select", ["lt", 0, "k"], quotient, 1], {"k": 0}) == 1
    assert not evaluate(["and", ["lt", 0, "k"], quotient], {"k": 0})
    with pytest.raises(ValueError, match=r"\(8 // k\) divide by zero"):
        evaluate(quotient, {"k": 0})


KINDS = st.builds(
    lambda bits, dims: TensorType(
        f"int{bits}", tuple(n for n, _ in dims), tuple(s for _, s in dims), CPU
    ),
    st.sampled_from([8, 16, 32]),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=3),
)


def bytes_of(kind):
    size = int(kind.dtype[3:]) // 8
    offsets = (np.dot(index, kind.strides) for index in itertools.product(*map(range, kind.shape)))
    return [offset * size + byte for offset in offsets for byte in range(size)]


@given(KINDS, KINDS, st.integers(-40, 40))
def test_overlap_agrees_with_enumeration(first, second, distance):
    mine, theirs = bytes_of(first), {byte + distance for byte in bytes_of(second)}
    assert overlap(first, second, distance) == bool(theirs.intersection(mine))
    assert overlaps_itself(first) == (len(set(mine)) < len(mine))
