"""Decode attention: its results, its segments, and when it is chosen."""

import os
import random
import re
from dataclasses import replace

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.arch import AMD_FAMILIES
from tests.kernels.batches import Batch, random_batch
from tests.support import ARCHS, emulator

THOROUGH = bool(os.environ.get("MEMHAMMER_THOROUGH"))
SPLIT, MERGE, PREFILL = "decode_attention", "merge_segments", "unified_attention"
# One configuration serves most tests, so that it is compiled once.
SMALL = Batch(((1, 700), (3, 17), (1, 0), (0, 9), (8, 300)), heads=4, kv_heads=2, size=64)


def run(built, arch="sm_90a", launcher=None, entry=kernels.unified_attention, **changes):
    with mh.simulate(arch, launcher) as simulation:
        entry(**built.arguments | changes)
    built.check()
    return simulation.launches


def names(batch, **changes):
    return [launch.kernel for launch in run(batch.build(), **changes)]


def random_decodes(seed):
    rng = random.Random(seed)
    queries = {most: rng.choice([1, 1, rng.randint(0, 8)]) for most in (9, 1300, 200)}
    lengths = [(n, n + rng.randrange(most)) for most, n in queries.items()]
    return replace(random_batch(seed), lengths=((1, 3), *lengths))


def plan(batch, arch="sm_90a"):
    """The arguments of the first pass, as a launcher gets them."""
    seen = []
    with mh.simulate(arch, lambda *launch: seen.append(launch)):
        kernels.decode_attention(**batch.build().arguments)
    return seen[0]


@pytest.mark.parametrize("arch", ARCHS)
def test_mixed_query_lengths_in_several_segments(arch):
    batch = replace(SMALL, lengths=((1, 2100 if arch == "gfx942" else 700), *SMALL.lengths[1:]))
    launches = run(batch.build(), arch, entry=kernels.decode_attention)
    assert [launch.kernel for launch in launches] == [SPLIT, MERGE]


@pytest.mark.parametrize("seed", range(120 if THOROUGH else 2))
def test_random_shapes_layouts_and_options(seed):
    archs = (*ARCHS, "gfx1201", "gfx950", "sm_80")
    run(random_decodes(seed).build(), archs[seed % len(archs)], entry=kernels.decode_attention)


def test_sinks_count_once_and_hidden_segments_weigh_nothing():
    def mask(head, query, key):
        return (key >= 400) & (head > 0)

    built = replace(SMALL, sinks=True, mask_mod=mask).build()
    options = {"scale": SMALL.scale, "sinks": built.arguments["sinks"], "mask_mod": mask}
    with mh.simulate("sm_90a") as simulation:
        out, lse = kernels.paged_attention(
            *built.operands, **options, max_seqlen_q=8, return_lse=True
        )
    assert simulation.launches[-1].kernel == MERGE
    built.check(out)
    torch.testing.assert_close(lse.double(), built.want_lse, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "changes",
    [{"heads": 40, "kv_heads": 1, "size": 16}, {"heads": 1, "kv_heads": 1, "size": 512}],
    ids=["large group", "large head"],
)
def test_waves_share_out_rows_and_columns(changes):
    run(replace(SMALL, lengths=((2, 270), (1, 5)), **changes).build(), "gfx942")


def test_dense_tensors():
    rng = torch.Generator().manual_seed(0)
    shapes = ((2, 4, 3, 16), (2, 2, 300, 16), (2, 2, 300, 16))
    q, k, v = (torch.randn(shape, generator=rng).half() for shape in shapes)
    with mh.simulate("sm_90a") as simulation:
        out = kernels.attention(q, k, v, enable_gqa=True)
    want = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), enable_gqa=True
    )
    assert [launch.kernel for launch in simulation.launches] == [SPLIT, MERGE]
    torch.testing.assert_close(out.double(), want, rtol=0, atol=4e-3)


def test_batches_without_queries_or_keys():
    for lengths in (((0, 300),), ((1, 0), (2, 0)), ((5, 2),)):
        run(replace(SMALL, lengths=lengths).build())


def test_more_sequences_than_one_scan_holds():
    lengths = [(1, 1 + i % 7) for i in range(140)]
    lengths[63], lengths[64], lengths[139] = (2, 300), (1, 400), (1, 280)
    run(replace(SMALL, lengths=lengths).build())


def test_stale_host_figures_change_no_result():
    assert names(SMALL, max_seqlen_k=1) == [SPLIT]
    assert names(replace(SMALL, lengths=((19, 400), (1, 400))), max_seqlen_q=1) == [SPLIT, MERGE]


