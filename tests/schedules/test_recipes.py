import numpy as np
import pytest
from tvm import te
from tvm.s_tir import Schedule

import memhammer as mh
from memhammer.schedules import schedule_attention, schedule_matmul
from tests.schedules.programs import attention, matmul
from tests.support import ARCHS, emulator, in_order, simulated


def run_matmul(declared, m, n, k, arch):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype("float16") for shape in ((m, k), (k, n)))
    func = schedule_matmul(Schedule(matmul(declared, n, k))).mod["main"]
    c, table = np.full((m, n), np.nan, "float32"), np.zeros(m, "int32")
    results, launch = simulated(func, arch, a, b, c, table)
    np.testing.assert_array_equal(results[2], a.astype("float32") @ b.astype("float32"))
    return launch


def test_matmul_of_a_thousand_cubed():
    launch = run_matmul(1000, 1000, 1000, 1000, "gfx942")
    assert launch.report.matrix_instructions
    assert launch.lds_conflicts == 0


@pytest.mark.parametrize("arch", ARCHS)
def test_matmul_with_a_symbolic_m(arch):
    assert run_matmul("M", 131, 136, 72, arch).report.matrix_instructions


@pytest.mark.parametrize("arch", ARCHS[::2])
def test_matmul_between_a_gather_and_a_scatter(arch):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype("float16") for shape in ((70, 64), (64, 40)))
    func = matmul(70, 40, 64, a="A[rows[vi], vk]", c="C[rows[vi], vj]")
    args = a, b, np.zeros((70, 40), "float32"), random.permutation(70).astype("int32")
    results, _ = simulated(schedule_matmul(Schedule(func)).mod["main"], arch, *args)
    np.testing.assert_array_equal(results[2], a.astype("float32") @ b.astype("float32"))


def test_edge_tiles_keep_wgmma_and_asynchronous_copies():
    program = mh.compile(schedule_matmul(Schedule(matmul("M", 1000, 1000))), "sm_90a")
    assert "wgmma.mma_async" in program.assembly
    assert "cp.async.cg" in program.assembly


def test_attention_of_constant_sizes():
    arch, queries, keys = ARCHS[1], 20, 40
    random = np.random.default_rng(0)
    args = [random.normal(size=(2, n, 64)).astype("float16") for n in (queries, keys, keys)]
    args.append(np.full((2, queries, 64), np.nan, "float32"))
    func = attention(queries, keys, 64)
    results, launch = simulated(schedule_attention(Schedule(func)).mod["main"], arch, *args)
    np.testing.assert_allclose(results[3], in_order(func, *args)[3], atol=1e-3)
    assert launch.report.matrix_instructions


@pytest.mark.parametrize("offset", [0, 30000], ids=["one_key_far_above", "huge_scores"])
@pytest.mark.parametrize("emulated", [False, pytest.param(True, marks=pytest.mark.machine_code)])
def test_attention_on_a_chip_that_flushes_subnormals(offset, emulated):
    q, k, v = np.zeros((3, 2, 128, 64), "float16")
    q[:, :, 0], k[:, 0, 0] = 8, 10
    args = q[:, :16] + offset, k + offset, v + 1, np.zeros((2, 16, 64), "float32")
    func = schedule_attention(Schedule(attention(16, 128, 64)), waves=1).mod["main"]
    results, _ = simulated(func, "gfx90a", *args, launcher=emulator() if emulated else None)
    np.testing.assert_allclose(results[3], 1, atol=1e-3)


def test_a_float16_result_is_rounded_once():
    a, b = te.placeholder((16, 160), "float16"), te.placeholder((160, 16), "float16")
    k = te.reduce_axis((0, 160))
    c = te.compute((16, 16), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")
    sch = schedule_matmul(Schedule(te.create_prim_func([a, b, c])), waves=1, rows=16, columns=16)
    left, right = np.full((16, 160), 1 / 64, "float16"), np.ones((160, 16), "float16")
    left[:, :32] = 64  # in float16, 2048 swallows each later step's 0.5
    results, _ = simulated(sch.mod["main"], ARCHS[0], left, right, np.zeros((16, 16), "float16"))
    np.testing.assert_array_equal(results[2], 2050)


def test_open_tiles_follow_the_chip_until_the_program_is_changed():
    def lowered(sch, arch):
        return mh.lower(sch, arch).script()

    naive = matmul(2048, 2048, 64)
    sch = schedule_matmul(Schedule(naive))
    for arch in ARCHS[::2]:
        assert lowered(sch, arch) == lowered(schedule_matmul(Schedule(naive), arch=arch), arch)
    before = lowered(sch, ARCHS[0])
    sch.annotate(sch.get_sblock("A_shared"), "vector_bytes", 16)
    assert (
        lowered(sch, ARCHS[0])
        == lowered(schedule_matmul(Schedule(naive), waves=4), ARCHS[0])
        != before
    )
