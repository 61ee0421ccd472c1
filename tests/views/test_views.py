import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from tvm.script import tirx as T

import memhammer as mh
from memhammer.layout import Layout
from tests.views.random_views import factors, step


def elements(view):
    """By the documented meaning of the components, and by nothing else."""
    offsets = np.array(view.layout.origin)
    for sizes, strides in zip(*view.sizes_and_strides(), strict=True):
        for size, stride in zip(sizes, strides, strict=True):
            offsets = offsets[..., None] + np.arange(size) * stride
    return np.asarray(view.memory)[offsets].reshape(view.shape)


def has_strides(offsets):
    """Whether any nested sizes and strides give these offsets, by trying every first component."""
    if len(offsets) < 2:
        return True
    runs = (offsets.reshape(-1, n) for n in range(2, len(offsets) + 1) if len(offsets) % n == 0)
    return any(len(np.unique(np.diff(run))) == 1 and has_strides(run[:, 0]) for run in runs)


def is_expressible(array):
    """For an array whose values are its offsets."""
    corner = (0,) * array.ndim
    lines = [array[(*corner[:d], slice(None), *corner[d + 1 :])] for d in range(array.ndim)]
    summed = sum(np.ix_(*(line - array[corner] for line in lines)), array[corner])
    return (summed == array).all() and all(map(has_strides, lines))


def test_transposed_matrix():
    view = mh.interpret_memory(np.zeros(20), [20], [1]).reshape([4, 5]).permute([1, 0])
    assert view.sizes_and_strides() == ([[5], [4]], [[1], [5]])


def test_channels_in_blocks():
    blocks = mh.interpret_memory(torch.zeros(72), [72], [1]).reshape(1, 2, 3, 3, 4)
    expected = [[1], [3], [3], [2, 4]], [[72], [12], [4], [36, 1]]
    assert blocks.collapse([[0], [2], [3], [1, 4]]).sizes_and_strides() == expected
    assert mh.interpret_memory(torch.zeros(72), *expected).sizes_and_strides() == expected


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
def test_random_chains_equal_numpy_and_are_refused_only_if_no_strides_fit(library):
    rng, refused, nested = np.random.default_rng(0), 0, 0
    for _ in range(400):
        flat = np.arange(rng.choice([24, 36, 60, 96, 210]))
        array = flat.reshape(factors(rng, len(flat), 3))
        view = mh.as_view(library(array))
        for _ in range(5):
            operation, expected = step(rng, array)
            try:
                view, array = operation(view), expected
            except ValueError as error:
                assert "no strides can express" in str(error)
                assert not expected.size or not is_expressible(expected)
                refused += 1
            nested += view.layout.is_nested
            np.testing.assert_array_equal(elements(view), array, strict=True)
            if array.size:
                assert np.shares_memory(np.asarray(view.memory), flat)
                assert len(view.memory) == array.max() - array.min() + 1
                assert (
                    np.asarray(view.memory)[view.layout.offset(np.indices(array.shape))] == array
                ).all()
    assert refused > 20 and nested > 100


def test_self_overlap_is_exact():
    for sizes in [(2, 3), (3, 3), (3, 2, 2)]:
        for strides in itertools.product(range(-1, 7), repeat=len(sizes)):
            layout = Layout.strided(sizes, strides)
            offsets = layout.offset(np.indices(sizes))
            assert layout.overlaps_itself() == (len(np.unique(offsets)) < offsets.size)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24).reshape(2, 3, 4)[::-1, 1:, ::-2],
        np.arange(12).astype(ml_dtypes.bfloat16).reshape(3, 4).T,
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array(3.0),
        np.zeros((2, 0, 3)),
        torch.arange(24).reshape(4, 6)[1:, ::2].T,
        torch.ones(3, requires_grad=True).expand(2, 3),
    ],
)
def test_any_strided_tensor_converts_and_converts_back(array):
    back = mh.as_view(array).tensor()
    assert (type(back), back.dtype, back.shape) == (type(array), array.dtype, array.shape)
    assert (back == array).all()


@pytest.mark.parametrize("dtype", ["float32", np.float32, torch.float32])
@pytest.mark.parametrize(
    "wrap", [lambda b: b, np.asarray, lambda b: torch.frombuffer(b, dtype=torch.uint8)]
)
def test_bytes_are_read_as_a_type_without_a_copy(wrap, dtype):
    raw = bytearray(np.arange(7, dtype="f").tobytes() + b"\0")
    view = mh.interpret_memory(wrap(raw), [2, 3], [1, 2], dtype, offset=1)
    assert view.dtype == "float32" and view.tensor().tolist() == [[1, 3, 5], [2, 4, 6]]
    view.tensor()[0, 0] = 0
    assert raw[4:8] == bytes(4)


