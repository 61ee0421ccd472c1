"""GEMM and convolution against PyTorch."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import memhammer as mh
from memhammer import kernels
from memhammer.kernels._gemm import convolution, launch_cache
from memhammer.schedules.tiles import gemm_sharing
from tests.support import ARCHS, emulator

TYPES = (torch.float16, torch.bfloat16, torch.float32)


def whole_numbers(shape, dtype, seed=0):
    """Their sums are exact in float32, so every result can be compared for equality."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def stored_at_random(values, rng):
    """The values as a view with shuffled, padded, nested and reversed dimensions, and its memory.

    What the view leaves out is NaN.
    """
    parts = []
    for size in values.shape:
        inner = rng.choice([1, 1, *(n for n in (2, 8) if size % n == 0)])
        parts.append([size // inner, inner] if inner > 1 else [size])
    strides, step, unit = [[0] * len(p) for p in parts], 1, rng.choice([1, 8])
    places = [(dim, i) for dim, sizes in enumerate(parts) for i in range(len(sizes))]
    for dim, i in rng.sample(places, len(places)):
        strides[dim][i] = step * rng.choice([1, 1, 1, 1, -1])
        step = -(-step * parts[dim][i] // unit) * unit + rng.choice([0, unit])
    flat = torch.full((2 * step + 16,), math.nan, dtype=values.dtype)
    origin = step + rng.choice([0, unit])
    view = mh.interpret_memory(flat, parts, strides, offset=origin)
    where = torch.from_numpy(
        origin - view.layout.origin + view.layout.offset(np.indices(values.shape))
    )
    flat[where] = values
    return view, flat, where


def check_written(flat, where, expected):
    wanted = torch.full_like(flat, math.nan)
    wanted[where] = expected.to(flat.dtype)
    torch.testing.assert_close(flat, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", [0, 1, 2, 4])
def test_gemm_over_random_views(seed):
    rng = random.Random(seed)
    m, n, k = (rng.choice([1, 7, 24, 64, 72, 130]) for _ in range(3))
    left, right = rng.choice([((), ()), ((2,), (2,)), ((2, 1), (3,)), ((3,), ())])
    dtype = TYPES[seed // 2 % 3]
    a, b = whole_numbers((*left, m, k), dtype, 1), whole_numbers((*right, k, n), dtype, 2)
    expected = a.float() @ b.float()
    out, flat, where = stored_at_random(torch.full_like(expected, 99, dtype=rng.choice(TYPES)), rng)
    with mh.simulate(ARCHS[seed % 3]):
        kernels.gemm(stored_at_random(a, rng)[0], stored_at_random(b, rng)[0], out=out)
    check_written(flat, where, expected)


@pytest.mark.parametrize("seed", [0, 1, 2, 4])
def test_conv2d_over_random_views(seed):
    rng = random.Random(seed)
    groups, dtype = rng.choice([1, 1, 2, 3]), TYPES[seed // 2 % 3]
    channels, filters = (rng.choice([1, 3, 8, 16]) for _ in range(2))
    x = whole_numbers((rng.randint(1, 3), groups * channels, rng.randint(6, 9), 8), dtype, 1)
    weight = whole_numbers((groups * filters, channels, *rng.choices([1, 2, 3], k=2)), dtype, 2)
    bias = rng.choice([None, whole_numbers((groups * filters,), torch.float32, 3)])
    window = [tuple(rng.choices(values, k=2)) for values in ([1, 2], [0, 1, 2], [1, 2])]
    expected = functional.conv2d(x.float(), weight.float(), bias, *window, groups)
    out, flat, where = stored_at_random(torch.full_like(expected, 99, dtype=dtype), rng)
    views = (stored_at_random(values, rng)[0] for values in (x, weight))
    with mh.simulate(ARCHS[seed % 3]):
        kernels.conv2d(*views, bias, *window, groups, out=out)
    check_written(flat, where, expected)


@pytest.mark.parametrize(
    ("arch", "groups", "channels", "filters", "window", "channels_last"),
    [("sm_90a", 24, 1, 1, 3, True), ("gfx942", 5, 1, 2, 5, False), ("gfx1151", 3, 4, 4, 2, True)],
)
def test_small_groups_take_the_direct_kernel(
    arch, groups, channels, filters, window, channels_last
):
    form = torch.channels_last if channels_last else torch.contiguous_format
    x = whole_numbers((2, groups * channels, 11, 16), torch.half).contiguous(memory_format=form)
    weight = whole_numbers((groups * filters, channels, window, window), torch.half, 1)
    options = whole_numbers((groups * filters,), torch.float32, 2), (1, 2), (2, 1), (2, 1), groups
    with mh.simulate(arch) as run:
        result = kernels.conv2d(x, weight, *options, epilogue="relu")
    assert torch.equal(result, functional.conv2d(x.float(), weight.float(), *options).relu().half())
    assert [launch.kernel for launch in run.launches] == ["direct_conv2d"]


@pytest.mark.parametrize(
    ("window", "stride", "kernels_run"),
    [(3, 1, ["permute", "permute", "conv2d"]), (1, 2, ["permute", "conv2d"]), (1, 1, ["conv2d"])],
)
def test_nchw_is_read_as_vectors(window, stride, kernels_run, monkeypatch):
    monkeypatch.setattr(convolution, "_WORTH_REPACKING", 1)
    x = whole_numbers((2, 16, 4, 6), torch.half)
    weight = whole_numbers((24, 16, window, window), torch.half, 1)
    with mh.simulate("gfx942") as run:
        result = kernels.conv2d(x, weight, None, stride, window // 2)
    expected = functional.conv2d(x.float(), weight.float(), None, stride, window // 2)
    assert result.is_contiguous() and torch.equal(result, expected.half())
    assert [launch.kernel for launch in run.launches] == kernels_run
    loads = [c for c in run.launches[-1].report.copies if c.block.startswith("load")]
    assert {copy.accesses[0].vector_bytes for copy in loads} == {16}


@pytest.mark.parametrize(
    ("arch", "shape", "slots"),
    [
        ("gfx942", (40, 72, 4000), None),
        ("sm_90a", (3, 40, 8200), None),
        ("sm_90a", (300, 64, 1160), 2),  # the last tile overlaps the one before
    ],
)
def test_k_is_split_where_tiles_are_few_or_left_over(arch, shape, slots, monkeypatch):
    def two_rounds_and_a_tile(arch, tiles, shape, *_):
        sharing = gemm_sharing.share(tiles, shape, slots, splits=10)
        assert (sharing.whole, sharing.split_tiles) == (4, 1)
        return sharing

    if slots:
        monkeypatch.setattr(gemm_sharing, "choose_sharing", two_rounds_and_a_tile)
    m, n, k = shape
    a, b = whole_numbers((m, k), torch.half), whole_numbers((n, k), torch.half, 1).T
    bias = whole_numbers((n,), torch.half, 2)
    with mh.simulate(arch) as run:
        result = kernels.gemm(a, b, bias=bias, epilogue="relu")
    assert [launch.kernel for launch in run.launches] == ["gemm", "gemm_sum"]
    assert torch.equal(result, (a.float() @ b.float() + bias).relu().half())


@pytest.mark.parametrize("arch", ARCHS)
def test_a_growing_m_meets_few_tiles(arch):
    units = launch_cache.simulated_compute_units(arch)
    shapes = (gemm_sharing.Shape(1, m, 4096, 4096, 2) for m in range(1, 8192, 7))
    assert len({gemm_sharing.choose_tiles(arch, shape, units) for shape in shapes}) <= 9


def test_channels_in_blocks_are_gathered_as_vectors():
    x, weight = whole_numbers((2, 16, 7, 7), torch.half), whole_numbers((8, 16, 3, 3), torch.half)

    def in_blocks(tensor):
        stored = tensor.unflatten(1, (2, 8)).permute(0, 1, 3, 4, 2).contiguous()
        return mh.as_view(stored).collapse([[0], [1, 4], [2], [3]])

    with mh.simulate("sm_90a") as run:
        result = kernels.conv2d(in_blocks(x), in_blocks(weight), padding=1)
    assert torch.equal(result, functional.conv2d(x.float(), weight.float(), padding=1).half())
    assert "cp.async.cg" in run.launches[0].assembly


@pytest.mark.parametrize(
    ("epilogue", "reference"),
    [("gelu", functional.gelu), (lambda x: x * x + 1, lambda x: x * x + 1)],
)
def test_bias_and_epilogue(epilogue, reference):
    a, b = whole_numbers((2, 20, 8), torch.half) / 4, whole_numbers((8, 24), torch.half, 1)
    bias = whole_numbers((24,), torch.half, 2)
    with mh.simulate("gfx1151"):
        result = kernels.gemm(a, b, bias=bias, epilogue=epilogue)
    torch.testing.assert_close(result, reference(a.float() @ b.float() + bias).half())


def test_an_epilogue_sees_the_current_value_of_what_it_captures():
    a, scale = torch.ones(1, 1), [1.0]

    def scaled(x):
        return x * scale[0]

    with mh.simulate("gfx942"):
        for scale[0] in (1.5, 1.5 + 2**-23):
            assert kernels.gemm(a, a, epilogue=scaled).item() == scale[0]


def test_offsets_beyond_32_bits():
    memory = torch.empty((1 << 31) + 64, dtype=torch.half)  # only a few pages are ever touched
    a, b = memory.as_strided((3, 16), ((1 << 30) + 8, 1)), whole_numbers((16, 8), torch.half)
    a.copy_(whole_numbers((3, 16), torch.half, 1))
    with mh.simulate("gfx942"):
        assert torch.equal(kernels.gemm(a, b), (a.float() @ b.float()).half())


def test_empty_sizes():
    with mh.simulate("gfx942"):
        assert kernels.gemm(torch.ones(0, 4), torch.ones(4, 3)).shape == (0, 3)
        result = kernels.gemm(torch.ones(2, 0), torch.ones(0, 3), bias=torch.arange(3.0))
    assert result.tolist() == [[0, 1, 2]] * 2


def test_a_changing_size_reuses_its_kernel():
    b = whole_numbers((64, 64), torch.half)
    with mh.simulate("gfx942") as run:
        for m in (3, 17, 61):
            a = whole_numbers((m, 64), torch.half)
            assert torch.equal(kernels.gemm(a, b), (a.float() @ b.float()).half())
    assert len({launch.binary for launch in run.launches}) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"b": torch.ones(5, 4)}, ValueError, "K differs"),
        ({"b": torch.ones(4, 4).half()}, TypeError, "'b' is float16"),
        ({"bias": torch.ones(3)}, ValueError, "'bias' has shape"),
        ({"epilogue": "tanh"}, ValueError, "'epilogue'"),
        ({"epilogue": torch.relu}, TypeError, "'epilogue'"),
        ({"out": torch.ones(4).expand(4, 4)}, ValueError, "'out' overlaps"),
    ],
)
def test_bad_arguments(options, error, message):
    with mh.simulate("gfx942"), pytest.raises(error, match=message):
        kernels.gemm(**{"a": torch.ones(4, 4), "b": torch.ones(4, 4), **options})


@pytest.mark.parametrize(
    ("arch", "transposed"),
    [("gfx942", False), ("gfx1151", True), ("sm_90a", True)],
)
def test_large_tiles_have_no_bank_conflicts_and_no_scratch(arch, transposed):
    a = torch.empty(4096, 4096, dtype=torch.bfloat16)
    with mh.simulate(arch, launcher=lambda *_: None) as run:
        kernels.gemm(a, a.T if transposed else a)
    report = run.launches[0].report
    assert (report.lds_conflicts, report.scratch_bytes) == (0, 0)
    assert report.matrix_instructions


def run_both(device):
    a, b = whole_numbers((70, 72), torch.half), whole_numbers((40, 72), torch.half, 1).T
    x = whole_numbers((1, 6, 6, 8), torch.half).permute(0, 3, 1, 2)
    weight = whole_numbers((16, 3, 3, 8), torch.half).permute(0, 3, 1, 2)
    product = kernels.gemm(a.to(device), b.to(device))
    assert torch.equal(product.cpu(), (a.float() @ b.float()).half())
    image = kernels.conv2d(x.to(device), weight.to(device), padding=1)
    assert torch.equal(image.cpu(), functional.conv2d(x.float(), weight.float(), padding=1).half())
    image = kernels.conv2d(x.to(device), weight[:8, :1].to(device), groups=8)
    assert torch.equal(
        image.cpu(), functional.conv2d(x.float(), weight[:8, :1].float(), groups=8).half()
    )
    a, b = whole_numbers((2, 4096), torch.half), whole_numbers((24, 4096), torch.half, 1).T
    assert torch.equal(
        kernels.gemm(a.to(device), b.to(device)).cpu(), (a.float() @ b.float()).half()
    )


def test_machine_code():
    with mh.simulate("gfx942", emulator()):
        run_both("cpu")


@pytest.mark.gpu
def test_on_the_gpu():
    run_both("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("left", ["rows", "columns"])
@pytest.mark.parametrize("right", ["rows", "columns"])
def test_large_ragged_tiles_on_the_gpu(left, right):
    a, b = (whole_numbers((2504, 2504), torch.half, seed).cuda() for seed in (1, 2))
    a, b = a if left == "rows" else a.T, b if right == "rows" else b.T
    for _ in range(3):  # the later calls are replayed
        result = kernels.gemm(a, b, bias=a[0], epilogue="relu")
        assert torch.equal(result, (a.double() @ b.double() + a[0]).relu().half())
