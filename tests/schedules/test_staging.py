import numpy as np
import pytest
import tvm_ffi
from tvm.s_tir import Schedule

from memhammer.schedules import read_at, write_at
from tests.schedules.programs import matmul
from tests.support import ARCHS, in_order, parse, simulated


def tiled(func):
    sch = Schedule(func)
    block = sch.get_sblock("C")
    i, j, k = sch.get_loops(block)
    i0, wave, i1 = sch.split(i, [None, 2, 16])
    j0, j1 = sch.split(j, [None, 32])
    k0, k1, k2 = sch.split(k, [None, 2, 16])
    sch.reorder(i0, j0, wave, k0, k1, i1, j1, k2)
    for loop, axis in ((i0, "blockIdx.x"), (j0, "blockIdx.y"), (wave, "threadIdx.y")):
        sch.bind(loop, axis)
    return sch, block, {"tile": j0, "wave": wave, "k0": k0, "k1": k1}


def arguments(m, n, k, a_shape=None):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, s).astype("float16") for s in (a_shape or (m, k), (k, n)))
    return a, b, np.full((m, n), 7, "float32"), random.permutation(m).astype("int32")


def check(func, sch, arch, args):
    """Compiled, run in order, and replayed, the schedule gives what the naive program does."""
    expected = in_order(func, *args)
    results, launch = simulated(sch.mod["main"], arch, *args)
    for found in (results, in_order(sch.mod["main"], *args)):
        for result, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
    again = Schedule(func)
    sch.trace.apply_to_schedule(again, remove_postproc=False)
    assert tvm_ffi.structural_equal(again.mod, sch.mod)
    return launch


@pytest.mark.parametrize(
    ("arch", "declared", "sizes", "fragments_at"),
    [
        (ARCHS[0], 64, (64, 64, 64), "k1"),
        (ARCHS[1], 50, (50, 40, 70), "k0"),
        (ARCHS[2], "M", (37, 40, 70), "k1"),
        (ARCHS[0], 5, (5, 7, 9), "k0"),
    ],
)
def test_a_chain_of_stages(arch, declared, sizes, fragments_at):
    func = matmul(declared, *sizes[1:])
    sch, block, loops = tiled(func)
    copies = [read_at(sch, loops["k0"], block, index, "shared") for index in (0, 1)]
    copies += [read_at(sch, loops[fragments_at], block, 0, "wmma.matrix_a")]
    copies += [read_at(sch, loops[fragments_at], block, 1, "wmma.matrix_b")]
    copies += [write_at(sch, loops["wave"], block, 0, "wmma.accumulator")]
    copies += [write_at(sch, loops["tile"], copies[-1], 0, "shared.dyn")]
    assert all(sch.get(copy).annotations["auto_copy"] for copy in copies)
    assert check(func, sch, arch, arguments(*sizes)).report.matrix_instructions


@pytest.mark.parametrize(
    ("a", "a_shape", "c"),
    [
        ("A[rows[vi], vk]", (40, 48), "C[vi, vj]"),
        ("A[vk, vi]", (48, 40), "C[rows[vi], vj]"),
        ("A[39 - vi, 2 * vk]", (40, 96), "C[39 - vi, vj]"),
        ("A[vi + vk]", (87,), "C[vi, vj]"),
        ("T.if_then_else(vk > 0, A[vi, vk - 1], T.float16(0))", (40, 47), "C[vi, vj]"),
    ],
)
def test_index_maps(a, a_shape, c):
    func = matmul(40, 24, 48, a, c, a_shape=a_shape)
    sch, block, loops = tiled(func)
    index = [region.source.name for region in sch.get(block).reads].index("A")
    read_at(sch, loops["k0"], block, index, "shared")
    write_at(sch, loops["wave"], block, 0, "local")
    check(func, sch, "gfx942", arguments(40, 24, 48, a_shape))


