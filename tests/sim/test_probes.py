"""Prints and assertions inside kernels."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import memhammer as mh

pytestmark = pytest.mark.filterwarnings("ignore:.*device_print")


@T.prim_func(s_tir=True)
def chatty(a: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n, 2, 40), "float16")
    for bx in T.thread_binding(n, thread="blockIdx.x"):
        mh.device_print("workgroup {}", bx)
        for wave in T.thread_binding(2, thread="threadIdx.y"):
            total = T.float32(0)
            for i in range(40):
                if A[bx, wave, i] > 6:
                    mh.device_print("A[{}] = {:.1f}", i, A[bx, wave, i])
                total += T.float32(A[bx, wave, i])
            while total > 100:
                mh.device_print("wave {} halves {}", wave, total)
                total *= 0.5
            for k in range(bx):
                mh.device_print("again")
                mh.device_print("{} {}", k, k == 1)


def chatty_in_order(a):
    for bx, rows in enumerate(a.tolist()):
        yield f"workgroup {bx}"
        for wave, row in enumerate(rows):
            yield from (f"A[{i}] = {x:.1f}" for i, x in enumerate(row) if x > 6)
            total = sum(row)
            while total > 100:
                yield f"wave {wave} halves {total}"
                total /= 2
            for k in range(bx):
                yield from ("again", f"{k} {k == 1}")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "sm_90a"])
def test_lines_come_once_each_in_the_order_of_the_loops(arch, capsys):
    a = np.random.default_rng(0).integers(3, 9, (3, 2, 40)).astype("float16")
    with pytest.warns(mh.CompileWarning, match="only in the simulator"):
        program = mh.compile(chatty, arch)
    with mh.simulate(arch):
        program(a)
    assert capsys.readouterr().out.splitlines() == list(chatty_in_order(a))


@T.prim_func(s_tir=True)
def product(A: T.Buffer((16, 32), "float16"), C: T.Buffer((16, 16), "float32")):
    for _wave in T.thread_binding(1, thread="threadIdx.y"):
        S = T.alloc_buffer((16, 16), "float16", scope="shared")
        acc = T.alloc_buffer((16, 16), "float32", scope="wmma.accumulator")
        for i, j in T.grid(16, 16):
            acc[i, j] = T.float32(0)
        for step in T.serial(2, annotations={"num_stages": 2}):
            with T.sblock("load"):
                T.sblock_attr({"auto_copy": 1})
                for i, k in T.grid(16, 16):
                    S[i, k] = A[i, step * 16 + k]
            for i, j, k in T.grid(16, 16, 16):
                acc[i, j] += T.float32(S[i, k]) * T.float32(S[j, k])
            for i, j in T.grid(16, 16):
                mh.device_print("{}", acc[i, j])
        for i, j in T.grid(16, 16):
            C[i, j] = acc[i, j]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_an_accumulator_prints_from_a_pipelined_loop_and_from_lowered_text(arch, capsys):
    a = np.random.default_rng(0).integers(-3, 4, (16, 32)).astype("float16")
    c, lowered = np.zeros((16, 16), "float32"), mh.lower(product, arch).script()
    with mh.simulate(arch):
        mh.compile(tvm.script.from_source(lowered), arch)(a, c)
    printed = np.float32(capsys.readouterr().out.split()).reshape(2, 16, 16)
    np.testing.assert_array_equal(printed, [a[:, :16] @ a[:, :16].T, a @ a.T])
    np.testing.assert_array_equal(c, a @ a.T)


@T.prim_func(s_tir=True)
def gather(Rows: T.Buffer((2, 64), "int32"), A: T.Buffer((9,), "int32"), B: T.Buffer(128, "int32")):
    for bx in T.thread_binding(2, thread="blockIdx.x"):
        with T.sblock("gather"):
            T.sblock_attr({"auto_copy": 1})
            for i in range(64):
                row: T.let = Rows[bx, i]
                assert row < 9, "no such row"
                B[bx * 64 + i] = A[row]


@pytest.mark.parametrize(("arch", "trap"), [("gfx942", "s_trap"), ("sm_80", "trap;")])
def test_an_assertion_names_its_iteration_and_traps_on_a_gpu(arch, trap):
    rows, a = np.arange(128, dtype="int32").reshape(2, 64) % 9, np.arange(9, dtype="int32") * 2
    program, b = mh.compile(gather, arch), np.zeros(128, "int32")
    assert trap in program.assembly
    with mh.simulate(arch):
        program(rows, a, b)
        np.testing.assert_array_equal(b, a[rows].ravel())
        rows[1, [37, 50]] = 9
        with pytest.raises(mh.SimulationError, match=r"no such row .*probes.py:\d+.*bx=1, i=37"):
            program(rows, a, b)


@pytest.mark.parametrize("text", ["{} {}", "no place", "{:d}", "{x}"])
def test_a_format_must_suit_its_values(text):
    @T.prim_func(s_tir=True)
    def wrong(A: T.Buffer((4,), "float32")):
        mh.device_print(text, A[0])

    with pytest.raises(mh.CompileError, match="does not suit"):
        mh.lower(wrong, "gfx942")


def test_a_scalar_in_a_block_gets_a_way_out():
    with pytest.raises(tvm.error.DiagnosticError, match=r"write `twice: T.let = \.\.\.`"):

        @T.prim_func(s_tir=True)
        def double(A: T.Buffer((64,), "float32")):
            with T.sblock("root"), T.sblock("copy"):
                T.sblock_attr({"auto_copy": 1})
                for i in range(64):
                    twice = A[i] * 2
                    A[i] = twice
