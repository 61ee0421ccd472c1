"""What cannot be compiled gets a CompileError that names block, buffer, cause and way out."""

import pytest

import memhammer as mh
from tests.compiler.tiles import data, ints, program

ARGUMENTS = {"A": data(512, 512), "B": data(512, 512), "t": ints(1, 2), "n": 3, "x": 1.0}


def round_trip(tile, rows, columns):
    return f"""
        S = {tile}
        copy load: i, j in {rows}, {columns}
          S[i, j] = A[i, j]
        copy store: i, j in {rows}, {columns}
          B[i, j] = S[j, i]
        """


def product(m, k, dtype):
    return f"""
        X, Y = a({m}, {k}, dtype="{dtype}"), b({k}, {m}, dtype="{dtype}")
        Z = accumulator({m}, {m}, dtype="float32")
        for i, k in T.grid({m}, {k}):
          X[i, k] = T.{dtype}(A[i, k])
          Y[k, i] = T.{dtype}(A[k, i])
        for i, j in T.grid({m}, {m}):
          Z[i, j] = T.float32(0)
        with T.sblock("product"):
          for i, j, k in T.grid({m}, {m}, {k}):
            Z[i, j] += T.float32(X[i, k]) * T.float32(Y[k, j])
        for i, j in T.grid({m}, {m}):
          B[i, j] = T.float16(Z[i, j])
        """


EXCHANGE = """
    waves:
      with T.sblock():
        S = shared(2, 16)
        copy put: j in 16
          S[ty, j] = A[ty, j]
        copy get: j in 16
          B[ty, j] = S[1 - ty, j]
    """
GRID = 'for by in T.thread_binding({}, thread="blockIdx.y"):\n  B[{}, 0] = A[by, 0]'
THREADS = 'for tx in T.thread_binding({}, thread="{}"):\n  B[tx, 0] = A[tx, 0]'
# The body, its block and buffer, and words from the cause and from the way out.
CASES = {
    "LDS": (round_trip("shared(256, 256)", 256, 256), "load", "S", "131072 bytes", "smaller"),
    "huge tile": (
        round_trip("shared(1 << 14, 1 << 14)", 1 << 14, 1 << 14),
        "group",
        "S",
        "LDS",
        "smaller",
    ),
    "registers": (
        round_trip("local(512, 512)", 512, 512),
        "group",
        "S",
        "limit is 1024",
        "smaller",
    ),
    "instruction": (product(8, 16, "float16"), "product", "Z", "8x8x16", "multiples of 16"),
    "operand type": (product(16, 16, "float32"), "product", "Z", "float32", "float16"),
    "scope": (
        round_trip('T.sblock_alloc_buffer((8, 8), "float16", scope="texture")', 8, 8),
        *("group", "S", "texture", "shared"),
    ),
    "size": (round_trip("shared(n, n)", "n", "n"), "group", "S", "not constant", "split"),
    "exchange": (EXCHANGE, "get", "S", "yet to write", "second threadIdx loop"),
    "workgroups": (GRID.format(2, 0), "group", "B", "no order", "second kernel"),
    "workgroups of a symbolic grid": (
        GRID.format("n", 0),
        "group",
        "B",
        "no order",
        "second kernel",
    ),
    "grid from memory": (GRID.format("t[0]", "by"), "group", None, "from memory", "worst case"),
    "grid from floats": (
        GRID.format("T.int32(T.ceil(x))", "by"),
        "group",
        None,
        "whole",
        "parameter",
    ),
    "threads": (THREADS.format(512 * 4, "threadIdx.x"), "root", None, "allows 1024", "fewer"),
    "symbolic threads": (THREADS.format("n", "threadIdx.y"), "group", None, "is n", "constant"),
    "axis": (THREADS.format(4, "pipeline"), "group", None, "unknown", "threadIdx.y"),
    "break": (
        "waves:\n  if ty == n:\n    break\n  B[ty, 0] = A[0, 0]",
        "group",
        None,
        "parallel",
        "continue",
    ),
    "assumption": (
        "T.assume(n > 0)\nB[0, 0] = A[0, 0]",
        "group",
        None,
        "cannot be checked",
        "before",
    ),
    "hint": ("copy c vector_bytes=0: i in 8\n  B[0, i] = A[0, i]", "c", None, "is 0", "16"),
    "function": ('B[0, 0] = T.call_extern("float16", "j0", A[0, 0])', "group", None, "j0", "exp2"),
}


@pytest.mark.parametrize("name", CASES)
def test_refusal(name):
    body, block, buffer, cause, fix = CASES[name]
    with pytest.raises(mh.CompileError) as caught:
        mh.compile(program(body, ARGUMENTS), "gfx942")
    error = caught.value
    assert (error.block, error.buffer) == (block, buffer)
    assert cause in error.cause and fix in error.fix and f"block '{block}'" in str(error)


def test_an_assumption_about_memory_is_refused():
    func = program("B[0, 0] = A[0, 0]", ARGUMENTS, header="T.assume(t[0] > 0)")
    with pytest.raises(mh.CompileError, match="cannot be checked at launch"):
        mh.lower(func, "gfx942")


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(mh.CompileError, match=r"gfx803.*gfx942"):
        mh.lower(program("B[0, 0] = A[0, 0]", ARGUMENTS), "gfx803")
