"""GEMM and convolution on fp8 and int8, and scales."""

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from tests.kernels.test_gemm import whole_numbers
from tests.support import emulator

E4M3, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2


def int8(*shape, seed=0):
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(seed)).char()


def powers_of_two(*shape):
    """Scaling by them is exact."""
    return 2 ** whole_numbers(shape, torch.float32, 5)


@pytest.mark.parametrize(
    ("arch", "types", "a_scale", "b_scale"),
    [
        ("gfx942", (FNUZ, FNUZ), powers_of_two(70, 1), powers_of_two(1, 40)),
        ("gfx942", (E4M3, E4M3), 0.5, torch.tensor(4.0)),
        ("sm_90a", (E4M3, E5M2), powers_of_two(70), powers_of_two(40)),
    ],
)
def test_fp8_with_scales(arch, types, a_scale, b_scale):
    a, b = whole_numbers((70, 80), types[0]), whole_numbers((40, 80), types[1], 1).T
    bias = whole_numbers((40,), torch.bfloat16)
    with mh.simulate(arch):
        result = kernels.gemm(a, b, a_scale=a_scale, b_scale=b_scale, bias=bias)
    expected = torch.as_tensor(a_scale).reshape(-1, 1) * (a.float() @ b.float()) * b_scale + bias
    assert result.dtype == torch.bfloat16 and torch.equal(result, expected.bfloat16())


@pytest.mark.parametrize(("arch", "depth"), [("gfx1151", 37), ("sm_90a", 2048)])
def test_int8_sums_are_exact(arch, depth):
    a, b, bias = int8(2, 9, depth), int8(depth, 48, seed=1), int8(48).int() << 20
    a[0, 0], b[:, 0] = -128, -127  # past what float32 counts exactly
    with mh.simulate(arch):
        result = kernels.gemm(a, b, bias=bias, epilogue="relu")
    assert result.dtype == torch.int32 and torch.equal(result, (a.int() @ b.int() + bias).relu())


def test_scaled_int8_gives_floats():
    a, b, scale = int8(5, 32), int8(16, 32, seed=1).T, powers_of_two(16)
    with mh.simulate("gfx942"):
        result = kernels.gemm(a, b, b_scale=scale)
    assert result.dtype == torch.float32 and torch.equal(result, (a.int() @ b.int()) * scale)


@pytest.mark.parametrize("groups", [1, 16])
def test_int8_convolution(groups):
    x = int8(2, 7, 7, 16).permute(0, 3, 1, 2)
    weight = int8(16, 3, 3, 16 // groups, seed=1).permute(0, 3, 1, 2)
    with mh.simulate("gfx942"):
        result = kernels.conv2d(x, weight, padding=1, groups=groups)
    assert torch.equal(
        result, torch.conv2d(x.double(), weight.double(), None, 1, 1, 1, groups).int()
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"a_scale": torch.ones(6)}, ValueError, "one for each row"),
        ({"b_scale": torch.ones(4, 1)}, ValueError, "one for each column"),
        ({"a_scale": torch.ones(4).half()}, TypeError, "'a_scale' must be a number or float32"),
        ({"a_scale": 2, "out": torch.ones(4, 6).int()}, TypeError, "give floats"),
        ({"b": torch.ones(8, 6).to(E4M3)}, TypeError, "'b' is float8_e4m3fn"),
        ({"a": int8(4, 8).byte(), "b": int8(8, 6).byte()}, TypeError, "uint8 is not supported"),
    ],
)
def test_bad_arguments(options, error, message):
    with mh.simulate("gfx942"), pytest.raises(error, match=message):
        kernels.gemm(**{"a": int8(4, 8), "b": int8(8, 6), **options})


def run_both(fp8, device="cpu", m=70, n=48, k=160):
    for dtype in (fp8, torch.int8):
        a, b = whole_numbers((m, k), dtype).to(device), whole_numbers((n, k), dtype, 1).to(device)
        for right in (b.T, b.T.contiguous()):
            scale = powers_of_two(m, 1).to(device)
            result = kernels.gemm(a, right, a_scale=scale)
            assert torch.equal(result, (a.float() @ right.float() * scale).to(result.dtype))


@pytest.mark.parametrize(("arch", "fp8"), [("gfx942", FNUZ), ("gfx950", E4M3), ("gfx1201", E5M2)])
def test_machine_code(arch, fp8):
    with mh.simulate(arch, emulator()):
        run_both(fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 70, 2000])
def test_on_the_gpu(m):
    run_both(E4M3, "cuda", m, 2064, 528)
