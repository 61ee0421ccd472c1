"""Attention on a real card: results, vLLM's results, and what a server does with it."""

import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from memhammer import kernels
from memhammer.benchmarks import vllm_peer
from tests.kernels.attention.edge_cases import CASES
from tests.kernels.attention.test_entry_points import check_operators, every_entry_point
from tests.kernels.batches import OPERANDS, TOLERANCE, Batch, random_batch, random_lengths

pytestmark = pytest.mark.gpu

MODELS = [
    Batch(heads=8, size=128, dtype=torch.bfloat16, layout="packed"),
    Batch(heads=2, size=64),
    Batch(heads=14, size=128, block=48, layout="hnd", alibi="linear", sinks=True),
    Batch(size=256, scale=1 / 16, dtype=torch.bfloat16, window=100, softcap=5.0),
    Batch(heads=10, size=96, block=544, causal=False),
    Batch(heads=16, size=64, window=128, sinks=True, dtype=torch.bfloat16),
    Batch(heads=8, size=128, fp8=torch.float8_e4m3fn, block=32),
    Batch(heads=40, kv_heads=1, size=80, alibi="sqrt"),
    Batch(size=128, qq_bias=True),
    Batch(size=512, scale=0.04),
]


def on_gpu(value):
    """With the same strides, and without touching more memory than the tensor spans."""
    if not isinstance(value, torch.Tensor):
        return value
    moved = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
    moved[-4096:] = value[-4096:]
    return moved


@pytest.mark.parametrize("part", range(4))
def test_reference_cases(part):
    for name, case in list(CASES.items())[part::4]:
        arguments, want = case.build()
        for decode in (False, None):
            moved = {name: on_gpu(value) for name, value in arguments.items()}
            kernels.unified_attention(**moved, decode=decode)
            assert (moved["out"].cpu() - want).abs().max() < TOLERANCE[case.dtype], name


@pytest.mark.parametrize("seed", range(16))
def test_random_options_and_the_same_bits_twice(seed):
    lengths = random_lengths(random.Random(seed), 300, 900)
    built = replace(random_batch(seed), lengths=lengths).build(seed, "cuda")
    kernels.unified_attention(**built.arguments)
    built.check()
    again = torch.empty_like(built.arguments["out"])
    kernels.unified_attention(**built.arguments | {"out": again})
    assert torch.equal(again, built.arguments["out"])


@pytest.mark.parametrize("model", range(len(MODELS)))
def test_random_batches_agree_with_vllm(model):
    folder = os.environ.get("MEMHAMMER_VLLM")
    if not folder and not vllm_peer.is_installed():
        pytest.skip("needs vLLM, or its two attention files in the folder MEMHAMMER_VLLM")
    theirs = vllm_peer.unified_attention(Path(folder) if folder else None)
    for seed in range(20 * model, 20 * model + 20):
        # vLLM reads past the end of a qq_bias that has fewer rows than a sequence has queries.
        lengths = random_lengths(random.Random(seed), 12 if MODELS[model].qq_bias else 400, 1500)
        built = replace(MODELS[model], lengths=lengths).build(seed, "cuda")
        out = built.arguments["out"]
        table = built.arguments["block_table"]
        built.arguments["block_table"] = torch.nn.functional.pad(table, (0, 128 - table.shape[1]))
        other = torch.empty_like(out)
        kernels.unified_attention(**built.arguments)
        theirs(**built.arguments | {"out": other})
        built.check()
        torch.testing.assert_close(out, other, rtol=0, atol=TOLERANCE[out.dtype])


def test_a_graph_replays_with_other_lengths():
    model = MODELS[0]
    held = replace(model, lengths=((100, 900),) * 4).build(0, "cuda").arguments
    kernels.unified_attention(**held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernels.unified_attention(**held)
    for lengths in (((1, 700), (90, 90), (0, 0), (5, 33)), ((1, 9), (1, 800), (2, 2), (100, 300))):
        built = replace(model, lengths=lengths).build(1, "cuda")
        for name in OPERANDS:
            new = built.arguments[name]
            held[name][tuple(map(slice, new.shape))] = new
        held["out"].fill_(torch.nan)
        graph.replay()
        built.check(held["out"][: len(built.want)])
        assert held["out"][len(built.want) :].isnan().all()


def test_the_operators_pass_opcheck():
    check_operators(Batch().build(0, "cuda"))


def test_inductor_compiles_one_graph():
    compiled = torch.compile(every_entry_point, fullgraph=True)
    for lengths in (((17, 20),), ((19, 40), (2, 9))):
        built = Batch(lengths, layout="packed").build(0, "cuda")
        for out in compiled(built.arguments, built.operands):
            built.check(out)


def test_dense_attention_with_a_custom_score():
    q, k, v = torch.randn(3, 2, 4, 700, 64, device="cuda").half()
    bias, position = torch.randn(4, 1400, device="cuda"), torch.arange(700, device="cuda")
    out = kernels.attention(q, k, v, score_mod=lambda s, h, i, j: s + bias[h, i - j])
    want = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), bias[:, position[:, None] - position]
    )
    torch.testing.assert_close(out.float(), want, rtol=0, atol=TOLERANCE[out.dtype])
