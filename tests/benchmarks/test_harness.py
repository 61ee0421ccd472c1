import dataclasses
import json
import math
import operator
import os
from functools import partial

import pytest
import torch

from memhammer.benchmarks import drawn, measure, plot, tables, workloads
from memhammer.benchmarks.judging import Trial, matching
from memhammer.benchmarks.results import OURS, Result, Run, Score
from memhammer.benchmarks.workers import WorkerError, Workers
from memhammer.benchmarks.workloads import (
    Attention,
    Convolution,
    DenseAttention,
    Gemm,
    Permute,
    Training,
)
from tests.support import outside_file

SHIPPED = workloads.load()


def test_the_shipped_workloads_are_the_reference_ones():
    assert [w for w in SHIPPED if w.group not in ("conv", "mla", "training")] == workloads.load(
        outside_file("workloads.json", "a second copy of the named workloads")
    )


def test_workloads_are_selected_by_group_name_or_pattern():
    assert len(workloads.select(SHIPPED, ["decode_sweep"])) == 160
    chosen = workloads.select(SHIPPED, ["4096-*", "2d-f32", "4096-nt"])
    assert [w.name for w in chosen] == ["2d-f32", "4096-nt", "4096-nn"]
    with pytest.raises(ValueError, match="'gemn'"):
        workloads.select(SHIPPED, ["gemm", "gemn"])


def test_a_seed_fixes_the_drawn_workloads():
    first, again, other = map(drawn.workloads, (0, 0, 1))
    assert first == again != other
    assert [len(workloads.select(first, [group])) for group in drawn.GROUPS] == [40, 12, 20, 10, 10]


def test_drawn_workloads_are_those_whose_times_were_stored():
    lines = outside_file("times-h200.jsonl", "times of drawn workloads").read_text().splitlines()
    flops = {row["name"]: row["flop"] for row in map(json.loads, lines)}
    for w in drawn.workloads(0):
        assert flops[f"{w.group.removeprefix('drawn_')}/{w.name}"] == w.flops


def test_work_counts_only_what_the_mask_lets_through():
    w = Attention("prefill", "w", "float16", 2, 1, 8, [(1, 3, 4), (2, 1, 2)], window=3)
    assert w.pairs == 2 * ((2 + 3 + 3) + 2 + 2)
    assert w.bytes == 2 * 8 * 2 * (5 * 2 + 8 * 1)


@pytest.mark.parametrize(
    "content",
    [
        [],
        {"gemms": []},
        {"gemm": [{"name": "g", "dtype": "float16", "m": 1, "n": 1}]},
        {"gemm": [{"name": "g", "dtype": "float16", "m": 1, "n": 1, "k": 0}]},
        {"gemm": [{"name": "g", "dtype": "half", "m": 1, "n": 1, "k": 1}]},
        {"permute": [{"name": "p", "dtype": "float16", "shape": [2, 2], "order": [0, 0]}]},
    ],
)
def test_a_bad_file_of_workloads_is_named(tmp_path, content):
    (tmp_path / "mine.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"mine\.json"):
        workloads.load(tmp_path / "mine.json")


@pytest.mark.parametrize(
    ("workload", "peer"),
    [
        (Attention("prefill", "w", "bfloat16", 4, 2, 64, [(2, 20, 20)]), "sdpa_flash"),
        (Attention("decode", "w", "float16", 4, 2, 64, [(3, 1, 37)]), "sdpa_flash"),
        (Attention("prefill", "w", "float16", 2, 1, 64, [(1, 9, 30)], window=7, softcap=2.0), OURS),
        (DenseAttention("dense", "w", "float16", 1, 2, 40, 32, "padded"), OURS),
        (Permute("permute", "w", "float16", [3, 4, 5], [2, 0, 1]), "torch_eager"),
        (Gemm("gemm", "w", "float16", 16, 32, 48, b_transposed=True), "cublas"),
        (Convolution("conv", "w", "float16", 2, 8, 7, 16, 3, stride=2, padding=1), "cudnn"),
        (Convolution("conv", "w", "float16", 2, 8, 7, 16, 1, layout="nchw"), "cudnn"),
        (Training("training", "w", "float16", 1, 2, 1, 40, 32), "sdpa_flash"),
    ],
)
def test_we_and_the_peers_agree_with_the_reference(workload, peer):
    scores = measure.measure(
        workload, measure.Setup(("torch_compile", "flex"), simulate="gfx942")
    ).scores
    assert scores[OURS] == scores[peer] == Score()


def test_one_wrong_row_an_unwritten_output_and_a_refusal_are_each_caught(monkeypatch):
    expected = torch.randn(1000, 64)
    out = expected.half()
    one_bad_row = expected.half()
    one_bad_row[7] *= 1.01
    contenders = {
        "right": lambda _: out,
        "writes nothing": lambda _: out,
        "one bad row": lambda _: one_bad_row,
        "refuses": lambda _: 1 / 0,
    }
    monkeypatch.setattr(
        measure, "make_trial", lambda *_: Trial(contenders, matching(lambda: expected))
    )
    scores = measure.measure(SHIPPED[0], measure.Setup(simulate="gfx942")).scores
    assert [name for name, score in scores.items() if not score.fault] == ["right"]


def test_a_family_keeps_its_process_and_a_crash_costs_one_job():
    ran = []
    with Workers(2, on_gpu=False) as workers:
        workers.together(
            {family: [os.getpid] * 3 for family in "abc"}, lambda *job: ran.append(job)
        )
        assert len(ran) == 9
        assert len(set(ran)) == 3
        assert len({pid for _, pid in ran}) == 2
        assert ("b", workers.alone("b", os.getpid)) in ran
        assert isinstance(workers.alone("a", partial(os._exit, 1)), WorkerError)
        assert "ZeroDivisionError" in str(workers.alone("a", partial(operator.mod, 1, 0)))


def test_a_run_is_stored_and_shown_with_its_losses(tmp_path):
    def result(group, name, **times):
        return Result(group, name, 10**9, 10**8, {who: Score(t) for who, t in times.items()})

    wrong = result("gemm", "bad", cublas=1.0)
    run = Run("memhammer bench", "2026-01-01", "Card", {}, [
        result("ceiling", "read", torch_eager=40.0),
        result("decode", "slow", memhammer=50.0, sdpa_cudnn=45.0),
        result("decode_sweep", "h8-c1", memhammer=1.0, vllm_2d=8.0, vllm_3d=9.0),
        result("decode_sweep", "h8-c2", memhammer=4.0, vllm_2d=9.0, vllm_3d=2.0),
        dataclasses.replace(wrong, scores={OURS: Score(fault="wrong result"), **wrong.scores}),
    ])  # fmt: skip
    (tmp_path / "results.json").write_text(run.to_json())
    assert Run.read(tmp_path / "results.json") == run
    text = tables.markdown(run)
    mean = f"mean {math.sqrt(8 * 0.5):.2f}x, lowest 0.50x (h8-c2)"
    for part in ("45.0 (0.90x)", "2,000 GB/s (80%)", mean, "memhammer on bad: wrong result"):
        assert part in text
    assert plot.save(run, tmp_path / "results.png")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
