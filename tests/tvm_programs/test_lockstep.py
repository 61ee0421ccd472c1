"""Hand-written programs whose threads run together: barriers, shuffles, reductions, vectors."""

import numpy as np
import pytest

import memhammer as mh
from tests.compiler.tiles import Lowered, data, program
from tests.support import ARCHS, emulator, parse, simulated

LINE = {"A": data(1024, dtype="int32"), "B": np.zeros(1024, "int32")}
SCHEDULED = 'T.func_attr({"tirx.is_scheduled": True})'
SUM = 'T.attr(T.comm_reducer(lambda x, y: x + y, [T.int32(0)]), "reduce_scope", 0)'
EXECUTORS = [
    *((arch, False) for arch in ARCHS),
    *(pytest.param(arch, True, marks=pytest.mark.machine_code) for arch in ARCHS[:2]),
]
each_executor = pytest.mark.parametrize(("arch", "emulated"), EXECUTORS)
A = LINE["A"]


def threads(count, axis="x"):
    return f'for t{axis} in T.thread_binding({count}, thread="threadIdx.{axis}"):'


def result(func, arch, emulated=False):
    return simulated(func, arch, *LINE.values(), launcher=emulator() if emulated else None)[0][1]


def test_threads_with_barriers_run_together():
    body = f"""
        S, mine = shared(128, dtype="int32"), local(1, dtype="int32")
        {threads(128)}
          mine[0] = A[tx]
          S[tx] = mine[0]
          for step in range(7):
            T.tvm_storage_sync("shared")
            if tx < 64 >> step:
              S[tx] += S[tx + (64 >> step)]
          T.tvm_storage_sync("shared")
          B[tx] = S[0] - mine[0]
        """
    for arch in ARCHS[:2]:
        np.testing.assert_array_equal(
            result(program(body, LINE), arch)[:128], A[:128].sum() - A[:128]
        )
    assert len(Lowered(program(body, LINE), "gfx942").calls("barrier")) == 7 + 1


@pytest.mark.parametrize("memory", ['shared(4, 128, dtype="int32")', "B"])
def test_a_scheduled_function_gets_its_barriers_placed(memory):
    at = "{}, {}" if memory != "B" else "128 + {} * 128 + {}"
    body = f"""
        S = T.meta_var({memory})
        {threads(128)}
          S[{at.format(0, "tx")}] = A[tx]
          for k in range(3):
            S[{at.format("(k + 1)", "tx")}] = S[{at.format("k", "(tx + 50) % 128")}]
          B[tx] = S[{at.format(3, "tx")}]
        """
    got = result(program(body, LINE, header=SCHEDULED), "gfx1151")
    np.testing.assert_array_equal(got[:128], np.roll(A[:128], -150))


@each_executor
@pytest.mark.parametrize("sync", ["", 'T.tvm_storage_sync("warp")'])
def test_a_part_of_a_wave_stays_in_step(sync, arch, emulated):
    body = f"""
        S = shared(64, dtype="int32")
        {threads(64)}
          S[tx] = A[tx]
          T.tvm_storage_sync("shared")
          if tx < 16:
            for step in range(5):
              other: T.let = S[tx + (16 >> step)]
              {sync}
              S[tx] += other
              {sync}
          if tx == 0:
            B[0] = S[0]
        """
    assert result(program(body, LINE), arch, emulated)[0] == A[:32].sum()
    assert len(Lowered(program(body, LINE), arch).calls("active_sync")) == 2 * 5


def test_a_program_in_the_form_that_tvm_lowers_to():
    func = parse("""
@T.prim_func
def reverse(A: T.Buffer((32, 32), "int32"), B: T.Buffer((1024,), "int32")):
    Flat = T.decl_buffer((1000,), "int32", data=A.data, elem_offset=8)
    tx = T.launch_thread("threadIdx.x", 32)
    S = T.decl_buffer((128,), "int32", scope="shared")
    v = Flat[T.ramp(tx * 4, 1, 4)]
    S[T.ramp(tx * 4, 1, 4)] = v * v
    T.tvm_storage_sync("shared")
    B[tx] = S[127 - tx]
""")
    (_, got), _ = simulated(func, "gfx942", A.reshape(32, 32), LINE["B"])
    np.testing.assert_array_equal(got[:32], A[135:103:-1] ** 2)
    assert Lowered(func, "gfx942").load_types("A") == {"int32x4"}


def test_tiles_share_lds_where_they_would_not_fit_apart():
    body = f"""
        S, R = shared(12000, dtype="int32"), shared(12000, dtype="int32")
        {threads(128)}
          S[tx] = A[tx]
          first: T.let = S[127 - tx]
          R[tx] = first + 1
          B[tx] = R[(tx + 1) % 128]
        """
    got = result(program(body, LINE, header=SCHEDULED), "gfx1151")
    np.testing.assert_array_equal(got[:128], np.roll(A[127::-1], -1) + 1)


def test_threads_share_an_auto_copy_block():
    body = f"""
        S = shared(3, 100, dtype="int32")
        {threads(64)}
          copy load: i, j in 3, 100
            S[i, j] = A[i * 100 + j]
          T.tvm_storage_sync("shared")
          B[tx] = S[2, 99 - tx]
        """
    np.testing.assert_array_equal(result(program(body, LINE), "gfx942")[:64], A[299:235:-1])
    assert len(Lowered(program(body, LINE), "gfx942").loads("A")) == 5


