"""Programs that could make a pass grow exponentially, under a cap on memory and CPU time."""

import multiprocessing
import resource

import numpy as np
import pytest

import memhammer as mh
from tests.compiler.tiles import program
from tests.support import simulated

ARGUMENTS = {"A": np.ones((32, 64), "int32"), "B": np.zeros(64, "int32"), "n": 1}


def chain(link, count):
    lines = [f" x{k + 1}: T.let = {link.format(x=f'x{k}', k=k % 32)}" for k in range(count)]
    return "\n".join(["for i in range(64):", " x0: T.let = A[0, i]", *lines, f" B[i] = x{count}"])


def nested(extent):
    names = [f"i{k}" for k in range(30)]
    loops = f"for {', '.join(names)} in T.grid({', '.join([extent] * 30)}):"
    return f"waves:\n {loops}\n  B[ty * 32 + {' + '.join(names)}] = 1"


# The body, and what B[0] must hold.
CASES = {
    "a product of sums": (
        "for i in range(64):\n B[i] = " + " * ".join(f"(A[{k}, i] + 1)" for k in range(24)),
        1 << 24,
    ),
    "repeated squaring": (chain("(3 * {x} - 2) * (3 * {x} - 2)", 40), 1),
    "selects of selects": (chain("T.if_then_else(A[{k}, i] > 0, {x} + 1, {x} * 2)", 40), 41),
    "extremes of extremes": (chain("T.min(T.max({x} + 1, {x} // 2), {x} + n)", 40), 41),
    "a long chain of names": (chain("{x} | A[{k}, i]", 400), 1),
    "thirty loops of run-time length": (nested("n"), 1),
    "thirty loops of two iterations": (nested("2"), None),
}


def _run(body, want):
    used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (4 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    func = program(body, ARGUMENTS)
    if want is None:
        assert len(mh.lower(func, "gfx942").script()) < 1 << 20
    else:
        assert simulated(func, "gfx942", *ARGUMENTS.values())[0][1][0] == want


@pytest.mark.parametrize("name", CASES)
def test_it_compiles_within_the_caps(name):
    child = multiprocessing.get_context("fork").Process(target=_run, args=CASES[name])
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_million_waves_are_refused():
    with pytest.raises(mh.CompileError, match="1000000 waves"):
        mh.lower(program("waves:\n B[ty % 64] = ty", ARGUMENTS, waves=10**6), "gfx942")
