"""The cycle model, on loops whose cycles can be worked out by hand."""

import pytest

import memhammer as mh
from memhammer.arch import lookup
from memhammer.report.cycles import model_cycles
from memhammer.report.hot_loop import hot_loop
from tests.backend.test_amd_loops import STRIDED
from tests.support import parse

PRODUCT = "v_mfma_f32_32x32x8_bf16 v[0:15], v[16:17], v[18:19], v[0:15]"  # 32 cycles
ADD, READ, WAIT = "v_add_f32 v20, v21, v22", "ds_read_b64 v[16:17], v30", "s_waitcnt lgkmcnt({})"
LOAD = "global_load_dwordx4 v[40:43], v31, s[0:1]"


def loop(*lines, label=".LBB0_1"):
    return f"{label}:\n" + "".join(f"\t{line}\n" for line in (*lines, f"s_cbranch_scc1 {label}"))


def modelled(lines, waves=4):
    return model_cycles(loop(*lines), lookup("gfx942"), waves, workgroup=4)


def test_the_same_instructions_in_another_order():
    apart, interleaved = [PRODUCT] * 8 + [ADD] * 56, [PRODUCT, *[ADD] * 7] * 8
    assert modelled(interleaved).per_trip == pytest.approx(8 * 32 + 20, rel=0.01)
    assert modelled(apart).per_trip == pytest.approx(7 * 32 + 57 * 4 + 20, rel=0.01)


def test_the_main_stall_is_named():
    at_once = modelled([READ, WAIT.format(0), PRODUCT] * 8)
    ahead = modelled([READ, WAIT.format(2), PRODUCT] * 8)
    assert at_once.main_stall == "LDS" and at_once.matrix_busy < 0.65
    assert ahead.matrix_busy > 0.9
    assert modelled([PRODUCT, "s_barrier"] * 4).main_stall == "barriers"


def test_a_stream_is_as_fast_as_its_bytes_in_flight():
    few, many = (modelled([LOAD] * 4 + ["s_waitcnt vmcnt(0)"], waves) for waves in (4, 16))
    assert few.main_stall == "global memory"
    assert few.loaded_bytes == pytest.approx(16 * 1024 / 1550, rel=0.05)
    assert many.loaded_bytes == pytest.approx(32 * 1024 / 1516, rel=0.05)


def test_the_hot_loop_skips_masks_but_no_work():
    edge = loop(LOAD, ADD, ADD, ADD, ADD, PRODUCT, label=".LBB0_9")
    steady = loop(
        *("s_cbranch_scc0 .LBB0_2", LOAD, "\r.LBB0_2:"),
        *("s_cbranch_vccz .LBB0_3", ADD, "\r.LBB0_3:", PRODUCT),
    ).replace("\t\r", "")
    trip = hot_loop(edge + steady + "\ts_endpgm\n")
    assert [(i.kind, i.jumps) for i in trip] == [
        *(("scalar", False), ("memory", False), ("scalar", True)),
        *(("matrix", False), ("scalar", True)),
    ]
    assert model_cycles(f"\t{PRODUCT}\n\ts_endpgm\n", lookup("gfx942"), 4, 4) is None


def test_the_report_says_that_it_is_a_model():
    report = mh.compile(parse(STRIDED, STAGES=2), "gfx942").report
    assert 0 < report.cycles.matrix_busy <= 1
    assert "modelled" in str(report) and f"wait for {report.cycles.main_stall}" in report.html()
