"""Gradients, dropout and packed sequences."""

import os
from dataclasses import replace

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.arch import AMD_FAMILIES, OLDER_FAMILIES
from memhammer.kernels._attention.scores import derivatives, modifiers
from tests.kernels.attention.training_cases import (
    Training,
    kept_by_dropout,
    random_training,
    soft_score,
    stripes,
)
from tests.support import emulator

THOROUGH = bool(os.environ.get("MEMHAMMER_THOROUGH"))
PLAIN = Training(((37, 50),), causal=True)
EVERYTHING = Training(
    ((37, 50), (3, 0), (0, 4), (9, 9)),
    packed=True,
    heads=3,
    size=24,
    value_size=16,
    dtype=torch.bfloat16,
    layout="any",
    window=20,
    softcap=3.0,
    sinks=True,
    score_mod=soft_score,
    mask_mod=stripes,
    dropout=0.2,
    lse=True,
)
ADDITIVE = Training(
    ((70, 80),) * 2, heads=1, size=16, dtype=torch.bfloat16, mask="additive", layout="heads inside"
)


@pytest.fixture
def simulation():
    with mh.simulate("gfx942") as run:
        yield run


def gradients(attend, learned):
    leaves = [x.detach().requires_grad_() for x in learned]
    return torch.autograd.grad(attend(*leaves).float().square().sum(), leaves)


@pytest.mark.parametrize(
    ("arch", "case"), [("gfx942", PLAIN), ("gfx1151", EVERYTHING), ("gfx942", ADDITIVE)]
)
def test_gradients_are_as_accurate_as_pytorchs(arch, case):
    with mh.simulate(arch):
        case.check()


@pytest.mark.skipif(not THOROUGH, reason="set MEMHAMMER_THOROUGH=1")
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_options(seed):
    with mh.simulate(("gfx942", "gfx1151", "gfx1201", "sm_90a", "gfx950", "gfx90a")[seed % 6]):
        random_training(seed).check(seed)


@pytest.mark.parametrize(("arch", "seed"), [("gfx942", 100), ("gfx1151", 101), ("gfx1201", 102)])
def test_gradients_as_machine_code(arch, seed):
    with mh.simulate(arch, emulator()):
        random_training(seed, longest=40, sizes=(64, 128)).check(seed)


@pytest.mark.skipif(not THOROUGH, reason="set MEMHAMMER_THOROUGH=1")
@pytest.mark.parametrize("options", ["causal", "all options"])
@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize("arch", AMD_FAMILIES + OLDER_FAMILIES)
def test_no_amd_chip_needs_scratch_memory(arch, size, options):
    case = PLAIN if options == "causal" else replace(EVERYTHING, packed=False, mask="additive")
    case = replace(case, lengths=((64, 64),), heads=4, size=size, value_size=0, layout="")
    learned, mask, _ = case.inputs()
    with mh.simulate(arch, launcher=lambda *_: None) as run:
        gradients(lambda *leaves: case.ours(leaves, mask)[0], learned)
    scratch = {launch.kernel: launch.report.scratch_bytes for launch in run.launches}
    assert "attention_key_gradients" in scratch and not any(scratch.values()), scratch


def test_rows_and_keys_that_see_nothing_have_zero_gradients(simulation):
    learned, mask, _ = ADDITIVE.inputs()
    dq, dk, dv = gradients(lambda *qkv: kernels.attention(*qkv, mask), learned)
    assert not dq[:, :, 1::9].any() and not dk[0, :, 40:].any() and not dv[0, :, 40:].any()
    assert dq.isfinite().all() and dq[:, :, 2].all()


def test_a_row_that_is_hidden_by_the_lowest_number_is_an_average(simulation):
    """Transformers' masks are so, and such a row's log-sum-exp has no digits left for the sum."""
    learned, mask, _ = ADDITIVE.inputs()
    mask = torch.full_like(mask, torch.finfo(mask.dtype).min)
    q, k, v = learned
    kernels.attention(q, k, v.requires_grad_(), mask).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 70 / 80))


def test_tiles_that_a_mask_hides_are_not_read(simulation):
    """A weight of 0 would not keep one document's NaN from the other."""
    case = replace(ADDITIVE, lengths=((256, 256),))
    document = torch.arange(256) // 128
    mask = torch.where(document[:, None] == document, 0, -torch.inf).to(case.dtype)
    learned = case.inputs()[0]
    clean = gradients(lambda *qkv: kernels.attention(*qkv, mask), learned)
    spoiled = [x.masked_fill(document[:, None] == 1, torch.nan) for x in learned]
    for got, want in zip(
        gradients(lambda *qkv: kernels.attention(*qkv, mask), spoiled), clean, strict=True
    ):
        assert torch.equal(got[:, :, :128], want[:, :, :128]) and got[:, :, 128:].isnan().all()


