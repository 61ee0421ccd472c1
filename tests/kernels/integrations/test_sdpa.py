import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa  # before it is replaced
from torch.utils.checkpoint import checkpoint

import memhammer as mh
from memhammer import kernels
from tests.kernels.attention.training_cases import Training

CASE = Training(((37, 50),), causal=True)
Q, K, V = CASE.inputs()[0]


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    "attend",
    [
        causal,
        lambda *qkv: checkpoint(causal, *qkv, use_reentrant=False),
        lambda *qkv: causal(*(x[0] for x in qkv))[None],
        torch.compile(causal, fullgraph=True, backend="aot_eager"),
    ],
    ids=["eager", "checkpointed", "three dimensions", "compiled"],
)
def test_unchanged_code_trains_with_our_kernels(attend):
    leaves = [x.detach().requires_grad_() for x in (Q, K, V)]
    with mh.simulate("gfx942") as run:
        with kernels.replace_sdpa() as calls:
            ours = torch.autograd.grad(attend(*leaves).sum(), leaves)
        want = torch.autograd.grad(kernels.attention(*leaves, is_causal=True).sum(), leaves)
    assert calls.served and not calls.passed_on and len(run.launches) >= 8
    assert all(map(torch.equal, ours, want))


def test_what_was_traced_before_does_not_decide_for_later_traces():
    def trace():
        torch.compiler.reset()
        torch.compile(causal, fullgraph=True, backend="aot_eager")(Q, K, V)

    with mh.simulate("gfx942") as run:
        trace()
        with kernels.replace_sdpa() as calls:
            trace()
        served = len(run.launches)
        trace()
    assert calls.served and len(run.launches) == served > 0


def test_it_stays_on_until_the_last_is_closed():
    first, second = kernels.replace_sdpa(), kernels.replace_sdpa()
    first.close()
    thread = threading.Thread(target=causal, args=(Q, K, V))
    thread.start(), thread.join(), second.close(), causal(Q, K, V)
    assert not first.passed_on and list(second.passed_on.values()) == [1]
    assert "1 passed on to PyTorch: 'query' is on the CPU" in str(second)


def with_math_only():
    with sdpa_kernel(SDPBackend.MATH):
        return causal(Q, K, V)


@pytest.mark.parametrize(
    ("why", "call"),
    [
        ("float32", lambda: causal(Q.float(), K.float(), V.float())),
        ("head size 12", lambda: causal(Q[..., :12], K[..., :12], V)),
        ("dimensions", lambda: causal(Q[None], K[None], V[None])),
        ("broadcast", lambda: sdpa(Q.expand(2, -1, -1, -1), K, V)),
        ("needs a gradient", lambda: sdpa(Q, K, V, torch.zeros(37, 50).half().requires_grad_())),
        ("16 bytes", lambda: causal(Q[..., 1:9], K[..., 1:9], V)),
        ("torch.func", lambda: torch.func.grad(lambda q: causal(q, K, V).sum())(Q)),
        ("math back end", with_math_only),
    ],
)
def test_a_call_that_we_do_not_serve_goes_to_pytorch_with_the_reason(why, call):
    want = call()
    with mh.simulate("gfx942") as run, kernels.replace_sdpa() as calls:
        assert torch.equal(call(), want)
    assert not run.launches and not calls.served and why in next(iter(calls.passed_on))


def test_pytorch_reports_a_call_that_is_wrong():
    with mh.simulate("gfx942"), kernels.replace_sdpa(), pytest.raises(RuntimeError):
        sdpa(Q, K, V, torch.ones(3, 3, dtype=torch.bool))
