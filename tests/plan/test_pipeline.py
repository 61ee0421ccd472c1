"""Loops with `num_stages`: each chip's way of running ahead gives the loop's own result."""

import re

import numpy as np
import pytest
import tvm

import memhammer as mh
from tests.support import emulator, parse, simulated

# Twice over: C = A[:, :depth] @ B[pages][:depth], with B's rows gathered through a table.
PAGED_PRODUCT = """
@T.prim_func(s_tir=True)
def product(
    A: T.Buffer((128, 384), "float16"),
    B: T.Buffer((24, 16, 64), "float16"),
    table: T.Buffer((24,), "int32"),
    C: T.Buffer((2, 128, 64), "float32"),
    depth: T.int32,
):
    T.assume(depth % 8 == 0)
    for bx in T.thread_binding(1, thread="blockIdx.x"):
        for wave in T.thread_binding(8, thread="threadIdx.y"):
            for again in range(2):
                with T.sblock("tile"):
                    As = T.sblock_alloc_buffer((128, 32), "float16", scope="shared")
                    Bs = T.sblock_alloc_buffer((32, 64), "float16", scope="shared")
                    acc = T.sblock_alloc_buffer((16, 64), "float32", scope="wmma.accumulator")
                    for i, j in T.grid(16, 64):
                        acc[i, j] = T.float32(0)
                    for n in T.serial(T.ceildiv(depth, 32), annotations={{"num_stages": {stages}}}):
                        {first}
                        with T.sblock("load"):
                            T.sblock_attr({{"auto_copy": {auto_copy}}})
                            for i, k in T.grid(128, 32):
                                d = T.meta_var(n * 32 + k)
                                As[i, k] = T.if_then_else(d < depth, A[i, d], T.float16(0))
                            for k, j in T.grid(32, 64):
                                d = T.meta_var(n * 32 + k)
                                row = T.meta_var(B[table[d // 16], d % 16, j])
                                Bs[k, j] = T.if_then_else(d < depth, row, T.float16(0))
                        for i, j, k in T.grid(16, 64, 32):
                            acc[i, j] += T.float32(As[wave * 16 + i, k]) * T.float32(Bs[k, j])
                    for i, j in T.grid(16, 64):
                        C[again, wave * 16 + i, j] = acc[i, j]
"""


def paged_product(stages, first="T.evaluate(0)", auto_copy=1):
    return parse(PAGED_PRODUCT.format(stages=stages, first=first, auto_copy=auto_copy))


def check(func, arch, depth, launcher=None):
    rng = np.random.default_rng(depth)
    a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in ((128, 384), (24, 16, 64)))
    table = rng.permutation(24).astype("int32")
    want = a[:, :depth].astype("float32") @ b[table].reshape(-1, 64)[:depth].astype("float32")
    table[-(-depth // 16) :] = 1 << 20  # running ahead must not follow entries past the end
    blank = np.full((2, 128, 64), np.nan, "float32")
    args, launch = simulated(func, arch, a, b, table, blank, depth, launcher=launcher)
    np.testing.assert_array_equal(args[3], [want, want])
    return launch


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "sm_80", "sm_90a"])
def test_loops_shorter_and_longer_than_the_pipeline(arch, stages):
    func = paged_product(stages)
    program = mh.jit(lambda _: func)(arch)
    for depth in (0, 8, 72, 344):
        assert check(program, arch, depth).lds_conflicts == 0


@pytest.mark.parametrize(
    ("arch", "stages", "present", "absent", "barriers"),
    [
        ("gfx942", 2, "_ahead", "mh_copy", 2),
        ("gfx942", 3, "_ahead", "mh_copy", 1),
        ("gfx950", 2, "mh_copy_in_order", "mh_copy_async", None),
        ("sm_80", 3, "mh_copy_async", "mh_mbarrier", 1),
        ("sm_90a", 3, "mh_mbarrier_wait", "mh_copy_wait", 0),
    ],
)
def test_how_each_chip_runs_ahead(arch, stages, present, absent, barriers):
    text = mh.lower(paged_product(stages), arch).script()
    loop = re.search(r"(?m)^( +)for n in .*\n((\1 .*\n)+)", text)[2]
    assert present in loop
    assert absent not in loop
    assert barriers in (None, loop.count('T.tvm_storage_sync("shared"'))