def test_backward_may_follow_the_simulation_and_repeats_its_bits():
    leaves = [x.requires_grad_() for x in PLAIN.inputs()[0]]
    with mh.simulate("gfx942"):
        out = kernels.attention(*leaves, is_causal=True)
    first, second = (torch.autograd.grad(out.sum(), leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_mask_that_changed_since_the_forward_pass_is_noticed(simulation):
    (q, k, v), mask, _ = ADDITIVE.inputs()
    out = kernels.attention(q.requires_grad_(), k, v, mask)
    mask.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_is_not_computed_is_an_error(simulation, compiled):
    (q, k, v), mask, _ = ADDITIVE.inputs()
    attend = kernels.attention
    if compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out = attend(q.requires_grad_(), k, v, mask.requires_grad_())
    with pytest.raises(NotImplementedError, match="no gradient for 'attn_mask'"):
        out.sum().backward()


def test_torch_compile_sees_one_graph_with_the_same_gradients():
    learned, _, incoming = EVERYTHING.inputs()
    results = []
    for attend in (
        EVERYTHING.ours,
        torch.compile(EVERYTHING.ours, fullgraph=True, backend="aot_eager"),
    ):
        leaves = [x.detach().requires_grad_() for x in learned]
        torch.manual_seed(0)
        with mh.simulate("gfx1151"):
            results.append(torch.autograd.grad(attend(leaves, None), leaves, incoming))
    assert all(map(torch.equal, *results))


def test_torch_compile_traces_a_score_function_as_eager_mode_does():
    bias, gain = torch.randn(4, 9), torch.tensor(0.5)

    def traced(x, width):
        def score_mod(score, head, query, key, sequence):
            score += 1 - 2 / abs(score) + bias[head, key - query] * gain + (-score).relu()
            return score.where(~(query - key < width) | (sequence > 0), 9 % key.long())

        custom, tensors = modifiers.trace(score_mod, lambda head, query, key: x[query] == x[key])
        return modifiers.spelled(custom), [t + 0 for t in tensors]

    compiled = torch.compile(traced, fullgraph=True, backend="eager")
    for width in (3, 4):
        (text, tensors), want = (f(torch.arange(width), width) for f in (compiled, traced))
        assert text == want[0] and all(map(torch.equal, tensors, want[1]))


def evaluated(term, score):
    args = [evaluated(arg, score) for arg in term.args]
    if term.op in ("input", "const"):
        return score if term.op == "input" else torch.tensor(float(term.text), dtype=score.dtype)
    names = {"truediv": "div", "max": "maximum", "min": "minimum"}
    return args[0] if term.op == "cast" else getattr(torch, names.get(term.op, term.op))(*args)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: s.exp() * s.exp2() - s.sin() / (s.cos() + 2),
        lambda s: (s * s).log() + s.abs().log2() + s.abs().log1p() + s.floor() + s.ceil() * s,
        lambda s: s.abs().sqrt() * s.square().rsqrt().tanh() + s.sigmoid() * s.erf(),
        lambda s: s**3 + 2**s + s.abs() ** s + s % 0.7,
        lambda s: torch.where(s > 0.3, s.clamp(max=1), -s.relu()) + torch.maximum(s, 2 * s),
    ],
)
def test_derivatives_are_autograds(function):
    score = torch.linspace(-2, 2, 30, dtype=torch.float64, requires_grad=True)
    term = modifiers.trace(lambda s, *_: function(s), None)[0].score
    (want,) = torch.autograd.grad(function(score).sum(), score)
    torch.testing.assert_close(evaluated(derivatives.derivative(term), score), want)


def test_dropout_keeps_the_right_share_with_no_pattern():
    place = torch.meshgrid(*map(torch.arange, (8, 256, 256)), indexing="ij")
    kept, other = (kept_by_dropout(torch.tensor([n, 0]), 0.25, *place) for n in (0, 1 << 20))
    noise, limit = (kept.double() - 0.75) / 0.1875**0.5, 4.5 / kept.numel() ** 0.5
    assert abs(noise.mean()) < limit and abs((noise * (other.double() - 0.75)).mean()) < limit
    spectrum = torch.fft.fftn(noise).abs().square() / noise.numel()
    assert spectrum.max() < 20  # of white noise, the largest of 2 ** 18 powers is about 13
    assert torch.fft.ifftn(spectrum).real.flatten()[1:].abs().max() < 1.3 * limit


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (ValueError, "between 0 and 1", {"dropout_p": 1.5}),
        (TypeError, "'dropout_p' must be a number", {"dropout_p": "0.1"}),
        (TypeError, "'cu_seqlens_q' must be int32", {"cu_seqlens_q": torch.ones(2)}),
        (ValueError, "'cu_seqlens_k' 3", {"cu_seqlens_k": torch.arange(3)}),
        (ValueError, "give 'cu_seqlens_k'", {"query": torch.ones(3, 1, 8).half()}),
    ],
)
def test_bad_packed_calls_are_explained(simulation, error, words, options):
    x = torch.ones(4, 1, 8).half()
    given = {"query": x, "key": x, "value": x, "cu_seqlens_q": torch.tensor([0, 4])}
    with pytest.raises(error, match=words):
        kernels.packed_attention(**given | options)
