"""Chips without matrix units, and gfx908."""

import dataclasses
import os
import re

import numpy as np
import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.arch import ARCHITECTURES, OLDER_FAMILIES, lookup
from memhammer.compiler import Build
from memhammer.deploy.recording import recording
from memhammer.runtime.program import Program
from tests.compiler.test_attention_program import product
from tests.kernels.batches import Batch
from tests.support import emulator, simulated

THOROUGH = os.environ.get("MEMHAMMER_THOROUGH")
MULTIPLIES = {
    ("gfx906", "float16"): "v_dot2_f32_f16",
    ("gfx906", "bfloat16"): "v_fmac_f32",
    ("gfx908", "float16"): r"v_mfma_f32_\w+f16",
    ("gfx908", "bfloat16"): r"v_mfma_f32_(32x32x4|16x16x8)bf16",
    **{(f"gfx{n}", "float16"): "v_dot2c_f32_f16" for n in range(1030, 1037)},
    ("gfx1030", "bfloat16"): "v_fmac_f32",
}


@pytest.mark.parametrize(("arch", "dtype"), MULTIPLIES)
def test_a_product_on_fragments_takes_the_chips_own_instruction(arch, dtype):
    assembly = mh.compile(product(dtype, 1)[0], arch).assembly
    assert re.search(MULTIPLIES[arch, dtype], assembly)
    assert f"amdhsa--{arch}" in assembly
    assert re.search(rf"\.wavefront_size: +{lookup(arch).wave}\n", assembly)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("arch", OLDER_FAMILIES)
def test_products_agree_with_a_newer_chips(arch, dtype):
    func, args = product(dtype, 2)
    got, want = (simulated(func, chip, *args)[0][-1] for chip in (arch, "gfx942"))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_products_of_rdna2_as_machine_code_of_rdna3(dtype, monkeypatch):
    """The emulator lacks gfx10's encodings. Its successor has the same dot2 and lane exchanges."""
    launcher, older = emulator(), lookup("gfx1030")
    chip = dataclasses.replace(lookup("gfx1100"), matrix=older.matrix, dot2=older.dot2)
    monkeypatch.setitem(ARCHITECTURES, "gfx1100", chip)
    func, args = product(dtype, 2)
    got, launch = simulated(Program(Build(func, "main", chip)), "gfx1100", *args, launcher=launcher)
    assert "matrix" not in launch.result["counts"]
    np.testing.assert_array_equal(got[-1], simulated(func, "gfx942", *args)[0][-1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("arch", ["gfx906", "gfx908"])
def test_attention_as_machine_code(arch, dtype):
    built = Batch(((20, 50), (1, 70)), size=64, dtype=dtype).build()
    with mh.simulate(arch, emulator()):
        kernels.unified_attention(**built.arguments)
    built.check()


def blank(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(dtype, size, group, queries):
    cache, q = blank(dtype, 4, 64, 2, size), blank(dtype, queries, 2 * group, size)
    tables = (blank(torch.int32, *shape) for shape in ((2,), (1,), (1, 1)))
    kernels.paged_attention(q, cache, cache, *tables, max_seqlen_q=queries)


def multiply(dtype, side):
    kernels.gemm(blank(dtype, side, side), blank(dtype, side, side))


# gfx1030 is the tightest: it has half the lanes of the others for the same tiles.
CALLS = [("gfx1030", torch.float16, call) for call in ((attend, 128, 4, 100), (attend, 128, 4, 1))]
if THOROUGH:
    SHAPES = [(attend, size, *rows) for size in (64, 128) for rows in ((4, 100), (4, 1), (1, 1))]
    CALLS = [
        (arch, dtype, call)
        for arch in OLDER_FAMILIES
        for dtype in (torch.float16, torch.bfloat16)
        for call in (*SHAPES, (multiply, 4096), (multiply, 256))
    ]


@pytest.mark.parametrize(("arch", "dtype", "call"), CALLS)
def test_no_scratch_memory(arch, dtype, call):
    images = {}
    with recording(arch, images):
        call[0](dtype, *call[1:])
    assert {image.report.scratch_bytes for image in images.values()} == {0}
