"""Attention as a user writes it, and the machine code of a product through shared memory."""

import functools
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm

import memhammer as mh
from memhammer.arch import AMD_FAMILIES, OLDER_FAMILIES, lookup
from tests.compiler.test_copies import PRODUCT
from tests.compiler.tiles import Lowered, data, program
from tests.support import ARCHS, parse, simulated

USUAL = "2, 64, 16, 4, 16, 32"  # heads, head size, page size, waves, rows, keys


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    @functools.cache
    def load(sizes, dtype):
        text = Path(__file__).with_name("tile_attention.py").read_text()
        pages = 100 // int(sizes.split(",")[2]) + 3
        text = (
            text.replace(USUAL, sizes).replace("100, 9", f"100, {pages}").replace("float16", dtype)
        )
        path = tmp_path_factory.mktemp("attention") / "program.py"
        path.write_text(text)
        names = {"__name__": "program", "ml_dtypes": ml_dtypes}
        exec(compile(text, path, "exec"), names)
        return names["attention"], *names["example"]()

    return load


@pytest.mark.parametrize(
    ("arch", "sizes", "dtype"),
    [
        *((arch, USUAL, "float16") for arch in (*AMD_FAMILIES, *OLDER_FAMILIES, "sm_80", "sm_90a")),
        *((arch, "1, 32, 8, 2, 32, 16", "bfloat16") for arch in ARCHS),
        *((arch, "1, 96, 48, 1, 16, 48", "float16") for arch in ("gfx950", "gfx1201", "sm_90")),
        *((arch, "1, 128, 1, 8, 16, 64", "bfloat16") for arch in ("gfx90a", "gfx1100", "sm_90a")),
    ],
)
def test_attention_is_right_and_keeps_its_scores_in_registers(attention, arch, sizes, dtype):
    func, args, want = attention(sizes, dtype)
    got, launch = simulated(func, arch, *args)
    error = 2e-3 if dtype == "float16" else 2e-2
    np.testing.assert_allclose(got[-1].astype("float64"), want, atol=error, rtol=error)
    if sizes == USUAL:
        assert {tile.name for tile in Lowered(func, arch).frame.shared} == {"Ks", "Vs"}
        assert launch.lds_conflicts == 0


def product(dtype, stages):
    arguments = {"A": data(64, 96, dtype=dtype), "B": data(96, 32, dtype=dtype)}
    arguments |= {"bias": data(32, dtype="float32"), "C": data(64, 32)}
    arguments |= {"D": data(64, 32, dtype="float32")}
    return program(PRODUCT.format(dtype, stages), arguments, waves=4), list(arguments.values())


@pytest.mark.parametrize("arch", ARCHS)
def test_a_lowered_module_prints_parses_and_compiles(arch):
    func, args = product("bfloat16", 2)
    lowered = mh.lower(func, arch)
    parsed = parse(lowered.script(), I=tvm.script.ir)
    assert mh.compile(parsed, arch).binary[:4] == b"\x7fELF"
    results = (simulated(source, arch, *args)[0][-1] for source in (parsed, func))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("arch", AMD_FAMILIES)
def test_machine_code(arch):
    text = mh.compile(product("float16", 1)[0], arch).assembly
    assert re.search(r"v_(mfma|wmma)_f32", text)
    assert re.search(r"(global|buffer)_load_(lds_)?(dwordx4|b128)", text)
    assert re.search(r"\.private_segment_fixed_size: +0\n", text)
    assert re.search(rf"\.max_flat_workgroup_size: +{4 * lookup(arch).wave}\n", text)
    lines = [line.strip() for line in text.splitlines()]
    assert any(line.startswith("s_barrier") for line in lines)
    assert not reaches_a_barrier_unwaited(lines)
    assert reaches_a_barrier_unwaited([line for line in lines if not line.startswith("s_wait")])


def reaches_a_barrier_unwaited(lines):
    """Whether some path leads from an LDS store to a barrier, with no wait for LDS on it."""
    labels = {line.partition(":")[0]: at for at, line in enumerate(lines) if line.startswith(".L")}
    pending = [at for at, line in enumerate(lines) if line.startswith(("ds_write", "ds_store"))]
    seen = set()
    while pending:
        line = lines[at := pending.pop()]
        if at in seen or re.search(r"lgkmcnt\(0\)|s_wait\w*_dscnt 0x(\w+0)?0\b|s_endpgm", line):
            continue
        if line.startswith("s_barrier"):
            return True
        seen.add(at)
        if line.startswith(("s_branch", "s_cbranch")):
            pending.append(labels[line.split()[1]])
        if not line.startswith("s_branch"):
            pending.append(at + 1)
    return False
