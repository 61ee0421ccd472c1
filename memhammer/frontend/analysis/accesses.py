"""Each access of a part of a program, as a formula of the loop variables round it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Container, Iterator, Sequence, Set
from dataclasses import dataclass

from memhammer.frontend.kernel import Nest, Phase
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, var, var_like
from memhammer.ir.rewrite import guarded_loads, substitute, transform
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Jump,
    Let,
    Stmt,
    Store,
    While,
    buffers_read,
    buffers_written,
    statements,
)

_versions = itertools.count()


@dataclass(frozen=True, eq=False)
class Scope:
    """A loop, or one side of a branch."""

    counters: tuple[Expr, ...] = ()  # outermost first
    condition: Expr = ops.TRUE
    complete: bool = True  # it runs its whole body for all counters that meet the condition
    changes: Container[Buffer] = ()


@dataclass(frozen=True, eq=False)
class Access:
    """It happens for each value of its scopes' counters and of its axes where all guards hold."""

    stmt: Stmt
    writes: bool
    indices: tuple[Expr, ...]
    guard: Expr
    axes: tuple[Expr, ...]
    scopes: tuple[Scope, ...]
    position: int  # of its statement in the text
    lifetime: int  # how many of its scopes stand round the buffer's allocation
    scatters: bool  # it is the target of an auto_copy block, which promises no repeats

    @property
    def conditions(self) -> list[Expr]:
        return [self.guard, *(scope.condition for scope in reversed(self.scopes))]


class Region:
    """The accesses that `body` makes to `buffers`.

    What is read from a buffer that changes becomes an unknown function of the counters that it may
    change with. It also depends on `units`, the wave or thread, if the buffer is `per_unit`.
    `facts` hold throughout, and `scalars` are the variables outside the body that count no loop,
    and so may be strides.
    """

    def __init__(
        self,
        body: Body,
        buffers: Collection[Buffer],
        units: Sequence[Expr] = (),
        per_unit: Collection[Buffer] = (),
        facts: Sequence[Expr] = (),
        scalars: Set[Expr] = frozenset(),
    ) -> None:
        self.accesses: dict[Buffer, list[Access]] = {buffer: [] for buffer in buffers}
        self.facts, self.scalars = facts, scalars
        self._units, self._per_unit = tuple(units), per_unit
        self._counters: set[Expr] = set()
        self._names: dict[Expr, Expr] = {}
        self._lifetimes: dict[Buffer, int] = {}
        self._positions = itertools.count()
        changing = buffers_written(*statements(body)).union(per_unit)
        self._versions = {buffer: next(_versions) for buffer in changing}
        self._visit(body, ())

    @functools.cached_property
    def twins(self) -> dict[Expr, Expr]:
        """A second variable for each counter and axis, to speak of two iterations at once."""
        counters = sorted(self._counters, key=lambda counter: counter.serial)
        return {counter: var_like(counter.value + "'", counter) for counter in counters}

    def settled(self, expr: Expr, scopes: Sequence[Scope]) -> Expr:
        """The expression without names, and without loads whose values change."""

        def unknown(part: Expr) -> Expr:
            if part.op != "load" or part.value not in self._versions:
                return part
            moment = [c for scope in scopes if part.value in scope.changes for c in scope.counters]
            owner = self._units if part.value in self._per_unit else ()
            name = f"{part.value.name}@{self._versions[part.value]}"
            return ops.call(name, part.dtype, *part.args, *moment, *owner)

        fixed = transform(expr, unknown, lambda part: not part.buffers.isdisjoint(self._versions))
        return fixed if fixed.vars.isdisjoint(self._names) else substitute(fixed, self._names)

    def _change(self, buffers: Collection[Buffer]) -> None:
        self._versions.update((buffer, next(_versions)) for buffer in buffers)

    def _visit(self, body: Body, scopes: tuple[Scope, ...]) -> None:
        for stmt in body:
            if isinstance(stmt, While):  # its condition is a part of each iteration
                scope = self._loop(stmt, (var("iteration", "int32", 0),), ops.TRUE)
                self._record(stmt, (*scopes, scope))
            else:
                self._record(stmt, scopes)
            if isinstance(stmt, Alloc):
                self._lifetimes[stmt.buffer] = len(scopes)
            elif isinstance(stmt, Let):
                self._names[stmt.var] = self.settled(stmt.value, scopes)
            elif isinstance(stmt, Store):
                self._change([stmt.buffer])
            elif isinstance(stmt, If):
                condition = self.settled(stmt.condition, scopes)
                self._visit(stmt.body, (*scopes, Scope((), condition)))
                otherwise = (*scopes, Scope((), ops.negate(condition)))
                self._visit(stmt.otherwise, otherwise)
                self._change(buffers_written(*statements([stmt])))
                if stmt.body and isinstance(stmt.body[-1], Jump):
                    scopes = otherwise
            elif isinstance(stmt, For | Phase | While):
                if isinstance(stmt, For):
                    inside = ops.lt(stmt.var, self.settled(stmt.extent, scopes))
                    scope = self._loop(stmt, (stmt.var,), inside)
                elif isinstance(stmt, Phase):
                    scope = self._loop(stmt, stmt.order, ops.TRUE)
                self._visit(stmt.body, (*scopes, scope))
                self._change(buffers_written(*statements(stmt.body)))

    def _loop(self, loop: For | Phase | While, counters: tuple[Expr, ...], inside: Expr) -> Scope:
        inner = list(statements(loop.body))
        written = buffers_written(*inner)
        self._change(written)
        self._counters.update(counters)
        complete = not isinstance(loop, While) and not any(isinstance(s, Jump) for s in inner)
        # Between units, `per_unit` says what differs.
        return Scope(counters, inside, complete, () if isinstance(loop, Phase) else written)

    def _record(self, stmt: Stmt, scopes: tuple[Scope, ...]) -> None:
        position = next(self._positions)
        if self.accesses.keys().isdisjoint(buffers_read(stmt) | buffers_written(stmt)):
            return
        axes = stmt.axes if isinstance(stmt, Nest) else ()
        self._counters.update(axes)
        target = ops.load(stmt.buffer, stmt.indices) if isinstance(stmt, Store) else None
        for element, guard, writes in _elements(stmt):
            if element.value in self.accesses:
                access = Access(
                    stmt,
                    writes,
                    tuple(self.settled(index, scopes) for index in element.args),
                    self.settled(guard, scopes),
                    axes,
                    scopes,
                    position,
                    self._lifetimes.get(element.value, 0),
                    stmt.site.auto_copy and element is target,
                )
                self.accesses[element.value].append(access)


def _elements(stmt: Stmt) -> Iterator[tuple[Expr, Expr, bool]]:
    """(element, guard, writes) for the statement's reads, and then for its write."""
    guard = stmt.guard if isinstance(stmt, Nest) else ops.TRUE
    yield from ((*read, False) for read in guarded_loads(guard, stmt.exprs()).items())
    if isinstance(stmt, Store):
        yield ops.load(stmt.buffer, stmt.indices), guard, True
