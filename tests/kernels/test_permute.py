import ml_dtypes
import numpy as np
import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.schedules.tiles import permute as permute_tiles
from memhammer.schedules.tiles import permute_runs
from tests.support import ARCHS, emulator
from tests.views.random_views import factors, step


def noise(shape, dtype="u2"):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 256, size, "u1").view(dtype).reshape(shape)


def permuted(x, order, arch="gfx942", launcher=None):
    """The one launch, once its result is checked bit for bit."""
    with mh.simulate(arch, launcher) as run:
        result = kernels.permute(x, order)
    expected = x.transpose(order)
    assert (result.shape, result.dtype) == (expected.shape, x.dtype) and result.flags.c_contiguous
    assert result.tobytes() == expected.tobytes()
    (launch,) = run.launches
    return launch


def launch_for(shape, order):
    """Without running it, so that the size is free."""
    x = np.zeros(shape, "u2")
    with mh.simulate("gfx942", lambda *_: None) as run:
        kernels.permute(x, order)
    return run.launches[0]


@pytest.mark.parametrize("seed", range(12))
def test_random_views(seed):
    rng = np.random.default_rng(seed)
    flat = noise([rng.choice([360, 1536, 2310])], f"u{1 << seed % 4}")
    array = flat.reshape(factors(rng, len(flat), 4))
    view = mh.as_view(array)
    for _ in range(4):
        operation, expected = step(rng, array)
        try:
            view, array = (operation(view), expected) if expected.size > 50 else (view, array)
        except ValueError:
            continue  # no strides express it
    order = rng.permutation(array.ndim)
    with mh.simulate(ARCHS[seed % 3]):
        result = kernels.permute(view, order)
    np.testing.assert_array_equal(result, array.transpose(order), strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "arch"),
    [
        ((144, 160), "u1", "gfx942"),
        ((136, 144), "u2", "gfx1151"),
        ((68, 72), "f4", "gfx950"),
        ((34, 66), "f8", "sm_90a"),
        ((271, 131), "u1", "gfx1151"),
        ((271, 131), "u2", "gfx942"),
        ((135, 131), "f4", "sm_90a"),
        ((3, 1031), "u2", "gfx942"),
        ((1031, 3), "u1", "sm_90a"),
        ((1040, 4), "f4", "gfx1151"),
    ],
)
def test_transposing_is_free_of_bank_conflicts(shape, dtype, arch):
    launch = permuted(noise(shape, dtype), (1, 0), arch)
    assert launch.lds_conflicts == 0


@pytest.mark.parametrize(("arch", "columns"), list(zip(ARCHS, (251, 253, 255), strict=True)))
def test_large_odd_matrices_load_whole_vectors(arch, columns, monkeypatch):
    monkeypatch.setattr(permute_tiles, "_LARGE", 1)
    launch = permuted(noise((128, columns)), (1, 0), arch)
    assert launch.lds_conflicts == 0 and "16 bytes" in str(launch.report)


@pytest.mark.parametrize("shape", [(3, 32, 24), (3, 31, 61), (40, 3, 5)])
def test_large_batches_of_small_matrices_get_small_tiles(shape, monkeypatch):
    monkeypatch.setattr(permute_tiles, "_LARGE", 1)
    launch = permuted(noise(shape), (0, 2, 1))
    assert launch.lds_conflicts == 0 and launch.grid[0] <= 3


@pytest.mark.parametrize("seed", range(6))
def test_runs_of_random_shapes(seed, monkeypatch):
    monkeypatch.setattr(permute_runs, "_LARGE_IF_SHORT", 1)
    monkeypatch.setattr(permute_runs, "_LARGE", 1)
    monkeypatch.setattr(permute_runs, "run_tiles", lambda _: permute_runs.RunTiles(2, 1024))
    rng = np.random.default_rng(seed)
    shape = rng.choice([2, 3, 5, 6, 19], rng.integers(1, 4)).tolist()
    shape.insert(rng.integers(len(shape) + 1), 3000 // int(np.prod(shape)) + 2)
    x = noise([*shape[:-1], shape[-1] + seed % 2], f"u{1 << seed % 3}")[..., : shape[-1]]
    order = np.roll(range(len(shape)), 1 + seed % (len(shape) - 1))
    assert "'store_ends'" in str(permuted(x, order, ARCHS[seed % 3]).report)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((8, 3, 225, 225), (0, 2, 3, 1)), ((99999, 6), (1, 0)), ((20001, 262), (1, 0))],
)
def test_short_dimensions_move_as_whole_vectors(shape, order):
    launch = launch_for(shape, order)
    assert "_load_dwordx4" in launch.assembly and "_store_dwordx4" in launch.assembly
    assert not launch.report.warnings


def test_a_large_odd_matrix_keeps_square_tiles():
    assert "'store_ends'" not in str(launch_for((2049, 3001), (1, 0)).report)


def test_runs_as_machine_code():
    permuted(noise((3, 22001)), (1, 0), "gfx942", emulator())


