import json
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

from memhammer.definition.choice import chosen_tiles
from memhammer.tuning import tuned
from memhammer.tuning.estimates import Estimate, leanest_loop
from memhammer.tuning.search import Outcome, Search
from memhammer.tuning.tiles import Tiles as Plain
from memhammer.tuning.tuned import Question


@dataclass(frozen=True)
class Tiles:
    rows: int = 32
    stages: int = 2
    shape: tuple = (1, 2)
    shared: bool = False


QUESTION = Question("gemm", "gemm -t f16", "gfx942", Plain.of(Tiles()), ())
FORMAT_1 = {
    "format": 1,
    "winners": {
        "gfx942": {
            "gemm -t f16": {
                "tiles": {"rows": 64, "stages": 3, "shape": [4, 1], "shared": True},
                "microseconds": 12.5,
                "card": "Some card",
            }
        }
    },
}


def chosen(key=QUESTION.key, arch="gfx942", kernel="gemm"):
    return chosen_tiles(kernel, arch, key, [Tiles()]) or Tiles()


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMHAMMER_TUNED_FILE", str(tmp_path / "tuned.json"))
    tuned.reload()
    yield tmp_path / "tuned.json"
    tuned.reload()


def test_format_1_is_read_and_written(file):
    winner = Tiles(64, 3, (4, 1), True)
    file.write_text(json.dumps(FORMAT_1))
    assert chosen() == winner
    assert chosen("another key") == Tiles()
    assert chosen(arch="gfx1151") == Tiles()
    file.unlink()
    tuned.store(QUESTION, winner, 12.5, "Some card")
    assert json.loads(file.read_text()) == FORMAT_1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": 2, "winners": []}', "format 2, newer"),
        (b'{"format": 1, "winn', "damaged"),
        (b"\xff\xfe\x00", "damaged"),
        (b"[]", "damaged"),
        (b'{"format": "1", "winners": {}}', "damaged"),
        (b'{"format": 1, "winners": {"gfx942": {"k": {"tiles": 3}}}}', "damaged"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(file, content, message):
    file.write_bytes(content)
    for use in (lambda: chosen(), lambda: tuned.store(QUESTION, Tiles(), 1.0, "")):
        with pytest.raises(ValueError, match=f"tuned.json .*{message}"):
            use()
    assert file.read_bytes() == content


@pytest.mark.parametrize(
    "tiles",
    [
        {"gone": 1},
        {"rows": "64"},
        {"rows": 0},
        {"stages": -1},
        {"rows": 1 << 40},
        {"shape": [0, 1]},
    ],
)
def test_tiles_of_another_version_give_the_default_and_a_warning(file, tiles):
    entry = {"tiles": tiles, "microseconds": None}
    file.write_text(json.dumps({"format": 1, "winners": {"gfx942": {QUESTION.key: entry}}}))
    with pytest.warns(UserWarning, match="memhammer tune"):
        assert chosen() == Tiles()


def test_the_null_device_turns_winners_off(monkeypatch):
    monkeypatch.setenv("MEMHAMMER_TUNED_FILE", os.devnull)
    assert chosen() == Tiles()
    with pytest.raises(OSError, match="no plain file"):
        tuned.check_writable()


def test_an_estimate_never_replaces_a_measurement():
    assert tuned.store(QUESTION, Tiles(rows=8), None, None)
    assert tuned.store(QUESTION, Tiles(rows=16), 5.0, "card")
    assert not tuned.store(QUESTION, Tiles(rows=64), None, None)
    assert chosen().rows == 16


@pytest.mark.filterwarnings("ignore:.*fork")
def test_tuners_that_run_at_once_lose_nothing():
    def store_some(writer):
        for n in range(15):
            tuned.store(replace(QUESTION, key=f"{writer} {n}"), Tiles(), 1.0, "card")

    fork = multiprocessing.get_context("fork")
    writers = [fork.Process(target=store_some, args=(writer,)) for writer in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(tuned.winners()["gfx942"]) == 60


def test_a_candidate_goes_only_to_its_kernel_and_thread_and_only_meanwhile():
    before = tuned.generation()
    with tuned.trying("gemm", Plain.of(Tiles(rows=8))) as asked, ThreadPoolExecutor(1) as pool:
        assert tuned.generation() != before
        assert chosen().rows == 8
        assert chosen("other", kernel="permute") == pool.submit(chosen).result() == Tiles()
    assert [question.key for question in asked] == [QUESTION.key, "other"]
    assert chosen() == Tiles()


def test_a_search_stores_each_real_improvement_at_once():
    search = Search(QUESTION, "card")
    steps = [
        (Outcome(Tiles(rows=1), fault="wrong result"), 32),
        (Outcome(Tiles(rows=2), 100.0), 2),
        (Outcome(Tiles(rows=3), 99.5), 2),
        (Outcome(Tiles(rows=4), 1.0, fault="wrong result"), 2),
        (Outcome(Tiles(rows=5), 90.0), 5),
    ]
    for outcome, rows in steps:
        search.add(outcome)
        assert chosen().rows == rows
    with tuned.trying() as asked:
        chosen()
    assert [tiles.rows for tiles in Search(asked[0]).candidates()] == [5, 32]


def test_estimates_rank_by_spills_then_occupancy_then_instructions():
    best_first = [(0, 2, 10), (0, 4, 20), (0, 1, 5), (3, 4, 1)]
    ranks = [Estimate(*figures, "unit").rank for figures in best_first]
    assert ranks == sorted(set(ranks))


def test_the_leanest_loop_is_counted():
    product = "\tv_mfma_f32_16x16x16_f16 a, b, c\n"
    masked = f".LBB0_1:\n{product}\tv_cmp x\n\tv_cndmask x\n\ts_cbranch_scc1 .LBB0_1\n"
    on_edges = "\ts_cbranch_scc0 .LBB0_3\n\tv_cmp x\n.LBB0_3:\n"
    steady = f".LBB0_2:\n{product}{on_edges}{product}\ts_cbranch_scc1 .LBB0_2\n"
    assert leanest_loop(f"\ts_nop\n{masked}{steady}")[0] == pytest.approx(4e6 / (2 * 16**3))
    ptx = "$L__BB0_1:\n\tld.global.v2.b32 {a, b}, [p];\n\tadd.s32 a;\n\t@%p1 bra \t$L__BB0_1;\n"
    assert leanest_loop(ptx) == (6, "16-byte load")
