"""The analysis against enumeration, on loops small enough to enumerate."""

import itertools
import random

import pytest

from memhammer.frontend.analysis import Region, flows, may_meet
from memhammer.frontend.kernel import Nest
from memhammer.ir import ops, sample
from memhammer.ir.expr import Buffer, const, var
from memhammer.ir.stmt import For

TILE, OUT = (Buffer(name, "int32", (const(1000),), "shared") for name in ("tile", "out"))
K, N = var("k", "int32", 0, 3), var("n", "int32", -2, 6)


def index(rng, axis, linear):
    parts = [K * rng.choice([0, 1, 3, 4, 8]), axis * rng.choice([1, 1, 2]), const(rng.randrange(3))]
    extras = [N, (K + N) // 3, (axis + K) % 4, ops.binary("min", axis, N)]
    extras += [] if linear else [K * N, axis * N, axis // (N + 3)]
    return sum(parts + rng.sample(extras, rng.randrange(2)), const(0))


def access(rng, writes, linear):
    axis = var("i", "int32", 0, rng.choice([1, 3, 4]))
    where = index(rng, axis, linear)
    guard = ops.lt(index(rng, axis, linear), 6) if rng.random() < 0.4 else ops.TRUE
    if writes:
        return Nest(TILE, (where,), const(1), (axis,), guard), where
    return Nest(OUT, (axis,), ops.load(TILE, [where]), (axis,), guard), where


def elements(nest, where, k, n):
    values = {K: k, N: n, **sample.grid(nest.axes)}
    places, live = (
        sample.evaluate(e, values) + values[nest.axes[0]] * 0 for e in (where, nest.guard)
    )
    return set(places[live != 0].tolist())


def by_enumeration(accesses):
    meet = flow = False
    for n, (k, other) in itertools.product(range(-2, 7), itertools.permutations(range(4), 2)):
        theirs = set().union(*(elements(*a, other, n) for a in accesses if a[0].buffer is TILE))
        own = set()
        for nest, where in accesses:
            touched = elements(nest, where, k, n)
            meet |= bool(touched & theirs)
            flow |= nest.buffer is OUT and bool(touched & theirs - own)
            own |= touched if nest.buffer is TILE else set()
    return meet, flow


@pytest.mark.parametrize("linear", [True, False])
def test_answers_are_exact_where_linear_and_safe_elsewhere(linear):
    seen = set()
    for seed in range(60):
        rng = random.Random(seed)
        accesses = [access(rng, writes, linear) for writes in (True, rng.random() < 0.5, False)]
        region = Region((For(K, const(4), body=tuple(nest for nest, _ in accesses)),), [TILE])
        got, want = (
            (may_meet(region, TILE, [K]), flows(region, TILE, [K])),
            by_enumeration(accesses),
        )
        assert got == want if linear else all(map(int.__ge__, got, want)), seed
        seen.add(want)
    assert len(seen) > 1
