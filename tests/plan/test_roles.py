"""Waves with roles: producers and consumers on Hopper, alternating halves on CDNA."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import memhammer as mh
from memhammer import backend, kernels
from memhammer.compiler import start_build
from memhammer.deploy.recording import blank, recording
from memhammer.ir import ops
from memhammer.ir.stmt import Effect, rewrite
from memhammer.ir.write import write_function
from memhammer.runtime.resident import COUNTERS, NONE, Counters
from tests.plan import test_wgmma
from tests.support import emulator, parse, simulated

# Attention's shape in exact arithmetic. Each workgroup takes two tasks, of any lengths.
CHAIN = """
@T.prim_func(s_tir=True)
def chain(
    Q: T.Buffer((2, 2, 128, 32), "float16"),
    k: T.handle,
    V: T.Buffer((12, 64, 64), "float16"),
    pages: T.Buffer((21,), "int32"),
    lengths: T.Buffer((2, 2), "int32"),
    O: T.Buffer((2, 2, 128, 64), "float32"),
):
    pitch = T.int32()
    K = T.match_buffer(k, (24, 16, 32), "float16", strides=(512, pitch, 1))
    T.assume(pitch % 8 == 0 and pitch >= 0 and pitch < 4096)
    for b in T.thread_binding(2, thread="blockIdx.x"):
        for wave in T.thread_binding(8, thread="threadIdx.y"):
            for task in range(2):
                with T.sblock("task"):
                    T.reads()
                    T.writes()
                    Qs = T.sblock_alloc_buffer((128, 32), "float16", scope="shared")
                    Ks = T.sblock_alloc_buffer((64, 32), "float16", scope="shared")
                    Vs = T.sblock_alloc_buffer((64, 64), "float16", scope="shared")
                    S = T.sblock_alloc_buffer((16, 64), "float32", scope="wmma.accumulator")
                    P = T.sblock_alloc_buffer((16, 64), "float16", scope="wmma.matrix_a")
                    acc = T.sblock_alloc_buffer((16, 64), "float32", scope="wmma.accumulator")
                    {length}
                    with T.sblock("load_q"):
                        T.sblock_attr({{"auto_copy": 1}})
                        for i, d in T.grid(128, 32):
                            Qs[i, d] = Q[b, task, i, d]
                    for i, d in T.grid(16, 64):
                        acc[i, d] = T.float32(0)
                    steps = T.meta_var(T.ceildiv(length, 64))
                    for n in T.serial(steps, annotations={{"num_stages": {stages}}}):
                        with T.sblock("load"):
                            T.sblock_attr({{"auto_copy": 1}})
                            for j, d in T.grid(64, 32):
                                key = T.meta_var(K[pages[n * 4 + j // 16], j % 16, d])
                                Ks[j, d] = T.if_then_else(n * 64 + j < length, key, T.float16(0))
                            for j, d in T.grid(64, 64):
                                Vs[j, d] = V[n, j, d]
                        for i, j in T.grid(16, 64):
                            S[i, j] = T.float32(0)
                        for i, j, d in T.grid(16, 64, 32):
                            S[i, j] += T.float32(Qs[wave * 16 + i, d]) * T.float32(Ks[j, d])
                        for i, j in T.grid(16, 64):
                            S[i, j] = T.max(S[i, j], T.float32(n))
                        for i, j in T.grid(16, 64):
                            P[i, j] = T.float16(S[i, j])
                        for i, d in T.grid(16, 64):
                            acc[i, d] = acc[i, d] * T.float32(-1)
                        for i, d, j in T.grid(16, 64, 64):
                            acc[i, d] += T.float32(P[i, j]) * T.float32(Vs[j, d])
                    for i, d in T.grid(16, 64):
                        O[b, task, wave * 16 + i, d] = acc[i, d]
"""
FROM_SHARED = """known = T.sblock_alloc_buffer((1,), "int32", scope="shared")
                    known[0] = lengths[b, task]
                    length: T.let = known[0]"""
IN_A_LOOP = """\
    for b in T.thread_binding(2, thread="blockIdx.x"):
        for wave in T.thread_binding(8, thread="threadIdx.y"):
            for task in range(2):
"""
# Each task is a workgroup, and every other workgroup has none.
IN_THE_GRID = """\
    for b in T.thread_binding(2, thread="blockIdx.x"):
        for by in T.thread_binding(4, thread="blockIdx.y"):
            if by % 2 == 1:
                continue
            task = by // 2
            found = T.int64(0)
            for part in range(T.min(by + 2, 2)):
                found += T.int64((lengths[b, task] + part) // 2)
            for wave in T.thread_binding(8, thread="threadIdx.y"):
"""
LENGTHS = ((330, 64), (0, 200))


@functools.cache
def chain(stages, length="length: T.let = lengths[b, task]"):
    return parse(CHAIN.format(stages=stages, length=length))


@functools.cache
def built(arch, stages):
    return start_build(chain(stages), arch)


@functools.cache
def resident():
    text = CHAIN.format(stages=2, length="length: T.let = T.int32(found)")
    return start_build(parse(text.replace(IN_A_LOOP, IN_THE_GRID)), "sm_90a")


def problem(lengths=LENGTHS, pitch=32):
    """The arguments, and the result."""
    rng = np.random.default_rng(0)
    shapes = (2, 2, 128, 32), (24, 16, 32), (12, 64, 64)
    q, k, v = (torch.tensor(rng.integers(-2, 3, shape)).half() for shape in shapes)
    k, pages = k.as_strided(k.shape, (512, pitch, 1)), torch.tensor(rng.permutation(24)).int()
    want = torch.zeros(2, 2, 128, 64)
    for task in np.ndindex(2, 2):
        keys, length = k[pages.long()].flatten(0, 1).float(), lengths[task[0]][task[1]]
        keys[length:] = 0
        for n in range(-(-length // 64)):
            weights = (q[task].float() @ keys[n * 64 :][:64].T).clamp(min=n)
            want[task] = weights @ v[n].float() - want[task]
    return [
        q,
        k,
        v,
        pages[:21],
        torch.tensor(lengths).int(),
        torch.full_like(want, torch.nan),
    ], want


def check(func, arch, launcher=None, **options):
    args, want = problem(**options)
    _, launch = simulated(func, arch, *args, launcher=launcher)
    assert torch.equal(args[-1], want)
    return launch


@pytest.mark.parametrize(
    ("arch", "stages", "steps"),
    [
        ("sm_90a", 2, ("set_registers", "copy_box", "named_arrive", 'wgmma_wait", 1')),
        ("sm_90a", 3, ("copy_box", "schedule_fence")),
        ("gfx950", 3, ('counted_barrier", 1',)),
        ("gfx950", 5, ('turn_pass", 1', 'turn_pass", 2')),
        ("gfx942", 5, ("turn_pass",)),
    ],
)
def test_tasks_of_different_lengths(arch, stages, steps):
    lowered = built(arch, stages).lowered
    assert all(map(lowered.script().count, steps))
    assert check(lowered, arch).lds_conflicts == 0


def test_resident_workgroups_take_one_task_after_another():
    assert resident().signature.resident
    assert check(resident().lowered, "sm_90a").grid == (8, 1, 1)
    assert "atom." not in backend.llvm_text(resident().function, resident().chip)


def test_launches_that_may_overlap_have_counters_of_their_own():
    counters = Counters()
    taken = [counters.of_stream(stream) for stream in (0, 77, 0)]
    taken += [counters.unused() for _ in range(COUNTERS)]
    assert taken[0] == taken[2]
    assert sorted(taken[1:-2]) == list(range(COUNTERS))
    assert taken[-1] == counters.of_stream(78) == NONE


@pytest.mark.parametrize("lengths", [((1, 16), (48, 49)), ((65, 112), (113, 128))])
def test_a_last_tile_with_empty_pages(lengths):
    """The simulator, like the hardware, faults on a box without a row."""
    check(built("sm_90a", 2).lowered, "sm_90a", lengths=lengths)


def test_a_stride_that_no_tensor_map_holds():
    check(built("sm_90a", 2).lowered, "sm_90a", pitch=0)


def test_a_loop_whose_length_only_consumers_know_does_without_producers():
    func = chain(3, FROM_SHARED)
    assert check(func, "sm_90a").block == (32, 8, 1)


def test_tvms_launcher_gets_the_kernel_without_tensor_maps():
    build = built("sm_90a", 2)
    assert "cp.async.bulk.tensor" not in backend.llvm_text(build.function, build.chip)
    assert "cp.async.bulk.tensor" in backend.llvm_text(build.function, build.chip, True)


def test_ptxas_keeps_the_roles_and_the_overlap():
    """It says so when it ignores `setmaxnreg`, or runs the products one after another."""
    build = built("sm_90a", 2)
    assert f"Used {build.plan.roles.launch_registers} registers" in build.assembly
    assert not re.search(r"ignored|serialized", build.assembly)


@pytest.mark.parametrize("tiles", [(8, 16, 128, 64, 3), (4, 16, 192, 16, 2), (16, 16, 64, 16, 2)])
def test_small_rings_leave_a_product_its_registers(tiles):
    """Several such workgroups fit a multiprocessor's LDS, but not its registers."""
    fields = dict(zip(test_wgmma.NAMES, tiles, strict=True))
    fields |= {f"{x}_shape": (256, 5 * fields["depth"]) for x in "ab"}
    fields |= {f"{x}_index": f"x, n * {fields['depth']} + k" for x in "ab"}
    assembly = start_build(parse(test_wgmma.PRODUCT.format(**fields)), "sm_90a").assembly
    assert " 0 bytes spill stores" in assembly


def test_producers_that_gather_a_convolution_spill_nothing():
    x, weight = (
        blank("float16", count, side, side, 256).permute(0, 3, 1, 2)
        for count, side in ((128, 28), (256, 3))
    )
    with recording("sm_90a", images := {}):
        kernels.conv2d(x, weight, stride=2, padding=1)
    assert {image.report.scratch_bytes for image in images.values()} == {0}


def test_pages_of_an_odd_size_compile_without_a_warning():
    cache, lengths = blank("bfloat16", 64, 48, 8, 96), (blank("int32", 2), blank("int32", 1))
    q, table = blank("bfloat16", 40, 32, 96), blank("int32", 1, 64)
    with recording("sm_90a", images := {}):
        kernels.paged_attention(q, cache, cache, *lengths, table, window=1000, softcap=30.0)
    assert {len(image.warnings) for image in images.values()} == {0}


def test_gemmas_attention_spills_nothing():
    """Its consumers have few registers to spare, and any spill is in their loop."""
    cache, lengths = blank("bfloat16", 512, 16, 8, 256), (blank("int32", 2), blank("int32", 1))
    q, table = blank("bfloat16", 8192, 16, 256), blank("int32", 1, 512)
    with recording("sm_90a", images := {}):
        kernels.paged_attention(q, cache, cache, *lengths, table, window=1024, softcap=50.0)
    assert {image.report.spills for image in images.values()} == {0}


def test_the_report_says_who_copies():
    text = str(built("sm_90a", 2).report)
    assert "TMA copies boxes of 16 by 32; at an edge, the producers' threads go 4 along d" in text


def spelled(call):
    args = (f"{a.value}[{a.args[0]}]" if a.op == "address" else repr(a) for a in call.args)
    return f"{call.value}({', '.join(args)})"


def with_change(arch, stages, pattern, last):
    """The lowered chain without the calls that match, or with `last` as their last number."""

    def change(stmt):
        if not (isinstance(stmt, Effect) and re.match(pattern, spelled(stmt.value))):
            return [stmt]
        if last is None:
            return []
        args = list(stmt.value.args)
        args[max(i for i, arg in enumerate(args) if arg.is_const)] = last
        return [Effect(ops.call(stmt.value.value, "void", *args))]

    function = built(arch, stages).function
    return write_function(dataclasses.replace(function, body=rewrite(function.body, change)))


@pytest.mark.parametrize(
    ("arch", "stages", "pattern", "last", "fault"),
    [
        ("sm_90a", 2, "mbarrier_wait.Qs", None, "asynchronous copy|race"),
        ("sm_90a", 2, r"mbarrier_wait.Vs.*\+ 2\)\]", None, "asynchronous copy|race"),  # "free"
        ("sm_90a", 2, r"mbarrier_wait.Ks(?!.*\+ 2\)\])", None, "asynchronous copy|unwritten"),
        ("sm_90a", 2, r"mbarrier_arrive\(Vs", None, "never comes"),
        ("sm_90a", 2, r"mbarrier_init.*, 8\)", 4, "race|never comes"),
        ("sm_90a", 2, "named_arrive", None, "not all waves reach|never comes"),
        ("sm_90a", 2, r"wgmma_wait\(1", 2, "before its wait"),
        ("gfx950", 3, r"counted_barrier\(1", 4, "asynchronous copy"),
        ("gfx950", 5, "turn_pass", 4, "asynchronous copy|race"),
        ("gfx950", 5, "copy_wait", None, "asynchronous copy|race"),
        ("gfx942", 5, "turn_pass", None, "race|unwritten"),
    ],
)
def test_a_missing_or_too_weak_wait_is_caught(arch, stages, pattern, last, fault):
    with pytest.raises(mh.SimulationError, match=fault):
        check(with_change(arch, stages, pattern, last), arch)


@pytest.mark.parametrize(("arch", "stages"), [("gfx950", 3), ("gfx950", 5), ("gfx942", 5)])
def test_machine_code(arch, stages):
    assembly = check(chain(stages), arch, emulator()).assembly
    counted = re.search(r"s_waitcnt vmcnt\([12]\) lgkmcnt\(0\)\s+s_barrier", assembly)
    assert bool(counted) == (arch == "gfx950")


@pytest.mark.gpu
@pytest.mark.parametrize("pitch", [32, 0])
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_on_the_gpu(stages, pitch):
    args, want = problem(pitch=pitch)
    k = problem()[0][1].cuda().as_strided(args[1].shape, args[1].stride())
    args = [k if arg is args[1] else arg.cuda() for arg in args]
    mh.compile(chain(stages), mh.current_arch(k))(*args)
    assert torch.equal(args[-1].cpu(), want)


@pytest.mark.gpu
def test_resident_workgroups_on_several_streams_and_in_graphs():
    """With more tasks than multiprocessors, two launches that shared a counter would lose some."""
    q, k, v = torch.randn(3, 4, 16, 1024, 128, device="cuda", dtype=torch.bfloat16)
    want = kernels.attention(q, k, v, is_causal=True)
    torch.testing.assert_close(want, sdpa(q, k, v, is_causal=True), atol=2e-2, rtol=2e-2)
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(kernels.attention(q, k, v, is_causal=True))
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
            results += [kernels.attention(q, k, v, is_causal=True) for _ in range(3)]
    torch.cuda.synchronize()
    assert all(torch.equal(result, want) for result in results)
