"""Small programs for the runtime's tests."""

import functools

import memhammer as mh
from tests.support import parse

SCALE = """
@T.prim_func(s_tir=True)
def scale(a: T.handle, factor: T.float32, b: T.handle, count: T.int32):
    rows, s, t = T.int32(), T.int64(), T.int64()
    A = T.match_buffer(a, (rows, 64), "float32", strides=(s, 1))
    B = T.match_buffer(b, (rows, 64), "float32", strides=(t, 1))
    T.assume(s % 4 == 0 and t % 4 == 0 and count <= rows)
    for i in T.thread_binding(count, thread="blockIdx.x"):
        for j in T.thread_binding(64, thread="threadIdx.x"):
            B[i, j] = A[i, j] * factor
"""


@functools.cache
def scale_function():
    return parse(SCALE)


def scale(arch="gfx942"):
    """A new program each time, so that none remembers an earlier test's GPU."""
    return mh.jit(lambda _: scale_function())(arch)
