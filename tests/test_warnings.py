"""A compile warning reaches the user by every way to a kernel."""

import warnings

import numpy as np
import pytest
import tvm

import memhammer as mh
from memhammer.compiler import Build
from tests.runtime.programs import scale, scale_function

SLOW = mh.CompileWarning("it is slow", "speed it up", block="rows", buffer="B")
TEXT = "block 'rows', buffer 'B': it is slow. Speed it up"


@pytest.fixture(autouse=True)
def slow(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMHAMMER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Build, "warnings", (SLOW,))


def run_twice(program):
    with mh.simulate("gfx942"):
        for _ in range(2):
            program(np.ones((1, 64), "f4"), 2.0, np.ones((1, 64), "f4"), 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda: run_twice(mh.compile(scale_function(), "gfx942")),
        lambda: mh.lower(scale_function(), "gfx942"),
        lambda: run_twice(scale()),
        lambda: scale().binary,
        lambda: tvm.build(scale_function(), mh.target("gfx942"), pipeline="memhammer"),
    ],
)
def test_it_is_issued_once(use):
    with pytest.warns(mh.CompileWarning) as caught:
        use()
    assert [str(x.message) for x in caught if x.category is mh.CompileWarning] == [TEXT]


def test_it_is_kept_with_the_binary_and_shown_in_the_report(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert TEXT in str(mh.compile(scale_function(), "gfx942").report)
    monkeypatch.setattr(Build, "warnings", ())
    with pytest.warns(mh.CompileWarning) as caught:
        mh.compile(scale_function(), "gfx942")
    assert vars(caught[0].message) == vars(SLOW) and caught[0].filename == __file__
