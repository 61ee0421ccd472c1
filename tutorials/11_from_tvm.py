"""For TVM's users: a `te` function, a dlight schedule and a PyTorch model, on an AMD target.

Only the pipeline's name differs from a build for any other target. The simulator stands in for
the card; docs/tvm.md says what a real one needs.
"""

import numpy as np
import torch
import tvm
from tvm import relax, te, topi
from tvm.relax.frontend.torch import from_exported_program
from tvm.s_tir import dlight

import memhammer as mh

ARCH = "gfx942"
target = mh.target(ARCH)

# A te function has no grid, so it gets the default schedule. The number of rows stays open.
X = te.placeholder((te.var("rows"), 100), "float32")
softmax = te.create_prim_func([X, topi.nn.softmax(X)])

if __name__ == "__main__":
    # A program that is scheduled for TVM is compiled as it stands, thread for thread.
    with target:
        rules = dlight.ApplyDefaultSchedule(dlight.gpu.GeneralReduction())
        scheduled = rules(tvm.IRModule({"main": softmax}))

    x = torch.randn(5, 100)
    for name, source in (("the default schedule", softmax), ("dlight's schedule", scheduled)):
        module, y = tvm.tirx.build(source, target, pipeline="memhammer"), torch.empty_like(x)
        with mh.simulate(ARCH) as run:
            module(x, y)
        torch.testing.assert_close(y, x.softmax(-1))
        print(f"softmax with {name} is right, in workgroups of {run.launches[0].block}")

    # A whole model, for any batch, with its products in float16.
    model = torch.nn.Sequential(torch.nn.Linear(100, 32), torch.nn.GELU())
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    mod = relax.transform.ToMixedPrecision()(from_exported_program(exported))
    tvm.compile(mod, target, tir_pipeline="memhammer").export_library("model.so")

    # Any process that imports memhammer can load it.
    with mh.simulate(ARCH) as run:
        machine = relax.VirtualMachine(tvm.runtime.load_module("model.so"), tvm.rocm())
        (y,) = machine["main"](tvm.runtime.tensor(x[:3].numpy(), tvm.rocm()))
    np.testing.assert_allclose(y.numpy(), model(x[:3]).detach(), atol=5e-3)
    for launch in run.launches:
        print(f"{launch.kernel} ran, with matrix instructions {launch.report.matrix_instructions}")
