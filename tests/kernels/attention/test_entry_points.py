"""paged_attention, custom scores, merge_attention, dense attention and the operators."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode

import memhammer as mh
from memhammer import kernels
from memhammer.kernels._attention.scores import modifiers
from tests.kernels.batches import Batch

SCALE = Batch.scale


@pytest.fixture(autouse=True)
def simulation():
    torch.manual_seed(0)
    with mh.simulate("gfx942") as run:
        yield run


def close(got, want, tolerance=4e-3):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance)


def test_log_sum_exp_counts_the_sink_even_without_keys():
    built = Batch(((21, 70), (2, 0)), sinks=True).build()
    sinks = built.arguments["sinks"]
    out, lse = kernels.paged_attention(*built.operands, scale=SCALE, sinks=sinks, return_lse=True)
    built.check(out)
    close(lse, built.want_lse, 1e-4)


def test_custom_scores_read_tensors_as_pytorch_does():
    bias, gain, document = torch.randn(4, 140), torch.tensor(0.5), torch.arange(70) // 30

    def score_mod(score, head, query, key):
        near = torch.where((query - key).abs() < 4, score.clamp(min=-1), -score / 2)
        return (
            gain * near + torch.tanh(bias[head, key - query]) + (key % 3 == head) - key // 16 * 0.1
        )

    def mask_mod(head, query, key):
        return ((document[query] == document[key]) | (key == 0)) & ~(key % 7 == 5)

    # Slots that the mask hides from every query hold NaN.
    built = Batch(score_mod=score_mod, mask_mod=mask_mod).build()
    options = {"scale": SCALE, "score_mod": score_mod, "mask_mod": mask_mod}
    built.check(kernels.paged_attention(*built.operands, **options))

    # A NaN that a query sees reaches that query, and no other.
    built.arguments["v"][built.arguments["block_table"][0, 3], 3, 0, 9] = torch.nan
    out = kernels.paged_attention(*built.operands, mask_mod=mask_mod)
    assert out.isnan().any(2)[:, 0].nonzero()[:, 0].tolist() == list(range(2, 11))


def test_equal_functions_share_a_program_and_changed_closures_do_not():
    def traced(slope, table):
        return modifiers.trace(lambda s, h, q, k: s + slope * table[k], None)[0]

    assert traced(2.0, torch.zeros(5)) == traced(2.0, torch.ones(9))
    assert traced(2.0, torch.zeros(5)) != traced(3.0, torch.zeros(5))
    assert modifiers.parsed(modifiers.spelled(traced(2.0, torch.ones(5)))) == traced(
        2.0, torch.ones(5)
    )


@pytest.mark.parametrize(
    ("name", "function", "advice"),
    [
        ("score_mod", lambda s, h, q, k: s if q > k else 0, "torch.where"),
        ("score_mod", lambda s, h, q, k: torch.cumsum(s, 0), "cumsum"),
        ("score_mod", lambda s, h, q, k: q > k, "number"),
        ("score_mod", lambda s, h, q, k: torch.ones(3)[s], "integers"),
        ("score_mod", lambda s: s, "argument"),
        ("mask_mod", lambda h, q, k: q > k and k > 0, "&"),
        ("mask_mod", lambda h, q, k: q - k, "condition"),
        ("mask_mod", torch.ones(3), "function"),
    ],
)
def test_a_function_that_cannot_be_compiled_is_explained(name, function, advice):
    with pytest.raises(TypeError, match=f"'{name}'.*{advice}"):
        kernels.paged_attention(*Batch().build().operands, **{name: function})


def test_merging_parts_gives_the_whole():
    q, k, v = (torch.randn(1, 2, n, 32).half() for n in (20, 50, 50))
    cuts = [slice(0, 18), slice(18, 18), slice(18, 50)]
    parts = [kernels.attention(q, k[:, :, c], v[:, :, c], return_lse=True) for c in cuts]
    outs, lses = zip(*parts, strict=True)
    assert not outs[1].any() and (lses[1] == -torch.inf).all()
    outs[1].fill_(torch.nan)
    out, lse = kernels.merge_attention(outs, lses)
    close(out, sdpa(q.double(), k.double(), v.double()))
    close(lse, (q.double() @ k.double().mT * 32**-0.5).logsumexp(3), 1e-4)
    out, lse = kernels.merge_attention([outs[1]] * 3, torch.stack([lses[1]] * 3))
    assert not out.any() and (lse == -torch.inf).all()
    with pytest.raises(ValueError, match="'lses'"):
        kernels.merge_attention(outs, [x[0] for x in lses])


def additive_mask():
    mask = torch.randn(9, 40)
    mask[:, 30:] = -torch.inf
    mask[3] = torch.finfo(torch.float32).min
    return mask


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("sm_90a", {"is_causal": True, "scale": 0.3}),
        ("gfx1201", {"attn_mask": torch.arange(80).view(2, 1, 1, 40) % 3 > 0}),
        ("gfx950", {"attn_mask": additive_mask()}),
    ],
    ids=["causal", "boolean mask", "additive mask"],
)
def test_dense_attention_is_sdpa(arch, options):
    q = torch.randn(2, 9, 4, 24).half().transpose(1, 2)
    k, v = torch.randn(2, 2, 40, 24).half(), torch.randn(2, 2, 40, 40).half()
    with mh.simulate(arch):
        out = kernels.attention(q, k, v, **options)
    close(out, sdpa(q.float(), k.float(), v.float(), **options, enable_gqa=True))
    assert out.transpose(1, 2).is_contiguous()


def every_entry_point(arguments, operands):
    kernels.unified_attention(**arguments)
    out, lse = kernels.paged_attention(*operands, scale=SCALE, return_lse=True)
    return arguments["out"] * 1, kernels.merge_attention([out] * 3, [lse] * 3)[0]


def check_operators(built):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "memhammer":
                calls.append((op, args, kwargs))
            return op(*args, **kwargs or {})

    for name in "kv":
        built.arguments[name].nan_to_num_()
    with Recorder():
        every_entry_point(built.arguments, built.operands)
    assert len(calls) == 3
    for call in calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_the_operators_pass_opcheck():
    check_operators(Batch(((17, 20),)).build())


def test_torch_compile_sees_one_graph():
    compiled = torch.compile(every_entry_point, fullgraph=True, backend="aot_eager")
    for lengths in (((17, 20),), ((19, 40), (2, 9))):
        built = Batch(lengths).build()
        for out in compiled(built.arguments, built.operands):
            built.check(out)
