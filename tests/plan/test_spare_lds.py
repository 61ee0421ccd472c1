"""A user's backward pass: tiles that are read both ways, and more fragments than registers."""

import re

import numpy as np
import pytest
from tvm.script import tirx as T

import memhammer as mh
from memhammer.compiler import start_build
from memhammer.ir.stmt import statements
from memhammer.plan.steps import Product
from tests.support import simulated


def key_gradients(size, step=16, waves=4):
    @T.inline
    def load(tile, source, first):
        with T.sblock():
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(*tile.shape):
                tile[i, d] = source[first + i, d]

    @T.inline
    def one_gradient(held, walked, other, result):
        S = T.alloc_buffer((16, step), "float32", scope="wmma.accumulator")
        P = T.alloc_buffer((16, step), "float16", scope="wmma.matrix_a")
        for j, i in T.grid(16, step):
            S[j, i] = T.float32(0)
        for j, i, d in T.grid(16, step, size):
            S[j, i] += T.float32(held[j, d]) * T.float32(walked[i, d])
        for j, i in T.grid(16, step):
            P[j, i] = T.float16(S[j, i])
        for j, d, i in T.grid(16, size, step):
            result[j, d] += T.float32(P[j, i]) * T.float32(other[i, d])

    keys, rows = (16 * waves, size), (3 * step, size)

    @T.prim_func(s_tir=True)
    def program(
        K: T.Buffer(keys, "float16"),
        V: T.Buffer(keys, "float16"),
        Q: T.Buffer(rows, "float16"),
        dO: T.Buffer(rows, "float16"),
        Out: T.Buffer((2, *keys), "float32"),
    ):
        for _ in T.thread_binding(1, thread="blockIdx.x"):
            for wave in T.thread_binding(waves, thread="threadIdx.y"):
                Kf = T.alloc_buffer((16, size), "float16", scope="wmma.matrix_a")
                Vf = T.alloc_buffer((16, size), "float16", scope="wmma.matrix_a")
                dK = T.alloc_buffer((16, size), "float32", scope="wmma.accumulator")
                dV = T.alloc_buffer((16, size), "float32", scope="wmma.accumulator")
                Qs = T.alloc_buffer((step, size), "float16", scope="shared")
                dOs = T.alloc_buffer((step, size), "float16", scope="shared")
                load(Kf, K, wave * 16)
                load(Vf, V, wave * 16)
                for j, d in T.grid(16, size):
                    dK[j, d] = T.float32(0)
                    dV[j, d] = T.float32(0)
                for n in T.serial(3, annotations={"num_stages": 2}):
                    load(Qs, Q, n * step)
                    load(dOs, dO, n * step)
                    one_gradient(Kf, Qs, dOs, dV)
                    one_gradient(Vf, dOs, Qs, dK)
                for j, d in T.grid(16, size):
                    Out[0, wave * 16 + j, d] = dK[j, d]
                    Out[1, wave * 16 + j, d] = dV[j, d]

    return program


def checked_plan(arch, size, step=16, waves=4):
    rng, program = np.random.default_rng(0), key_gradients(size, step, waves)
    k, v, q, do = (rng.integers(-2, 3, (n, size)) for n in [16 * waves] * 2 + [3 * step] * 2)
    halves = (x.astype("float16") for x in (k, v, q, do))
    (*_, out), _ = simulated(program, arch, *halves, np.zeros((2, *k.shape), "float32"))
    np.testing.assert_array_equal(out, [v @ do.T @ q, k @ q.T @ do])
    return start_build(program, arch).plan


def narrowest_read(plan):
    products = (s for s in statements(plan.body) if isinstance(s, Product))
    reads = (a for p in products for a in p.variants[0].accesses if a.buffer.scope == "shared")
    return min(access.size for access in reads)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_a_tile_that_is_read_both_ways_gets_a_twin(arch):
    plan = checked_plan(arch, 64, step=32)
    assert narrowest_read(plan) == 16 and sum("twin" in note for note in plan.notes) == 2


def test_without_room_for_a_twin_lanes_transpose():
    plan = checked_plan("gfx942", 128, step=96, waves=2)
    assert narrowest_read(plan) == 16 and not plan.notes


@pytest.mark.parametrize(("waves", "parked", "read_again"), [(4, 2, 0), (8, 1, 1)])
def test_fragments_leave_crowded_registers(waves, parked, read_again):
    notes = " ".join(checked_plan("gfx1151", 128, waves=waves).notes)
    assert (notes.count("in shared memory"), notes.count("its source")) == (parked, read_again)


@pytest.mark.parametrize("arch", ["gfx1151", "gfx1201"])
def test_the_machine_code_has_no_scratch_memory_and_no_narrow_read(arch):
    program = mh.compile(key_gradients(128), arch)
    assert not program.report.scratch_bytes
    assert not re.search(r"ds_(read|load)_u16", program.assembly)
