"""Unscheduled operators, as Relax would hand them over."""

import numpy as np
import tvm
from tvm import te, tirx, topi

from tests.support import simulated

BATCH = te.var("batch", "int64")  # 3 at launch


def tensors(*shapes, dtype="float16"):
    sizes = ([tirx.const(n, "int64") if isinstance(n, int) else n for n in s] for s in shapes)
    return [te.placeholder(shape, dtype) for shape in sizes]


def linear_silu(x, w, bias):
    k = te.reduce_axis((0, x.shape[2]))
    y = te.compute((*x.shape[:2], w.shape[0]), lambda b, i, j: te.sum(x[b, i, k] * w[j, k], k))
    return (y := topi.add(y, bias)) * topi.sigmoid(y)


# Each has its function, its inputs, and whether it gets matrix instructions.
OPERATORS = {
    "linear": (linear_silu, tensors((BATCH, 10, 40), (48, 40), (48,)), True),
    "batched": (
        lambda a, b: topi.nn.batch_matmul(topi.negative(a), b, out_dtype="float32"),
        tensors((3, 40, 64), (3, 50, 64)),
        True,
    ),
    "convolution": (
        lambda x, w: topi.nn.relu(topi.nn.conv2d_nchw(x, w, 1, 1, 1)),
        tensors((BATCH, 8, 6, 6), (16, 8, 3, 3)),
        True,
    ),
    "grouped_convolution": (
        lambda x, w: topi.nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
        tensors((1, 8, 4, 4), (32, 4, 3, 3)),
        True,
    ),
    "int8": (
        lambda a, b: topi.nn.dense(a, b, out_dtype="int32"),
        tensors((40, 64), (48, 64), dtype="int8"),
        True,
    ),
    "float32_convolution": (
        lambda x, w: topi.nn.conv2d_nhwc(x, w, 2, 1, 1),
        tensors((1, 9, 9, 4), (3, 3, 4, 24), dtype="float32"),
        False,
    ),
    "one_row": (lambda x, w, b: topi.matmul(x, w) + b, tensors((1, 64), (64, 100), (100,)), False),
    "softmax": (topi.nn.softmax, tensors((BATCH, 5, 100), dtype="float32"), False),
    "layer_norm": (
        lambda x, w, b: topi.nn.layer_norm(x, w, b, [2]),
        tensors((3, 7, 96), (96,), (96,), dtype="float32"),
        False,
    ),
    "columns": (lambda x: topi.sum(x * x, 0), tensors((50, 200), dtype="float32"), False),
    "everything": (topi.max, tensors((50, 20), dtype="float32"), False),
    "transpose": (lambda x: topi.transpose(x, (0, 2, 1)), tensors((2, 100, 72)), False),
    "scalar": (topi.exp, tensors((), dtype="float32"), False),
}


def function_of(name, batch=BATCH):
    compute, inputs, _ = OPERATORS[name]
    shapes = ([batch if n.same_as(BATCH) else n for n in x.shape] for x in inputs)
    inputs = tensors(*shapes, dtype=str(inputs[0].dtype))
    return te.create_prim_func([*inputs, compute(*inputs)], index_dtype_override="int64")


def check(naive, scheduled, arch):
    random = np.random.default_rng(0)
    shapes = ([getattr(n, "value", 3) for n in param.shape] for param in naive.params)
    args = [
        random.integers(-2, 3, shape).astype(str(param.dtype))
        for shape, param in zip(shapes, naive.params, strict=True)
    ]
    expected = [tvm.runtime.tensor(arg) for arg in args]
    tirx.build(naive, "llvm")(*expected)
    results, launch = simulated(scheduled, arch, *args)
    tolerance = 2e-3 if results[-1].dtype == np.float16 else 1e-5
    np.testing.assert_allclose(results[-1], expected[-1].numpy(), rtol=tolerance, atol=tolerance)
    return launch
