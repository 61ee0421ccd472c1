import pytest
from tvm import relax, te, topi
from tvm.s_tir import Schedule

from memhammer.schedules import schedule_default
from tests.schedules.operators import BATCH, OPERATORS, check, function_of, tensors
from tests.support import ARCHS, parse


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


def test_a_long_reduction_is_shared_among_workgroups():
    (x,) = tensors((4300, 70), dtype="float32")
    naive = te.create_prim_func([x, topi.sum(x, 0)])
    launch = check(naive, schedule_default(Schedule(naive), ARCHS[0]).mod["main"], ARCHS[0])
    assert launch.grid[0] > 100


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