def test_a_product_does_not_reload_its_operand_while_it_runs():
    text = PAGED_PRODUCT.replace("As[wave * 16 + i, k]", "As[i * 8 + wave, k]")
    func = parse(text.format(stages=3, first="T.evaluate(0)", auto_copy=1))
    loop = mh.lower(func, "sm_90a").script().partition("for n in")[2]
    steps = re.findall(r'"mh_(wgmma_wait", \d|load_matrix|wgmma")', loop)
    assert [*dict.fromkeys(steps)] == ["load_matrix", 'wgmma"', 'wgmma_wait", 0']
    assert steps.count('wgmma_wait", 0') == 1  # in the loop, and so none is needed after it


@pytest.mark.parametrize(
    ("arch", "removed", "fault"),
    [
        ("sm_80", 'mh_copy_wait"', "before its asynchronous copy"),
        ("sm_90a", 'mh_wgmma_wait", 1', "race"),
    ],
)
def test_a_missing_wait_is_caught(arch, removed, fault):
    text = mh.lower(paged_product(3), arch).script()
    text, count = re.subn(rf'T\.call_extern\("void", "{removed}.*', "T.evaluate(0)", text)
    assert count
    with pytest.raises(mh.SimulationError, match=fault):
        check(parse(text, I=tvm.script.ir)["product"], arch, 344)


@pytest.mark.parametrize(("arch", "stages"), [("gfx950", 2), ("gfx942", 3)])
def test_machine_code(arch, stages):
    launch = check(paged_product(stages), arch, 104, emulator())
    assert bool(re.search(r"buffer_load_dwordx4 .* lds", launch.assembly)) == (arch == "gfx950")


@pytest.mark.parametrize("arch", ["gfx950", "sm_80"])
def test_a_mask_that_reads_the_data_is_no_guard_for_the_chips_own_copy(arch):
    text = PAGED_PRODUCT.format(stages=2, first="T.evaluate(0)", auto_copy=1)
    func = parse(text.replace("(d < depth, A[i, d]", "(d < depth and A[i, d] > 0, A[i, d]"))
    a, b = np.tile(np.float16([2, -1]), (128, 192)), np.ones((24, 16, 64), "float16")
    table, blank = np.arange(24, dtype="int32"), np.zeros((2, 128, 64), "float32")
    args, _ = simulated(func, arch, a, b, table, blank, 72)
    assert (args[3] == 72).all()


def test_a_table_is_read_before_the_copies_that_it_would_wait_behind():
    loop = mh.lower(paged_product(3), "sm_80").script().partition("for n in")[2]
    assert loop.index("table[") < loop.index("mh_copy_async")


def test_a_copy_to_lds_is_waited_for_before_the_barrier():
    assembly = mh.compile(paged_product(2), "gfx950").assembly
    waits = re.findall(r"s_waitcnt[^\n]*vmcnt\(0\)(?:(?!buffer_load).)*?s_barrier", assembly, re.S)
    assert waits


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"first": "if depth == 40: break"}, "cannot be left early"),
        ({"auto_copy": 0}, "no auto_copy from global memory"),
        ({"stages": 0}, "num_stages is 0"),
        ({"stages": 9}, "bytes of LDS"),
    ],
)
def test_stages_that_cannot_be_honoured_are_refused(changes, cause):
    with pytest.raises(mh.CompileError, match=cause):
        mh.lower(paged_product(**{"stages": 2, **changes}), "gfx942")
