"""What auto_copy does, read from the lowered IR and checked by a run."""

import re

import numpy as np
import pytest

import memhammer as mh
from memhammer.ir import sample
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import Let
from tests.compiler.copy_cases import CASES
from tests.compiler.tiles import Lowered, check, data, ints, program
from tests.support import ARCHS, in_order, simulated

each_arch = pytest.mark.parametrize("arch", ARCHS)
SQUARES = {"A": data(64, 64), "B": np.zeros((64, 64), "float16")}


def through_shared(load="S[i, j] = A[i, j]", store="B[i, j] = S[i, j]", hint="", dtype="float16"):
    return f"""
        waves:
          with T.sblock():
            S = shared(64, 64, dtype="{dtype}")
            copy load {hint}: i, j in 64, 64
              {load}
            copy store: i, j in 64, 64
              {store}
        """


def checked(body, arguments, arch, **options):
    func = program(body, arguments, **options)
    (launch,) = check(func, arguments, arch)
    return Lowered(func, arch), launch


def offsets_of_lanes(lowered, index, count):
    names = {}
    for let in (stmt for stmt in lowered.statements if isinstance(stmt, Let)):
        names[let.var] = substitute(let.value, names)
    lanes = {lowered.frame.indices["threadIdx.x"]: np.arange(count)}
    return sample.evaluate(substitute(index, names), lanes)


@each_arch
@pytest.mark.parametrize(
    ("load", "store"),
    [
        ("S[i, j] = A[i, j]", "B[i, j] = S[i, j]"),
        ("S[i, j] = A[j, i]", "B[i, j] = S[i, j]"),
        ("S[j, i] = A[i, j]", "B[j, i] = S[i, j]"),
        ("S[i, j] = A[i, j]", "B[j, i] = S[i, j]"),
    ],
)
def test_the_global_side_is_coalesced_however_it_is_indexed(arch, load, store):
    lowered, launch = checked(through_shared(load, store), SQUARES, arch)
    assert lowered.load_types("A") == lowered.store_types("B") == {"float16x8"}
    for index in (lowered.loads("A")[0].args[0], lowered.stores("B")[0].indices[0]):
        assert np.diff(offsets_of_lanes(lowered, index, 8)).tolist() == [8] * 7
    assert len(lowered.loads("A")) * 8 * lowered.frame.threads == 64 * 64
    assert launch.lds_conflicts == 0


@each_arch
@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_vectors_are_sixteen_bytes_of_any_type(arch, dtype):
    arguments = {"A": data(64, 64, dtype=dtype), "B": np.zeros((64, 64), dtype)}
    lowered, _ = checked(through_shared(dtype=dtype), arguments, arch, waves=4)
    assert lowered.load_types("A") == {f"{dtype}x{16 // np.dtype(dtype).itemsize}"}


PADDED = "S[i, j] = T.if_then_else({}, A[i, j], T.float16(0))"
WIDTHS = {
    "vector_bytes": (through_shared(hint="vector_bytes=4"), {}, 2),
    "a pitch of 68": (through_shared(), {"A": data(64, 68)}, 4),
    "an odd pitch": (through_shared(), {"A": data(64, 67)}, 1),
    "an offset": (through_shared("S[i, j] = A[i, j + 2]"), {"A": data(64, 72)}, 2),
    "a declared alignment": (
        through_shared(),
        {"A": (data(64, 64), 'T.Buffer((64, 64), "float16", align=4)')},
        2,
    ),
    "reversed": (through_shared("S[i, j] = A[i, 63 - j]"), {}, 8),
    "strided": (through_shared("S[i, j] = A[i, 2 * j]"), {"A": data(64, 128)}, 1),
    "broadcast": (through_shared("S[i, j] = A[0, j]"), {}, 8),
    "a guard on rows": (through_shared(PADDED.format("i < n")), {"n": 37}, 8),
    "a guard between vectors": (through_shared(PADDED.format("j < 40")), {}, 8),
    "a guard inside vectors": (through_shared(PADDED.format("j < 42")), {}, 2),
    "gathered pages": (
        through_shared("S[i, j] = A[t[i // 16], i % 16, j]"),
        {"A": data(5, 16, 64), "t": ints(4, 0, 3, 1)},
        8,
    ),
    "clamped pages": (
        through_shared("S[i, j] = A[T.max(T.min(t[i // 16], 4), 0), i % 16, j]"),
        {"A": data(5, 16, 64), "t": ints(9, 0, -3, 1)},
        8,
    ),
}


