"""Products and reductions on `local` tiles: dot2, few cross-lane steps, and sums put off."""

import re

import numpy as np
import pytest

import memhammer as mh
from tests.support import ARCHS, emulator, parse, simulated

# scores = K q for each gathered page, and out = the sum over pages of scores V.
STREAM = """
@T.prim_func(s_tir=True)
def stream(
    Q: T.Buffer(({size},), "float16"),
    K: T.Buffer((4, 16, {size}), "float16"),
    V: T.Buffer((4, 16, {size}), "float16"),
    table: T.Buffer((5,), "int32"),
    O: T.Buffer(({size},), "float32"),
):
    for wave in T.thread_binding(1, thread="threadIdx.y"):
        q = T.alloc_buffer(({size},), "float16", scope="local")
        k = T.alloc_buffer((16, {size}), "float16", scope="local")
        v = T.alloc_buffer((16, {size}), "float16", scope="local")
        s = T.alloc_buffer((16,), "float32", scope="local")
        acc = T.alloc_buffer(({size},), "float32", scope="local")
        for d in range({size}):
            q[d] = Q[d]
            acc[d] = T.float32(0)
        for n in T.serial(5, annotations={{"num_stages": 2}}):
            with T.sblock("load"):
                T.sblock_attr({{"auto_copy": 1}})
                for j, d in T.grid(16, {size}):
                    k[j, d] = K[table[n], j, d]
                    v[j, d] = V[table[n], j, d]
            for j in range(16):
                s[j] = T.float32(0)
            for j, d in T.grid(16, {size}):
                s[j] += T.float32(q[d]) * T.float32(k[j, d])
            for d, j in T.grid({size}, 16):
                acc[d] += T.float32(T.float16(s[j])) * T.float32(v[j, d])
        for d in range({size}):
            O[d] = acc[d]
"""


def check(arch, size, launcher=None):
    rng = np.random.default_rng(size)
    q, k, v = (rng.integers(-2, 3, (*lead, size)).astype("f2") for lead in ((), (4, 16), (4, 16)))
    table = np.array([2, 0, 3, 3, 1], "i4")
    func, out = parse(STREAM.format(size=size)), np.full(size, np.nan, "f4")
    (*_, out), launch = simulated(func, arch, q, k, v, table, out, launcher=launcher)
    want = np.einsum("d,njd,nje->e", *(x.astype("f8") for x in (q, k[table], v[table])))
    np.testing.assert_array_equal(out, want)
    return launch


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("size", [8, 40, 96, 256])
def test_results(arch, size):
    check(arch, size)


def test_lanes_cover_one_line_and_the_running_sum_crosses_lanes_once():
    """8 lanes share a key: 4 scores of 3 steps in the loop, and 16 sums of 2 steps after it."""
    script = mh.lower(parse(STREAM.format(size=128)), "gfx1151").script()
    masks = [int(mask) for mask in re.findall(r'shuffle_xor".*, (\d+)\)', script)]
    assert masks == [1, 2, 4] * 4 + [8, 16] * 16


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_machine_code_has_dot2_dpp_wide_loads_and_scalar_page_ids(arch):
    assembly = mh.compile(parse(STREAM.format(size=128)), arch).assembly
    assert "v_dot2" in assembly
    assert "quad_perm" in assembly
    assert set(re.findall(r"global_load_(\w+)", assembly)) <= {"b128", "dwordx4"}


def test_reductions_by_dpp_on_64_lanes():
    check("gfx942", 64, emulator())


def test_chips_without_dot2_multiply_and_add():
    assert "dot2" not in mh.lower(parse(STREAM.format(size=128)), "sm_80").script()
