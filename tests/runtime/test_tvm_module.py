"""A module from tvm.build, with TVM's stock wheel: on the stand-in for HIP, and simulated."""

import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from tvm import relax, te, topi

import memhammer as mh
from tests.runtime.programs import SCALE, scale_function
from tests.runtime.rocm import as_if_on_rocm, on_gpu
from tests.samples import HALVING
from tests.support import emulator, parse


def build(func, arch="gfx942"):
    return tvm.tirx.build(func, mh.target(arch), pipeline="memhammer")


@pytest.fixture(scope="module")
def scale():
    return build(scale_function())


def test_rocm_tensors_are_launched_on_the_current_stream(rocm, scale):
    a, b = np.ones((2, 3, 64), "f4")
    args = as_if_on_rocm(a), 1.5, as_if_on_rocm(b), 2
    scale(*args)
    with tvm_ffi.use_raw_stream(tvm.rocm(0), 0x5000):
        scale(*args)
    assert [launch.stream for launch in rocm.launches] == [rocm.streams[0], 0x5000]
    launch = rocm.launches[0]
    assert (launch.grid, launch.block, launch.device) == ((2, 1, 1), (64, 1, 1), 0)
    assert b"".join(launch.args[:4]) == struct.pack("<QfQi", a.ctypes.data, 1.5, b.ctypes.data, 2)
    with pytest.raises(ValueError, match="compiled for gfx942, but the GPU is gfx1151"):
        scale(as_if_on_rocm(a, 1), 1.5, as_if_on_rocm(b, 1), 2)


def test_temporaries_come_from_pytorchs_allocator(rocm, monkeypatch):
    made, empty = [], torch.empty

    def allocate(shape, dtype, device):
        made.append(on_gpu(empty(shape, dtype=dtype), device.index))
        return made[-1]

    module = build(parse(HALVING))
    monkeypatch.setattr(torch, "empty", allocate)
    module(as_if_on_rocm(np.ones((4, 64), "f4")), as_if_on_rocm(np.ones(64, "f4")), 2)
    assert [launch.grid[0] for launch in rocm.launches] == [4, 2, 1, 1]
    assert [tuple(tensor.shape) for tensor in made] == [(4, 64)]
    assert {launch.args[3] for launch in rocm.launches} == {struct.pack("<Q", made[0].data_ptr())}


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
def test_it_simulates_with_every_kind_of_tensor(scale, arch):
    a = np.arange(192, dtype="f4").reshape(3, 64)
    with mh.simulate(arch):
        for make in (torch.tensor, tvm.runtime.tensor, lambda x: tvm.runtime.tensor(x, tvm.rocm())):
            scale(make(a), 2.0, b := make(0 * a), 3)
            np.testing.assert_array_equal(b.numpy(), 2 * a)


def test_errors_keep_their_class(scale):
    a, b = torch.ones(2, 3, 64)
    with pytest.raises(ValueError, match="'A' is on the CPU"):
        scale(a, 2.0, b, 3)
    broken = build(parse(SCALE.replace("A[i, j] *", "A[i + 3, j] *")))
    with mh.simulate("gfx942"):
        with pytest.raises(ValueError, match="overlap"):
            scale(a, 2.0, a, 3)
        with pytest.raises(TypeError, match="must be float32"):
            scale(a.half(), 2.0, b, 3)
        with pytest.raises(mh.SimulationError, match="out-of-bounds"):
            broken(a, 2.0, b, 3)


def test_two_modules_may_have_a_kernel_of_one_name(scale):
    other = build(parse(SCALE.replace("* factor", "+ factor")))
    a, b = torch.ones(2, 3, 64)
    with mh.simulate("gfx942"):
        for module, want in ((scale, 3), (other, 4), (scale, 3)):
            module(a, 3.0, b, 3)
            assert (b == want).all()


def test_a_te_function_gets_a_grid_and_runs_as_machine_code():
    x = te.placeholder((5, 40))
    module = build(te.create_prim_func([x, topi.nn.softmax(topi.exp(x), 0)]), "gfx1151")
    a, b = torch.randn(5, 40), torch.zeros(5, 40)
    with mh.simulate("gfx1151", emulator()):
        module(a, b)
    torch.testing.assert_close(b, a.exp().softmax(0))


def test_modules_and_models_are_loaded_by_another_process(tmp_path):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((4,), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.add(x, x)))
    target = mh.target("gfx942")
    tvm.compile(builder.get(), target, tir_pipeline="memhammer").export_library(tmp_path / "vm.so")
    build(parse(HALVING)).export_library(tmp_path / "halving.so")
    script = f"""
import numpy as np, tvm, memhammer as mh
halving, model = (tvm.runtime.load_module(f"{tmp_path}/{{name}}.so") for name in ("halving", "vm"))
with mh.simulate("gfx942"):
    a, b, x = (tvm.runtime.tensor(np.ones(n, "f4"), tvm.rocm()) for n in ((8, 64), 64, 4))
    halving(a, b, 3)
    print(b.numpy()[5], tvm.relax.VirtualMachine(model, tvm.rocm())["main"](x).numpy()[1])
"""
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root, timeout=300)
    assert done.stdout == "8.0 2.0\n", done.stderr
