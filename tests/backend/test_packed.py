"""Casts to and from fp8, and small integers as 16-bit floats: simulated, emulated and on a GPU."""

import pytest
import torch

import memhammer as mh
from tests.support import emulator, parse

COUNT = 2048
FP8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
PLACES = [
    "simulator",
    *(
        pytest.param(arch, marks=pytest.mark.machine_code)
        for arch in ("gfx942", "gfx950", "gfx1151", "gfx1201")
    ),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
# The last elements of a row do not fill a vector, so they are converted one by one.
ELEMENTWISE = """
@T.prim_func(s_tir=True)
def convert(A: T.Buffer(({count},), "{source}"), B: T.Buffer(({count}, {parts}), "{target}")):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        for i, j in T.grid({count} - 64, {parts}):
            B[i, j] = {value}
        for i, j in T.grid(63, {parts}):
            B[{count} - 63 + i, j] = {tail}
        for j in range({parts}):
            B[{count} - 64, j] = {one}
"""


def program(source, target, value, parts=1, count=COUNT):
    at = {"value": "i", "tail": f"{count} - 63 + i", "one": f"{count} - 64"}
    texts = {name: value.replace("x", f"A[{index}]") for name, index in at.items()}
    sizes = {"count": count, "parts": parts}
    return parse(ELEMENTWISE.format(source=source, target=target, **sizes, **texts))


def computed(place, x, target, value, parts=1):
    func = program(str(x.dtype).removeprefix("torch."), target, value, parts, len(x))
    out = torch.zeros(len(x), parts, dtype=getattr(torch, target))
    if place == "cuda":
        x, out = x.cuda(), out.cuda()
        mh.compile(func, mh.current_arch(x))(x, out)
        return out.cpu()
    arch, launcher = ("gfx942", None) if place == "simulator" else (place, emulator())
    with mh.simulate(arch, launcher):
        mh.jit(lambda _: func)(arch)(x, out)
    return out


def assert_same(got, want):
    got, want = got.float().flatten(), want.float().flatten()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


def every_value(name, count):
    return torch.arange(count).to(torch.uint8).view(getattr(torch, name))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", FP8)
def test_a_cast_to_fp8_rounds_as_pytorch_does(name, place):
    exact = every_value(name, 128).float().nan_to_num(480, 65536)
    ties = (exact + torch.cat([exact[1:], exact[-1:] * 16 / 15])) / 2
    near = [ties.nextafter(torch.tensor(end)) for end in (0, torch.inf)]
    odd = torch.tensor([1e-30, 1e-44, 1e9, 3e38, torch.inf, torch.nan, 464, 61440])
    x = torch.cat([exact, ties, *near, odd.repeat(8)])
    x = torch.cat([x, -x])
    # PyTorch has saturated this format only since 2.13.
    want = (x.clamp(-448, 448) if name == "float8_e4m3fn" else x).to(getattr(torch, name))
    assert_same(computed(place, x, name, f'T.Cast("{name}", x)'), want)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", FP8)
def test_every_fp8_value_widens_exactly(name, place):
    x = every_value(name, 1088)
    for target in ("float16", "bfloat16", "float32"):
        assert_same(computed(place, x, target, f'T.Cast("{target}", x)'), x)


UNPACKED = {  # the type of a word, its fields, and how to get one in TVMScript and in PyTorch
    "offset": ("int32", 8, "(x >> 4 * j & 15) - 8", lambda x, j: (x >> 4 * j & 15) - 8),
    "signed": ("int32", 8, "x << 28 - 4 * j >> 28", lambda x, j: (x >> 4 * j & 15 ^ 8) - 8),
    "flipped": ("int32", 8, "(x >> 4 * j & 15 ^ 8) - 8", lambda x, j: (x >> 4 * j & 15 ^ 8) - 8),
    "bytes": ("uint8", 2, "x >> T.uint8(4 * j) & T.uint8(15)", lambda x, j: x >> 4 * j & 15),
    "three bits": ("int32", 8, "x >> 3 * j & 7", lambda x, j: x >> 3 * j & 7),
    "int8": ("int8", 1, "x", lambda x, j: x),
}


@pytest.mark.parametrize("place", [PLACES[0], PLACES[1], PLACES[3], PLACES[-1]])
@pytest.mark.parametrize("target", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", UNPACKED)
def test_small_integers_unpack_exactly(kind, target, place):
    word, parts, value, reference = UNPACKED[kind]
    x = torch.randint(-(2**31), 2**31, (576,), generator=torch.Generator().manual_seed(0))
    x, half = x.to(getattr(torch, word)), getattr(torch, target)
    value = f'T.Cast("{target}", {value}) * T.{target}(0.3) + T.{target}(0.7)'
    want = reference(x.long()[:, None], torch.arange(parts)).to(half)
    want = want * torch.tensor(0.3, dtype=half) + torch.tensor(0.7, dtype=half)
    assert_same(computed(place, x, target, value, parts), want)


@pytest.mark.parametrize(
    ("arch", "source", "target", "value", "instruction"),
    [
        ("gfx942", "float32", "float8_e4m3fnuz", "x", "v_cvt_pk_fp8_f32"),
        ("gfx950", "float8_e4m3fn", "bfloat16", "x", "v_cvt_scalef32_pk_bf16_fp8"),
        ("gfx1201", "float8_e5m2", "float32", "x", "v_cvt_pk_f32_bf8"),
        ("sm_90a", "bfloat16", "float8_e4m3fn", "x", "cvt.rn.satfinite.e4m3x2.f32"),
        ("sm_90a", "float8_e4m3fn", "float16", "x", "cvt.rn.f16x2.e4m3x2"),
        ("gfx1151", "int32", "float16", "(x >> 4 * j & 15) - 8", "v_pk_add_f16"),
        ("sm_80", "int32", "bfloat16", "(x >> 4 * j & 15) - 8", "fma.rn.bf16x2"),
    ],
)
def test_conversions_take_two_at_a_time(arch, source, target, value, instruction):
    func = program(source, target, f'T.Cast("{target}", {value})', 8 if "j" in value else 1, 576)
    assert instruction in mh.compile(func, arch).assembly
