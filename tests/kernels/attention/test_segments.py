"""How work is divided: any mix of lengths is cut, and batch-invariant cuts ignore the batch."""

import os
from dataclasses import replace

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.kernels._attention.dispatch import launch_segments
from memhammer.schedules.tiles import prefill, segments
from tests.kernels.attention.edge_cases import CASES
from tests.kernels.batches import TOLERANCE, Batch
from tests.support import emulator

THOROUGH = bool(os.environ.get("MEMHAMMER_THOROUGH"))
# As in test_decode.py, so that its programs are compiled once.
SMALL = Batch(heads=4, kv_heads=2, size=64)


def cuts_of(batch, monkeypatch, arch="sm_90a", **changes):
    """Checks the result. Returns the segments of each tile that was cut, by its first token."""
    found, merger = {}, launch_segments.merger

    def spy(call):
        def merge(workgroups, partials, records, *outputs):
            for parts, _, _, _, first_token, first_row, *_ in records.tolist():
                if parts > 1:
                    found[first_token + first_row // call.config.group] = parts
            merger(call)(workgroups, partials, records, *outputs)

        return merge

    monkeypatch.setattr(launch_segments, "merger", spy)
    built = batch.build()
    with mh.simulate(arch):
        kernels.unified_attention(**built.arguments | changes)
    built.check()
    return found


@pytest.mark.parametrize("queries", [8, 9, 33])
def test_few_queries_on_a_long_context_are_cut(queries, monkeypatch):
    cuts = cuts_of(replace(SMALL, lengths=((queries, 1100),)), monkeypatch)
    assert cuts and min(cuts.values()) >= 4


def test_more_segments_than_the_merge_loads_at_once(monkeypatch):
    cuts = cuts_of(replace(SMALL, lengths=((1, 17000),), heads=6, kv_heads=3), monkeypatch)
    assert cuts[0] > 64


def test_a_mixed_batch_is_cut_by_its_true_lengths(monkeypatch):
    lengths = ((1, 20), (1, 2048), (20, 1500), (1, 512), (12, 12))
    cuts = cuts_of(replace(SMALL, lengths=lengths), monkeypatch)
    assert set(cuts) == {1, 2, 22}
    assert cuts[1] >= 3 * cuts[22]


def test_early_tiles_of_a_prompt_have_fewer_segments(monkeypatch):
    cuts = cuts_of(
        replace(SMALL, lengths=((800, 800),), heads=2, kv_heads=1), monkeypatch, "gfx942"
    )
    assert 0 not in cuts
    assert cuts[min(cuts)] < cuts[max(cuts)]


def test_tiles_that_fill_the_chip_stay_whole(monkeypatch):
    monkeypatch.setattr(launch_segments, "compute_units", lambda *_: 2)
    assert not cuts_of(replace(SMALL, lengths=((1, 600),) * 4), monkeypatch)
    assert set(cuts_of(replace(SMALL, lengths=((1, 40), (1, 1900), (1, 9))), monkeypatch)) == {1}


def test_the_workspace_does_not_grow_with_the_context():
    grain = prefill.attention_tiles("sm_90a", 128, 128).grain(132, 8)
    long, endless = (
        segments.budget(grain, segments.Extent(3, 900, 400, keys, 0, False), range(1, 1 << 31))
        for keys in (1 << 17, 1 << 27)
    )
    assert grain.resident <= long.slots == endless.slots <= segments.MOST_ROUNDS * grain.resident


def alone(built, seq):
    """The arguments for one sequence of a batch, with an output of its own."""
    given = built.arguments
    start, end = given["cu_seqlens_q"][seq : seq + 2].tolist()
    own = {name: given[name][seq : seq + 1] for name in ("seqused_k", "block_table")}
    own |= {"q": given["q"][start:end], "out": torch.empty_like(given["out"][start:end])}
    own |= {"cu_seqlens_q": torch.tensor([0, end - start]).int(), "max_seqlen_q": end - start}
    return given | own, slice(start, end)


def test_batch_invariant_bits_are_those_of_the_sequence_alone():
    built = replace(SMALL, lengths=((1, 1700), (30, 700), (3, 1100), (1, 9))).build()
    with mh.simulate("sm_90a") as run:
        kernels.unified_attention(**built.arguments, batch_invariant=True)
        built.check()
        assert run.launches[-1].kernel == "merge_segments"
        for seq in range(3):
            own, rows = alone(built, seq)
            kernels.unified_attention(**own, batch_invariant=True)
            assert torch.equal(own["out"], built.arguments["out"][rows])


def test_the_merges_bits_ignore_how_many_workgroups_it_has():
    """A larger batch leaves each segment fewer. Rounding to 16 bits would hide most differences."""
    parts, rows, size = 12, 8, 64
    generator = torch.Generator().manual_seed(0)
    partials = torch.rand(1, parts * rows, size + segments.TAIL, generator=generator)
    records = torch.tensor([[parts, part, 0, rows, 0, 0, rows, 0] for part in range(parts)]).int()
    merge = launch_segments.merge("sm_90a", "float32", size, rows, 4, False, False)
    few, many = torch.zeros(2, 1, rows, size)
    with mh.simulate("sm_90a"):
        merge(1, partials, records, few)
        merge(16, partials, records, many)
    assert few.all() and torch.equal(few, many)


def test_without_the_decode_kernel_they_ignore_chunking_too():
    built = replace(SMALL, lengths=((30, 300),)).build()
    last, _ = alone(built, 0)
    last |= {"q": last["q"][-1:], "out": last["out"][-1:], "max_seqlen_q": 1}
    last["cu_seqlens_q"][1] = 1
    with mh.simulate("sm_90a"):
        for arguments in (built.arguments, last):
            kernels.unified_attention(**arguments, batch_invariant=True, decode=False)
    assert torch.equal(last["out"], built.arguments["out"][-1:])


@pytest.mark.parametrize(
    ("arch", "emulated", "names"),
    [("sm_90a", False, CASES if THOROUGH else ["window_edge", "sinks"])]
    + [(arch, True, CASES) for arch in ("gfx942", "gfx1151") if THOROUGH],
)
def test_reference_cases_cut_as_finely_as_can_be(arch, emulated, names, monkeypatch):
    grain = launch_segments.Kernel.grain
    finest = {"shortest": 1, "overhead": 1}
    monkeypatch.setattr(launch_segments.Kernel, "grain", lambda *x: grain(*x)._replace(**finest))
    for name in names:
        arguments, want = CASES[name].build()
        with mh.simulate(arch, emulator() if emulated else None):
            kernels.unified_attention(**arguments)
        assert (arguments["out"] - want).abs().max() < TOLERANCE[CASES[name].dtype], name


def test_machine_code():
    built = replace(SMALL, lengths=((1, 300), (20, 520)), heads=2, kv_heads=1).build()
    with mh.simulate("gfx1151", emulator()) as run:
        kernels.unified_attention(**built.arguments)
    built.check()
    assert len(run.launches) == 3