@each_executor
@pytest.mark.parametrize(
    ("rows", "columns", "axes"),
    [(4, 16, "x"), (2, 48, "x"), (3, 33, "x"), (1, 1024, "x"), (16, 8, "y"), (3, 32, "xy")],
)
def test_allreduce(rows, columns, axes, arch, emulated):
    body = f"""
        total = local(1, dtype="int32")
        {threads(rows, "y")}
          {threads(columns)}
            at = T.meta_var(ty * {columns} + tx)
            for again in range(2):
              with {SUM}:
                T.tvm_thread_allreduce(
                  T.uint32(1), A[at] + again, at != 5, total[0], {", ".join("t" + a for a in axes)}
                )
              B[at] += total[0]
        """
    func, count = program(body, LINE), rows * columns
    given = ((2 * A + 1) * (np.arange(1024) != 5))[:count].reshape(rows, columns)
    want = given.sum(tuple("yx".index(axis) for axis in axes), keepdims=True) + 0 * given
    np.testing.assert_array_equal(result(func, arch, emulated)[:count], want.ravel())
    if (columns, arch, emulated) == (16, "gfx942", False):
        lowered = Lowered(func, arch)
        assert lowered.calls("shuffle_xor") and not lowered.frame.shared


@each_executor
@pytest.mark.parametrize("active", [64, 32])
def test_shuffles(active, arch, emulated):
    lane = np.arange(active)
    sources = {
        "": (19, lane // 16 * 16 + 3),
        "_up": (2, np.where(lane % 16 >= 2, lane - 2, lane)),
        "_down": (5, np.where(lane % 16 < 11, lane + 5, lane)),
        "_xor": (4, lane ^ 4),
    }
    stores = "; ".join(
        f"B[{64 * n} + tx] = T.tvm_warp_shuffle{kind}(mask[0], T.int64(A[tx]), {by}, 16, 32)"
        for n, (kind, (by, _)) in enumerate(sources.items())
    )
    body = f"""
        mask = local(1, dtype="uint32")
        {threads(64)}
          if tx < {active}:
            mask[0] = T.tvm_warp_activemask()
            {stores}
        """
    got = result(program(body, LINE), arch, emulated)[:256].reshape(4, 64)[:, :active]
    np.testing.assert_array_equal(got, [A[source] for _, source in sources.values()])


def test_a_reduction_bound_to_threads_uses_cross_lane_instructions():
    body = f"""
        {threads(128)}
          with T.sblock("sum"):
            k = T.axis.reduce(128, tx)
            with T.init():
              B[0] = 0
            B[0] = B[0] + A[k]
        """
    assert result(program(body, LINE), "gfx942")[0] == A[:128].sum()
    assert len(Lowered(program(body, LINE), "gfx942").calls("shuffle_xor")) == 6


def test_an_array_of_a_thread_takes_a_run_time_index():
    body = f"""
        counts = local(17, dtype="int32")
        {threads(32)}
          for i in range(17):
            counts[i] = 0
          for i in range(32):
            counts[A[tx * 32 + i] + 8] += 1
          B[tx] = counts[tx % 17]
        """
    want = [(A.reshape(32, 32)[t] + 8 == t % 17).sum() for t in range(32)]
    np.testing.assert_array_equal(
        result(program(body, LINE, header=SCHEDULED), "gfx942")[:32], want
    )


@pytest.mark.parametrize("header", ["", SCHEDULED])
def test_ramps(header):
    body = f"""
        {threads(32)}
          four = T.meta_var(T.Ramp(tx * 4, 1, 4))
          v: T.let = A[four] * T.Broadcast(3, 4) + A[T.Ramp(tx, 32, 4)]
          B[four] = T.Shuffle([v, four], [3, 0, 5, 1])
          B[T.Ramp(tx * 4 + 3, -1, 4)] = B[four]
          B[128 + tx] = T.reinterpret("int32", T.Cast("int8x4", A[four]))
        """
    func, four = program(body, LINE, header=header), A[:128].reshape(32, 4)
    v = 3 * four + A[:128].reshape(4, 32).T
    want = np.stack([v[:, 1], np.arange(32) * 4 + 1, v[:, 0], v[:, 3]], 1)
    got = result(func, "gfx942")
    np.testing.assert_array_equal(got[:128], want.ravel())
    np.testing.assert_array_equal(got[128:160], four.astype("int8").view("int32").ravel())
    assert "int32x4" in Lowered(func, "gfx942").load_types("A")


@pytest.mark.parametrize("header", ["", SCHEDULED])
def test_a_software_pipeline_is_warned_about(header):
    body = f"""
        {threads(32)}
          for k in T.serial(4, annotations={{"software_pipeline_stage": [0, 1]}}):
            B[k * 32 + tx] = A[k * 32 + tx]
            B[128 + k * 32 + tx] = B[k * 32 + tx]
        """
    with pytest.warns(mh.CompileWarning, match="software_pipeline_stage.*num_stages"):
        mh.lower(program(body, LINE, header=header), "gfx942")


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ('B[tx] = T.call_llvm_pure_intrin("int32", "llvm.ctpop", A[tx])', "llvm.ctpop"),
        ("T.tvm_fill_fragment(B[0], 16, 16, 16, 0, 0)", "tvm_fill_fragment"),
        ('T.call_packed("log", A[tx])', "tvm_call_packed"),
        ("B[tx] = T.q_multiply_shift(A[tx], 3, 31, 1)", "q_multiply_shift"),
        ('B[tx] = T.call_extern("int32", "__ballot", A[tx])', "__ballot"),
        ("B[tx] = T.tvm_warp_shuffle(T.uint32(0), A[tx], 0, 64, 64)", "width 64"),
    ],
)
def test_other_intrinsics_are_refused_by_name(statement, name):
    with pytest.raises(mh.CompileError, match=name):
        mh.lower(program(f"{threads(64)}\n  {statement}", LINE, header=SCHEDULED), "gfx1151")
