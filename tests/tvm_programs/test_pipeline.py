import contextlib
import io
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from elftools.elf.elffile import ELFFile

import memhammer as mh
from memhammer.arch import ARCHITECTURES
from memhammer.backend import linker
from memhammer.backend.tvm_llvm import _callback
from tests.runtime.programs import scale_function
from tests.runtime.rocm import as_if_on_rocm
from tests.samples import HALVING, SCALE_ROWS, copy_func, copy_text
from tests.support import emulator, parse


def build(source, arch="gfx942"):
    return tvm.tirx.build(source, mh.target(arch), pipeline="memhammer")


@contextlib.contextmanager
def linked_binaries():
    """TVM shows a code object only to its link callback."""
    binaries = []

    def link(code):
        binaries.append(linker.link(bytes(code)))
        return binaries[-1]

    with _callback("tvm_callback_rocm_link", link):
        yield binaries


def host_launches(module, kernel, *args):
    """What the host function hands to the launcher of a TVM that is built with ROCm."""
    launches = []
    module.clear_imports()
    with (
        mh.simulate("gfx942"),
        _callback("__tvm_set_device", lambda *_: None),
        _callback(kernel, lambda *given: launches.append([getattr(a, "value", a) for a in given])),
        _callback("memhammer.launcher.rocm", lambda *_: None),
    ):
        module(*(as_if_on_rocm(a) if isinstance(a, np.ndarray) else a for a in args))
    return launches


def test_targets_have_the_true_wave_size():
    for name, chip in ARCHITECTURES.items():
        target = mh.target(name)
        assert target.attrs["thread_warp_size"] == chip.wave
        assert target.kind.name == ("rocm" if name.startswith("gfx") else "cuda")
    assert mh.target("gfx942:sramecc+:xnack-").attrs["mcpu"] == "gfx942"
    with pytest.raises(mh.CompileError, match=r"gfx999.*gfx942"):
        mh.target("gfx999")


@pytest.mark.parametrize(
    "entry",
    [
        lambda f, target: tvm.build(f, target, pipeline="memhammer"),
        lambda f, target: tvm.tirx.build(tvm.IRModule({"copy": f}), target, pipeline="memhammer"),
        lambda f, target: tvm.compile(f, target, tir_pipeline="memhammer").mod,
        lambda f, target: build(f.without_attr("global_symbol"), target),
    ],
)
@pytest.mark.filterwarnings("ignore:build is deprecated")
def test_each_entry_point_gives_a_rocm_module_quietly(entry, capfd):
    (device,) = entry(copy_func(), mh.target("gfx1151")).imports
    assembly = device.inspect_source("asm")
    assert device.kind == "hip"
    for expected in ("gfx1151", "global_load_b128", "ds_store_b128", "workgroup_size: 128"):
        assert expected in assembly
    assert capfd.readouterr().err == ""


def test_several_functions_share_one_code_object():
    functions = {"first": copy_func(), "second": copy_func(dtype="float32")}
    with linked_binaries() as binaries:
        module = build(tvm.IRModule(functions))
    symbols = ELFFile(io.BytesIO(binaries[0])).get_section_by_name(".dynsym")
    for name in functions:
        assert module.implements_function(name)
        assert symbols.get_symbol_by_name(f"{name}_kernel.kd")
    assembly = module.imports[0].inspect_source("asm")
    assert all(f"group_segment_fixed_size: {size}\n" in assembly for size in (8192, 16384))


def test_cuda_gets_ptx_for_every_function():
    functions = {"first": copy_func(), "second": copy_func(dtype="float32")}
    (device,) = build(tvm.IRModule(functions), "sm_90a").imports
    assert device.kind == "cuda"
    ptx = "".join(module.inspect_source("") for module in (device, *device.imports))
    assert all(f".entry {name}_kernel" in ptx for name in functions)


def test_a_tvm_that_is_built_with_rocm_keeps_its_own_runtime():
    given = []

    def create(code, kind, functions, sources):
        given.append((bytes(code)[:4], kind, list(functions)))
        return tvm.get_global_func("runtime.SourceModuleCreate")(sources["asm"], "asm")

    launches, a = [], np.zeros((4, 64), "f4")
    with (
        _callback("ffi.Module.create.rocm", create),
        _callback("__tvm_set_device", lambda *_: None),
        _callback("scale_kernel", lambda *args: launches.append(args[-2:])),
    ):
        module = build(scale_function())
        module.clear_imports()
        module(as_if_on_rocm(a), 2.0, as_if_on_rocm(a.copy()), 3)
    assert given == [(b"\x7fELF", "hsaco", ["scale_kernel"])]
    assert launches == [(3, 64)]


def test_tvms_runtime_gets_the_launches_of_a_function_and_its_temporaries():
    a = np.ones((8, 64), "f4")
    with _callback("halving_launch0_kernel", print), _callback("halving_launch2_kernel", print):
        module = build(parse(HALVING))
        launches = host_launches(module, "halving_launch1_kernel", a, a[0].copy(), 3)
    # After A, B and steps: the temporary, the counter, the rows, the grid and the workgroup.
    assert [launch[4:] for launch in launches] == [[i, 8, 4 >> i, 64] for i in range(3)]
    assert len({launch[3] for launch in launches}) == 1 and launches[0][3]


def test_the_host_passes_what_our_own_launch_does():
    func = parse(SCALE_ROWS.format(dtype="float16"))
    starts, a, b = np.zeros(4, "int32"), np.ones((3, 520), "f2")[:, :512], np.ones((3, 512), "f2")
    with mh.simulate("gfx942", lambda _, __, grid, block, args, ___: (grid, block, args)) as run:
        mh.compile(func, "gfx942")(starts, a, 2.0, b)
    grid, block, args = run.launches[0].result
    values = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in args]
    launches = host_launches(build(func), "scale_rows_kernel", starts, a, 2.0, b)
    assert launches == [[*values, grid[0], *block[:2]]]


