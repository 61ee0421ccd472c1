"""Steady loops exist only in machine code, so these tests run that, long enough to reach them."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.arch import AMD_FAMILIES
from memhammer.schedules.tiles.gemm import half_tiles
from memhammer.tuning import tuned
from memhammer.tuning.tiles import Tiles
from tests.kernels.batches import Batch
from tests.support import emulator, parse

LONG = Batch(((9, 460),), heads=4, kv_heads=1, size=128, dtype=torch.bfloat16, scale=0.3)


def attend(batch, arch, **options):
    built = batch.build()
    with mh.simulate(arch, emulator()) as run:
        kernels.unified_attention(**built.arguments, **options)
    built.check()
    assert all(launch.report.scratch_bytes == 0 for launch in run.launches)


@pytest.mark.machine_code
@pytest.mark.parametrize("arch", AMD_FAMILIES)
def test_prefill_through_its_steady_loop(arch):
    attend(replace(LONG, lengths=((40, 460),)), arch)


@pytest.mark.machine_code
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize(
    "batch",
    [
        replace(LONG, lengths=((40, 600),), size=64, window=420, dtype=torch.float16),
        replace(LONG, lengths=((1, 700),)),
    ],
    ids=["window", "decode"],
)
def test_other_attention(arch, batch):
    attend(batch, arch)


STRIDED = """
@T.prim_func(s_tir=True)
def product(
    A: T.Buffer((64, 256), "float16"),
    b: T.handle,
    C: T.Buffer((64, 64), "float32"),
    start: T.int64,
    pitch: T.int64,
    steps: T.int32,
):
    size = T.int64()
    B = T.match_buffer(b, (size,), "float16")
    T.assume(start % 8 == 0 and pitch % 8 == 0)
    for bx in T.thread_binding(1, thread="blockIdx.x"):
        for wave in T.thread_binding(2, thread="threadIdx.y"):
            As = T.alloc_buffer((64, 32), "float16", scope="shared")
            Bs = T.alloc_buffer((32, 64), "float16", scope="shared")
            acc = T.alloc_buffer((32, 64), "float32", scope="wmma.accumulator")
            for i, j in T.grid(32, 64):
                acc[i, j] = T.float32(0)
            for n in T.serial(steps, annotations={"num_stages": STAGES}):
                with T.sblock("load"):
                    T.sblock_attr({"auto_copy": 1})
                    for i, k in T.grid(64, 32):
                        As[i, k] = A[i, n * 32 + k]
                    for k, j in T.grid(32, 64):
                        Bs[k, j] = B[start + T.int64(n * 32 + k) * pitch + j]
                for i, j, k in T.grid(32, 64, 32):
                    acc[i, j] += T.float32(As[wave * 32 + i, k]) * T.float32(Bs[k, j])
            for i, j in T.grid(32, 64):
                C[wave * 32 + i, j] = acc[i, j]
"""


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_any_count_of_steps_and_addresses_past_4_gib(arch, stages, tmp_path):
    program, rng = mh.compile(parse(STRIDED, STAGES=stages), arch), np.random.default_rng(0)
    b = np.memmap(tmp_path / "sparse", "float16", "w+", shape=1 << 33)
    # The last two do not fit 32-bit offsets, and must take the loop as it was.
    cases = [(0, 64, steps) for steps in range(6)]
    cases += [(1 << 32, 1 << 23, 8), (1 << 20, -128, 8), (8, 1 << 26, 4)]
    for start, pitch, steps in cases:
        a, rows = (rng.integers(-3, 4, s).astype("float16") for s in ((64, 256), (32 * steps, 64)))
        b[start + np.arange(32 * steps)[:, None] * pitch + np.arange(64)] = rows
        c = np.full((64, 64), np.nan, "float32")
        with mh.simulate(arch, emulator()):
            program(a, b, c, start, pitch, steps)
        np.testing.assert_array_equal(c, a[:, : 32 * steps].astype("float32") @ rows)


def test_products_stand_between_the_barriers_and_among_the_loads():
    assembly = mh.compile(parse(STRIDED, STAGES=2), "gfx942").assembly
    loop = next(block for block in re.split(r"\n\.LBB", assembly) if "buffer_load" in block)
    order = " ".join(re.findall(r"v_mfma|buffer_load|s_barrier|global_load|v_add", loop))
    assert "global_load" not in order and "v_add" not in order
    assert "s_barrier v_mfma" in order and "buffer_load v_mfma buffer_load" in order


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("with_bias", [False, True])
def test_the_largest_gemm_tiles_over_every_edge(arch, with_bias):
    rng = torch.Generator().manual_seed(0)
    shapes = (200, 328), (264, 328), (264,)
    a, b, bias = (torch.randint(-2, 3, shape, generator=rng).half() for shape in shapes)
    largest = Tiles.of(half_tiles(arch)[0])
    with tuned.trying("memhammer.gemm", largest), mh.simulate(arch, emulator()) as run:
        got = kernels.gemm(a, b.T, bias=bias if with_bias else None)
    assert torch.equal(got.float(), a.float() @ b.T.float() + bias * with_bias)
    report = run.launches[0].report
    assert (report.threads, report.scratch_bytes, report.lds_conflicts) == (512, 0, 0)
