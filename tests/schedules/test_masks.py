"""The bounds on visible keys, against a count of every pair."""

import itertools
import math
import random

import pytest
import tvm
from tvm import tirx

from memhammer.schedules.softmax import algebra, masks

ROW, KEY, FIRST, SHIFT = (tirx.Var(name, "int32") for name in ("row", "key", "first", "shift"))
SCORE = tirx.Var("score", "float32")
ROWS, KEYS = 4, 24
ON_NUMBERS = {"All": lambda *x: all(x), "Any": lambda *x: any(x), "Not": lambda x: not x}
IN_TVM = {"All": tirx.all, "Any": tirx.any, "Not": tirx.Not, "abs": tirx.abs}
IN_TVM |= {"min": tirx.min, "max": tirx.max}


def bounds(text, filler):
    """A function of the tile's first query and of the run-time `w`."""
    condition = tvm.runtime.convert(eval(text, {**IN_TVM, "i": FIRST + ROW, "j": KEY, "w": SHIFT}))
    logit = tirx.if_then_else(condition, SCORE, tirx.const(filler, "float32"))
    span = masks.key_span(logit, KEY, tirx.const(KEYS), {ROW: tirx.const(ROWS)})
    analyzer = tvm.sym.Analyzer()

    def at(first, w):
        known = {FIRST: tirx.const(first), SHIFT: tirx.const(w)}
        low, high = (
            end if bound is None else analyzer.simplify(algebra.substitute(bound, known)).value
            for bound, end in ((span.first, 0), (span.last, KEYS - 1))
        )
        return range(max(low, 0), min(high, KEYS - 1) + 1)

    return at


def weighty(text, filler, first, w):
    code, keys = compile(text, "mask", "eval"), set()
    for i in range(first, first + ROWS):
        seen = {j for j in range(KEYS) if eval(code, {**ON_NUMBERS, "i": i, "j": j, "w": w})}
        keys |= seen or (set(range(KEYS)) if math.isfinite(filler) else seen)
    return keys


@pytest.mark.parametrize(
    ("text", "filler"),
    [
        ("j <= i", -math.inf),
        ("Not(Any(j > i + w, i - j >= 5))", -math.inf),
        ("abs(i - j) < w", -math.inf),
        ("j // 8 == i // 8", -math.inf),
        ("All(j < min(i + 1, 20), j >= max(i - w, 0))", -math.inf),
        ("j <= i", -1e30),
        ("All(j <= i + w, i - j < 3)", -1e30),
    ],
)
def test_common_masks_have_tight_bounds(text, filler):
    keys = weighty(text, filler, 8, 3)
    assert bounds(text, filler)(8, 3) == range(min(keys), max(keys) + 1)


def random_mask(rng, depth=2):
    def index(depth):
        if not depth:
            return rng.choice(["i", "j", "j", "i + w", f"i + {rng.randint(-9, 9)}"])
        a, b, n = index(depth - 1), index(0), rng.choice([2, 3, 8])
        forms = [
            a,
            a,
            f"({a}) - ({b})",
            f"({a}) // {n}",
            f"({a}) % {n}",
            f"({a}) * {rng.choice([-2, 3])}",
        ]
        return rng.choice([*forms, f"min({a}, {b})", f"max({a}, {b})", f"abs({a} - ({b}))"])

    if not depth or rng.random() < 0.3:
        relation = rng.choice(["<", "<=", ">", ">=", "==", "!="])
        return f"{index(rng.randint(0, 2))} {relation} {index(1)}"
    a, b = random_mask(rng, depth - 1), random_mask(rng, depth - 1)
    return rng.choice([f"All({a}, {b})", f"All({a}, {b})", f"Any({a}, {b})", f"Not({a})"])


def test_no_key_with_any_weight_is_left_out():
    rng, narrowed = random.Random(0), 0
    for _ in range(120):
        text, filler = random_mask(rng), rng.choice([-math.inf, -math.inf, -1e30])
        at = bounds(text, filler)
        for first, w in itertools.product((0, 8, 28), (-7, 2)):
            assert weighty(text, filler, first, w) <= set(at(first, w)), (text, filler, first, w)
            narrowed += len(at(first, w)) < KEYS
    assert narrowed > 50
