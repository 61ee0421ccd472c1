"""Small programs, as text, for the tests of the commands, the report and TVM's entry points."""

import textwrap

from tests.support import parse

_THROUGH_SHARED = """
@T.prim_func(s_tir=True)
def {name}(A: T.Buffer({a}, "{dtype}"), B: T.Buffer((128, 64), "{dtype}")):
    for bx in T.thread_binding({groups}, thread="blockIdx.x"):
        for wave in T.thread_binding(4, thread="threadIdx.y"):
            with T.sblock():
                S = T.sblock_alloc_buffer(({rows}, 64), "{dtype}", scope="shared")
                with T.sblock({block!r}):
                    T.sblock_attr({{"auto_copy": 1, "vector_bytes": {vector_bytes}}})
                    for i, j in T.grid({rows}, 64):
                        S[i, j] = {load}
                with T.sblock("store"):
                    T.sblock_attr({{"auto_copy": 1}})
                    for i, j in T.grid(64, 64):
                        B[bx * 64 + i, j] = {store}
"""
_DEFAULTS = {
    "name": "copy",
    "a": (128, 64),
    "dtype": "float16",
    "groups": 2,
    "rows": 64,
    "block": "load",
    "vector_bytes": 16,
    "load": "A[bx * 64 + i, j]",
    "store": "S[i, j]",
}


def copy_text(indent="", **changes):
    """A copy from A through the shared tile S to B."""
    return textwrap.indent(_THROUGH_SHARED.format(**_DEFAULTS | changes), indent)


def copy_func(**changes):
    return parse(copy_text(**changes))


SCALE_ROWS = """
@T.prim_func(s_tir=True)
def scale_rows(starts: T.handle, a: T.handle, factor: T.float32, b: T.handle):
    n, pitch = T.int32(), T.int64()
    Starts = T.match_buffer(starts, (n + 1,), "int32")
    A = T.match_buffer(a, (n, 512), "{dtype}", strides=(pitch, 1))
    B = T.match_buffer(b, (n, 512), "{dtype}")
    T.assume(pitch % 8 == 0)
    for row in T.thread_binding(n, thread="blockIdx.x"):
        for wave in T.thread_binding(1, thread="threadIdx.y"):
            for j in range(512):
                B[row, j] = T.cast(T.float32(A[Starts[row + 1], j]) * factor, "{dtype}")
"""


# Sums the rows by halving their number `steps` times, with a launch for each step.
HALVING = """
@T.prim_func(s_tir=True)
def halving(a: T.handle, B: T.Buffer((64,), "float32"), steps: T.int32):
    rows = T.int32()
    A = T.match_buffer(a, (rows, 64), "float32")
    Sums = T.sblock_alloc_buffer((rows, 64), "float32")
    for row in T.thread_binding(rows, thread="blockIdx.x"):
        for j in range(64):
            Sums[row, j] = A[row, j]
    for step in range(steps):
        half = rows >> step + 1
        for row in T.thread_binding(half, thread="blockIdx.x"):
            for j in T.thread_binding(64, thread="threadIdx.x"):
                Sums[row, j] += Sums[row + half, j]
    for j in range(64):
        B[j] = Sums[0, j]
"""
