"""Place barriers: wherever an access could meet an earlier one by another wave."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from memhammer.frontend import Kernel, Nest, Phase, Team
from memhammer.frontend.analysis import Region, may_meet
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.stmt import (
    Body,
    Control,
    For,
    If,
    Jump,
    Let,
    Stmt,
    While,
    statements,
)
from memhammer.plan.effects import effects
from memhammer.plan.lds import tile_bytes
from memhammer.plan.steps import Ahead, Receive, SharedTile, Sync, Work

_STRENGTH = (None, intrinsics.WAVE_SYNC, intrinsics.BARRIER, intrinsics.GLOBAL_BARRIER)


@dataclass(frozen=True)
class _Touch:
    """An access that no barrier has followed yet."""

    buffer: Buffer
    writes: bool
    own: bool  # to the wave's own part of the buffer
    # The step, if it gives no element to another thread when run again; or an atomic's operation.
    repeatable: Stmt | str | None
    settled: bool = False  # the wave's own lanes have met since


_State = frozenset[_Touch]


@dataclass(frozen=True)
class _Scope:
    owned: frozenset[Buffer]
    loops: tuple[Expr | None, ...] = ()
    divergent: bool = False


class Barriers:
    def __init__(
        self, body: Body, tiles: Mapping[Buffer, SharedTile], scratch: Set[Buffer], kernel: Kernel
    ) -> None:
        self.tiles, self.scratch = tiles, frozenset(scratch)
        self.per_thread = kernel.per_thread
        everything = list(statements(body))
        self.written = {buffer for buffer, writes in effects(*everything) if writes}
        self.names = frozenset(stmt.var for stmt in everything if isinstance(stmt, Let))
        self.at_jumps: _State = frozenset()
        self.added = 0
        self.complete: dict[tuple[Control, _State, _Scope], tuple[_State, _State]] = {}

    def place(self, body: Body) -> Body:
        return self._block(body, frozenset(), _Scope(self.scratch))[0]

    def _touches(self, stmt: Stmt, scope: _Scope) -> _State:
        if isinstance(stmt, Ahead) and stmt.ordered:
            return frozenset()
        works = stmt.works if isinstance(stmt, Ahead) else [stmt] if isinstance(stmt, Work) else []
        together = any(work.nest.team is Team.WORKGROUP for work in works)
        repeatable = stmt if isinstance(stmt, Work) and self._repeatable(stmt, scope) else None
        commutes = stmt.atomic if isinstance(stmt, Work) else ""
        return frozenset(
            _Touch(
                buffer,
                writes,
                buffer in scope.owned and not together,
                commutes * writes or repeatable,
            )
            for buffer, writes in effects(stmt)
            if buffer in self.written and not buffer.in_registers
        )

    def _repeatable(self, work: Work, scope: _Scope) -> bool:
        nest, target = work.nest, work.nest.target
        if nest.buffer.in_registers or None in scope.loops or target.vars & self.names:
            return False
        if len(target.buffers) > 1 or any(
            e is not target and e.value is nest.buffer for e in nest.sources
        ):
            return False
        if nest.team is Team.EACH and nest.buffer not in scope.owned:
            return False  # several waves write each element
        counters = tuple(index for index in scope.loops if index)
        moves = not target.vars.isdisjoint(counters) or not nest.guard.vars.isdisjoint(counters)
        return not moves or _keeps_its_points(nest, counters, self.names)

    def _overlap(self, a: Buffer, b: Buffer) -> bool:
        if a is b or a not in self.tiles or b not in self.tiles:
            return a is b
        first, second = sorted((a, b), key=lambda buffer: self.tiles[buffer].offset)
        return self.tiles[second].offset < self.tiles[first].offset + tile_bytes(
            first, self.tiles[first]
        )

    def _needed(self, state: _State, touches: Iterable[_Touch]) -> tuple[str | None, Buffer | None]:
        worst, culprit = 0, None
        for new in touches:
            for old in state:
                if not (old.writes or new.writes) or not self._overlap(old.buffer, new.buffer):
                    continue
                if old.buffer is new.buffer and new.repeatable and old.repeatable == new.repeatable:
                    continue
                if old.buffer is new.buffer and old.own and new.own:
                    strength = 0 if old.settled or self.per_thread else 1
                else:
                    strength = 3 if new.buffer.scope == "global" else 2
                if strength > worst:
                    worst, culprit = strength, new.buffer
        return _STRENGTH[worst], culprit

    @staticmethod
    def _after(state: _State, name: str) -> _State:
        if name == intrinsics.WAVE_SYNC:
            return frozenset(dataclasses.replace(touch, settled=True) for touch in state)
        if name == intrinsics.BARRIER:
            return frozenset(touch for touch in state if touch.buffer.scope == "global")
        return frozenset() if name == intrinsics.GLOBAL_BARRIER else state

    def _block(self, body: Body, state: _State, scope: _Scope) -> tuple[Body, _State]:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Receive):  # tasks are workgroups, which nothing orders
                state = frozenset(touch for touch in state if touch.buffer.scope != "global")
            touches = self._touches(stmt, scope)
            name, buffer = self._needed(state, touches)
            if isinstance(stmt, Sync) and stmt.name == intrinsics.COPY_WAIT:
                name = None  # the data was cleared for its slot when it was issued
            if name is None and isinstance(stmt, Control):
                if not isinstance(stmt, Phase) or any(map(_leaves, statements([stmt]))):
                    stmt, name, buffer = self._solved(stmt, state, scope)
            self._check_all_arrive(stmt, name, buffer, scope)
            if name:
                result.append(Sync(name, site=stmt.site))
                state = self._after(state, name)
                self.added += 1
            state |= touches
            if isinstance(stmt, Sync):
                state = self._after(state, stmt.name)
            elif isinstance(stmt, Jump):
                self.at_jumps |= state
            elif isinstance(stmt, Control):
                stmt, state = self._control(stmt, state, scope)
                if any(_leaves(inner) for inner in statements([stmt])):
                    scope = dataclasses.replace(scope, divergent=True)
            result.append(stmt)
        return tuple(result), state

    def _solved(
        self, stmt: Control, state: _State, scope: _Scope
    ) -> tuple[Stmt, str | None, Buffer | None]:
        """The statement with its own barriers, and the one that it needs in front.

        A barrier for what came before belongs outside: there it runs once, and all waves reach it.
        """
        solved, _ = self._control(stmt, frozenset(), scope)
        return solved, *self._needed(state, self._exposed([solved], scope))

    def _exposed(self, body: Iterable[Stmt], scope: _Scope) -> set[_Touch]:
        """The accesses that can come before the first barrier."""
        found: set[_Touch] = set()
        blocked = False
        for stmt in body:
            if isinstance(stmt, Sync) and stmt.name in _STRENGTH[2:]:
                blocked = True
            inner = _Scope(self.scratch) if isinstance(stmt, Phase) else scope
            touches = set() if isinstance(stmt, Sync) else set(self._touches(stmt, scope))
            touches.update(*(self._exposed(part, inner) for part in stmt.bodies()))
            found |= {touch for touch in touches if not blocked or touch.buffer.scope == "global"}
        return found

    def _control(self, stmt: Control, state: _State, scope: _Scope) -> tuple[Control, _State]:
        """Remembers what needs no more barriers, or nested loops would take exponential time."""
        key, outer, added = (stmt, state, scope), self.at_jumps, self.added
        if key not in self.complete:
            self.at_jumps = frozenset()
            changed, end = self._inside(stmt, state, scope)
            if added != self.added:
                self.at_jumps |= outer
                return changed, end
            self.complete[key] = end, self.at_jumps
        end, at_jumps = self.complete[key]
        self.at_jumps = outer | at_jumps
        return stmt, end

    def _inside(self, stmt: Control, state: _State, scope: _Scope) -> tuple[Control, _State]:
        scope = dataclasses.replace(scope, divergent=scope.divergent or stmt.divergent)
        if isinstance(stmt, Phase):
            inner = dataclasses.replace(scope, owned=stmt.owned | self.scratch)
            body, state = self._block(stmt.body, state, inner)
            public = (
                dataclasses.replace(t, own=t.buffer in self.scratch, repeatable=None) for t in state
            )
            return dataclasses.replace(stmt, body=body), frozenset(public)
        if isinstance(stmt, If):
            (then, left), (otherwise, right) = (self._block(b, state, scope) for b in stmt.bodies())
            return dataclasses.replace(stmt, body=then, otherwise=otherwise), left | right
        scope = dataclasses.replace(
            scope, loops=(*scope.loops, stmt.var if isinstance(stmt, For) else None)
        )
        outer, body = self.at_jumps, stmt.body
        while True:
            self.at_jumps, added = frozenset(), self.added
            body, end = self._block(body, state, scope)
            if added == self.added and end | self.at_jumps <= state:
                self.at_jumps = outer
                return dataclasses.replace(stmt, body=body), state
            if added == self.added:
                state |= end | self.at_jumps

    def _check_all_arrive(
        self, stmt: Stmt, name: str | None, buffer: Buffer | None, scope: _Scope
    ) -> None:
        if isinstance(stmt, Work) and stmt.nest.team is Team.WORKGROUP:
            name, buffer = intrinsics.BARRIER, stmt.nest.buffer
        if scope.divergent and name in _STRENGTH[2:]:
            raise stmt.site.error(
                "all waves must meet here, but some may have left or taken another path",
                "make the condition the same for all waves, and guard single stores instead",
                buffer,
            )


@functools.lru_cache(maxsize=256)
def _keeps_its_points(nest: Nest, counters: tuple[Expr, ...], names: frozenset[Expr]) -> bool:
    """Whether, in all iterations of these loops, an element comes from one point of the nest."""
    plain = (p for p in ops.conjuncts(nest.guard) if not p.buffers and p.vars.isdisjoint(names))
    every = Nest(nest.buffer, nest.indices, nest.target, counters + nest.axes, ops.all_of(plain))
    return not may_meet(Region((every,), [nest.buffer]), nest.buffer, nest.axes)


def _leaves(stmt: Stmt) -> bool:
    exits = (s for s in statements([stmt]) if isinstance(s, Jump) and s.kind == "exit")
    return isinstance(stmt, Control) and stmt.divergent and any(exits)


def with_tests_inside(stmt: Stmt) -> list[Stmt]:
    """A `while` tests its condition as its first statement, so that a barrier can precede that."""
    if not isinstance(stmt, While) or stmt.condition is ops.TRUE:
        return [stmt]
    leave = If(
        ops.negate(stmt.condition), body=(Jump("break"),), divergent=stmt.divergent, site=stmt.site
    )
    return [dataclasses.replace(stmt, condition=ops.TRUE, body=(leave, *stmt.body))]
