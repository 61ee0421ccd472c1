"""Training on a real GPU. Run it under compute-sanitizer too."""

import os

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from memhammer import kernels
from tests.kernels.attention.training_cases import Training, random_training, soft_score, stripes

pytestmark = pytest.mark.gpu
CAUSAL = Training(((700, 700),) * 2, heads=8, kv_heads=2, size=128, causal=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MEMHAMMER_GPU_SEEDS", "24"))))
def test_random_shapes_and_options(seed):
    random_training(seed, longest=600).check(seed, "cuda")


@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_common_heads(size):
    Training(CAUSAL.lengths, heads=4, size=size, dtype=torch.bfloat16, causal=True).check(0, "cuda")


def step(attend, learned, incoming):
    leaves = [x.detach().requires_grad_() for x in learned]
    return torch.autograd.grad(attend(*leaves), leaves, incoming)


def causal(q, k, v, **options):
    return kernels.attention(q, k, v, is_causal=True, **options)


def test_the_same_inputs_give_the_same_bits():
    learned, _, incoming = CAUSAL.inputs(0, "cuda")
    first = step(causal, learned, incoming)
    for _ in range(10):
        assert all(map(torch.equal, step(causal, learned, incoming), first))


def test_memory_grows_with_the_length():
    q = torch.randn(1, 2, 65536, 64, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(lambda *qkv: causal(*qkv, dropout_p=0.1), (q, q, q), q)
    assert torch.cuda.max_memory_allocated() - before < 5 * q.nbytes


def test_each_replay_of_a_graph_drops_other_weights_in_both_passes():
    """With V and dO the identity, the output is the weights, and dV is their transpose."""
    q, k = torch.randn(2, 1, 1, 64, 64, device="cuda").half()
    eye = torch.eye(64, device="cuda").half()[None, None]

    def both():
        v = eye.clone().requires_grad_()
        out = kernels.attention(q, k, v, dropout_p=0.5)
        return out.detach(), torch.autograd.grad(out, v, eye)[0]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        out, dv = both()
    masks = []
    for seed in (1, None, 1):
        _ = seed and torch.manual_seed(seed)
        graph.replay()
        masks.append(out > 0)
        assert torch.equal(dv.mT > 0, masks[-1]) and 0.45 < masks[-1].float().mean() < 0.55
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_gives_the_same_bits(dynamic):
    learned, _, incoming = CAUSAL.inputs(0, "cuda")

    def attend(q, k, v):
        return causal(q, k, v, score_mod=soft_score, mask_mod=stripes)

    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic)
    assert all(map(torch.equal, *(step(f, learned, incoming) for f in (compiled, attend))))


@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_is_replaced_under_autocast(compiled):
    learned, _, incoming = CAUSAL.inputs(0, "cuda")

    def attend(*qkv):
        with torch.autocast("cuda"):
            return sdpa(*(x.float() for x in qkv), is_causal=True, enable_gqa=True)

    with kernels.replace_sdpa() as calls:
        got = step(torch.compile(attend, fullgraph=True) if compiled else attend, learned, incoming)
    assert calls.served and not calls.passed_on
    assert all(map(torch.equal, got, step(causal, learned, incoming)))
