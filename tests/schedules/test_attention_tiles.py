"""The attention tiles fit each chip, and the tuner can replace them."""

import os
from dataclasses import replace

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.arch import AMD_FAMILIES
from memhammer.kernels._attention.dispatch import launch_prefill
from memhammer.kernels._integrations import vllm
from memhammer.tuning import tuned
from tests.kernels.batches import Batch

LIGHT = Batch(((1, 1),), heads=14, block=48, window=9, softcap=30.0, sinks=True)
HEAVY = replace(LIGHT, alibi="linear", qq_bias=True, fp8=torch.float8_e4m3fn)
SHAPES = [("gfx1151", replace(LIGHT, size=128)), ("gfx1151", replace(HEAVY, size=256))]
if os.environ.get("MEMHAMMER_THOROUGH"):
    SHAPES = [
        (arch, replace(batch, size=size))
        for arch in AMD_FAMILIES
        for batch in (LIGHT, HEAVY)
        for size in (64, 128, 184, 256)
    ]


@pytest.mark.parametrize(("arch", "batch"), SHAPES)
def test_no_scratch_memory(arch, batch):
    with mh.simulate(arch):
        config = vllm.checked(**batch.build().arguments).config
    program = launch_prefill.program(arch, config, tiles=launch_prefill.default_tiles(arch, config))
    assert program.report.scratch_bytes == 0


def test_a_tuned_candidate_is_launched_and_right():
    built = Batch().build()
    with mh.simulate("gfx942") as run:
        with tuned.trying() as asked:
            kernels.unified_attention(**built.arguments, decode=False)
        assert asked[0].key.startswith("attention -t float16 -head_dim_qk 32")
        candidates = asked[0].candidates
        built.arguments["out"].zero_()
        with tuned.trying(
            asked[0].kernel, next(t for t in candidates if t.waves == 8 and t.shared_queries)
        ):
            kernels.unified_attention(**built.arguments, decode=False)
    built.check()
    assert [launch.block[1] for launch in run.launches if "attention" in launch.kernel] == [4, 8]
