import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx, topi
from tvm.s_tir import Schedule

from memhammer.schedules import schedule_default
from tests.support import ARCHS, parse, simulated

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


def function_of(name):
    compute, inputs, _ = OPERATORS[name]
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


@pytest.mark.parametrize(("number", "name"), list(enumerate(OPERATORS)))
def test_an_operator_becomes_one_kernel(number, name):
    naive, arch = function_of(name), ARCHS[number % len(ARCHS)]
    scheduled = schedule_default(Schedule(naive), arch).mod["main"]
    assert scheduled.script().count('"blockIdx.x"') == 1
    assert ("wmma" in scheduled.script()) == OPERATORS[name][2]
    check(naive, scheduled, arch)


def test_the_attention_of_a_relax_model_becomes_one_kernel():
    q, k, v = (relax.Var(name, relax.TensorType((2, BATCH, 2, 32), "float16")) for name in "qkv")
    builder = relax.BlockBuilder()
    with builder.function("main", [q, k, v]):
        builder.emit_func_output(
            builder.emit(relax.op.nn.attention(q, k, v, causal_mask="TopLeft"))
        )
    naive = relax.transform.LegalizeOps()(builder.get())["attention"].with_attr(
        "global_symbol", "main"
    )
    scheduled = schedule_default(Schedule(naive), ARCHS[1]).mod["main"]
    assert scheduled.script().count('"blockIdx.x"') == 1
    check(naive, scheduled, ARCHS[1])


def test_blocks_that_share_their_row_loop():
    naive = parse("""
@T.prim_func(s_tir=True)
def main(X: T.Buffer((6, 40), "float32"), Y: T.Buffer((6, 40), "float32")):
    total = T.sblock_alloc_buffer((6,), "float32")
    for i in range(6):
        for j in range(40):
            with T.sblock("sum"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    total[vi] = T.float32(0)
                total[vi] += X[vi, vj]
        for j in range(40):
            with T.sblock("center"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = X[vi, vj] - total[vi] / 40
""")
    launch = check(naive, schedule_default(Schedule(naive), ARCHS[0]).mod["main"], ARCHS[0])
    assert launch.grid == (6, 1, 1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("for i in range(4): X[i] = 0", "has no blocks"),
        ('for i in T.thread_binding(4, thread="blockIdx.x"): X[i] = 0', "scheduled already"),
        (
            'for _ in range(1):\n     with T.sblock("all"):\n      for i in range(4): X[i] = 0',
            "all",
        ),
    ],
)
def test_what_no_rule_applies_to_is_refused(body, cause):
    func = parse(f'@T.prim_func(s_tir=True)\ndef main(X: T.Buffer((4,), "int32")):\n    {body}')
    with pytest.raises(ValueError, match=cause):
        schedule_default(Schedule(func), "gfx942")
