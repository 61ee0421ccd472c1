"""What a mask hides is skipped: summaries of masks, and vLLM's chunks and ranges."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import memhammer as mh
from memhammer import kernels
from tests.kernels.batches import Batch
from tests.support import emulator

KEYS = 600
DOCUMENT = (torch.arange(KEYS) // 70).int()


def with_a_hole(head, query, key):
    """Keys 256 to 511 are hidden from the first 150 queries, and whole chunks of them."""
    return (DOCUMENT[query] == DOCUMENT[key]) | (key >= 512) | (key == head)


def dense(queries):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, n, 32).half() for n in (queries, KEYS, KEYS))
    grid = torch.meshgrid(*map(torch.arange, (2, queries, KEYS)), indexing="ij")
    seen = with_a_hole(*grid)
    want = sdpa(q.double(), k.double(), v.double(), seen)
    v[:, :, 256:512] = torch.nan  # a weight of 0 would not hide it
    forms = {
        "function": {"mask_mod": with_a_hole},
        "boolean": {"attn_mask": seen},
        "additive": {"attn_mask": torch.where(seen, 0.0, -torch.inf)},
    }
    return (q, k, v), forms, want


def close(got, want):
    torch.testing.assert_close(got.double(), want, rtol=0, atol=4e-3)


@pytest.mark.parametrize(
    ("form", "queries", "arch"),
    [("function", 150, "sm_90a"), ("boolean", 150, "gfx942"), ("additive", 2, "gfx1151")],
)
def test_hidden_chunks_are_not_read_and_a_summary_can_be_kept(form, queries, arch):
    operands, forms, want = dense(queries)
    with mh.simulate(arch) as run:
        out = kernels.attention(*operands, **forms[form])
        summary = kernels.summarize_mask(*operands[:2], **forms[form])
        again = kernels.attention(*operands, **forms[form], mask_summary=summary)
    close(out, want)
    assert torch.equal(out, again)
    assert [launch.kernel for launch in run.launches].count("summarize_mask") == 2


def test_wholly_visible_chunks_are_not_masked():
    """The summary of a mask that hides nothing makes another mask of its form count for nothing."""
    (q, k, v), forms, _ = dense(150)
    v.nan_to_num_()
    with mh.simulate("sm_90a"):
        summary = kernels.summarize_mask(q, k, **forms["function"]).fill_(1)
        out = kernels.attention(q, k, v, **forms["function"], mask_summary=summary)
    close(out, sdpa(q.double(), k.double(), v.double()))


def test_a_summary_has_only_the_axes_along_which_the_mask_changes():
    (q, k, _), *_ = dense(150)
    padding = (torch.arange(KEYS) < torch.tensor([[70], [KEYS]]))[:, None, None]
    with mh.simulate("gfx942"):
        summary = kernels.summarize_mask(q, k, attn_mask=padding)
    assert summary.shape == (2, 1, 1, 19, 33)
    assert summary[0, 0, 0, :4, 0].tolist() == [1, 1, 3, 2]
    assert (summary[1, 0, 0, :, 0] == 1).all()


def test_a_summary_that_does_not_suit_is_refused():
    (q, k, v), forms, _ = dense(150)
    with mh.simulate("gfx942") as run:
        summary = kernels.summarize_mask(q, k, **forms["boolean"])
        for options in (forms["function"], {}):
            with pytest.raises(ValueError, match="'mask_summary'"):
                kernels.attention(q, k, v, **options, mask_summary=summary)
        with pytest.raises(ValueError, match="reads the score"):
            kernels.summarize_mask(q, k, mask_mod=lambda score, head, query, key: score > 0)
    assert len(run.launches) == 1


def test_a_ragged_batch_under_one_compiled_graph():
    batch = Batch(((40, 600), (1, 590), (0, 5), (3, 100)), mask_mod=with_a_hole)
    built = batch.build()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layers(q, k, v, *lengths):
        summary = kernels.summarize_mask(q, k, *lengths, mask_mod=with_a_hole)
        options = {"mask_mod": with_a_hole, "mask_summary": summary, "scale": batch.scale}
        return kernels.paged_attention(q, k, v, *lengths, **options)

    with mh.simulate("gfx942"):
        built.check(layers(*built.operands))


def vllm_mask(window, lookback, ranges, keeps_window):
    def seen(head, query, key):
        near = query - key < window
        if lookback >= 0:
            chunk = window // (lookback + 1)
            near = query // chunk - key // chunk <= lookback
        result = (key <= query) & near
        for first, last in ranges:
            inside = (first <= torch.minimum(query, key)) & (torch.maximum(query, key) <= last)
            result |= inside & (first < last) & ((query - key < window) | (not keeps_window))
        return result

    return seen


def check_spans(lookback, ranges, keeps_window, arch="sm_90a", launcher=None):
    mask = vllm_mask(40, lookback, ranges, keeps_window)
    built = replace(Batch(((90, 200), (1, 165), (2, 2))), causal=False, mask_mod=mask).build()
    options = {"causal": True, "window_size": (39, 0), "chunk_lookback": lookback}
    if ranges:
        options["mm_prefix_range"] = torch.tensor([ranges] * 3).int()
    with mh.simulate(arch, launcher):
        kernels.unified_attention(
            **built.arguments | options, mm_prefix_clamp_sliding_window=keeps_window
        )
    built.check()


IMAGES = ((30, 130), (0, 0), (150, 170), (165, 500))


@pytest.mark.parametrize(
    ("lookback", "ranges", "keeps_window"),
    [(0, (), False), (2, (), False), (-1, IMAGES, False), (-1, IMAGES, True), (1, IMAGES, False)],
)
def test_vllms_chunks_and_ranges(lookback, ranges, keeps_window):
    check_spans(lookback, ranges, keeps_window)


def test_machine_code():
    check_spans(1, IMAGES, False, "gfx1151", emulator())
    operands, forms, want = dense(20)
    with mh.simulate("gfx1151", emulator()):
        close(kernels.attention(*(x[:1] for x in operands), **forms["boolean"]), want[:1])