@pytest.mark.parametrize(("m", "first"), [(64, True), (50, False)])
def test_with_decompose_reduction(m, first):
    func = matmul(m, 32, 64)
    sch, block, loops = tiled(func)
    if first:
        sch.decompose_reduction(block, loops["k0"])
    write_at(sch, loops["wave"], block, 0, "wmma.accumulator")
    if not first:
        sch.decompose_reduction(block, loops["k0"])
    read_at(sch, loops["k0"], block, 1, "shared")
    check(func, sch, "gfx1151", arguments(m, 32, 64))


SCALE = """
@T.prim_func(s_tir=True)
def scale(A: T.Buffer((100, 24), "float32"), C: T.Buffer((100, 24), "float32")):
    B = T.sblock_alloc_buffer((100, 24), "float32")
    for i, j in T.grid(100, 24):
        with T.sblock("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj] * 2
    for i, j in T.grid(100, 24):
        with T.sblock("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = B[vi, vj] + 1
"""


def test_an_epilogue_fuses_into_the_copy_of_threads_that_the_schedule_binds():
    func = parse(SCALE)
    sch = Schedule(func)
    block = sch.get_sblock("B")
    tile, thread = sch.split(sch.get_loops(block)[0], [None, 64])
    sch.bind(tile, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    read_at(sch, tile, block, 0, "shared")
    read_at(sch, thread, block, 0, "local")
    copy = write_at(sch, tile, block, 0, "shared")
    sch.reverse_compute_inline(sch.get_sblock("C"))
    assert sch.get(copy).annotations["auto_copy"]
    a = np.arange(2400, dtype="float32").reshape(100, 24)
    check(func, sch, "gfx942", (a, np.zeros_like(a)))


def refused(sch, message, call, error=ValueError):
    before = sch.mod.script(), str(sch.trace)
    with pytest.raises(error, match=message):
        call()
    assert (sch.mod.script(), str(sch.trace)) == before


def test_misuses_name_the_loop_or_buffer_and_change_nothing():
    sch, block, loops = tiled(matmul(64, 64, 64))
    k0, k1, tile = loops["k0"], loops["k1"], loops["tile"]
    own = sch.get_loops(read_at(sch, k1, block, 0, "shared"))[-1]
    refused(sch, "1 is 'B'", lambda: read_at(sch, k0, block, 2, "shared"))
    refused(sch, "0 is 'C'", lambda: write_at(sch, k0, block, -1, "local"))
    refused(sch, "'B'.*'texture'", lambda: read_at(sch, k0, block, 1, "texture"))
    refused(sch, "'ax1'.*does not enclose", lambda: read_at(sch, own, block, 1, "shared"))
    refused(sch, "'A_shared'.*further in", lambda: read_at(sch, tile, block, 0, "local"))
    refused(sch, "'loop'", lambda: read_at(sch, block, k0, 0, "shared"), TypeError)
    sch.split(k0, [None, 2])
    refused(sch, "'loop'.*replaced", lambda: read_at(sch, k0, block, 1, "shared"))


def test_what_would_change_the_result_is_refused():
    sch = Schedule(matmul(64, 64, 64, init=False))
    block = sch.get_sblock("C")
    i = sch.get_loops(block)[0]
    refused(sch, "'C'.*no T.init", lambda: write_at(sch, i, block, 0, "local"))
    refused(sch, "'C'.*also writes", lambda: read_at(sch, i, block, 0, "local"))

    masked = "T.if_then_else(rows[vi] >= 0, A[rows[vi], vk], T.float16(0))"
    sch, block, loops = tiled(matmul(64, 64, 64, masked))
    index = [region.source.name for region in sch.get(block).reads].index("A")
    refused(sch, "'A'.*always", lambda: read_at(sch, loops["k0"], block, index, "shared"))

    sch = Schedule(matmul("M", 64, 64))
    block = sch.get_sblock("C")
    i, j, _ = sch.get_loops(block)
    high, low = sch.split(j, [None, 4])
    sch.reorder(low, i, high)
    refused(sch, "'A'.*not constant", lambda: read_at(sch, low, block, 0, "shared"))
    refused(sch, "'C'.*gaps", lambda: write_at(sch, i, block, 0, "local"))
