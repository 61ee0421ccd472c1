"""Operators as dlight's rules schedule them, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import te, tirx, topi
from tvm.s_tir import dlight

import memhammer as mh
from tests.support import emulator

N = "n"  # a symbolic size


def product(a, b):
    k = te.reduce_axis((0, a.shape[-1]))
    wide = (lambda x: x.astype("float32")) if a.dtype == "float16" else (lambda x: x)
    shape = (*a.shape[:-1], b.shape[0])
    return te.compute(shape, lambda *i: te.sum(wide(a[(*i[:-1], k)]) * wide(b[i[-1], k]), k), "C")


def linear(a, b):
    return a.float() @ b.float().T


# By rule: the inputs' shapes, the operator in te and in PyTorch, and perhaps the inputs' type.
OPERATORS = {
    "Matmul": {
        "plain": ([(40, 24), (24, 70)], topi.matmul, torch.matmul),
        "half": ([(33, 32), (20, 32)], product, linear, "float16"),
        "dynamic": ([(N, 20), (12, 20)], product, linear),
        "batched": ([(2, 8, 16), (2, 9, 16)], topi.nn.batch_matmul, lambda a, b: a @ b.mT),
        "epilogue": (
            [(8, 16), (12, 16), (12,)],
            lambda a, b, c: topi.nn.relu(topi.add(product(a, b), c)),
            lambda a, b, c: (linear(a, b) + c).relu(),
        ),
    },
    "GEMV": {
        "row": ([(1, 256), (24, 256)], product, linear),
        "half": ([(1, 1, 512), (16, 512)], product, linear, "float16"),
        "rows past the last": ([(1, 1000), (10, 1000)], product, linear),
        "bias": (
            [(1, 128), (10, 128), (10,)],
            lambda a, b, c: topi.add(product(a, b), c),
            lambda a, b, c: linear(a, b) + c,
        ),
    },
    "Reduction": {
        "rows": ([(3, 300)], lambda x: topi.sum(x, 1), lambda x: x.sum(1)),
        "columns": ([(50, 20)], lambda x: topi.sum(x, 0), lambda x: x.sum(0)),
        "everything": (
            [(7, 90)],
            lambda x: topi.sum(x, keepdims=True),
            lambda x: x.sum()[None, None],
        ),
        "integers": ([(2, 70)], lambda x: topi.sum(x, 1), lambda x: x.sum(1), "int64"),
        "vector times matrix": ([(1, 48), (48, 20)], topi.matmul, torch.matmul),
    },
    "GeneralReduction": {
        "softmax": ([(N, 100)], topi.nn.softmax, lambda x: x.softmax(-1)),
        "long softmax": ([(2, N)], topi.nn.softmax, lambda x: x.softmax(-1)),
        "log_softmax": ([(3, 70)], topi.nn.log_softmax, lambda x: x.log_softmax(-1)),
        "layer_norm": (
            [(3, 96), (96,), (96,)],
            lambda x, w, b: topi.nn.layer_norm(x, w, b, [1]),
            lambda x, w, b: F.layer_norm(x, (96,), w, b),
        ),
        "rms_norm": (
            [(2, 80), (80,)],
            lambda x, w: topi.nn.rms_norm(x, w, [1]),
            lambda x, w: F.rms_norm(x, (80,), w, 1e-5),
        ),
        "argmax": ([(3, 150)], lambda x: topi.argmax(x, 1), lambda x: x.argmax(1), "int32"),
    },
    "Transpose": {
        "square": ([(64, 64)], topi.transpose, lambda x: x.T),
        "dynamic": ([(20, N)], topi.transpose, lambda x: x.T),
        "ragged": ([(37, 21)], topi.transpose, lambda x: x.T, "float16"),
    },
    "Fallback": {
        "broadcast": ([(N, 7), (7,)], topi.multiply, torch.mul),
        "atan": ([(50,)], lambda x: topi.atan(topi.cosh(x)), lambda x: x.cosh().atan()),
        "concatenate": (
            [(3, 4), (3, 5)],
            lambda *x: topi.concatenate(x, 1),
            lambda *x: torch.cat(x, 1),
        ),
        "convolution": (
            [(1, 2, 6, 6), (3, 2, 3, 3)],
            lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1),
            lambda x, w: F.conv2d(x, w, padding=1),
        ),
        "max": ([(3, 64)], lambda x: topi.max(x, 1), lambda x: x.amax(1)),
        "pool": (
            [(1, 2, 6, 6)],
            lambda x: topi.nn.pool2d(x, (2, 2), (2, 2), (1, 1), (0, 0, 0, 0), "avg"),
            lambda x: F.avg_pool2d(x, 2),
        ),
        "sort": ([(2, 50)], lambda x: topi.gpu.sort(x, 1), lambda x: x.sort(1)[0]),
        "cumsum": ([(2, N)], lambda x: topi.gpu.cumsum(x, 1), lambda x: x.cumsum(1)),
    },
}
CASES = [(rule, name) for rule, operators in OPERATORS.items() for name in operators]


def check(rule, name, arch, launcher=None):
    shapes, in_te, in_torch, dtype = (*OPERATORS[rule][name], "float32")[:4]
    size, target = tirx.Var(N, "int64"), mh.target(arch)
    given = [
        te.placeholder([size if n == N else tirx.const(n, "int64") for n in shape], dtype)
        for shape in shapes
    ]
    with target:
        module = tvm.IRModule({"main": te.create_prim_func([*given, in_te(*given)])})
        module = dlight.ApplyDefaultSchedule(getattr(dlight.gpu, rule)())(module)
    assert module["main"].attrs.get("tirx.is_scheduled"), "the rule did not apply"
    torch.manual_seed(0)
    inputs = [torch.randn([37 if n == N else n for n in shape]) for shape in shapes]
    inputs = [(x if "float" in dtype else 9 * x).to(getattr(torch, dtype)) for x in inputs]
    want = in_torch(*inputs)
    got = torch.zeros(want.shape, dtype=want.dtype)
    with mh.simulate(arch, launcher) as run:
        mh.jit(lambda _: module)(arch)(*inputs, got)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    return run.launches


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
@pytest.mark.parametrize(("rule", "name"), CASES)
def test_operator(rule, name, arch):
    check(rule, name, arch)


def test_a_product_has_two_barriers_in_a_step_and_copies_vectors():
    (launch,) = check("Matmul", "half", "gfx942")
    code = launch._image.lowered.script()
    assert code.count("T.tvm_storage_sync") == 2 and "float16x4" in code


@pytest.mark.parametrize("arch", ["gfx942", "gfx1151"])
@pytest.mark.parametrize(
    ("rule", "name"), [("Matmul", "half"), ("GEMV", "row"), ("GeneralReduction", "argmax")]
)
def test_operator_as_machine_code(rule, name, arch):
    check(rule, name, arch, emulator())
