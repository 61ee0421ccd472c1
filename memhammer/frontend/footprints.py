"""Which elements of a buffer each wave touches, found by enumerating sample iterations."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from memhammer.frontend.dependence import MOST_POINTS, sample_value
from memhammer.frontend.kernel import Nest
from memhammer.frontend.variance import Variance
from memhammer.ir import ops, sample
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import substitute
from memhammer.ir.sample import Points
from memhammer.ir.stmt import Body, For, If, Let, Stmt, indices_used

_LOOP_SAMPLES = 64  # iterations of each enclosing loop, at most


@dataclass(frozen=True)
class Footprint:
    """One access. Each array has an entry for each sampled point."""

    stmt: Stmt
    writes: bool
    element: Points
    unit: Points
    moment: Points  # the element together with the enclosing loops' iteration
    value: Points  # a fingerprint of what is written


@dataclass(frozen=True)
class _Context:
    loops: tuple[Expr, ...] = ()
    guard: Expr = ops.TRUE


def footprints(
    body: Body, buffer: Buffer, units: Sequence[Expr], variance: Variance
) -> list[Footprint]:
    """Accesses under a guard that depends on both the wave and the data are left to the simulator."""
    lets: dict[Expr, Expr] = {}

    def visit(block: Body, context: _Context) -> Iterator[Footprint]:
        for stmt in block:
            for indices, writes in indices_used(stmt, buffer):
                yield from _footprint(stmt, indices, writes, context, lets, units, variance)
            if isinstance(stmt, Let):
                lets[stmt.var] = substitute(stmt.value, lets)
            elif isinstance(stmt, For):
                inside = ops.all_of([context.guard, ops.lt(stmt.var, stmt.extent)])
                yield from visit(stmt.body, _Context((*context.loops, stmt.var), inside))
            elif isinstance(stmt, If):
                sides = (stmt.condition, ops.negate(stmt.condition))
                for side, inner in zip(sides, stmt.bodies(), strict=True):
                    yield from visit(
                        inner, _Context(context.loops, ops.all_of([context.guard, side]))
                    )
            else:
                for inner in stmt.bodies():
                    yield from visit(inner, context)

    return list(visit(body, _Context()))


def _footprint(
    stmt: Stmt,
    indices: tuple[Expr, ...],
    writes: bool,
    context: _Context,
    lets: dict[Expr, Expr],
    units: Sequence[Expr],
    variance: Variance,
) -> Iterator[Footprint]:
    axes, guard = (stmt.axes, stmt.guard) if isinstance(stmt, Nest) else ((), ops.TRUE)
    parts = [substitute(part, lets) for part in ops.conjuncts(ops.all_of([context.guard, guard]))]
    if any(not sample.is_exact(part) and variance.of(part) for part in parts):
        return
    indices = tuple(substitute(index, lets) for index in indices)
    used = frozenset().union(*(expr.vars for expr in (*indices, *parts)))
    axes = tuple(axis for axis in axes if writes or axis in used)
    loops = [loop for loop in context.loops if loop in used]
    room = MOST_POINTS // 4 / math.prod(v.extent for v in (*units, *axes))
    most = min(max(int(room ** (1 / max(len(loops), 1))), 2), _LOOP_SAMPLES)
    outer, inner = sample.grid(loops, most), sample.grid([*units, *axes])
    points = {v: x[:, None] for v, x in outer.items()} | {v: x[None] for v, x in inner.items()}

    def unknown(variable: Expr) -> int:
        return sample_value(
            variable, 4099 + variable.rank % 4096 if variable.hi > (1 << 31) - 2 else 0
        )

    def load(access: Expr, args: list[Points]) -> Points:
        causes = sorted(variance.names.get(access.value, ()), key=lambda e: e.rank)
        return sample.fingerprint([id(access.value), *args, *map(value, causes)])

    def value(expr: Expr) -> Points:
        return sample.evaluate(expr, points, unknown, load)

    live = np.ones(np.broadcast_shapes((1, 1), *(x.shape for x in points.values())), bool)
    for part in filter(sample.is_exact, parts):
        if not (value(part) == 0).all() or part.vars <= points.keys():
            live &= value(part) != 0
    element = sample.fingerprint(map(value, indices))
    unit = sample.fingerprint(points[unit] for unit in units)
    moment = sample.fingerprint([element, *(points[loop] for loop in loops)])
    stored = value(substitute(stmt.value, lets)) if writes and isinstance(stmt, Nest) else element
    columns = (np.broadcast_to(x, live.shape)[live] for x in (element, unit, moment, stored))
    yield Footprint(stmt, writes, *columns)
