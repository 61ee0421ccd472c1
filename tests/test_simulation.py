import numpy as np
import pytest
import torch

import memhammer as mh
from tests.samples import SCALE_ROWS, copy_func
from tests.support import parse


def arrays():
    a = np.random.default_rng(0).standard_normal((128, 64)).astype("float16")
    return a, np.zeros_like(a)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_launcher_gets_flat_views_and_numpy_scalars(wrap):
    program, calls = mh.compile(parse(SCALE_ROWS.format(dtype="float16")), "gfx1151"), []
    starts, wide, b = np.zeros(4, "int32"), np.ones((3, 528), "f2"), np.zeros((3, 512), "f2")
    with mh.simulate("gfx1151", launcher=lambda *call: calls.append(call) or "done") as run:
        program(wrap(starts), wrap(wide)[:, 8:520], 0.5, wrap(b))
    ((binary, kernel, grid, block, args, lds),) = calls
    assert (binary, kernel, grid, block, lds) == (
        *(program.binary, "scale_rows", (3, 1, 1), (32, 1, 1), 0),
    )
    assert args[1].ctypes.data == wide[0, 8:].ctypes.data
    assert args[1].shape == (2 * 528 + 512,)
    scalars = [(type(x), x) for x in (args[2], *args[4:])]
    assert scalars == [(np.float32, 0.5), (np.int32, 3), (np.int64, 528)]
    assert not b.any(), "the simulator must not run as well"
    args[3][512] = 7
    assert b[1, 0] == 7
    (launch,) = run.launches
    assert (launch.kernel, launch.grid, launch.block) == (kernel, grid, block)
    assert (launch.result, launch.lds_conflicts, launch.binary) == ("done", None, binary)


def test_a_program_is_compiled_again_for_the_simulated_chip():
    program, (a, b) = mh.compile(copy_func(), "gfx942"), arrays()
    with mh.simulate(mh.target("gfx1201")) as run:
        program(a, b)
    np.testing.assert_array_equal(b, a)
    (launch,) = run.launches
    assert (launch.block, launch.lds_conflicts, launch.report.arch) == ((32, 4, 1), 0, "gfx1201")
    assert "gfx1201" in launch.assembly
    assert launch.binary.startswith(b"\x7fELF")


def test_simulations_nest_and_end_with_a_launchers_error():
    def broken(*_):
        raise KeyError("from the launcher")

    program = mh.compile(copy_func(), "gfx942")
    with mh.simulate("gfx942") as outer:
        with pytest.raises(KeyError, match="from the launcher"), mh.simulate("gfx942", broken):
            program(*arrays())
        program(*arrays())
    assert len(outer.launches) == 1
    with pytest.raises(ValueError, match="simulate"):
        program(*arrays())


def test_bad_arguments():
    with pytest.raises(TypeError, match="launcher"), mh.simulate("gfx942", "run_hsaco"):
        pass
    with pytest.raises(mh.CompileError, match="unknown architecture"), mh.simulate("gfx1"):
        pass
