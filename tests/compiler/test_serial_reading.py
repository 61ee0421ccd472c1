"""Programs in which order, aliasing or an odd spelling could lead a compiler astray."""

import numpy as np
import pytest

from tests.compiler.tiles import check, data, ints, program
from tests.support import ARCHS


def numbers(*shape, dtype="int32"):
    return data(*shape, dtype=dtype)


def floats(*shape):
    return data(*shape, dtype="float32")


LINE = {"A": numbers(64), "B": numbers(65)}
ROWS = {"A": floats(32, 16), "B": floats(32, 16) * 2}
CASES = {
    "prefix sum": (LINE, "for i in range(64):\n  B[i + 1] = B[i] + A[i]"),
    "shift in place": (LINE, "copy c: i in 64\n  B[i + 1] = B[i]"),
    "shift by a parameter": (LINE | {"n": 29}, "copy c: i in 8\n  B[i + 30] = B[i + n]"),
    "shift by a loaded amount": (
        LINE | {"n": ints(1)},
        "for i in range(60):\n  B[i + n[0]] = B[i]",
    ),
    "gather in place": (LINE, "copy c: i in 64\n  B[i] = B[(A[i] + 8) * 3]"),
    "reverse in place": (LINE, "copy c: i in 64\n  B[i] = B[63 - i]"),
    "last write wins": (LINE, "copy c: i in 64\n  B[i // 4] = A[i]"),
    "clamped target": (LINE | {"n": 5009}, "copy c: i in 64\n  B[T.min(i, n - 5000)] = A[i]"),
    "target through floats": (
        LINE,
        "for i in range(64):\n  B[T.int32(T.float32(i) * T.float32(0.3))] = A[i]",
    ),
    "target through bytes": (
        LINE,
        "for i in range(64):\n  B[T.int32(T.uint8(i) * T.uint8(16)) // 4] = A[i]",
    ),
    "histogram": (LINE, "for i in range(64):\n  B[A[i] + 8] += 1"),
    "overlapping windows": (
        LINE | {"t": ints(0, 3, 5)},
        "for i, j in T.grid(8, 3):\n  B[i + t[j]] = A[j * 8 + i]",
    ),
    "target indexed by itself": (
        {"B": ints(1, 2, 3, 0, 1, 2, 3, 0)},
        "copy c: i in 8\n  B[B[i]] = i",
    ),
    "guard that the loop changes": (LINE, "for i in range(64):\n  if B[0] < 7:\n    B[0] = A[i]"),
    "transpose in place": (ROWS, "copy c: i, j in 16, 16\n  B[i, j] = B[j, i]"),
    "swap through a scalar": (
        LINE,
        """
        for i in range(32):
          with T.sblock():
            t = local(1, dtype="int32")
            t[0] = B[i]
            B[i] = B[63 - i]
            B[63 - i] = t[0]
        """,
    ),
    "triangular loop": (
        ROWS,
        "for i in range(16):\n  for j in range(i + 1):\n    B[i, j] = A[j, i]",
    ),
    "loops with starts and steps": (
        ROWS,
        "for i in range(3, 30, 4):\n  for j in range(2, 9):\n    B[i, j] = A[i - 1, j + 1]",
    ),
    "empty loops": (
        LINE | {"n": -3},
        "for i in range(n):\n  B[i] = 0\ncopy c: i in n + 3\n  B[i] = 1\nB[5] = 4",
    ),
    "negative indices divided": (
        LINE | {"n": -5},
        """
        for i in range(32):
          B[i] = (i - 20) // 3 + (i - 20) % 7 * 100 + A[i] // n * 1000 + A[i] % n * 10000
          B[32 + i] = T.truncdiv(i - 20, 3) + T.truncmod(A[i], n) * 100 + (A[i] >> 1) * 1000
        """,
    ),
    "a division that its guard protects": (
        LINE,
        "copy c: i in 64\n  B[i] = T.if_then_else(A[i] != 0, 100 // A[i], -1)",
    ),
    "a table that its guard protects": (
        LINE | {"t": ints(3, -1, 1 << 30, 2)},
        """
        copy c: i, j in 8, 8
          if i < 4 and t[i] >= 0 and t[i] < 8:
            B[i * 8 + j] = A[t[i] * 8 + j]
        """,
    ),
    "annotated loops": (
        ROWS,
        """
        for i in T.unroll(4):
          for k in T.parallel(8):
            for j in T.vectorized(16):
              B[i * 8 + k, j] = A[i * 8 + k, j]
        """,
    ),
    "booleans": (
        {"A": numbers(8, 32) > 0, "B": numbers(8, 32) > 3, "C": numbers(8) > 9},
        """
        S = shared(8, 32, dtype="bool")
        R = local(8, 32, dtype="bool")
        copy c: i, j in 8, 32
          S[i, j] = not A[i, j]
        for i, j in T.grid(8, 32):
          R[i, j] = S[i, j] and B[i, j]
        for i, j in T.grid(8, 32):
          B[i, j] = R[7 - i, 31 - j]
          C[i] = C[i] or R[i, j]
        """,
    ),
    "buffers of no dimensions": (
        {"A": floats(40), "B": np.array(1, "float32")},
        """
        S = shared(dtype="float32")
        R = local(dtype="float32")
        R[()] = T.float32(0)
        for i in range(40):
          R[()] += A[i]
        S[()] = R[()]
        B[()] += S[()]
        """,
    ),
    "argmax": (
        ROWS | {"C": numbers(32)},
        """
        waves:
          for i in range(16):
            with T.sblock():
              best, where = local(1, dtype="float32"), local(1, dtype="int32")
              best[0] = T.float32(-100)
              for j in range(16):
                if A[ty * 16 + i, j] > best[0]:
                  best[0] = A[ty * 16 + i, j]
                  where[0] = j
              C[ty * 16 + i] = where[0]
        """,
    ),
    "a scan along registers": (
        ROWS,
        """
        waves:
          with T.sblock():
            R = local(16, 16, dtype="float32")
            copy c: i, j in 16, 16
              R[i, j] = A[ty * 16 + i, j]
            for i, j in T.grid(16, 15):
              R[i, j + 1] += R[i, j]
            copy d: i, j in 16, 16
              B[ty * 16 + i, j] = R[i, j]
        """,
    ),
    "a reduction into global memory": (
        ROWS,
        "waves:\n  for i, j in T.grid(16, 16):\n    B[ty * 16 + i, 0] += A[ty * 16 + i, j]",
    ),
    "a product in global memory": (
        ROWS,
        """
        waves:
          for i, j, k in T.grid(16, 16, 16):
            B[ty * 16 + i, j] += A[ty * 16 + i, k] * A[k, j]
        """,
    ),
    "rows of a length known at run time": (
        ROWS | {"n": 11, "m": ints(7)},
        """
        waves:
          for i in range(n):
            copy c: j in m[0]
              B[ty * 16 + i, j] = A[ty * 16 + i, j]
        """,
    ),
    "a flat copy of a length known at run time": (
        LINE | {"n": 21},
        "waves:\n  copy c: i in n\n    B[ty * 32 + i] = A[ty * 32 + i]",
    ),
    "a tile that only data tells apart": (
        ROWS | {"t": ints(3, 9)},
        """
        waves:
          with T.sblock():
            S = shared(16, dtype="float32")
            copy c: j in 16
              S[j] = T.if_then_else(j < t[ty], A[0, j], T.float32(0))
            copy d: j in 16
              B[ty, j] = S[15 - j]
        """,
    ),
    "a tile that each wave scatters into": (
        ROWS | {"t": np.stack([np.arange(16), np.arange(16)[::-1]]).astype("int32")},
        """
        waves:
          with T.sblock():
            S = shared(16, dtype="float32")
            copy c: j in 16
              S[t[ty, j]] = A[ty, j]
            copy d: j in 16
              B[ty, j] = S[j]
        """,
    ),
    "waves fill a tile, and each then copies it all out": (
        ROWS | {"n": ints(27), "m": 1},
        """
        S = shared(32, 16, dtype="float32")
        waves:
          copy fill: i, j in 16, 16
            S[ty * 16 + i, j] = A[ty * 16 + i, j]
          copy out: i, j in 32, 16
            if m > 0 and i < n[0]:
              B[i, j] = S[31 - i, j]
        """,
    ),
    "one wave does the work": (
        ROWS | {"n": 1},
        """
        S = shared(16, 16, dtype="float32")
        waves:
          if ty == n:
            copy c: i, j in 16, 16
              S[i, j] = A[ty * 16 + i, j]
        waves:
          copy d: i, j in 16, 16
            B[ty * 16 + i, j] = S[j, i]
        """,
    ),
    "waves that take either branch": (
        ROWS,
        """
        waves:
          if ty == 0:
            B[0, 0] = A[1, 1]
          else:
            copy c: i, j in 16, 16
              B[16 + i, j] = A[i, j]
        """,
    ),
    "a wave skips a loop that is not the last": (
        ROWS | {"n": 0},
        """
        S = shared(2, 16, dtype="float32")
        waves:
          for j in range(16):
            S[ty, j] = A[ty, j]
          if ty >= n:
            if ty != 1:
              continue
            S[ty, 0] = T.float32(5)
          S[ty, 1] = T.float32(6)
        waves:
          for j in range(16):
            B[ty, j] = S[1 - ty, j]
        """,
    ),
    "loops over different numbers of waves": (
        ROWS,
        """
        S = shared(4, 16, dtype="float32")
        for w in T.thread_binding(4, thread="threadIdx.y"):
          for j in range(16):
            S[w, j] = A[w, j]
        waves:
          for j in range(16):
            B[ty, j] = S[ty, j] + S[3 - ty, j]
        """,
    ),
    "waves pass data through global memory": (
        ROWS,
        """
        for step in range(3):
          waves:
            for j in range(16):
              B[ty, j] = B[3 - ty, j] + A[step, j]
          waves:
            for j in range(16):
              B[2 + ty, j] = B[ty, 15 - j]
        """,
    ),
    "a tree of sums over threads": (
        LINE,
        """
        S = shared(64, dtype="int32")
        for tx in T.thread_binding(64, thread="threadIdx.x"):
          S[tx] = A[tx]
        for level in range(6):
          for tx in T.thread_binding(64, thread="threadIdx.x"):
            if tx < 32 >> level:
              S[tx] += S[tx + (32 >> level)]
        B[0] = S[0]
        """,
    ),
    "a sum across threads": (
        LINE,
        """
        for tx in T.thread_binding(64, thread="threadIdx.x"):
          with T.sblock("sum"):
            k = T.axis.reduce(64, tx)
            with T.init():
              B[0] = 0
            B[0] += A[k]
        """,
    ),
    "a sum across waves": (ROWS, "waves:\n  for j in range(16):\n    B[0, j] += A[ty, j]"),
    "a read that is part of its own guard": (
        ROWS | {"n": 16},
        "waves:\n  for j in range(n):\n    if ty == 0 or A[ty, j] > 0:\n      B[ty, j] = A[ty, j]",
    ),
    "an element that is written before it is read": (
        ROWS | {"n": 2},
        """
        S = shared(4, dtype="float32")
        waves:
          for j in range(n):
            S[ty] = A[ty, j]
            B[ty, 0] = S[ty]
        """,
    ),
    "a changing guard that alone keeps a sum's points apart": (
        ROWS,
        "for k, j in T.grid(4, 4):\n  if j == k:\n    B[0, j // 2] += A[0, j]",
    ),
    "the same in a loop of run-time length": (
        ROWS | {"n": 40},
        "for k, j in T.grid(n, 4):\n  if j == k % 4:\n    B[0, j // 2] += A[0, j]",
    ),
    "a remainder of a run-time step": (
        ROWS | {"n": 3},
        "copy c: j in 16\n  B[0, j * n // 2 % 16] = A[0, j]",
    ),
    "the last wave wins": (ROWS, "waves:\n  copy c: j in 16\n    B[0, j] = A[ty, j]"),
    "every wave adds the same": (ROWS, "waves:\n  for j in range(16):\n    B[0, j] += A[0, j]"),
    "each wave continues the last one's work": (
        ROWS,
        "waves:\n  for j in range(16):\n    B[ty + 1, j] = B[ty, 15 - j] + A[ty, j]",
    ),
    "virtual threads and 64-bit loops": (
        LINE,
        """
        for v in T.thread_binding(T.int64(2), thread="vthread.x"):
          for tx in T.thread_binding(T.int64(32), thread="threadIdx.x"):
            B[v * T.int64(32) + tx] = A[T.int64(63) - tx - v]
        """,
    ),
    "a wave loop that starts at one": (
        ROWS,
        """
        for w in T.thread_binding(1, 4, thread="threadIdx.y"):
          for j in range(16):
            B[w, j] = A[w - 1, j]
        """,
    ),
    "a window of a buffer": (
        ROWS,
        """
        waves:
          with T.sblock():
            W = T.match_buffer(A[ty * 16 : ty * 16 + 16, 8:16], (16, 8), "float32", offset_factor=1)
            copy c: i, j in 16, 8
              B[ty * 16 + i, j] = W[i, j]
        """,
    ),
    "two stores in one copy": (
        ROWS | {"C": floats(16, 32)},
        """
        copy c: i, j in 32, 16
          B[i, j] = A[i, j]
          C[j, i] = B[i, j] + T.float32(1)
        """,
    ),
    "a while loop on shared memory": (
        LINE,
        """
        S = shared(2, dtype="int32")
        waves:
          S[ty] = ty + 20
        while S[0] + S[1] > 5:
          waves:
            S[ty] = S[ty] // 2
            B[ty] += 1
        """,
    ),
    "double buffering by hand": (
        ROWS,
        """
        S = shared(2, 16, dtype="float32")
        copy first: j in 16
          S[0, j] = A[0, j]
        for k in range(7):
          copy next: j in 16
            S[(k + 1) % 2, j] = A[k + 1, j]
          waves:
            for j in range(16):
              B[k * 2 + ty, j] = S[k % 2, 15 - j]
        """,
    ),
    "a tile that a loop carries": (
        ROWS,
        """
        S = shared(16, dtype="float32")
        U = shared(16, dtype="float32")
        for k in range(4):
          if k > 0:
            copy old: j in 16
              B[k, j] = S[15 - j]
          copy other: j in 16
            U[j] = A[k + 8, j]
          copy out: j in 16
            B[k + 8, j] = U[15 - j]
          copy new: j in 16
            S[j] = A[k, j]
        """,
    ),
    "a register tile that outlives its wave loop": (
        ROWS,
        """
        R = local(2, 16, dtype="float32")
        waves:
          for j in range(16):
            R[ty, j] = A[ty, j]
        waves:
          for j in range(16):
            B[ty, j] = R[ty, 15 - j]
        """,
    ),
    "the data decides which waves write": (
        ROWS,
        "waves:\n  for j in range(16):\n    if A[ty, j] > B[0, j]:\n      B[0, j] = A[ty, j]",
    ),
    "rounding at every step": (
        {"A": floats(64) / 7, "B": floats(64)},
        "copy c: i in 64\n  B[i] = T.float32(T.float16(A[i]) * T.float16(0.1) + T.float16(1))",
    ),
    "integers that wrap": (
        {"A": numbers(64, dtype="uint32"), "B": numbers(64, dtype="uint8")},
        "copy c: i in 64\n  B[i] = T.uint8((A[i] - T.uint32(5)) * T.uint32(2654435761) >> 20)",
    ),
    "a transposed convolution": (LINE, "for i, k in T.grid(60, 4):\n  B[i + k] += A[i]"),
    "recurrences that are no reductions": (
        LINE,
        "for i in range(5):\n  B[0] *= A[i]\n  B[2] = A[i] - B[2]\n  B[3] = B[3] * 2 + A[i]",
    ),
    "deeply nested loops": (
        LINE | {"n": 1},
        'S = shared(2, dtype="int32")\n'
        + "for p, q, r, s, t, u, v, w, x, y in T.grid(n, n, n, n, n, n, n, n, n, 2):\n"
        + "  waves:\n    S[ty] = B[1 - ty]\n  waves:\n    B[ty] = S[ty] + A[ty]",
    ),
    "a mask that a product needs in two layouts": (
        {"A": data(16, 16), "t": numbers(16), "B": floats(16, 16)},
        """
        X, Z = a(16, 16), accumulator(16, 16, dtype="float32")
        S = shared(16, 16)
        for i, j in T.grid(16, 16):
          X[i, j] = A[i, j]
          S[i, j] = A[j, i]
          Z[i, j] = B[i, j]
        for i, j, k in T.grid(16, 16, 16):
          if t[j] >= 0 and t[i] < 5:
            Z[i, j] += T.float32(X[i, k]) * T.float32(S[k, j])
        for i, j in T.grid(16, 16):
          B[i, j] = Z[i, j]
        """,
    ),
    "packed nibbles": (
        {"A": numbers(8, 8) * 123456789, "B": data(8, 64)},
        "copy c: i, j in 8, 64\n  B[i, j] = T.float16(A[i, j // 8] >> j % 8 * 4 & 15)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_program_means_its_serial_reading(name):
    arguments, body = CASES[name]
    check(program(body, arguments), arguments, *ARCHS[:2])