def test_both_sides_move_whole_vectors():
    text = launch_for((256, 256), (1, 0)).assembly
    assert "global_load_dwordx4" in text and "global_store_dwordx4" in text
    assert "global_load_ushort" not in text and "global_store_short" not in text


def test_an_unchanged_inner_dimension_needs_no_shared_memory():
    text = permuted(noise((2, 9, 3, 16)), (0, 2, 1, 3)).assembly
    assert "global_load_dwordx4" in text and "ds_write" not in text


def test_one_binary_serves_other_sizes_and_whatever_merges_to_them():
    same = [((256, 256), (1, 0)), ((1000, 72), (1, 0)), ((4, 8, 1, 6, 4), (3, 2, 4, 0, 1))]
    assert len({launch_for(*case).binary for case in same}) == 1
    assert launch_for((33, 71), (1, 0)).binary == launch_for((1001, 777), (1, 0)).binary


@pytest.mark.parametrize(
    ("x", "order"),
    [
        (noise((2, 3, 2, 3, 2, 3, 2, 3)), (7, 6, 5, 4, 3, 2, 1, 0)),
        (noise((), "u2"), ()),
        (noise((65, 41))[1:, 1:], (-1, 0)),
        (noise((9, 16), ml_dtypes.bfloat16)[::-1, ::-2], (1, 0)),
        (np.broadcast_to(noise((5, 1)), (3, 5, 7)), (1, 0, 2)),
        (noise((6, 5), "c16"), (1, 0)),
        (noise([121], "u1")[1:].view("f4").reshape(5, 6), (1, 0)),
    ],
    ids=["rank 8", "rank 0", "offset", "backwards", "broadcast", "16 bytes", "misaligned"],
)
def test_unusual_inputs(x, order):
    permuted(x, order)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.complex64])
def test_pytorch_types(dtype):
    x = torch.randn(5, 7).relu().to(dtype)
    with mh.simulate("gfx1151"):
        result = kernels.permute(x, (1, 0))
    assert result.dtype == dtype and result.is_contiguous()
    assert result.tolist() == x.T.tolist()


def test_nothing_is_launched_for_an_empty_tensor():
    with mh.simulate("gfx942") as run:
        assert kernels.permute(torch.zeros(2, 0, 3), (2, 0, 1)).shape == (3, 2, 0)
    assert not run.launches


@pytest.mark.parametrize("sizes", [[6, 2], [3, 4]], ids=["nests", "does not nest"])
def test_out_may_be_a_view(sizes):
    x = mh.as_view(noise((2, 5, 6))).collapse([[1], [0, 2]])
    flat = np.zeros(400, "u2")
    out = mh.interpret_memory(flat, [sizes, 5], [[60, 1], 7], offset=3)
    with mh.simulate("gfx942"):
        assert kernels.permute(x, (1, 0), out=out) is out
    expected = x.permute(1, 0).tensor().reshape(12, 5)
    assert (out.tensor().reshape(12, 5) == expected).all() and flat.sum() == expected.sum()


@pytest.mark.parametrize(
    ("out", "error", "reason"),
    [
        (lambda x: torch.zeros(4, 4).half(), TypeError, "'out' must be float32"),
        (lambda x: torch.zeros(4, 5), ValueError, "'out' must have shape"),
        (lambda x: torch.zeros(16).as_strided((4, 4), (2, 1)), ValueError, "overlaps itself"),
        (lambda x: x, ValueError, "overlap in memory"),
    ],
)
def test_bad_outputs_are_refused(out, error, reason):
    x = torch.zeros(4, 4)
    with mh.simulate("gfx942") as run, pytest.raises(error, match=reason):
        kernels.permute(x, (1, 0), out=out(x))
    assert not run.launches


def test_the_cpu_is_refused_outside_a_simulation():
    with pytest.raises(ValueError, match=r"'x' is on the CPU.*simulate"):
        kernels.permute(torch.zeros(2, 2), (1, 0))


def test_offsets_beyond_32_bits():
    untouched = np.zeros((3, (1 << 31) + 1), "u1")  # whose pages cost nothing until written
    x = untouched[:, -5:]
    x[:] = noise(x.shape, "u1")
    permuted(x, (1, 0))


@pytest.mark.parametrize(
    ("shape", "order"), [((2, 24, 40), (0, 2, 1)), ((259, 67), (1, 0)), ((7, 3, 9), (1, 0, 2))]
)
def test_sizes_beyond_32_bits(shape, order, monkeypatch):
    monkeypatch.setattr(permute_tiles, "_INT32", 1)
    permuted(noise(shape), order)


@pytest.mark.parametrize(
    ("shape", "order"), [((72, 136), (1, 0)), ((67, 35), (1, 0)), ((3, 5, 8), (1, 0, 2))]
)
def test_machine_code(shape, order):
    permuted(noise(shape), order, "gfx942", emulator())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"), [((49152, 49152), torch.int8), ((2051, 4099), torch.int16)]
)
def test_large_matrices_on_a_gpu(shape, dtype):
    x = torch.randint(-128, 128, shape, dtype=dtype, device="cuda")
    assert torch.equal(kernels.permute(x, (1, 0)), x.T)
