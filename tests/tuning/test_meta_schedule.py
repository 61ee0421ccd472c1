import sys
import types

import pytest
import torch
from tvm import te
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

import memhammer as mh
from memhammer import schedules, tuning
from tests.schedules.operators import check, function_of
from tests.support import ARCHS


@pytest.fixture(autouse=True)
def without_tensor_intrinsics(monkeypatch):
    """A TuneContext loads them, which takes over a minute, and no rule of ours uses them."""
    name = "tvm.s_tir.tensor_intrin"
    monkeypatch.setitem(sys.modules, name, sys.modules.get(name, types.ModuleType(name)))


def tune(func, arch, folder, trials):
    return ms.tune_tir(
        func,
        mh.target(arch),
        str(folder),
        trials,
        space=schedules.space_generator(),
        builder=tuning.builder(workers=1),
        runner=tuning.runner(),
        strategy="replay-trace",
        cost_model="random",
        num_tuning_cores=1,
        seed=0,
    )


def matmul(m, n, k):
    a, b = te.placeholder((m, k), "float16"), te.placeholder((k, n), "float16")
    r = te.reduce_axis((0, k))
    return te.create_prim_func(
        [a, b, te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), "C")]
    )


def test_a_search_stores_its_best_schedule_and_that_replays(tmp_path):
    naive, arch = function_of("batched"), "gfx1201"
    records = tune(naive, arch, tmp_path, 3).get_all_tuning_records()
    assert len(records) == 3
    assert all(0 < record.run_secs[0].value < 1e-3 for record in records)
    stored = ms.database.JSONDatabase(work_dir=str(tmp_path))
    best = ms.tir_integration.compile_tir(stored, naive, mh.target(arch))
    again = Schedule(naive)
    best.trace.apply_to_schedule(again, remove_postproc=True)
    assert "auto_copy" in again.mod.script()
    assert check(naive, again.mod["main"], arch).report.matrix_instructions


@pytest.mark.parametrize("name", ["batched", "softmax"])
def test_a_design_space_is_right_under_other_decisions(name):
    naive = function_of(name, batch=3)
    context = ms.TuneContext(
        naive,
        target=mh.target(ARCHS[0]),
        space_generator=schedules.space_generator(),
        num_threads=1,
    )
    trace = context.generate_design_space()[-1].trace
    sampled = [inst for inst in trace.insts if inst.kind.name == "SampleCategorical"]
    assert sampled
    for inst in sampled:
        trace = trace.with_decision(inst, len(inst.attrs[0]) - 1, remove_postproc=True)
    trace.apply_to_schedule(sch := Schedule(naive), remove_postproc=True)
    (features,) = ms.feature_extractor.PerStoreFeature().extract_from(
        context, [ms.MeasureCandidate(sch, [])]
    )
    assert features.numpy().any()
    check(naive, sch.mod["main"], ARCHS[0])


def outcomes(modules, arch):
    built = tuning.builder(workers=1).build(
        [ms.builder.BuilderInput(m, mh.target(arch)) for m in modules]
    )
    runs = [ms.runner.RunnerInput(b.artifact_path, "rocm", []) for b in built if not b.error_msg]
    return built, [future.result().run_secs[0].value for future in tuning.runner().run(runs)]


def test_the_estimate_sees_idle_tiles_and_a_refusal_is_recorded():
    naive = matmul(16, 1 << 14, 1024)
    modules = [
        schedules.schedule_matmul(
            Schedule(naive), waves=waves, rows=16, columns=64, depth=depth
        ).mod
        for waves, depth in ((1, 32), (8, 32), (1, 1024))
    ]
    built, (fitting, idle) = outcomes(modules, "gfx1201")
    assert fitting < idle
    assert "LDS" in built[2].error_msg


def test_a_target_that_is_no_gpu_is_refused():
    with pytest.raises(ValueError, match="no GPU"):
        ms.TuneContext(
            matmul(16, 16, 16), target="llvm", space_generator=schedules.space_generator()
        )


@pytest.mark.gpu
def test_a_search_on_the_gpu(tmp_path):
    a, b, c = torch.randint(-2, 3, (3, 256, 256), device="cuda").half()
    naive, arch = matmul(256, 256, 256), mh.current_arch(a)
    best = ms.tir_integration.compile_tir(tune(naive, arch, tmp_path, 4), naive, mh.target(arch))
    mh.compile(best, arch)(a, b, c)
    assert torch.equal(c, a @ b)
