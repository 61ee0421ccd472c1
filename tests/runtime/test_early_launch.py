"""A kernel with `early_launch` is set up while the previous one runs, and waits for it itself."""

import ctypes
import struct
from unittest import mock

import pytest
import torch

import memhammer as mh
from memhammer.runtime import drivers
from tests.support import parse

# Each workgroup reads what another one wrote in the previous launch.
STEP = """
@T.prim_func(s_tir=True)
def step(A: T.Buffer((512, 256), "int32"), B: T.Buffer((512, 256), "int32")):
    T.func_attr({{"early_launch": {early}}})
    for bx in T.thread_binding(512, thread="blockIdx.x"):
        for j in range(256):
            B[bx, j] = A[511 - bx, j] + 1
"""


def step(arch, early=True):
    return mh.compile(parse(STEP.format(early=early)), arch)


def test_no_load_can_pass_the_wait():
    before, wait, after = step("sm_90a").assembly.partition("griddepcontrol.wait")
    assert wait
    assert "ld.global" not in before
    assert "ld.global" in after
    assert "ld.global.nc" not in after


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("arch", ["gfx942", "sm_80", "sm_90"])
def test_only_a_kernel_that_waits_is_launched_early(arch, early):
    program = step(arch, early)
    waits = "griddepcontrol.wait" in program.assembly
    assert waits == program._image.signature.early == (early and arch == "sm_90")
    a, b = torch.arange(512 * 256).int().view(512, 256), torch.empty(512, 256).int()
    with mh.simulate(arch):
        program(a, b)
    assert torch.equal(b, a.flip(0) + 1)


def test_the_attribute_is_true_or_false():
    with pytest.raises(mh.CompileError, match="early_launch is 'yes'"):
        step("gfx942", "'yes'")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float64"])
def test_scalars_of_any_type(dtype):
    text = STEP.format(early=1).replace('"int32")):', f'"int32"), x: T.{dtype}):')
    program = mh.compile(parse(text.replace("+ 1", '+ T.cast(x, "int32")')), "sm_90")
    assert "griddepcontrol.wait" in program.assembly


def test_the_driver_gets_the_grid_the_stream_and_the_attribute():
    library = mock.MagicMock()
    drivers.Cuda(library).bind(
        "function", (5, 6, 7, 32, 4, 1, 1024), 0x7F00_0000_1000, "extra", True
    )()
    config, *rest = library.cuLaunchKernelEx.call_args.args
    *shape, stream, attributes, count = struct.unpack_from("@7IPPI", config)
    assert (shape, stream, count) == ([5, 6, 7, 32, 4, 1, 1024], 0x7F00_0000_1000, 1)
    assert struct.unpack("@iq", ctypes.string_at(attributes, 16)) == (6, 1)
    assert rest == ["function", None, "extra"]


@pytest.mark.gpu
def test_a_chain_of_launches_keeps_its_order():
    a, b = torch.zeros(2, 512, 256, dtype=torch.int32, device="cuda")
    program = step(mh.current_arch(a))

    def chain():
        for _ in range(100):
            program(a, b)
            program(b, a)
            a.add_(1)

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    for _ in range(20):
        graph.replay()
    assert (a == 21 * 300).all()