FLAT = np.zeros(20, "f")
MATRIX = mh.interpret_memory(FLAT, [4, 5], [5, 1])


@pytest.mark.parametrize(
    ("make", "error", "reason"),
    [
        (lambda: mh.interpret_memory(FLAT, [4, 5], [6, 1]), ValueError, "outside.* 0 to 22.* 20"),
        (lambda: mh.interpret_memory(FLAT, [4], [-1]), ValueError, "outside.* -3 to 0"),
        (lambda: mh.interpret_memory(FLAT, [4], [1], offset=17), ValueError, "outside"),
        (lambda: mh.interpret_memory(torch.zeros(9)[:4], [5], [1]), ValueError, "outside"),
        (lambda: mh.interpret_memory(FLAT[::2], [4], [1]), ValueError, "1-D and contiguous"),
        (lambda: mh.interpret_memory(FLAT, [4, 5], [5]), ValueError, "do not pair up"),
        (lambda: mh.interpret_memory(FLAT, [-4], [1]), ValueError, "negative size"),
        (lambda: mh.interpret_memory(FLAT, [4.0], [1]), TypeError, "'sizes' must hold integers"),
        (lambda: mh.interpret_memory(FLAT, [4], [1], "real"), TypeError, "'dtype' is real"),
        (lambda: mh.interpret_memory(FLAT.view("u1")[1:], [4], [1], "f"), ValueError, "address"),
        (lambda: mh.as_view([1, 2]), TypeError, "not list"),
        (lambda: mh.as_view(torch.zeros(2, dtype=torch.cfloat).conj()), ValueError, "resolve_conj"),
        (lambda: MATRIX.permute(1, 0).reshape(2, 10), ValueError, "no strides can express"),
        (lambda: MATRIX.reshape(3, -1), ValueError, "cannot reshape"),
        (lambda: MATRIX.permute(0, 0), ValueError, "'order' must name each"),
        (lambda: MATRIX.collapse([[1]]), ValueError, "'groups' must name each"),
        (lambda: MATRIX.broadcast(8, 5), ValueError, "cannot broadcast"),
        (lambda: MATRIX[4], IndexError, "outside dimension 0"),
        (lambda: MATRIX[0, 0, 0], IndexError, "too many"),
        (lambda: MATRIX[[0, 1]], TypeError, "integers, slices"),
    ],
)
def test_refusals_give_the_reason(make, error, reason):
    with pytest.raises(error, match=reason):
        make()


def doubling(source, target):
    """A user's program, written once for any two views of 4 x 8 elements."""

    @T.prim_func(s_tir=True)
    def double(A: T.Buffer((source.span,), "float32"), B: T.Buffer((target.span,), "float32")):
        for _ in T.thread_binding(1, thread="blockIdx.x"):
            for _wave in T.thread_binding(1, thread="threadIdx.y"):
                with T.sblock("copy"):
                    T.sblock_attr({"auto_copy": 1})
                    for i, j in T.grid(4, 8):
                        B[target.offset((i, j))] = A[source.offset((i, j))] * 2

    return mh.compile(double, "gfx942")


def test_a_program_reads_and_writes_through_nested_views():
    source = mh.interpret_memory(torch.arange(32.0), [4, [2, 4]], [4, [16, 1]])[::-1]
    flat = torch.full([80], -1.0)
    target = mh.interpret_memory(flat, [[2, 2], 8], [[1, 40], 4], offset=4)
    with mh.simulate("gfx942"):
        doubling(source.layout, target.layout)(source, target)
    np.testing.assert_array_equal(elements(target), 2 * elements(source))
    assert (flat == -1).sum() == 80 - 32


def test_a_program_refuses_an_output_that_overlaps_itself():
    source, flat = mh.as_view(np.ones((4, 8), "f")), np.zeros(32, "f")
    program = doubling(source.layout, source.layout)
    with mh.simulate("gfx942"), pytest.raises(ValueError, match="'B' overlaps itself"):
        program(source, mh.interpret_memory(flat, [4, 17], [5, 1]))
    assert not flat.any()


def test_a_program_with_strides_takes_a_view_as_a_tensor():
    @T.prim_func(s_tir=True)
    def number(out: T.handle):
        s0, s1 = T.int64(), T.int64()
        B = T.match_buffer(out, (4, 8), "int32", strides=(s0, s1), align=4)
        for i in T.thread_binding(4, thread="blockIdx.x"):
            for j in T.thread_binding(8, thread="threadIdx.x"):
                B[i, j] = i * 8 + j

    array = np.zeros((10, 10), "i")
    with mh.simulate("gfx1151"):
        mh.compile(number, "gfx1151")(mh.as_view(array)[1:9, 3:7].permute(1, 0))
    assert (array[1:9, 3:7].T.ravel() == np.arange(32)).all()
