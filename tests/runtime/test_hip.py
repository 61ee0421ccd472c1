import collections
import ctypes
import dataclasses
import random
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import memhammer as mh
from memhammer.runtime.program import Program, _bind
from memhammer.runtime.shortcut import make_shortcut
from memhammer.runtime.signature import Param, Signature
from tests.runtime.programs import scale
from tests.runtime.rocm import OnGpu, metadata, on_gpu
from tests.support import parse


def pair(device=0, rows=3):
    return on_gpu(torch.ones(rows, 64), device), on_gpu(torch.ones(rows, 128)[:, :64], device)


def address(tensor):
    return struct.pack("<Q", tensor.data_ptr())


def test_the_chip_is_detected_without_its_features(rocm):
    assert [mh.current_arch(pair(device)[0]) for device in (0, 1)] == ["gfx942", "gfx1151"]


def test_first_and_repeated_launches_hand_over_their_own_arguments(rocm):
    program = scale("gfx942:sramecc+:xnack-")
    for factor, count, stream in ((1.5, 3, 0), (-0.0, 3, 1 << 46), (2, 2, 8), (0.0, 3, 16)):
        a, b = pair()
        rocm.streams[0] = stream
        program(a, factor, b, count)
        launch = rocm.launches.pop()
        assert launch.binary == program.binary
        assert (launch.grid, launch.block, launch.shared) == ((count, 1, 1), (64, 1, 1), 0)
        assert (launch.stream or 0) == stream
        given = [address(a), struct.pack("<f", factor), address(b), struct.pack("<i", count)]
        symbols = [struct.pack("<i", 3), struct.pack("<q", 64), struct.pack("<q", 128)]
        assert launch.args == given + symbols


@pytest.mark.parametrize("extra", ["float16", "bfloat16"])
def test_scalars_of_every_size_lie_where_the_code_object_expects_them(rocm, extra):
    types = ["int8", "float64", "bool", "int16", extra, "uint8", "int64", "uint16", "float32"]
    values = [-3, 1e300, True, -300, 1.5, 200, -(1 << 40), 65535, 0.1]
    params = ", ".join(f"x{i}: T.{kind}" for i, kind in enumerate(types))
    total = " + ".join(f'T.cast(x{i}, "float32")' for i in range(len(types)))
    function = parse(f"""
@T.prim_func(s_tir=True)
def scalars({params}, out: T.Buffer((64,), "float32"), last: T.int8):
    for j in T.thread_binding(64, thread="threadIdx.x"):
        out[j] = {total} + T.cast(last, "float32")
""")
    program, out = mh.compile(function, "gfx942"), on_gpu(torch.zeros(64))
    kinds = [getattr(ml_dtypes, kind, kind) for kind in types]
    expected = [np.array(v, kind).tobytes() for v, kind in zip(values, kinds, strict=True)]
    for _ in range(2):
        program(*values, out, 7)
        launch = rocm.launches.pop()
        assert launch.args == [*expected, address(out), b"\x07"]
        assert launch.size <= metadata(launch.binary)[".kernarg_segment_size"]


def test_a_launch_goes_to_the_tensors_device_and_leaves_the_current_one(rocm):
    program, (a, b), current = scale("gfx1151"), pair(1), ctypes.c_int(-1)
    for _ in range(2):
        program(a, 1.0, b, 3)
        rocm.library.hipGetDevice(ctypes.byref(current))
        assert current.value == 0
    assert [(x.device, x.stream) for x in rocm.launches] == [(1, rocm.streams[1])] * 2


def test_another_chip_and_mixed_devices_are_refused(rocm):
    a, b = pair(1)
    with pytest.raises(ValueError, match="compiled for gfx942, but the GPU is gfx1151"):
        scale()(a, 1.0, b, 3)
    with pytest.raises(ValueError, match="different devices"):
        scale()(pair(0)[0], 1.0, b, 3)
    with mh.simulate("gfx942"), pytest.raises(ValueError, match="runs CPU tensors"):
        scale()(a, 1.0, b, 3)
    assert not rocm.launches


def test_errors_carry_hips_text_and_are_not_left_for_pytorch(rocm):
    a, b = pair()
    rocm.status = 701
    with pytest.raises(RuntimeError, match=r"HIP error 701 .*'scale': too many resources"):
        scale()(a, 1.0, b, 3)
    assert rocm.library.hipGetLastError() == 0
    stored = scale()._image.stored
    with pytest.raises(RuntimeError, match="hipModuleGetFunction: named symbol not found"):
        Program(dataclasses.replace(stored, name="absent"))(a, 1.0, b, 3)
    with pytest.raises(RuntimeError, match="hipModuleLoadData: device kernel image is invalid"):
        Program(dataclasses.replace(stored, parts=stored.parts[::-1]))(a, 1.0, b, 3)


