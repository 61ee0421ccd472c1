"""The oracle's results, and that it notices each broken promise."""

import textwrap

import numpy as np
import pytest

from tests.generated.oracle import Undefined, run_in_order

GROUPS = 'for b in T.thread_binding(2, thread="blockIdx.x"):\n'
WAVES = 'for w in T.thread_binding(2, thread="threadIdx.y"):\n'
COPY = 'with T.sblock():\n T.sblock_attr({"auto_copy": 1})\n'


def run(statements):
    arrays = {"A": np.zeros(4, "int32"), "F": np.array([np.nan, np.inf, 1, 3], "float32")}
    return run_in_order(statements, arrays | {"table": np.zeros(4, "int32"), "n": np.int32(3)})


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ("A[n + 1] = 1", "out of bounds"),
        ("A[0] = A[n - 4]", "out of bounds"),
        ('S = T.sblock_alloc_buffer((2,), "int32")\nS[0] = 1\nA[0] = S[1]', "unwritten"),
        ("A[0] = n * 1000000000 // 7", "overflow"),
        ('A[0] = T.Cast("int32", F[1])', "overflow"),
        ("F[0] = F[3] * T.float32(0.1)", "inexact"),
        (GROUPS + " A[b + 1] = A[b]", "workgroups pass data"),
        (GROUPS + " A[b] = A[b + 1] + 1", "workgroups pass data"),
        (GROUPS + " A[0] = b", "workgroups pass data"),
        (COPY + " for i in range(2):\n  A[table[i]] = i", "repeated scatter"),
        (WAVES + textwrap.indent(COPY + " A[table[w]] = w", " "), "waves meet"),
        ("while n > 0:\n A[0] = 1", "endless"),
    ],
)
def test_a_broken_promise_is_noticed(statements, cause):
    with pytest.raises(Undefined, match=cause):
        run(statements)


@pytest.mark.parametrize(
    ("statements", "first"),
    [
        (GROUPS + " A[0] = 5", 5),
        (WAVES + " A[0] = A[0] * 10 + w + 1", 12),
        ("for i in range(2):\n A[table[i]] = i", 1),
        ("for i in range(n, 0, -1):\n A[0] = A[0] * 10 + i", 321),
        ('A[0] = T.Cast("int32", T.Cast("int8", n) * T.int8(50))', -106),
        ('A[0] = T.Cast("int32", T.Cast("int64", n) << T.int64(31))', -(1 << 31)),
        ("A[0] = T.truncmod(n - 10, 4) * 10 + (n - 10) % 4", -29),
        ('A[0] = T.Cast("int32", T.max(F[0], F[3]) + T.min(F[2], F[0]))', 4),
    ],
)
def test_a_kept_promise_gives_the_serial_result(statements, first):
    assert run(statements)["A"][0] == first
