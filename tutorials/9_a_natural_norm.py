"""A norm as it is defined: one workgroup for each row, and then plain loops.

Nothing here names a wave, a lane, a tile or a copy. The compiler turns the first loop into

    each thread    loads a few 16-byte vectors, adds them, stores them, and sums their squares
    each wave      adds up its lanes' sums by shuffles
    the workgroup  adds up its waves' sums through shared memory

and the second loop finds the row still in registers. A row that is too long for that, or whose
length only the launch knows, is cut into chunks and read twice.
"""

import torch
from tvm.script import tirx as T

import memhammer as mh


def add_and_norm(columns):
    """With `columns=None`, one binary serves every length."""

    @T.prim_func(s_tir=True)
    def norm(x: T.handle, residual: T.handle, weight: T.handle, y: T.handle):
        rows, length = T.int32(), T.int32()
        n = T.meta_var(length if columns is None else columns)
        X = T.match_buffer(x, (rows, n), "float16")
        R = T.match_buffer(residual, (rows, n), "float16")
        W = T.match_buffer(weight, (n,), "float16")
        Y = T.match_buffer(y, (rows, n), "float16")
        for r in T.thread_binding(rows, thread="blockIdx.x"):
            squares = T.float32(0)
            for j in range(n):
                R[r, j] = R[r, j] + X[r, j]
                squares += T.float32(R[r, j]) * T.float32(R[r, j])
            scale = T.rsqrt(squares / T.float32(n) + T.float32(1e-6))
            for j in range(n):
                Y[r, j] = T.float16(T.float32(R[r, j]) * scale * T.float32(W[j]))

    return norm


def check(program, columns):
    x, residual, y = (torch.randn(3, columns).half() for _ in range(3))
    weight, summed = torch.randn(columns).half(), residual + x
    with mh.simulate("gfx942"):
        program(x, residual, weight, y)
    expected = torch.nn.functional.rms_norm(summed.float(), (columns,), weight.float(), 1e-6)
    torch.testing.assert_close(y, expected.half())
    assert torch.equal(residual, summed)


if __name__ == "__main__":
    torch.manual_seed(0)
    fixed = mh.compile(add_and_norm(4096), "gfx942")
    check(fixed, 4096)
    print(f"Rows of 4,096 get {fixed.report.threads} threads, and are read once:")
    for access in (access for copy in fixed.report.copies for access in copy.accesses):
        verb = "write" if access.writes else "read"
        print(f"  {verb:5} {access.buffer}, {access.vector_bytes} bytes at a time")

    general = mh.compile(add_and_norm(None), "gfx942")
    for columns in (5, 1001, 20000):
        check(general, columns)
    print("One more binary is right for rows of 5, 1,001 and 20,000.")