def test_a_first_launch_works_during_a_capture_and_loads_once(rocm):
    (a, b), before, mode = pair(), rocm.variable("modules_loaded").value, ctypes.c_int(0)
    rocm.variable("capturing").value = 1
    try:
        for program in (scale(), scale()):
            program(a, 1.0, b, 3)
    finally:
        rocm.variable("capturing").value = 0
    assert rocm.variable("modules_loaded").value == before + 1
    rocm.library.hipThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    assert mode.value == 0


def test_a_repeated_call_is_still_checked(rocm):
    program, (a, b), flat = scale(), pair(), torch.ones(1024)
    program(a, 1.0, b, 3)
    for args, error, text in (
        ((a, 1e39, b, 3), ValueError, "'factor' is 1e[+]39"),
        ((a, torch.tensor(1.0), b, 3), TypeError, "'factor' must be a number"),
        ((a, 1.0, b, 3.0), TypeError, "'count' must be an integer"),
        ((a, 1.0, b, 4), ValueError, "count = 4"),
        ((a, 1.0, b), TypeError, "expected 4 arguments"),
        ((on_gpu(b.as_strided((3, 64), (64, 1))), 1.0, b, 3), ValueError, "overlap in memory"),
        ((on_gpu(torch._neg_view(flat[:192].view(3, 64))), 1.0, b, 3), ValueError, "negated"),
        ((torch.ones(3, 64), 1.0, b, 3), ValueError, "different devices"),
    ):
        with pytest.raises(error, match=text):
            program(*args)
    freed = on_gpu(torch.ones(3, 64))
    freed.untyped_storage().resize_(0)
    with pytest.raises((ValueError, TypeError), match="'A'"):
        program(freed, 1.0, b, 3)
    assert len(rocm.launches) == 1


def test_a_grid_beyond_hips_limit_on_threads_is_refused(rocm):
    function = parse("""
@T.prim_func(s_tir=True)
def wide(out: T.Buffer((64,), "float32"), n: T.int32):
    for i in T.thread_binding(n, thread="blockIdx.x"):
        for j in T.thread_binding(64, thread="threadIdx.x"):
            if i == 0:
                out[j] = T.float32(1)
""")
    program, out = mh.compile(function, "gfx942"), on_gpu(torch.zeros(64))
    program(out, (1 << 26) - 1)
    program(out, 0)
    with pytest.raises(ValueError, match="HIP allows 4294967295 threads"):
        program(out, 1 << 26)
    assert [launch.grid[0] for launch in rocm.launches] == [(1 << 26) - 1]


def test_threads_do_not_mix_their_arguments(rocm):
    program, pairs = scale(), [pair() for _ in range(4)]

    def work(number):
        for _ in range(200):
            program(pairs[number][0], number, pairs[number][1], 3)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    for number, (a, b) in enumerate(pairs):
        own = [address(a), struct.pack("<f", number), address(b)]
        assert sum(launch.args[:3] == own for launch in rocm.launches) == 200


def test_the_shortcut_accepts_only_what_the_full_check_accepts_and_passes_the_same():
    rows, wide = Param("rows", "int32"), Param("s", "int64")
    params = (
        Param("A", "float32", ("rows", 4), ("s", 1), align=8),
        Param("B", "float32", ("rows", 4), ("s", "t"), written=True),
        Param("C", "float32", (["add", 1, "rows"],)),
        Param("k", "int32"),
    )
    assumptions = (["or", ["eq", ["floormod", "s", 2], 0], ["lt", "k", 0]],)
    grid = (["div", ["add", "k", 3], 2], ["select", ["lt", 1, "rows"], "rows", 1], 1)
    signature = Signature(params, (rows, wide, Param("t", "int64")), assumptions, grid)
    shortcut = make_shortcut(signature, (3, 9, 9), {OnGpu})
    memory, chance, outcomes = torch.zeros(256), random.Random(0), collections.Counter()

    def usually(value, *others):
        return value if chance.random() < 0.9 else chance.choice(others)

    for _ in range(2000):
        n, s = chance.randint(0, 3), chance.choice([0, 2, 4, 5, 8, 12])
        layouts = [
            ((n, usually(4, 3)), (s, usually(1, 2)), usually(8, 9, 4)),
            ((usually(n, 1), 4), (usually(s, 4), usually(1, 0, 3)), usually(100, 10, 12, 16)),
            ((usually(n + 1, 2),), (usually(1, 2),), usually(200, 98, 103)),
        ]
        args = [on_gpu(memory.as_strided(*layout), usually(0, 0, 1)) for layout in layouts]
        args.append(usually(1, -4, -1, 9, np.int8(2)))
        quick = shortcut(*args)
        try:
            _, _, values, geometry = _bind(signature, args)
        except ValueError:
            assert quick is None
            outcomes["refused"] += 1
            continue
        if n and 0 < geometry.grid[0] <= 3:
            assert quick == (geometry.device, geometry.grid, (*values, *geometry.symbols))
            outcomes["accepted"] += 1
        else:
            assert quick is None
    assert min(outcomes["refused"], outcomes["accepted"]) > 200