def test_one_segment_needs_no_merge():
    assert names(replace(SMALL, lengths=((1, 100), (2, 30)))) == [SPLIT]


@pytest.mark.parametrize("arch", ["gfx1151", "sm_90a"])
def test_sequences_that_are_all_cut_alike(arch):
    run(replace(SMALL, lengths=((1, 400), (4, 440), (2, 390))).build(), arch)
    run(replace(SMALL, lengths=((1, 9), (0, 0), (2, 130), (1, 1)) * 17).build(), arch)
    run(replace(SMALL, lengths=((19, 40), (1, 40), (1, 40))).build(), arch, max_seqlen_q=1)


def test_decodes_beside_a_prefill_get_the_decode_kernel():
    mixed = replace(SMALL, lengths=((1, 600), (9, 40), (8, 300)))
    assert names(mixed) == [PREFILL, SPLIT, MERGE]
    assert names(replace(SMALL, lengths=((9, 40), (9, 9)))) == [PREFILL]


def test_the_argument_and_the_variable_force_a_kernel(monkeypatch):
    short = replace(SMALL, lengths=((1, 40),))
    assert names(short, decode=False) == [PREFILL]
    monkeypatch.setenv("MEMHAMMER_DECODE", "0")
    assert names(short) == [PREFILL]
    assert names(short, decode=True) == [SPLIT]
    monkeypatch.setenv("MEMHAMMER_DECODE", "1")
    assert names(replace(SMALL, lengths=((9, 40),)))[:2] == [PREFILL, SPLIT]
    monkeypatch.setenv("MEMHAMMER_DECODE", "yes")
    with pytest.raises(ValueError, match="MEMHAMMER_DECODE"):
        names(short)


def test_can_decode_says_why_not(monkeypatch):
    fits, long = (replace(SMALL, lengths=((n, 40),)).build().arguments for n in (8, 9))
    with mh.simulate("gfx942") as simulation:
        assert kernels.can_decode(**fits)
        verdict = kernels.can_decode(**long)
        assert not verdict
        assert "max_seqlen_q" in verdict.reason
        with pytest.raises(ValueError, match="max_seqlen_q"):
            kernels.decode_attention(**long)
        monkeypatch.setenv("MEMHAMMER_DECODE", "0")
        assert "MEMHAMMER_DECODE" in kernels.can_decode(**fits).reason
    assert not simulation.launches
    assert long["out"].isnan().all()


def test_batch_shapes_and_lengths_share_one_binary():
    shapes = (((1, 30),), ((8, 900), (2, 2), (1, 77)))
    assert len({plan(replace(SMALL, lengths=lengths))[0] for lengths in shapes}) == 1


@pytest.mark.parametrize("arch", AMD_FAMILIES if THOROUGH else ["gfx1151"])
def test_machine_code(arch):
    batch = Batch(((1, 2100 if THOROUGH else 270), (3, 20)), heads=2, kv_heads=2, size=64)
    first, _ = run(batch.build(), arch, emulator())
    assert first.result["metadata"][".private_segment_fixed_size"] == 0
    executed = " ".join(first.result["opcodes"])
    for wanted in ("dot2", "mfma|wmma", "global_load_(b128|dwordx4)", "s_load"):
        assert re.search(wanted, executed), wanted


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_a_graph_replays_other_lengths_with_the_same_bits(size):
    batch = replace(SMALL, size=size, scale=size**-0.5, lengths=((1, 9000), (4, 33), (2, 2500)))
    built = batch.build(device="cuda")
    given, lengths = built.arguments, built.arguments["seqused_k"].clone()
    kernels.decode_attention(**given)
    eager = given["out"].clone()
    given["seqused_k"].fill_(4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernels.decode_attention(**given | {"max_seqlen_k": 4})
    given["seqused_k"].copy_(lengths)
    given["out"].fill_(torch.nan)
    graph.replay()
    built.check()
    assert torch.equal(given["out"], eager)


@pytest.mark.gpu
def test_streams_run_side_by_side():
    batch = replace(SMALL, lengths=((1, 20000), (3, 700)))
    pairs = [(torch.cuda.Stream(), batch.build(seed, "cuda")) for seed in range(2)]
    torch.cuda.synchronize()
    for stream, built in pairs * 50:
        with torch.cuda.stream(stream):
            kernels.decode_attention(**built.arguments)
    torch.cuda.synchronize()
    for _, built in pairs:
        built.check()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_random_batches_on_the_gpu(seed):
    built = random_decodes(seed).build(device="cuda")
    kernels.decode_attention(**built.arguments)
    built.check()