@pytest.mark.parametrize("name", WIDTHS)
def test_a_vector_is_as_wide_as_can_be_proven(name):
    body, changes, width = WIDTHS[name]
    func = program(body, SQUARES | changes, waves=4)
    check(func, SQUARES | changes, *ARCHS)
    for arch in ARCHS:
        assert Lowered(func, arch).load_types("A") == {"float16" + f"x{width}" * (width > 1)}


@each_arch
@pytest.mark.parametrize(
    "store",
    [
        "if t[i] >= 0: B[t[i], j] = S[i, j]",
        "with T.sblock(): T.where(t[i] >= 0); B[t[i], j] = S[i, j]",
    ],
)
def test_guarded_scatter(arch, store):
    arguments = SQUARES | {"t": ints(*(63 - i if i % 5 else -1 for i in range(64)))}
    lowered, _ = checked(through_shared(store=store), arguments, arch)
    assert lowered.store_types("B") == {"float16x8"}


@each_arch
def test_local_stage_loads_into_registers_before_the_barrier(arch):
    body = """
        S = shared(32, 64)
        for k in range(2):
          copy load local_stage={}: i, j in 32, 64
            S[i, j] = A[k * 32 + i, j]
          copy store: i, j in 32, 64
            B[k * 32 + i, j] = S[31 - i, j]
        waves:
          B[0, ty] = B[0, ty]
        """
    for staged in (0, 1):
        lowered, _ = checked(body.format(staged), SQUARES, arch)
        load, barrier = lowered.loads("A")[0], lowered.calls("barrier")[0]
        assert (lowered.exprs.index(load) < lowered.exprs.index(barrier)) == staged


PRODUCT = """
    waves:
      with T.sblock():
        As, Bs = shared(64, 32, dtype="{0}"), shared(32, 32, dtype="{0}")
        Af, Bf = a(16, 32, dtype="{0}"), b(32, 32, dtype="{0}")
        Cf, Cs = accumulator(16, 32, dtype="float32"), shared(64, 32, dtype="float32")
        for i, j in T.grid(16, 32):
          Cf[i, j] = T.float32(0)
        for step in T.serial(3, annotations={{"num_stages": {1}}}):
          copy load_a: i, k in 64, 32
            As[i, k] = A[i, step * 32 + k]
          copy load_b: k, j in 32, 32
            Bs[k, j] = B[step * 32 + k, j]
          copy a_fragment: i, k in 16, 32
            Af[i, k] = As[ty * 16 + i, k]
          copy b_fragment: k, j in 32, 32
            Bf[k, j] = Bs[k, j]
          for i, j, k in T.grid(16, 32, 32):
            Cf[i, j] += T.float32(Af[i, k]) * T.float32(Bf[k, j])
        copy epilogue: i, j in 16, 32
          C[ty * 16 + i, j] = T.float16(T.max(Cf[i, j] + bias[j], T.float32(0)))
        copy to_shared: i, j in 16, 32
          Cs[ty * 16 + i, j] = Cf[i, j]
        copy from_shared: i, j in 16, 32
          D[ty * 16 + i, j] = Cs[ty * 16 + i, j]
    """


@pytest.mark.parametrize(
    ("arch", "instruction", "dtype", "stages"),
    [
        ("gfx90a", "mfma", "bfloat16", 1),
        ("gfx942", "mfma", "float16", 2),
        ("gfx950", "mfma", "float16", 3),
        ("gfx1151", "wmma", "float16", 1),
        ("gfx1201", "wmma", "bfloat16", 2),
        ("sm_80", "mma", "float16", 3),
        ("sm_90a", "wgmma", "bfloat16", 2),
    ],
)
def test_fragments_from_shared_and_accumulators_to_memory(arch, instruction, dtype, stages):
    a, b, bias = data(64, 96, dtype=dtype), data(96, 32, dtype=dtype), data(32, dtype="float32")
    want = a.astype("float32") @ b.astype("float32")
    arguments = {"A": a, "B": b, "bias": bias, "C": data(64, 32), "D": want * 0}
    func = program(PRODUCT.format(dtype, stages), arguments, waves=4)
    (*_, c, d), launch = simulated(func, arch, *arguments.values())
    np.testing.assert_array_equal(d, want)
    np.testing.assert_array_equal(c, np.maximum(want + bias, 0).astype("float16"))
    lowered = Lowered(func, arch)
    assert lowered.calls(instruction) and launch.lds_conflicts == 0
    tiles = {tile.name for tile in lowered.frame.shared if not tile.name.endswith("_mbarriers")}
    assert tiles == {"As", "Bs", "Cs"}


