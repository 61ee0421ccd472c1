"""Which elements of a buffer each wave touches, found by enumerating sample iterations."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memhammer.frontend.dependence import sample_value
from memhammer.frontend.kernel import Nest
from memhammer.frontend.variance import Variance
from memhammer.ir import ops, sample
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import substitute
from memhammer.ir.sample import Points
from memhammer.ir.stmt import Body, For, If, Jump, Let, Stmt, indices_used

_POINTS = 1 << 16  # of one access, as far as sampling fewer iterations can keep to it
_LOOP_SAMPLES = 64  # iterations of each enclosing loop, at most


@dataclass(frozen=True)
class Footprint:
    """One access. Each array has an entry for each sampled point."""

    stmt: Stmt
    writes: bool
    exact: bool  # no data decides which elements it touches
    element: Points
    unit: Points  # its place in the serial order
    moment: Points  # the element together with the enclosing loops' iteration
    value: Points  # a fingerprint of what is written


@dataclass(frozen=True)
class _Context:
    loops: tuple[Expr, ...] = ()
    guard: Expr = ops.TRUE


@dataclass(frozen=True)
class _Access:
    stmt: Stmt
    indices: tuple[Expr, ...]
    writes: bool
    context: _Context


def footprints(
    body: Body,
    users: Container[Stmt],
    buffer: Buffer,
    units: Sequence[Expr],
    variance: Variance,
    sure: bool = False,
) -> list[Footprint]:
    """What may be touched, or with `sure` what is touched even if run-time values are kind."""
    lets: dict[Expr, Expr] = {}

    def visit(block: Body, context: _Context) -> Iterator[Footprint]:
        for stmt in block:
            for indices, writes in indices_used(stmt, buffer) if stmt in users else ():
                access = _Access(stmt, tuple(substitute(i, lets) for i in indices), writes, context)
                yield from _Sampler(buffer, units, variance, sure, lets).footprint(access)
            if isinstance(stmt, Let):
                lets[stmt.var] = substitute(stmt.value, lets)
            elif isinstance(stmt, For):
                inside = ops.all_of([context.guard, ops.lt(stmt.var, stmt.extent)])
                yield from visit(stmt.body, _Context((*context.loops, stmt.var), inside))
            elif isinstance(stmt, If):
                sides = (stmt.condition, ops.negate(stmt.condition))
                for side, inner in zip(sides, stmt.bodies(), strict=True):
                    guard = ops.all_of([context.guard, side])
                    yield from visit(inner, _Context(context.loops, guard))
            else:
                for inner in stmt.bodies():
                    yield from visit(inner, context)
            if isinstance(stmt, If) and any(isinstance(last, Jump) for last in stmt.body[-1:]):
                stays = ops.all_of([context.guard, ops.negate(stmt.condition)])
                context = _Context(context.loops, stays)

    return list(visit(body, _Context()))


def _large(variable: Expr) -> int:
    unbounded = variable.hi > (1 << 31) - 2
    return sample_value(variable, 4099 + variable.rank % 4096 if unbounded else 0)


def _small(variable: Expr) -> int:
    return sample_value(variable, int(variable.hi > (1 << 31) - 2))


@dataclass(frozen=True)
class _Sampler:
    buffer: Buffer
    units: Sequence[Expr]
    variance: Variance
    sure: bool
    lets: dict[Expr, Expr]

    def footprint(self, access: _Access) -> Iterator[Footprint]:
        stmt, context = access.stmt, access.context
        axes, guard = (stmt.axes, stmt.guard) if isinstance(stmt, Nest) else ((), ops.TRUE)
        parts = ops.conjuncts(substitute(ops.all_of([context.guard, guard]), self.lets))
        value = substitute(stmt.value, self.lets) if isinstance(stmt, Nest) else ops.TRUE
        used = frozenset().union(*(expr.vars for expr in (*access.indices, *parts)))
        used |= value.vars if access.writes else frozenset()
        axes = tuple(axis for axis in axes if access.writes or axis in used)
        loops = [loop for loop in context.loops if loop in used]
        room = _POINTS / math.prod(v.extent for v in (*self.units, *axes))
        most = min(max(int(room ** (1 / max(len(loops), 1))), 2), _LOOP_SAMPLES)
        outer, inner = sample.grid(loops, most), sample.grid([*self.units, *axes])
        points = {v: x[:, None] for v, x in outer.items()} | {v: x[None] for v, x in inner.items()}
        live = np.ones(np.broadcast_shapes((1, 1), *(x.shape for x in points.values())), bool)
        for part in parts:
            live &= self._holds(part, points)
        element = sample.fingerprint(self._index(index, points) for index in access.indices)
        unit = np.zeros(1, np.int64)
        for variable in self.units:
            unit = unit * variable.extent + points[variable]
        moment = sample.fingerprint([element, *(points[loop] for loop in loops)])
        stored = element
        if access.writes:
            stored = sample.summarize(value, points, functools.partial(self._load, points))
        columns = (np.broadcast_to(x, live.shape)[live] for x in (element, unit, moment, stored))
        yield Footprint(stmt, access.writes, all(map(sample.is_exact, access.indices)), *columns)

    def _holds(self, condition: Expr, points: dict[Expr, Points]) -> NDArray[np.bool_] | bool:
        if sample.is_exact(condition) and condition.vars <= points.keys():
            return sample.evaluate(condition, points).astype(bool)
        if not self.sure:
            return True
        # A bound that all units share may be just what keeps them apart.
        unknown = _large if self.variance.of(condition) else _small
        if self.variance.of(condition) and not sample.is_exact(condition):
            return True
        holds = sample.evaluate(condition, points, unknown, lambda *_: np.ones(1, np.int64)) != 0
        return holds if holds.any() else True

    def _index(self, index: Expr, points: dict[Expr, Points]) -> Points:
        """Different entries of a table could be the same place in a tile."""

        def load(access: Expr, args: list[Points]) -> Points:
            if self.sure or self.buffer.scope == "global":
                return self._load(points, access, args)
            return sample.evaluate(access, {**points, **dict.fromkeys(self.units, 0)}, _large)

        return sample.evaluate(index, points, _large, load)

    def _load(self, points: dict[Expr, Points], access: Expr, args: list[Points]) -> Points:
        causes = sorted(self.variance.names.get(access.value, ()), key=lambda e: e.rank)
        owners = (sample.evaluate(cause, points) for cause in causes)
        return sample.fingerprint([id(access.value), *args, *owners])
