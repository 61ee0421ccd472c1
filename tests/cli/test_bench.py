import json

import pytest
import torch

from memhammer import kernels
from memhammer.benchmarks.results import OURS, Run
from memhammer.cli import main

TINY = {"name": "tiny", "dtype": "float16", "q_heads": 2, "kv_heads": 1, "head_size": 64}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.json").write_text(json.dumps({"prefill": [TINY | {"seqs": [[1, 20, 40]]}]}))
    return ["bench", "--workloads", "tiny.json"]


def test_the_exit_status_says_whether_our_result_was_right(tiny, tmp_path, monkeypatch):
    assert main([*tiny, "--simulate", "gfx942"]) == 0
    monkeypatch.setattr(kernels, "unified_attention", lambda q, k, v, out, *_: out.copy_(q))
    assert main([*tiny, "--simulate", "gfx942"]) == 1
    assert main(["bench", "--show", "bench-results/results.json", "-o", "again"]) == 1
    assert "wrong result" in (tmp_path / "again/results.md").read_text()


def test_counts_are_the_difference_of_two_contexts(tiny, tmp_path, capsys):
    """The launcher stands in for an emulator, and "issues" 7 instructions a pair and 999 once."""
    (tmp_path / "launcher.py").write_text(
        "contexts = iter([80, 40])\n"
        "def launch(*_): return {'instructions': 999 + 7 * 2 * 20 * next(contexts)}\n"
    )
    command = [*tiny, "--count-with", "launcher.py:launch", "--arch", "gfx942"]
    assert main(command) == 1
    assert "wrong result" in capsys.readouterr().err
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memhammer.benchmarks.judging.mismatch", lambda *_, **__: None)
        assert main(command) == 0
    assert " 7,000 |" in capsys.readouterr().out


def test_the_model_finds_gemm_keeping_the_matrix_pipes_busy(capsys):
    assert main(["bench", "--model", "gemm-4096", "--arch", "gfx942"]) == 0
    printed = capsys.readouterr().out
    assert "not timed" in printed and 88 <= int(printed.partition("%")[0][-3:]) <= 100
    assert main(["bench", "--model", "gemm-4096", "--arch", "gfx906"]) == 1
    assert "no loop that can be modelled" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "no workload or group is called 'nothing'"),
        ("--peers cudnn,fa3", "unknown peer 'fa3'"),
        ("--vllm .", "triton_unified_attention.py"),
        ("gemm --seed 0", "--seed has no meaning"),
        ("--jobs 0", "at least 1"),
        ("--arch gfx942", "without --count-with"),
        ("--simulate gfx942 --peers cudnn", "--peers has no meaning with --simulate"),
        ("prefill --simulate gfx942", "too large to simulate"),
        ("--count-with json:nothing", "cannot load the launcher"),
        ("--show tiny.json", "holds no results"),
        ("gemm", "no GPU"),
    ],
)
def test_bad_arguments_are_refused(tiny, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "bench-results").exists()


@pytest.mark.gpu
def test_a_gpu_run_times_us_and_a_peer(tiny, tmp_path):
    assert main(["bench", "llama8b-8x1024", "--peers", "sdpa_flash"]) == 0
    (result,) = Run.read(tmp_path / "bench-results/results.json").results
    assert result.time(OURS) > 0 < result.time("sdpa_flash")
    assert (tmp_path / "bench-results/results.png").exists()
