"""Whole models from torch.export, through tvm.compile and Relax's VM."""

import pytest
import torch
import tvm
from torch import nn
from tvm import relax

import memhammer as mh
from memhammer.benchmarks.transformer_block import Block, exported

MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 10)), (32,)),
    "cnn": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(36, 5)),
        ),
        (2, 6, 6),
    ),
    "transformer": (lambda: Block(32, heads=2), (8, 32)),
}


def compile_model(module, arch, **options):
    return tvm.compile(module, mh.target(arch), tir_pipeline="memhammer", **options)


def check(name, arch, dynamic, half=False, device=None, **options):
    make, shape = MODELS[name]
    torch.manual_seed(0)
    model = make().eval()
    module = exported(model, torch.randn(2 if dynamic else 1, *shape), dynamic, half)
    executable = compile_model(module, arch, **options)
    device, tolerance = device or tvm.rocm(), 1e-2 if half else 1e-4
    with mh.simulate(arch) as run:
        machine = relax.VirtualMachine(executable, device)
        for batch in (1, 3) if dynamic else (1,):
            x = torch.randn(batch, *shape)
            (got,) = machine["main"](tvm.runtime.tensor(x.numpy(), device))
            got = torch.from_numpy(got.numpy()).float()
            torch.testing.assert_close(got, model(x), atol=tolerance, rtol=tolerance)
    return run.launches


@pytest.mark.filterwarnings("error::memhammer.CompileWarning")
@pytest.mark.parametrize(("arch", "dynamic"), [("gfx942", True), ("gfx1151", False)])
@pytest.mark.parametrize("name", MODELS)
def test_model(name, arch, dynamic):
    launches = check(name, arch, dynamic)
    assert not any("take" in launch.kernel for launch in launches), "q, k and v are fused slices"


def test_half_precision_products_get_matrix_instructions():
    launches = check("mlp", "gfx1151", True, True, tvm.cpu())
    assert sum(bool(launch.report.matrix_instructions) for launch in launches) == 2 * 2


def test_tvms_own_relax_pipeline_can_be_asked_for():
    pipeline = relax.get_default_pipeline(mh.target("gfx942"))
    launches = check("mlp", "gfx942", False, relax_pipeline=pipeline)
    assert "gives each thread" in launches[0].report.notes[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transformer_block_on_the_gpu(dynamic):
    torch.manual_seed(0)
    model, x = Block(256, heads=4).eval(), torch.randn(3, 128, 256)
    executable = compile_model(exported(model, x, dynamic, half=dynamic), mh.current_arch(x.cuda()))
    device = tvm.rocm() if torch.version.hip else tvm.cuda()
    if not device.exist:
        pytest.skip("needs a TVM that is built for this GPU")
    (got,) = relax.VirtualMachine(executable, device)["main"](tvm.runtime.tensor(x.numpy(), device))
    want = model(x)
    torch.testing.assert_close(torch.from_numpy(got.numpy()).float(), want, atol=2e-2, rtol=1e-2)
