import numpy as np
import pytest
from tvm.s_tir import Schedule

from memhammer.schedules import online_softmax, read_at, schedule_attention
from tests.schedules.attention_programs import (
    NONE,
    OUTPUT,
    SCORES,
    SOFTMAX,
    TENSORS,
    Naive,
    logits,
    masked,
)
from tests.support import ARCHS, emulator, simulated

CAUSAL = masked("j <= i + n - m")
PAGES = np.random.default_rng(0).permutation(14).reshape(2, 7)


def with_room_to_spare(source):
    return source.replace("sblock_alloc_buffer((H, m, n, )", "sblock_alloc_buffer((H, m, n + 9)")


def with_shared_loops_and_branches(source):
    head = source[: source.index("    for ")]
    return (
        head
        + """
    for h, i in T.grid(H, m):
        for j in range(n):
            S[h, i, j] = T.float32(0)
            for d in range(D):
                S[h, i, j] += T.float32(Q[h, i, d] * K[h, j, d])
            if j > i:
                S[h, i, j] = T.float32("-inf")
            else:
                S[h, i, j] = S[h, i, j] / T.sqrt(T.float32(D))
        top[h, i] = T.min_value("float32")
        total[h, i] = T.float32(0)
        for j in range(n):
            top[h, i] = T.max(S[h, i, j], top[h, i])
        for j in range(n):
            S[h, i, j] = T.exp(S[h, i, j] - top[h, i])
            total[h, i] += S[h, i, j]
        for c in range(C):
            O[h, i, c] = T.float32(0)
        for j, c in T.grid(n, C):
            O[h, i, c] += T.float32(V[h, j, c]) * S[h, i, j]
        for c in range(C):
            O[h, i, c] = O[h, i, c] / total[h, i]
"""
    )


# The keywords of `Naive`, and the arguments that are not random.
SPELLINGS = {
    "causal": {"text": CAUSAL, "m": 150, "n": 170, "edit": with_room_to_spare},
    "one_query_of_odd_heads": {
        "text": logits("S[h, i, j]"),
        "fixed": "m",
        "m": 1,
        "D": 40,
        "C": 24,
    },
    "in_place": {"text": CAUSAL, "edit": with_shared_loops_and_branches},
    "grouped_paged_and_ragged": {
        "text": """
            Keys16[b, h, j, d] = K[table[b, j // 16], j % 16, h // 2, d]
            S[b, h, i, j] += T.float32(Q[b, i, h, d]) * T.float32(Keys16[b, h, j, d])
            capped[b, h, i, j] = T.tanh(S[b, h, i, j] / 30) * 5 - T.float32(slopes[h]) * (i - j) / 64
            L[b, h, i, j] = T.Select(j >= lengths[b] or j > i + 40, T.float32("-inf"), capped[b, h, i, j])
            top[b, h, i, 0] max= L[b, h, i, j]
            total[b, h, i] += T.exp2((L[b, h, i, j] - top[b, h, i, 0]) * 1.442695)
            R[b, h, i, c] += T.exp(L[b, h, i, j] - top[b, h, i, 0]) * V[table[b, j // 16], j % 16, h // 2, c]
            O[b, i, x] = T.float16(R[b, x // C, i, x % C] / total[b, x // C, i])
            lse[b, i, h] = top[b, h, i, 0] + T.log(total[b, h, i])
        """,  # noqa: E501
        "tensors": {
            "Q": "B, m, H, D",
            **{"K": "14, 16, 2, D", "V": "14, 16, 2, C", "O": "B, m, H * C"},
            **{"table": "B, (n + 15) // 16: int32", "lengths": "B: int32", "slopes": "H"},
            **{"lse": "B, m, H: float32", "sizes": "n"},
        },
        "H": 4,
        "m": 20,
        "given": {"table": PAGES, "lengths": [100, 9]},
    },
    "bias_sinks_and_dropout": {
        "text": f"""
            scaled16[h, i, d] = Q[h, i, d] * T.float16(0.25)
            S[h, i, j] += T.float32(K[h, d, j]) * T.float32(scaled16[h, i, d])
            L[h, i, j] = S[h, i, j] + bias[i, j] + T.Select(T.abs(i - j) < 40, 0.0, {NONE})
            top[h, i] max= L[h, i, j] from sinks[h]
            E[h, i, j] = T.exp(L[h, i, j] - top[h, i])
            total[h, i] += E[h, i, j] from T.exp(sinks[h] - top[h, i])
            P[h, i, j] = T.float16(T.Select(bias[i, j] > 1, 0.0, E[h, i, j] * (1.25 / total[h, i])))
            {OUTPUT}
        """,
        "tensors": {"K": "H, D, n", "bias": "m, n: float32", "sinks": "H: float32"},
    },
    "no_maximum": {
        "text": f"""
            {SCORES}
            E[h, i, j] = T.Select(j % 3 == 0, T.exp(S[h, i, j] / 8), 0.0)
            total[h, i] += E[h, i, j]
            P[h, i, j] = T.float16(E[h, i, j] / (total[h, i] + 1))
            {OUTPUT}
        """
    },
    "float32": {
        "text": masked("j <= i").replace("T.float16(E", "(E").replace("P[", "W["),
        "tensors": {name: f"{shape.partition(':')[0]}: float32" for name, shape in TENSORS.items()},
        "m": 20,
        "n": 40,
    },
    "rows_that_see_nothing": {"text": CAUSAL, "m": 150, "n": 40},
    "finite_mask": {"text": logits("T.Select(j < i - 66, S[h, i, j] / 4, -1e30)")},
}


