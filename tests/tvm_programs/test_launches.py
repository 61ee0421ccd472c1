"""A function with several grids or global temporaries, through mh.compile."""

import re
import textwrap

import numpy as np
import pytest

import memhammer as mh
from memhammer import cli
from tests.samples import HALVING
from tests.support import in_order, parse

GRID = 'for bx in T.thread_binding(4, thread="blockIdx.x"):'
LOCAL = 'T.sblock_alloc_buffer((1,), "int32", scope="local")'


def function(body):
    head = 'def main(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32"), n: T.int32):'
    body = textwrap.indent(textwrap.dedent(body), "  ")
    return parse(f"@T.prim_func(s_tir=True)\n{head}{body}")


def test_launches_in_a_loop_with_a_temporary_of_symbolic_size():
    program = mh.compile(parse(HALVING), "gfx942")
    a, b = np.arange(8 * 64, dtype="f4").reshape(8, 64), np.zeros(64, "f4")
    with mh.simulate("gfx1151") as run:
        program(a, b, 3)
    np.testing.assert_array_equal(b, a.sum(0))
    assert [launch.grid[0] for launch in run.launches] == [8, 4, 2, 1, 1]
    assert [kernel.name for kernel in program.kernels] == [f"halving_launch{i}" for i in range(3)]
    assert len({kernel.binary for kernel in program.kernels}) == 3
    assert len(mh.lower(parse(HALVING), "gfx942").functions) == 3


def test_the_commands_take_one_launch(tmp_path, capsys):
    (source := tmp_path / "sums.py").write_text(f"from tvm.script import tirx as T\n{HALVING}")
    assert not cli.main(["lower", str(source), "--arch", "gfx942", "--func", "halving.launch1"])
    assert re.findall(r"def (\w+)", capsys.readouterr().out) == ["halving_launch1"]


def test_every_argument_is_checked_before_the_first_launch():
    a, b = np.ones((2, 64), "f4"), np.zeros(64, "f4")
    b.flags.writeable = False
    with mh.simulate("gfx942") as run, pytest.raises(ValueError, match="'B' is read-only"):
        mh.jit(lambda _: parse(HALVING))("gfx942")(a, b, 1)
    assert not run.launches


CASES = {
    "a value from before a launch changed it": f"""
        first: T.let = A[0]
        {GRID}
          A[bx] = first + bx + 1
        {GRID}
          B[bx] = A[3 - bx] * first
        """,
    "a scalar that is summed between grids": f"""
        total = {LOCAL}
        {GRID}
          A[bx] *= 2
        total[0] = 0
        for i in range(4):
          total[0] += A[i]
        {GRID}
          B[bx] = total[0] - A[bx]
        """,
    "branches of the host": f"""
        for step in range(n):
          if step % 2 == 0:
            {GRID}
              B[bx] += A[3 - bx] + step
          else:
            {GRID}
              A[bx] = B[3 - bx]
        """,
    "one tile for two grids": f"""
        S = T.sblock_alloc_buffer((1,), "int32", scope="shared")
        {GRID}
          S[0] = A[bx]
          B[bx] = S[0] + 1
        {GRID}
          S[0] = B[3 - bx]
          A[bx] = S[0] * 2
        """,
    "a temporary without a grid": """
        C = T.sblock_alloc_buffer((4,), "int32")
        for i in range(4):
          C[i] = A[i] + n
        for i in range(4):
          B[i] = C[3 - i]
        """,
}


@pytest.mark.parametrize("name", CASES)
def test_launches_keep_the_serial_reading(name):
    func, args = function(CASES[name]), (np.int32([3, 1, 4, 2]), np.zeros(4, "int32"), 3)
    want = in_order(func, *args)
    with mh.simulate("gfx942"):
        mh.jit(lambda _: func)("gfx942")(*args)
    np.testing.assert_array_equal(args[:2], want[:2])


REFUSED = {
    "outlive the grid": f"""
        last = {LOCAL}
        {GRID}
          last[0] = A[bx]
        B[0] = last[0]
        """,
    "how often": f"""
        while A[0] < 9:
          {GRID}
            A[bx] += 1
        """,
    "does not follow from": f"""
        for size in range(n):
          C = T.alloc_buffer((size + 4,), "int32")
          {GRID}
            C[bx] = A[bx]
          B[0] = C[1]
        """,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_the_host_cannot_do_is_refused(cause):
    with pytest.raises(mh.CompileError, match=cause):
        mh.compile(function(REFUSED[cause]), "gfx942")
