"""Products of fp8 and int8: by the chip's own instruction, or else widened."""

import pytest
import torch

import memhammer as mh
from tests.support import emulator, parse

E4M3, FNUZ, E5M2 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"
PRODUCT = """
@T.prim_func(s_tir=True)
def product(
    A: T.Buffer((4 * {m}, 2 * {k}), "{a}"), B: T.Buffer({b_shape}, "{b}"),
    C: T.Buffer((4 * {m}, {n}), "{c}"),
):
    for wave in T.thread_binding(4, thread="threadIdx.y"):
        with T.sblock():
            left = T.sblock_alloc_buffer((4 * {m}, {k}), "{a}", scope="shared")
            right = T.sblock_alloc_buffer(({n}, {k}), "{b}", scope="shared")
            held = T.sblock_alloc_buffer(({m}, {k}), "{a}", scope="wmma.matrix_a")
            sums = T.sblock_alloc_buffer(({m}, {n}), "{c}", scope="wmma.accumulator")
            for i, j in T.grid({m}, {n}):
                sums[i, j] = C[wave * {m} + i, j]
            for step in range(2):
                for i, k in T.grid(4 * {m}, {k}):
                    left[i, k] = A[i, step * {k} + k]
                for i, k in T.grid({m}, {k}):
                    held[i, k] = A[wave * {m} + i, step * {k} + k]
                for j, k in T.grid({n}, {k}):
                    right[j, k] = {b_element}
                for i, j, k in T.grid({m}, {n}, {k}):
                    sums[i, j] += T.Cast("{c}", {a_element}) * T.Cast("{c}", right[j, k])
            for i, j in T.grid({m}, {n}):
                C[wave * {m} + i, j] = sums[i, j]
"""


def run(arch, a, b, c, m=16, n=32, k=64, launcher=None, turned=False):
    """With `turned`, B is stored along N and A stays in registers. Returns the program."""
    text = PRODUCT.format(
        **{"a": a, "b": b, "c": c, "m": m, "n": n, "k": k},
        b_shape=(2 * k, n) if turned else (n, 2 * k),
        b_element=f"B[step * {k} + k, j]" if turned else f"B[j, step * {k} + k]",
        a_element="held[i, k]" if turned else f"left[wave * {m} + i, k]",
    )
    generator = torch.Generator().manual_seed(0)

    def random(dtype, *shape):
        ends = {"int8": (-128, 128), "uint8": (0, 256), "int32": (-(2**30), 2**30)}
        values = torch.randint(*ends.get(dtype, (-7, 8)), shape, generator=generator)
        return values.to(getattr(torch, dtype))

    x, y, out = random(a, 4 * m, 2 * k), random(b, n, 2 * k), random(c, 4 * m, n)
    want = (x.double() @ y.double().T + out).to(out.dtype)
    args = [x, y.T.contiguous() if turned else y, out]
    func = parse(text)
    if arch == "cuda":
        args = [tensor.cuda() for tensor in args]
        (program := mh.compile(func, mh.current_arch(args[0])))(*args)
    else:
        with mh.simulate(arch, launcher):
            (program := mh.jit(lambda _: func)(arch))(*args)
    assert torch.equal(args[2].cpu(), want)
    return program


AMD = [
    ("gfx90a", "int8", "int8", 16, 64, "v_mfma_i32_16x16x16i8"),
    ("gfx90a", "int8", "int8", 32, 64, "v_mfma_i32_32x32x8i8"),
    ("gfx942", "int8", "int8", 16, 64, "v_mfma_i32_16x16x32_i8"),
    ("gfx942", FNUZ, FNUZ, 32, 64, "v_mfma_f32_32x32x16_fp8_fp8"),
    ("gfx950", "int8", "int8", 32, 64, "v_mfma_i32_32x32x32_i8"),
    ("gfx950", E4M3, E5M2, 32, 64, "v_mfma_f32_32x32x64_f8f6f4"),
    ("gfx950", E4M3, E4M3, 16, 128, "v_mfma_f32_16x16x128_f8f6f4"),
    ("gfx950", E5M2, E4M3, 16, 32, "v_mfma_f32_16x16x32_fp8_bf8"),
    ("gfx1151", "int8", "int8", 16, 64, "v_wmma_i32_16x16x16_iu8"),
    ("gfx1201", "int8", "int8", 16, 64, "v_wmma_i32_16x16x16_iu8"),
    ("gfx1201", E4M3, E5M2, 16, 64, "v_wmma_f32_16x16x16_bf8_fp8"),
]
CUDA = [
    ("sm_80", "int8", "int8", 16, 64, "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"),
    ("sm_90", E4M3, E4M3, 16, 64, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"),
    ("sm_90a", "int8", "int8", 16, 64, "wgmma.mma_async.sync.aligned.m64n32k32.s32.s8.s8"),
    ("sm_90a", E4M3, E5M2, 16, 128, "wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e5m2"),
]


def sum_type(dtype):
    return "int32" if "int" in dtype else "float32"


@pytest.mark.parametrize(("arch", "a", "b", "m", "k", "instruction"), AMD[2::2] + CUDA)
def test_the_chips_own_instruction_is_used(arch, a, b, m, k, instruction):
    report = run(arch, a, b, sum_type(a), m, k=k).report
    assert list(report.matrix_instructions) == [instruction]
    assert not any("widened" in note for note in report.notes)


@pytest.mark.parametrize(("arch", "a", "b", "m", "k", "instruction"), AMD)
def test_as_machine_code(arch, a, b, m, k, instruction):
    program = run(arch, a, b, sum_type(a), m, k=k, launcher=emulator(), turned=m == 32)
    assert list(program.report.matrix_instructions) == [instruction]


@pytest.mark.parametrize(
    ("arch", "a", "b", "k"),
    [
        ("gfx942", E4M3, E4M3, 32),
        ("gfx942", "int8", "int8", 16),
        ("gfx1151", "uint8", "int8", 32),
        ("gfx90a", E5M2, E5M2, 32),
        ("sm_90a", FNUZ, "bfloat16", 32),
    ],
)
def test_what_the_chip_lacks_is_widened(arch, a, b, k):
    notes = run(arch, a, b, sum_type(a), k=k).report.notes
    assert any(f"no instruction for {a} x {b}" in note for note in notes)


def test_integers_may_be_summed_into_floats():
    run("gfx942", "int8", "int8", "float32")


def test_a_sum_that_widening_would_round_is_refused():
    with pytest.raises(mh.CompileError, match="at most 258 terms"):
        run("gfx942", "uint8", "uint8", "int32", k=272)


@pytest.mark.gpu
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(16, 32, 32), (32, 128, 128), (16, 8, 64)])
@pytest.mark.parametrize(("a", "b"), [("int8", "int8"), (E4M3, E5M2), (FNUZ, FNUZ)])
def test_on_the_gpu(a, b, m, n, k, turned):
    run("cuda", a, b, sum_type(a), m, n, k, turned=turned)
