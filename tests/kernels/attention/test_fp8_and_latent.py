"""fp8 queries and outputs, and MLA."""

import os
import re
from dataclasses import replace

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.arch import AMD_FAMILIES, OLDER_FAMILIES
from tests.kernels.batches import Batch
from tests.support import emulator

THOROUGH = bool(os.environ.get("MEMHAMMER_THOROUGH"))
FP8 = torch.float8_e4m3fn
QUANTIZED = Batch(((20, 600), (1, 300), (1, 5)), heads=2, kv_heads=1, fp8=FP8)
LATENT = Batch(((1, 270), (3, 40)), 10, 1, 576, 512, layout="latent", scale=1 / 24)


def test_fp8_queries_and_a_saturating_fp8_output():
    built = QUANTIZED.build(rounded=lambda q: (q * 4).to(FP8).to(q.dtype) / 4)
    given, scale = built.arguments, torch.tensor(1 / 400)
    options = {"q": (given["q"] * 4).to(FP8), "q_descale": torch.tensor(0.25).expand(3, 1)}
    out = given["out"].to(FP8)
    with mh.simulate("sm_90a"):
        kernels.unified_attention(**given | options | {"out": out}, output_scale=scale)
    want = (built.want / scale).clamp(-448, 448)
    assert (want.abs() == 448).any()
    torch.testing.assert_close(out.double(), want, rtol=2**-4, atol=4e-3 / scale.item())


def check_fp8_queries(batch, device="cpu"):
    built = batch.build(device=device, rounded=lambda q: (q * 4).to(batch.fp8).to(q.dtype) / 4)
    q = (built.arguments["q"] * 4).to(batch.fp8)
    scale = torch.tensor(0.25, device=device).expand(len(batch.lengths), 1)
    kernels.unified_attention(**built.arguments | {"q": q, "q_descale": scale})
    built.check()


FP8_BATCHES = {
    "prefill and decode": replace(QUANTIZED, lengths=((20, 70), (2, 90))),
    "latent": replace(LATENT, lengths=((1, 40),), fp8=FP8),
}


@pytest.mark.parametrize("kind", FP8_BATCHES)
@pytest.mark.parametrize(
    ("arch", "fp8", "instruction"),
    [
        ("gfx942", torch.float8_e4m3fnuz, "v_mfma.*fp8_fp8"),
        ("gfx950", FP8, "v_mfma.*(fp8_fp8|f8f6f4)"),
        ("gfx1201", FP8, "v_wmma.*fp8_fp8"),
    ],
)
def test_fp8_queries_are_multiplied_as_they_are(arch, fp8, instruction, kind):
    with mh.simulate(arch, emulator()) as run:
        check_fp8_queries(replace(FP8_BATCHES[kind], fp8=fp8))
    attending = [launch for launch in run.launches if "attention" in launch.kernel]
    assert attending and all(re.search(instruction, launch.assembly) for launch in attending)
    assert not any(launch.report.scratch_bytes for launch in attending)


@pytest.mark.parametrize(("arch", "is_native"), [("gfx1201", True), ("gfx942", False)])
def test_fp8_queries_are_widened_only_where_the_chip_lacks_their_format(arch, is_native):
    with mh.simulate(arch) as run:
        check_fp8_queries(replace(QUANTIZED, lengths=((20, 70),)))
    assert ("fp8_fp8" in run.launches[0].assembly) == is_native


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [((600, 900), (1, 700)), ((20, 70),)])
@pytest.mark.parametrize("kind", FP8_BATCHES)
def test_fp8_queries_on_the_gpu(kind, lengths):
    check_fp8_queries(replace(FP8_BATCHES[kind], lengths=lengths), "cuda")


def test_bfloat16_queries_outside_the_range_of_float16():
    """Decode multiplies an fp8 cache in float16."""
    built = replace(QUANTIZED, lengths=((2, 300),), dtype=torch.bfloat16).build()
    for gain in (2.0**40, 2.0**-40):
        changes = {"q": built.arguments["q"] * gain, "softmax_scale": QUANTIZED.scale / gain}
        with mh.simulate("sm_90a"):
            kernels.unified_attention(**built.arguments | changes)
        built.check()


def test_types_that_do_not_go_together_are_refused():
    given = Batch().build().arguments
    for name, culprit in (("q", "k"), ("out", "out")):
        with mh.simulate("gfx942"), pytest.raises(TypeError, match=f"'{culprit}'"):
            kernels.unified_attention(**given | {name: given[name].to(FP8)})


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"] if THOROUGH else ["sm_90a"])
def test_latent_attention(arch):
    built = LATENT.build()
    with mh.simulate(arch):
        kernels.unified_attention(**built.arguments)
    built.check()


def test_latent_attention_hides_what_a_mask_hides_in_an_fp8_cache():
    def mask(head, query, key):
        return key % 5 != 2

    built = replace(LATENT, lengths=((1, 50),), fp8=FP8, mask_mod=mask).build()
    options = {"k_scale": 0.25, "v_scale": 0.25, "mask_mod": mask}
    with mh.simulate("gfx1201"):
        built.check(kernels.paged_attention(*built.operands, **options))


def test_latent_values_must_lie_inside_the_keys():
    given = LATENT.build().arguments
    with mh.simulate("gfx942"), pytest.raises(ValueError, match="'v' must be a view"):
        kernels.unified_attention(**given | {"v": given["v"].clone()})
    assert given["out"].isnan().all()


@pytest.mark.parametrize("arch", (*AMD_FAMILIES, *OLDER_FAMILIES) if THOROUGH else ["gfx1151"])
def test_latent_machine_code_needs_no_scratch_memory(arch):
    built = replace(LATENT, lengths=((1, 40), (2, 20))).build()
    launcher = None if arch == "gfx1030" else emulator()  # which knows no gfx10
    with mh.simulate(arch, launcher) as run:
        kernels.unified_attention(**built.arguments)
    built.check()
    assert not any(launch.report.scratch_bytes for launch in run.launches)
