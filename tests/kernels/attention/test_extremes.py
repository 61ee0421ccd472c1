"""Attention where float32 is coarse, and where weights are subnormal in float16."""

import functools
import runpy
from pathlib import Path

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from tests.support import emulator

SIZE, PAGE = 64, 16
OPTIONS = {
    "plain": {},
    "softcap": {"softcap": 1e12},
    "sinks": {"sinks": torch.tensor([-3e38])},
    "alibi": {"alibi_slopes": torch.zeros(1)},
}


def attend(q, k, v, arch, decode, launcher=None, scale=0.125, softcap=0.0, **options):
    """One query, [size], over [keys, size]. Also gives the names of the kernels that ran."""
    out, as_int32 = torch.empty(1, 1, SIZE, dtype=q.dtype), {"dtype": torch.int32}
    with mh.simulate(arch, launcher) as run:
        kernels.unified_attention(
            q.view(1, 1, SIZE),
            *(x.reshape(-1, PAGE, 1, SIZE) for x in (k, v)),
            out,
            cu_seqlens_q=torch.tensor([0, 1], **as_int32),
            max_seqlen_q=1,
            seqused_k=torch.tensor([len(k)], **as_int32),
            max_seqlen_k=len(k),
            softmax_scale=scale,
            causal=True,
            window_size=(-1, -1),
            block_table=torch.arange(len(k) // PAGE, **as_int32)[None],
            softcap=softcap,
            **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
            decode=decode,
            **options,
        )
    return out.flatten().double(), [launch.kernel for launch in run.launches]


def ramp(keys, dtype):
    """Values whose mean shows whether all parts of the sequence weigh alike."""
    return torch.linspace(0, 1, keys)[:, None].repeat(1, SIZE).to(dtype)


@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "split_keys"])
@pytest.mark.parametrize("option", OPTIONS)
def test_huge_equal_scores_give_the_mean(option, decode):
    keys = 2064 if decode else 80
    v = ramp(keys, torch.bfloat16)
    for size, sign in ((700, 1), (30000, -1), (133120, 1), (1e15, -1), (1e18, 1)):
        k = torch.full((keys, SIZE), size, dtype=torch.bfloat16)
        got, launched = attend(sign * k[0], k, v, "gfx942", decode, **OPTIONS[option])
        assert ("merge_segments" in launched) == decode
        torch.testing.assert_close(got, v.double().mean(0), atol=4e-3, rtol=0)


@pytest.mark.parametrize("emulated", [False, pytest.param(True, marks=pytest.mark.machine_code)])
def test_float16_weights_stay_in_range_at_every_magnitude(emulated):
    """Scores rise by a step too small to move the lagging maximum, or by one rounding."""
    launcher, v = emulator() if emulated else None, torch.ones(80, SIZE).half()
    k = torch.zeros(80, SIZE).half()
    k[:, 0], k[64:, 1] = 2048, 1
    for exponent in range(20, 34, 3 if emulated else 1):
        for scale in (0.6932, 1.37):
            q = torch.zeros(SIZE).half()
            q[0], q[1] = 49152, 4.8 / 2.0 ** (exponent - 27) / scale
            got, _ = attend(q, k, v, "gfx90a", False, launcher, scale * 2.0 ** (exponent - 27))
            torch.testing.assert_close(got, v[0].double(), atol=2e-3, rtol=0)


def one_key_above(keys, gap):
    q, k = torch.zeros(SIZE).half(), torch.zeros(keys, SIZE).half()
    q[0], k[0, 0] = 8, gap
    return q, k, torch.ones(keys, SIZE).half()


@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "split_keys"])
@pytest.mark.parametrize("options", [{}, {"softcap": 200.0}], ids=["plain", "softcap"])
def test_small_weights_survive_a_chip_that_flushes(options, decode):
    for gap in (10, 12):
        got, _ = attend(*one_key_above(2064, gap), "gfx90a", decode, **options)
        torch.testing.assert_close(got, torch.ones(SIZE).double(), atol=1e-3, rtol=0)


@functools.cache
def tutorial():
    names = runpy.run_path(str(Path(__file__).parents[3] / "tutorials/4_flash_attention.py"))
    return mh.compile(names["attention"], "gfx90a")


@pytest.mark.parametrize("huge", [False, True])
def test_the_tutorial(huge):
    q, k, v = (x.expand(2, 128, SIZE).contiguous() for x in one_key_above(128, 10))
    q, k, out = q + 30000 * huge, k + 30000 * huge, torch.empty_like(v)
    with mh.simulate("gfx90a"):
        tutorial()(q, k, v, out)
    torch.testing.assert_close(out, v, atol=1e-3, rtol=0)