@pytest.mark.parametrize(
    ("starts", "a", "message"),
    [
        (5, np.s_[:, :512], "a size of 'Starts'"),
        (4, np.s_[:, 1:513], "'A' must be aligned to 16"),
    ],
)
def test_the_host_checks_its_arguments(starts, a, message):
    module = build(parse(SCALE_ROWS.format(dtype="float16")))
    args = np.zeros(starts, "int32"), np.ones((3, 520), "f2")[a], 2.0, np.ones((3, 512), "f2")
    with pytest.raises(ValueError, match=message):
        host_launches(module, "scale_rows_kernel", *args)


@pytest.mark.parametrize(
    ("rows", "pitch", "n", "factor", "accepted"),
    [
        (3, 72, 4, 1.0, True),
        (3, 68, 4, 1.0, False),
        (3, 72, 0, 1.0, False),
        (3, 72, 5, 1.0, False),
        (3, 72, 4, -0.5, False),
        (1, 72, 4, 1.0, True),
        (70_000, 72, 4, 1.0, False),
    ],
)
def test_the_host_and_our_own_check_agree(assuming, rows, pitch, n, factor, accepted):
    module, program = assuming
    a, b = np.ones((rows, pitch), "f4")[:, :64], np.ones((rows, 64), "f4")
    for check in (program, lambda *args: host_launches(module, "assuming_kernel", *args)):
        outcome = contextlib.nullcontext() if accepted else pytest.raises(ValueError)
        with outcome, mh.simulate("gfx942", lambda *_: None):
            check(a, b, n, factor)


@pytest.fixture(scope="module")
def assuming():
    func = parse(
        """
@T.prim_func(s_tir=True)
def assuming(a: T.handle, b: T.handle, n: T.int32, factor: T.float32):
    rows, pitch = T.int32(), T.int64()
    A = T.match_buffer(a, (rows, 64), "float32", strides=(pitch, 1), align=4)
    B = T.match_buffer(b, (rows, 64), "float32", align=4)
    T.evaluate(T.assume(pitch % 8 == 0 and factor > 0))
    T.evaluate(T.assume(n != 0 and 64 % n == 0))
    for row in T.thread_binding(rows, thread="blockIdx.y"):
        for i in range(64):
            B[row, i] = A[row, i // n] * factor
"""
    )
    return build(func), mh.compile(func, "gfx942")


def test_the_module_holds_working_bfloat16_code():
    with linked_binaries() as binaries:
        build(parse(SCALE_ROWS.format(dtype="bfloat16")))
    a = np.random.default_rng(0).standard_normal((2, 512)).astype(ml_dtypes.bfloat16)
    b = np.zeros_like(a)
    args = [np.int32([0, 1, 0]), a.ravel(), np.float32(2), b.ravel(), np.int32(2), np.int64(512)]
    emulator()(binaries[0], "scale_rows_kernel", (2, 1, 1), (64, 1, 1), args, 0)
    np.testing.assert_array_equal(b.astype("f4"), 2 * a[::-1].astype("f4"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
def test_the_host_takes_every_element_type(dtype):
    assert "global_load_dwordx4" in build(copy_func(dtype=dtype)).imports[0].inspect_source("asm")


def test_host_functions_go_to_tvms_own_pipeline():
    head = '@T.prim_func(s_tir=True)\ndef {}(A: T.Buffer((1,), "int64"), n: T.int64):\n'
    square = head.format("square") + '  T.func_attr({"tirx.is_host_func": True})\n  A[0] = n * n'
    module = build(tvm.IRModule({"square": parse(square), "copy": copy_func()}))
    module["square"](a := tvm.runtime.tensor(np.zeros(1, "int64")), 7)
    assert a.numpy()[0] == 49 and module.implements_function("copy")


def test_refusals():
    with pytest.raises(mh.CompileError, match="no GPU target"):
        tvm.tirx.build(copy_func(), "llvm", pipeline="memhammer")
    with pytest.raises(mh.CompileError, match="already lowered"):
        build(mh.lower(copy_func(), "gfx942"))
    with pytest.raises(mh.CompileError, match="LDS"):
        build(copy_func(rows=1024, a=(2048, 64), store="S[i * 16, j] + S[1023 - i, j]"))
    with pytest.raises(mh.CompileError, match="'factor', a float16 scalar"):
        build(parse(SCALE_ROWS.format(dtype="float16").replace(": T.float32", ": T.float16")))


def test_stock_builds_are_unharmed():
    build(copy_func())
    func = parse(
        """
@T.prim_func(s_tir=True)
def double(A: T.Buffer((64,), "float32")):
    for i in T.thread_binding(64, thread="threadIdx.x"):
        A[i] = A[i] * 2
"""
    )
    with _callback("tvm_callback_rocm_bitcode_path", lambda *_: []), linked_binaries():
        (device,) = tvm.tirx.build(func, mh.target("gfx942")).imports
    assert "global_store_dword" in device.inspect_source("asm")


@pytest.mark.parametrize("imports", ["tvm, memhammer", "memhammer, tvm"])
def test_either_import_order_registers_the_pipeline(imports):
    script = f"""
import {imports}
func = tvm.script.from_source({copy_text()!r})
target = tvm.target.Target({{"kind": "cuda", "arch": "sm_80"}})
print(tvm.tirx.build(func, target, pipeline="memhammer").imports[0].kind)
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (done.stdout, done.stderr) == ("cuda\n", "")
