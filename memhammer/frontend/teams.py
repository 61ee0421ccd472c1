"""Decide who runs each statement, so that waves side by side do what waves in order would."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from memhammer.frontend.analysis import (
    Access,
    Region,
    flows,
    may_disagree,
    may_meet,
    meetings,
)
from memhammer.frontend.clashes import Clash, resolve
from memhammer.frontend.kernel import Kernel, Nest, Phase, Team
from memhammer.frontend.variance import Causes, Variance
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Let,
    Stmt,
    buffers_read,
    buffers_written,
    rewrite,
    statements,
    with_bodies,
)


def assign_teams(kernel: Kernel) -> Kernel:
    while True:
        teams = _Teams(kernel)
        body = teams.visit(kernel.body, kernel.function.assumptions)
        if not teams.clashes:
            return dataclasses.replace(kernel, body=body)
        kernel = resolve(teams.clashes, kernel)


def _together(nest: Nest) -> Nest:
    if nest.buffer.in_registers:
        return nest
    return dataclasses.replace(nest, team=Team.FIRST if nest.tiles() else Team.WORKGROUP)


class _Teams:
    def __init__(self, kernel: Kernel) -> None:
        self.units = [unit for unit in kernel.units.values() if unit.extent > 1]
        self.scalars = kernel.scalars
        self.clashes: list[Clash] = []
        self.users: dict[Buffer, set[Stmt]] = {}
        everything = list(statements(kernel.body))
        for stmt in everything:
            for buffer in buffers_read(stmt) | buffers_written(stmt):
                self.users.setdefault(buffer, set()).add(stmt)
        self.allocations = {s.buffer: s for s in everything if isinstance(s, Alloc)}
        # A register tile keeps what it holds from one loop over the waves to any other.
        self.carried: dict[Expr | Buffer, Causes] = {}
        phases = [stmt for stmt in everything if isinstance(stmt, Phase)]
        inner = {s for phase in phases for s in statements(phase.body)}
        outer = [
            t for t, alloc in self.allocations.items() if t.in_registers and alloc not in inner
        ]
        before = None
        while outer and before != (before := dict(self.carried)):
            for phase in phases:
                names = self._variance(phase).names
                self.carried.update((tile, names[tile]) for tile in outer if tile in names)

    def _variance(self, phase: Phase) -> Variance:
        return Variance(phase.body, self.units, self.carried)

    def visit(self, body: Body, facts: Sequence[Expr]) -> Body:
        """`facts` are conditions that hold throughout the body."""
        return tuple(self._statement(stmt, facts) for stmt in body)

    def _statement(self, stmt: Stmt, facts: Sequence[Expr]) -> Stmt:
        def inside(body: Body, condition: Expr) -> Body:
            return self.visit(
                body, [*facts, *(c for c in ops.conjuncts(condition) if not c.buffers)]
            )

        if isinstance(stmt, Phase):
            return self._phase(stmt, facts)
        if isinstance(stmt, Nest):
            return _together(stmt)
        if isinstance(stmt, If):
            otherwise = inside(stmt.otherwise, ops.negate(stmt.condition))
            return dataclasses.replace(
                stmt, body=inside(stmt.body, stmt.condition), otherwise=otherwise
            )
        runs = ops.lt(stmt.var, stmt.extent) if isinstance(stmt, For) else ops.TRUE
        return with_bodies(stmt, lambda body: inside(body, runs))

    def _phase(self, phase: Phase, facts: Sequence[Expr]) -> Phase:
        variance = self._variance(phase)
        nests = [stmt for stmt in statements(phase.body) if isinstance(stmt, Nest)]
        common = {nest for nest in nests if not variance.of_statement(nest)}
        owned = list(dict.fromkeys(nest.buffer for nest in nests if not nest.buffer.in_registers))
        if self.units and not phase.one_unit:
            differing = [b for b, why in variance.names.items() if why and isinstance(b, Buffer)]
            region = Region(
                (phase,), owned, self.units, differing, facts=facts, scalars=self.scalars
            )
            owned = [
                b
                for b in owned
                if b in phase.owned or self._is_owned(phase, region, b, variance, common)
            ]
        body = rewrite(
            map(variance.marked, phase.body),
            lambda s: [_together(s) if isinstance(s, Nest) and s in common else s],
        )
        return dataclasses.replace(phase, body=body, owned=frozenset(owned))

    def _is_owned(
        self, phase: Phase, region: Region, buffer: Buffer, variance: Variance, common: set[Nest]
    ) -> bool:
        """Whether each wave keeps to its own part. Notes a clash if they may not share either."""
        accesses, units = region.accesses[buffer], self.units
        # A table's entries are promised to differ in memory, but a tile is reused on purpose.
        trusts = buffer.scope == "global"
        writes = [access for access in accesses if access.writes]
        repeated = all(write.stmt in common for write in writes)
        if not repeated and not may_meet(region, buffer, units, trusts):
            return True
        fresh = self.allocations.get(buffer) in variance.control
        if repeated and fresh:
            return False
        confined = not trusts and all(stmt in variance.control for stmt in self.users[buffer])
        commutes = not any(write.stmt in common for write in writes)
        clash = Clash(phase, region, buffer, confined, fresh, repeated, commutes)
        if flows(region, buffer, units, trusts):
            self.clashes.append(clash)
            return False
        # From here on, each wave reads only what it has written, or what no wave writes.
        if repeated:
            return False
        own = [a for a in accesses if not (a.writes and a.stmt in common)]
        if confined and next(meetings(region, own, units, trusts), None) is None:
            return True
        in_step = not any(variance.control[access.stmt] for access in accesses)
        # Waves that are not in step cannot wait for each other, so then none may read.
        if len(writes if in_step else accesses) == 1:
            if self._agree(region, writes[0], variance, in_step):
                return not in_step  # what never changes needs no barrier
        self.clashes.append(dataclasses.replace(clash, private=confined))
        return False

    def _agree(self, region: Region, write: Access, variance: Variance, in_step: bool) -> bool:
        """Whether the waves that write an element all write the same value."""
        assert isinstance(write.stmt, Nest)
        loops = {c for scope in write.scopes for c in scope.counters}.difference(self.units)
        conditions = ops.conjuncts(ops.all_of(write.conditions))
        # Waves in step that write the same elements in every iteration need agree only in each.
        steady = all(index.vars.isdisjoint(loops) for index in write.indices) and all(
            c.vars.isdisjoint(loops) or c.vars.isdisjoint(self.units) for c in conditions
        )
        inputs = _inputs(write.stmt.value, variance, loops)
        fixed = loops if in_step and steady else set()
        return not may_disagree(region, write, self.units, dict.fromkeys(inputs), fixed)


def _inputs(value: Expr, variance: Variance, loops: set[Expr]) -> Iterator[Expr]:
    """Indices on which alone the value depends, apart from what is the same everywhere."""
    named = {stmt.var for stmt in variance.control if isinstance(stmt, Let)}

    def is_plain(part: Expr) -> bool:
        return part.dtype in dtypes.INDEX_TYPES and not part.buffers and not part.vars & named

    pending, seen = [value], set()
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        if is_plain(part):
            yield part
            continue
        pending += part.args
        source = part.value if part.op == "load" else part
        if source in variance.names:
            yield from (x for cause in variance.names[source] for x in _indices_in(cause))
            yield from loops


def _indices_in(cause: Expr) -> list[Expr]:
    return (
        [cause]
        if cause.dtype in dtypes.INDEX_TYPES
        else [x for a in cause.args for x in _indices_in(a)]
    )
