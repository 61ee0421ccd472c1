"""The wait before each AMD barrier, and the check of the assembly that holds it."""

import numpy as np
import pytest
import tvm

import memhammer as mh
from memhammer.arch import AMD_FAMILIES, OLDER_FAMILIES, lookup
from memhammer.backend.amd_waits import barrier_note, check_waits
from memhammer.backend.amdgpu import AmdGenerator
from memhammer.compiler import start_build
from tests.support import emulator, in_order, parse, simulated

ROTATE = """
@T.prim_func(s_tir=True)
def rotate(A: T.Buffer((4, 64), "float32"), G: T.Buffer((4, 64), "float32"), n: T.int32):
    for bx in T.thread_binding(1, thread="blockIdx.x"):
        S = T.sblock_alloc_buffer((4, 64), "float32", scope="shared")
        U = T.sblock_alloc_buffer((4, 64), "float32", scope="shared")
        for w in T.thread_binding(4, thread="threadIdx.y"):
            for i in range(64):
                {tile}[w, i] = A[w, i]
        for k in range(n):
            for w in T.thread_binding(4, thread="threadIdx.y"):
                for i in range(64):
                    U[w, i] = {tile}[(w + 1) % 4, i] + T.float32(1)
            for w in T.thread_binding(4, thread="threadIdx.y"):
                for i in range(64):
                    {tile}[w, i] = U[(w + 1) % 4, i] * T.float32(2)
        for w in T.thread_binding(4, thread="threadIdx.y"):
            for i in range(64):
                A[w, i] = {tile}[3 - w, i]
"""
COPY = "buffer_load_dwordx4 v7, s[28:31], 0 offen lds"
GLOBAL, RING = barrier_note(publishes_global=True), barrier_note(copies_in_flight=1)
FAR = "s_add_u32 s0, s0, (.LBB0_1-.Lpost_getpc0)&4294967295 | s_setpc_b64 s[0:1]"


@pytest.mark.parametrize("arch", [*AMD_FAMILIES, *OLDER_FAMILIES])
@pytest.mark.parametrize("tile", "SG")
def test_a_barrier_at_the_head_of_a_loop_passes_the_check(arch, tile):
    assembly = start_build(parse(ROTATE.format(tile=tile)), arch).assembly
    assert "s_barrier" in assembly
    if tile == "G":  # CDNA keeps a workgroup's global accesses in order by itself
        assert (GLOBAL in assembly) == (lookup(arch).wave == 32)


@pytest.mark.parametrize("arch", ["gfx1151", "gfx1201"])
def test_the_waits_for_global_stores_run(arch):
    func = parse(ROTATE.format(tile="G"))
    args = (*np.arange(512, dtype="float32").reshape(2, 4, 64), 3)
    got, _ = simulated(func, arch, *args, launcher=emulator())
    np.testing.assert_array_equal(got[0], in_order(func, *args)[0])


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_fences_alone_give_an_error_and_no_binary(arch, monkeypatch):
    monkeypatch.setattr(AmdGenerator, "_wait_for_accesses", lambda *_: None)
    func = parse(ROTATE.format(tile="S"))
    with pytest.raises(mh.CompileError, match="an LDS access can be in flight"):
        _ = start_build(func, arch).binary
    with pytest.raises(mh.CompileError, match="an LDS access can be in flight"):
        tvm.tirx.build(func, mh.target(arch), pipeline="memhammer")


@pytest.mark.parametrize(
    ("arch", "code", "racing"),
    [
        ("gfx942", "ds_write_b32 | s_waitcnt {}(0) | s_barrier", ("LDS", "vmcnt", "lgkmcnt")),
        ("gfx942", "ds_read_b32 | s_waitcnt lgkmcnt({}) | s_barrier", ("LDS", 1, 0)),
        # Scalar loads share the counter, but may finish first.
        (
            "gfx942",
            "ds_write_b32 | {} | s_waitcnt lgkmcnt(1) | s_barrier",
            ("LDS", "s_load_dword", "ds_swizzle_b32"),
        ),
        (
            "gfx942",
            ".LBB0_1: | s_barrier | ds_write_b32 | {} | s_cbranch_scc1 .LBB0_1 | s_endpgm",
            ("LDS", "s_nop 0", "s_waitcnt vmcnt(3) lgkmcnt(0)"),
        ),
        (
            "gfx942",
            "ds_write_b32 | {} | s_waitcnt lgkmcnt(0) | .LBB0_1: | s_barrier",
            ("LDS", "s_cbranch_execz .LBB0_1", "s_nop 0"),
        ),
        (
            "gfx942",
            f"ds_write_b32 | {{}} | {FAR} | .LBB0_2: | s_endpgm | .LBB0_1: | s_barrier",
            ("LDS", "s_nop 0", "s_waitcnt lgkmcnt(0)"),
        ),
        ("gfx950", f"{COPY} | s_waitcnt {{}}(0) | s_barrier", ("direct", "lgkmcnt", "vmcnt")),
        (
            "gfx950",
            f"{COPY} | .LBB0_1: | {COPY} | s_waitcnt vmcnt({{}}) | {RING} | s_barrier"
            " | s_cbranch_scc1 .LBB0_1",
            ("direct", 2, 1),
        ),
        (
            "gfx950",
            f"{COPY} | {COPY} | global_load_dword | s_waitcnt vmcnt({{}}) | {RING} | s_barrier",
            ("direct", 3, 2),
        ),
        ("gfx950", f"{COPY} | {RING} | s_barrier | {{}} | s_barrier", ("direct", "s_nop 0", RING)),
        (
            "gfx1151",
            f"global_store_b32 | {{}} | {GLOBAL} | s_barrier",
            ("global store", "s_waitcnt vmcnt(0)", "s_waitcnt_vscnt null, 0x0"),
        ),
        ("gfx1151", "global_load_b32 | {} | s_barrier", ("global load", GLOBAL, "s_nop 0")),
        (
            "gfx1201",
            f"global_store_b32 | ds_store_b32 | s_wait_storecnt_dscnt {{}} | {GLOBAL}"
            " | s_barrier_mbarrier -1",
            ("global store", "0x100", "0x0"),
        ),
        (
            "gfx1201",
            "ds_load_b32 | s_wait_loadcnt_dscnt {} | s_barrier_mbarrier -1",
            ("LDS", "0x1", "0x100"),
        ),
    ],
)
def test_the_check_tells_a_race_from_its_mended_twin(arch, code, racing):
    def assembly(filling):
        lines = code.format(filling).split(" | ")
        return "kernel:\n" + "".join("\t" * (line[0] != ".") + line + "\n" for line in lines)

    access, wrong, right = racing
    check_waits(assembly(right), lookup(arch))
    with pytest.raises(mh.CompileError, match=access):
        check_waits(assembly(wrong), lookup(arch))


def test_a_jump_that_cannot_be_followed_is_an_error():
    with pytest.raises(mh.CompileError, match="cannot follow"):
        check_waits("kernel:\n\ts_setpc_b64 s[0:1]\n\ts_barrier\n", lookup("gfx942"))
