"""Simplified index arithmetic against the same arithmetic on numbers."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from memhammer.ir import dtypes, ops, sample
from memhammer.ir.expr import const, var
from memhammer.ir.rewrite import extreme, join_digits

VARIABLES = (var("i", "int32", 0, 7), var("j", "int32", -5, 20), var("k", "int32", 3, 3))
POINTS = sample.grid(VARIABLES)
NUMBERS = {**ops.INTEGER_FOLDS, "min": np.minimum, "max": np.maximum}


def formula(rng, depth):
    """An expression, and its value at every point."""
    if not depth:
        number, variable = rng.randint(-9, 33), rng.choice(VARIABLES)
        return (
            (const(number), np.array(number))
            if rng.random() < 0.2
            else (variable, POINTS[variable])
        )
    a, x = formula(rng, depth - 1)
    op = rng.choice([*NUMBERS, *["add", "mul", "floordiv", "floormod"] * 3, "widen"])
    if op == "widen":
        return ops.cast((ops.cast(a, "int64") * 6 + 3) // 4, "int32"), (x * 6 + 3) // 4
    if op in ("mul", "floordiv", "floormod", "shl", "shr") or rng.random() < 0.3:
        y = rng.randint(0, 3) if op in ("shl", "shr") else rng.choice([-3, 1, 2, 3, 4, 6, 7, 8, 16])
        b = const(y)
    else:
        b, y = formula(rng, rng.randrange(depth))
    result, values = ops.binary(op, a, b), NUMBERS[op](x, y)
    if result.dtype == "bool":
        return ops.select(ops.negate(result), a, b), np.where(values, y, x)
    return result, values


@settings(max_examples=100)
@given(st.integers(0, 1 << 32))
def test_simplifying_keeps_values_and_facts_hold(seed):
    rng = random.Random(seed)
    for _ in range(20):
        expr, want = formula(rng, rng.randint(1, 5))
        assert (sample.evaluate(expr, POINTS) == want).all(), expr
        assert (sample.evaluate(join_digits(expr), POINTS) == want).all(), expr
        assert expr.lo <= want.min() and want.max() <= expr.hi, expr
        assert not (want % expr.multiple if expr.multiple else want).any(), expr
        if (most := extreme(expr, VARIABLES[:1], greatest=True)) is not None:
            assert (sample.evaluate(most, POINTS) >= want).all(), expr


def test_a_vector_is_seen_to_lie_in_one_page():
    n, t, j = var("n", "int32", 0), var("t", "int32", 0, 7), var("j", "int32", 0, 7)
    assert (64 * n + 8 * t + j) // 16 is 4 * n + t // 2
    assert (64 * n + 8 * t + j) % 16 is 8 * (t % 2) + j


def machine(expr, values):
    """The value in 32-bit arithmetic that wraps."""
    args = [machine(arg, values) for arg in expr.args]
    if expr.op == "sum":
        return dtypes.wrap(sum(map(int.__mul__, expr.value[0], args)) + expr.value[1], expr.dtype)
    others = {"not": lambda x: 1 - x, "and": min, "or": max, "min": min, "max": max}
    if args:
        return dtypes.wrap(int({**ops.INTEGER_FOLDS, **others}[expr.op](*args)), expr.dtype)
    return values[expr] if expr.op == "var" else expr.value


def test_no_rewrite_overflows_where_the_program_does_not():
    rng, (least, greatest) = random.Random(0), dtypes.limits("int32")
    x, y, z, j = var("x"), var("y"), var("z", "int32", 0), var("j", "int32", 0, 3)
    checked = 0
    for _ in range(4000):
        large = rng.choice([least, greatest, greatest // 4, 1_700_000_000])
        values = {v: dtypes.wrap(large + rng.randint(-4, 4), "int32") for v in (x, y)}
        values |= {z: rng.choice([0, 5, abs(large + 1)]) % (1 << 31), j: rng.randrange(4)}
        sides = []
        for _ in range(2):
            a, b, c = rng.sample([x, y, z, j, const(0)], 3)
            scale, offset = rng.choice([1, 1, 4, 10]), rng.randint(-9, 9)
            p, q, r = (values.get(v, 0) for v in (a, b, c))
            steps = [p - q, (p - q) * scale, (p - q) * scale + r, (p - q) * scale + r + offset]
            if all(least <= step <= greatest for step in steps):
                sides.append(((a - b) * scale + c + offset, steps[-1]))
        if len(sides) == 2:
            op, by = (
                rng.choice(["lt", "le", "eq", "floordiv", "floormod"]),
                rng.choice([3, 4, 7, 12]),
            )
            (left, p), (right, q) = sides[0], sides[1] if op in ops.COMPARISONS else (const(by), by)
            result = ops.binary(op, left, right)
            assert machine(result, values) == ops.INTEGER_FOLDS[op](p, q), (left, op, right, values)
            checked += 1
    assert checked > 500