@each_arch
def test_a_program_that_binds_the_lanes_itself(arch):
    body = """
        for tx in T.thread_binding(64, thread="threadIdx.x"):
          with T.sblock():
            S, row = shared(64, 64), local(64)
            copy load: i, j in 64, 64
              S[i, j] = A[i, j]
            for j in range(64):
              row[j] = S[j, tx]
            for j in range(64):
              B[tx, j] = row[j] + row[0]
        """
    lowered, launch = checked(body, SQUARES, arch)
    assert launch.block == (64, 1, 1) and len(lowered.loads("A")) == 8


@each_arch
def test_tiles_with_disjoint_lives_share_memory(arch):
    body = "S, U, V = shared(64, 64), shared(64, 64), shared(64, 64)"
    for target, source in ("SA", "US", "VU", "BV"):
        body += f"\ncopy to_{target}: i, j in 64, 64\n  {target}[i, j] = {source}[63 - i, j]"
    lowered, _ = checked(body + "\nwaves:\n  B[0, ty] = A[0, 0]", SQUARES, arch)
    assert lowered.frame.lds_bytes == 2 * 64 * 64 * 2


SYMBOLIC = """
    n, pitch = T.int64(), T.int32()
    A = T.match_buffer(a_, (n, 64), "int8", strides=(pitch, 1))
    T.assume(pitch % 16 == 0)
    """


@each_arch
def test_offsets_beyond_32_bits_and_assumptions_checked_at_launch(arch):
    body = "copy c: i, j in 4, 64\n  if bx * 4 + i < n: B[bx * 4 + i, j] = A[bx * 4 + i, j]"
    out, pitch = np.zeros((6, 64), "int8"), 1 << 30
    arguments = {"a_": (None, "T.handle"), "B": out}
    func = program(body, arguments, groups="(n + 3) // 4", header=SYMBOLIC)
    assert Lowered(func, arch).load_types("A") == {"int8x16"}
    memory = np.zeros(5 * pitch + 80, "int8")  # only the pages that are touched exist
    rows = np.lib.stride_tricks.as_strided(memory, (6, 64), (pitch, 1))
    rows[:] = data(6, 64, dtype="int8")
    kernel = mh.compile(func, arch)
    with mh.simulate(arch):
        kernel(rows, out)
        with pytest.raises(ValueError, match="pitch"):
            kernel(memory[: 6 * 72].reshape(6, 72)[:, :64], out)
        with pytest.raises(ValueError, match="aligned"):
            kernel(memory[1 : 1 + 6 * 64].reshape(6, 64), out)
    np.testing.assert_array_equal(out, rows)


@each_arch
def test_reference_copies(arch):
    for name, case in CASES.items():
        got, _ = simulated(case.func(), arch, *case.args())
        np.testing.assert_array_equal(got[-1], in_order(case.func(), *case.args())[-1], name)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100", "gfx1201", "sm_80"])
def test_a_tile_that_fills_64_kib(arch):
    body = """
        for by in T.thread_binding(2, thread="blockIdx.y"):
          waves:
            with T.sblock():
              S = T.sblock_alloc_buffer((128, 128), "float32", scope="shared.dyn")
              copy A_shared vector_bytes=16: i, j in 128, 128
                S[i, j] = A[bx * 128 + i, by * 128 + j]
              with T.sblock("B"):
                for i, j in T.grid(128, 128):
                  B[bx * 128 + i, by * 128 + j] = S[i, j]
        """
    arguments = {"A": data(256, 256, dtype="float32"), "B": np.zeros((256, 256), "float32")}
    lowered, launch = checked(body, arguments, arch, waves=8, groups=2)
    assert lowered.load_types("A") == lowered.store_types("B") == {"float32x4"}
    assert re.search(
        r"global_load_(dwordx4|b128)|ld\.global\S*\.(v4\.b32|v2\.b64)", launch.assembly
    )


def test_a_copy_that_goes_row_by_row_says_so():
    arguments = {"A": data(64, 16), "B": data(80)}
    func = program("copy c: i, j in 64, 16\n  B[i + j] = A[i, j]", arguments)
    with pytest.warns(mh.CompileWarning, match="'i' runs one iteration at a time, on a few lanes"):
        mh.lower(func, "gfx942")
