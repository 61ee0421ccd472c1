import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import memhammer as mh
from memhammer import compiler
from memhammer.arch import ARCHITECTURES
from memhammer.arch.occupancy import occupancy
from memhammer.backend import tvm_llvm
from memhammer.layout import Layout, Swizzle
from memhammer.plan import make_plan
from memhammer.report.resources import read_resources
from tests.compiler import tile_attention
from tests.samples import SCALE_ROWS, copy_func
from tests.support import ARCHS, parse, simulated


def report(arch="gfx942", **changes):
    return mh.compile(copy_func(**changes), arch).report


def access(report, buffer):
    return next(a for copy in report.copies for a in copy.accesses if a.buffer == buffer)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_plain_copy(arch):
    found = report(arch)
    assert [(c.block, c.source, c.target) for c in found.copies] == [
        ("load", "global", "shared"),
        ("store", "shared", "global"),
    ]
    assert f"8 along j in steps of 8, then {found.threads // 8} along i" in str(found)
    a = access(found, "A")
    assert (a.vector_bytes, a.coalescing, a.run_bytes) == (16, 1, found.threads // 4 * 16)
    assert (found.lds_bytes, found.lds_conflicts, found.spills) == (8192, 0, 0)
    assert 4 <= found.registers < 64
    for topic in ("thread map", "vector width", "coalescing", "swizzle", "bank conflicts", "LDS"):
        assert topic in str(found)


@pytest.mark.parametrize(
    ("changes", "size", "limit"),
    [
        ({"vector_bytes": 4}, 4, "vector_bytes is 4"),
        ({"a": (128, 68)}, 8, "multiple of 8"),
        ({"a": (128, 128), "load": "A[bx * 64 + i, 2 * j]"}, 2, "not adjacent"),
    ],
)
def test_it_says_what_limited_a_vector(changes, size, limit):
    found = report(**changes)
    assert access(found, "A").vector_bytes == size
    assert re.search(f"{size} bytes, limited because .*{limit}", str(found))


def test_coalescing_is_the_share_of_a_sector_that_is_used():
    a = access(report(a=(128, 256), load="A[bx * 64 + i, 4 * j]"), "A")
    assert (a.coalescing, a.run_bytes) == (0.25, 2)
    rows = mh.compile(parse(SCALE_ROWS.format(dtype="float16")), "gfx942").report
    assert (access(rows, "A").coalescing, access(rows, "A").run_bytes) == (1, 1024)


@pytest.mark.parametrize("arch", ARCHS)
def test_conflicts_are_those_that_the_simulator_counts(arch, monkeypatch):
    def row_major(*args):
        plan = make_plan(*args)
        plain = {"layout": Layout.dense((64, 64)), "swizzle": Swizzle()}
        return replace(plan, shared={b: replace(t, **plain) for b, t in plan.shared.items()})

    monkeypatch.setattr(compiler, "make_plan", row_major)
    func = copy_func(groups=1, store="S[j, i] + S[i, j]")
    _, launch = simulated(func, arch, *np.zeros((2, 128, 64), "float16"))
    assert launch.report.lds_conflicts == launch.lds_conflicts > 0
    assert 'class="clash"' in launch.report.html()


def test_attention_accounts_for_every_auto_copy_block():
    func = tile_attention.attention
    found = mh.compile(func, "gfx1201").report
    for block in ("load_q", "load_k", "k_fragment", "p_fragment", "v_fragment", "store_o"):
        assert f"'{block}'" in str(found)
    assert list(found.matrix_instructions) == ["v_wmma_f32_16x16x16_f16"]
    assert sum(bool(copy.product) for copy in found.copies) == 2


def test_a_lowered_function_still_has_its_resources():
    lowered = mh.compile(mh.lower(copy_func(), "gfx942"), "gfx942").report
    assert (lowered.registers, lowered.copies) == (report().registers, ())


def test_the_page_is_self_contained_and_escapes_names():
    name, tags, words = '<script src="x">&', [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, *dict(attributes)))
    parser.handle_data = words.append
    parser.feed(report(block=name).html())
    assert not {"script", "link", "img", "src", "href"} & {word for tag in tags for word in tag}
    assert any(name in text for text in words)
    assert "i=1, j=8: lane 9 of wave 0, instruction 0" in words
    assert any(re.fullmatch(r"lane 9: byte \d+, bank \d+", text) for text in words)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name.startswith("gfx")])
def test_occupancy_agrees_with_llvm(name):
    """Asked for at most five waves, LLVM claims the fewest registers that keep out a sixth."""
    limits = '"amdgpu-waves-per-eu"="1,5" "amdgpu-flat-work-group-size"="64,64"'
    text, chip = f"define amdgpu_kernel void @k() {limits} {{ ret void }}", ARCHITECTURES[name]
    assembly = tvm_llvm.assembly_of(tvm_llvm.build([text], chip, bytes), chip)
    registers = int(re.search(r"next_free_vgpr (\d+)", assembly)[1])
    assert occupancy(chip, chip.wave, registers, 0) == (5, "registers")
    assert occupancy(chip, chip.wave, registers - 1, 0)[0] == 6


def test_occupancy_counts_whole_workgroups():
    assert occupancy(ARCHITECTURES["gfx942"], 256, 32, 24 << 10) == (2, "LDS")
    assert occupancy(ARCHITECTURES["gfx942"], 512, 168, 0) == (2, "registers")
    assert occupancy(ARCHITECTURES["sm_90"], 128, 32, 114 << 10) == (1, "LDS")
    assert occupancy(ARCHITECTURES["sm_80"], 32, 32, 0) == (8, "workgroup slots")


def test_spills_are_read_from_the_assembly():
    loads = "".join(f"%v{i} = load volatile i32, ptr addrspace(1) %p\n" for i in range(300))
    stores = "".join(f"store volatile i32 %v{i}, ptr addrspace(1) %p\n" for i in range(300))
    text = f"define amdgpu_kernel void @k(ptr addrspace(1) %p) {{\n{loads}{stores}ret void }}"
    chip = ARCHITECTURES["gfx1151"]
    used = read_resources(tvm_llvm.assembly_of(tvm_llvm.build([text], chip, bytes), chip), chip)
    assert used.scratch_bytes >= 4 * used.spills >= 4 * (300 - used.registers) > 0