@pytest.mark.parametrize(("number", "name"), list(enumerate(SPELLINGS)))
def test_a_spelling_of_attention(number, name):
    keywords = dict(SPELLINGS[name])
    given = keywords.pop("given", {})
    naive = Naive(**keywords)
    args, scheduled = naive.arguments(**given), schedule_attention(Schedule(naive.func)).mod["main"]
    assert "start_softmax" in scheduled.script()
    naive.check(simulated(scheduled, ARCHS[number % len(ARCHS)], *args)[0], args)


@pytest.mark.machine_code
@pytest.mark.parametrize("arch", ARCHS[:2])
def test_a_window_as_machine_code(arch):
    naive = Naive(masked("j <= i + n - m and i + n - m - j < 300"), H=1, m=40, n=500, D=64, C=64)
    args, func = naive.arguments(), schedule_attention(Schedule(naive.func)).mod["main"]
    naive.check(simulated(func, arch, *args, launcher=emulator())[0], args)


def test_hidden_tiles_are_not_read():
    naive = Naive(masked("i + 64 <= j and j <= i + 96"), m=32, n=256)
    args = naive.arguments()
    spoiled = [arg.copy() for arg in args]
    spoiled[2][:, :64] = spoiled[2][:, 128:] = np.nan
    func = schedule_attention(Schedule(naive.func), waves=2, rows=16, keys=32).mod["main"]
    naive.check([*args[:3], simulated(func, ARCHS[0], *spoiled)[0][3]], args)


def test_the_primitive_under_a_schedule_of_ones_own():
    """The heads of a group share a tile of rows, and no loop is bound to waves."""
    text = CAUSAL.replace("K[h,", "K[0,").replace("V[h,", "V[0,")
    naive = Naive(text, {"K": "1, n, D", "V": "1, n, C"}, H=4, m=6)
    sch = Schedule(naive.func)
    product = sch.get_sblock("step6")
    head, query, channel, key = sch.get_loops(product)
    sch.reorder(query, head)
    tile, row = sch.split(sch.fuse(query, head), [None, 16])
    step, key = sch.split(key, [None, 32])
    sch.reorder(step, row, channel, key)
    sch.bind(tile, "blockIdx.x")
    online = online_softmax(sch, step, product)
    for operand, loop in zip(online[:3], (tile, step, step), strict=True):
        read_at(sch, loop, operand.reader, operand.position, "shared")
        sch.compute_inline(operand.gather)
    args = naive.arguments()
    naive.check(simulated(sch.mod["main"], ARCHS[1], *args)[0], args)


RELU = f"{SCORES}\nP[h, i, j] = T.float16(T.max(S[h, i, j], 0.0) / 100)\n{OUTPUT}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RELU, "there is no softmax"),
        (CAUSAL.replace("+= E[h, i, j]", "+= E[h, i, j] * E[h, i, j]"), "not proportional"),
        (
            CAUSAL.replace("T.float16(E[h, i, j] /", "T.float16(T.sqrt(E[h, i, j]) /"),
            "proportional",
        ),
        (CAUSAL.replace("max= L", "max= -1.0 * L"), "positive constant"),
        (CAUSAL.replace("T.exp(L", "T.exp(0.25 * S"), "positive constant"),
        (CAUSAL.replace("top[h, i]", "top[h, j]"), "softmax|positive constant|reduce a row"),
        (CAUSAL.replace("total[h, i]", "total[h, j]"), "not proportional"),
        (CAUSAL.replace("max= L", "+= L"), "elementwise in one product"),
        (f"{CAUSAL}\nQ[h, i, d] = T.float16(0)", "both an input and an output"),
        (f"{SCORES}\nL[h, i, j] = S[h, i, j]\n{SOFTMAX}", "by no V|elementwise in the product"),
    ],
    ids=range(10),
)
def test_what_is_no_softmax_is_refused(text, cause):
    sch = Schedule(Naive(text + "\nO[h, i, c] = T.float32(P[h, i, 0])" * ("O[" not in text)).func)
    before = sch.mod.script()
    with pytest.raises(ValueError, match=f"schedule_attention cannot.*({cause})"):
        schedule_attention(sch)
    assert sch.mod.script() == before


def test_other_weights_keep_whole_rows_where_those_fit():
    def named(source):
        return source.replace("step0", "scores").replace("step2", "output")

    naive = Naive(RELU, fixed="n", edit=named, n=64)
    args = naive.arguments()
    func = schedule_attention(Schedule(naive.func)).mod["main"]
    naive.check(simulated(func, ARCHS[0], *args)[0], args)
