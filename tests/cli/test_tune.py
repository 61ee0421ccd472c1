import json

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.benchmarks import harness, judging
from memhammer.benchmarks.workloads import Gemm
from memhammer.cli import main
from memhammer.problems import parse
from memhammer.tuning import tuned, tuner
from memhammer.tuning.estimates import Estimate
from memhammer.tuning.tiles import Tiles

SHAPE = {"name": "small", "dtype": "float16", "m": 64, "n": 64, "k": 64}
COMMAND = ["tune", "--workloads", "small.json", "--arch", "gfx942"]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.json").write_text(json.dumps({"gemm": [SHAPE]}))
    monkeypatch.setenv("MEMHAMMER_TUNED_FILE", str(tmp_path / "tuned.json"))
    tuned.reload()
    yield tmp_path / "tuned.json"
    tuned.reload()


class InThisProcess:
    """Workers that see this test's patches."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def __len__(self):
        return 1

    def together(self, families, done):
        for family, (job,) in families.items():
            done(family, job())

    def alone(self, _, job):
        return job()


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(harness, "start_workers", lambda *_, **__: InThisProcess())


def stored(file):
    (entry,) = json.loads(file.read_text())["winners"]["gfx942"].values()
    return entry


def test_without_a_gpu_it_estimates_and_says_so(file, capsys):
    assert main([*COMMAND, "--limit", "2", "--jobs", "1"]) == 0
    printed = capsys.readouterr()
    assert "nothing is timed" in printed.out
    assert "spills" in printed.out.partition("Key: gemm")[2]
    assert "2/2" in printed.err
    assert stored(file)["microseconds"] is None


def test_later_calls_use_the_winner():
    a = torch.randn(64, 64).half()

    def launch():
        with mh.simulate("gfx942") as run:
            torch.testing.assert_close(kernels.gemm(a, a), a @ a, rtol=2e-3, atol=2e-3)
        return run.launches[0]

    with tuned.trying() as asked:
        before = launch()
    tiles = asked[0].default
    tuned.store(asked[0], Tiles(vars(tiles) | {"stages": tiles.stages % 2 + 1}), 1.0, "card")
    assert launch().assembly != before.assembly


def test_a_wrong_candidate_never_counts(here, file, monkeypatch, capsys):
    monkeypatch.setattr(judging, "mismatch", lambda *_, **__: "wrong result")
    assert main([*COMMAND, "--limit", "1"]) == 1
    assert "wrong result" in capsys.readouterr().out
    assert not file.exists()


def test_an_interrupted_search_keeps_what_it_found(here, file, monkeypatch, capsys):
    tried = []

    def estimate_two(workload, setup, kernel, tiles):
        if len(tried) == 2:
            raise KeyboardInterrupt
        tried.append(tiles)
        return tuner.Outcome(tiles, estimate=Estimate(0, 2, 10 - len(tried), "unit"))

    monkeypatch.setattr(tuner, "_estimated", estimate_two)
    assert main(COMMAND) == 130
    assert stored(file)["tiles"] == vars(tried[1])
    assert "The best is stored" in capsys.readouterr().out


def test_a_file_of_keys_is_tuned_past_its_bad_lines(here, file, capsys):
    keys = [
        "-t f16 -out_datatype f16 -transA true -transB false -g 3 -m 40 -n 1024 -k 64",
        "convfp16 -F 1 -f NHWC -I NHWC -O NHWC -n 4 -c 8 -H 30 -W 30 -k 16 -y 3 -x 3 -u 2 -v 2",
        "permute -t f32 -in_i_size [300,500] -in_i_stride [1,300]",
    ]
    file.with_name("keys.txt").write_text("\n".join(["-t i8 -m 1", *keys]))
    assert main(["tune", "keys.txt", "--arch", "gfx942", "--limit", "1"]) == 1
    assert "keys.txt, line 1" in capsys.readouterr().err
    assert list(tuned.winners()["gfx942"]) == [parse(key)[0].key for key in keys]


def test_a_damaged_file_stops_the_search_before_it_starts(file, capsys):
    file.write_text("{")
    assert main(COMMAND) == 1
    assert "tuned.json is damaged" in capsys.readouterr().err


def test_a_miniature_keeps_its_ragged_edges():
    small = Gemm("gemm", "w", "float16", 4099, 4096, 24).miniature()
    assert (small.m, small.n, small.k) == (259, 256, 24)


@pytest.mark.gpu
def test_on_a_gpu_candidates_are_timed(file):
    assert main(["tune", "4096-nt", "--limit", "2"]) == 0
    ((entry,),) = (by_key.values() for by_key in tuned.winners().values())
    assert entry["microseconds"] > 0
