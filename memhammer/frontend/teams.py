"""Decide who runs each statement, so that waves side by side do what waves in order would."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from memhammer.frontend.checks import check_workgroups
from memhammer.frontend.dependence import shared_elements
from memhammer.frontend.footprints import Footprint, footprints
from memhammer.frontend.kernel import Kernel, Nest, Phase, Team
from memhammer.frontend.variance import Causes, Variance
from memhammer.ir import ops, sample
from memhammer.ir.expr import Buffer, Expr, const, var_like
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Let,
    Stmt,
    buffers_read,
    buffers_written,
    moved,
    rewrite,
    statements,
    with_bodies,
)


@dataclass(frozen=True)
class _Clash:
    """Waves of one phase meet in a buffer."""

    phase: Phase
    buffer: Buffer
    private: bool = False  # a copy of the buffer for each wave would keep them apart
    too_early: Stmt | None = None  # reads what, in order, only a later wave writes


def assign_teams(kernel: Kernel) -> Kernel:
    check_workgroups(kernel)
    while True:
        teams = _Teams(kernel)
        body = teams.visit(kernel.body)
        if not teams.clashes:
            return dataclasses.replace(kernel, body=body)
        kernel = _resolve(teams.clashes, kernel)


def _together(nest: Nest) -> Nest:
    if nest.buffer.in_registers:
        return nest
    return dataclasses.replace(nest, team=Team.FIRST if nest.tiles() else Team.WORKGROUP)


class _Teams:
    def __init__(self, kernel: Kernel) -> None:
        self.units = list(kernel.units.values())
        self.clashes: list[_Clash] = []
        self.users: dict[Buffer, set[Stmt]] = {}
        self.allocations = {s.buffer: s for s in statements(kernel.body) if isinstance(s, Alloc)}
        for stmt in statements(kernel.body):
            for buffer in buffers_read(stmt) | buffers_written(stmt):
                self.users.setdefault(buffer, set()).add(stmt)
        self.carried: dict[Expr | Buffer, Causes] = {}

    def visit(self, body: Body) -> Body:
        return tuple(map(self._statement, body))

    def _statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Phase):
            return self._phase(stmt)
        return _together(stmt) if isinstance(stmt, Nest) else with_bodies(stmt, self.visit)

    def _phase(self, phase: Phase) -> Phase:
        varying = [unit for unit in self.units if unit.extent > 1]
        variance = Variance(phase.body, varying, self.carried)
        tiles = {
            b: c for b, c in variance.names.items() if isinstance(b, Buffer) and b.in_registers
        }
        self.carried.update(tiles.items())
        nests = [stmt for stmt in statements(phase.body) if isinstance(stmt, Nest)]
        common = {nest for nest in nests if not variance.of_statement(nest)}
        written = dict.fromkeys(nest.buffer for nest in nests if not nest.buffer.in_registers)
        alone = phase.one_unit or not varying
        owned = [b for b in written if alone or self._is_owned(phase, b, variance, common)]
        body = rewrite(
            map(variance.marked, phase.body),
            lambda s: [_together(s) if isinstance(s, Nest) and s in common else s],
        )
        return dataclasses.replace(phase, body=body, owned=frozenset(owned))

    def _is_owned(
        self, phase: Phase, buffer: Buffer, variance: Variance, common: set[Nest]
    ) -> bool:
        """Whether each wave keeps to its own part. Notes a clash if they may not share either."""
        users = self.users[buffer]
        confined = buffer.scope == "shared" and all(stmt in variance.control for stmt in users)
        if not variance.names.get(buffer):
            # Work that no wave index touches is done once, if repeating it would change nothing.
            fresh = self.allocations.get(buffer) in variance.control
            if not fresh and buffer in buffers_read(*(s for s in users if s in variance.control)):
                found = footprints(phase.body, users, buffer, [], variance)
                if not _reads_own_writes([dataclasses.replace(f, exact=True) for f in found]):
                    self.clashes.append(_Clash(phase, buffer))
            return False
        for sure in (False, True):
            found = footprints(phase.body, users, buffer, phase.order, variance, sure)
            # If they are only `sure` to be apart, the simulator checks the run-time values.
            if not _meet([f for f in found if not (confined and f.writes and f.stmt in common)]):
                return True
            in_step = not any(variance.control[access.stmt] for access in found)
            if _agree(found, in_step):
                return not in_step  # what never changes needs no barrier
            if confined and _reads_own_writes(found):
                self.clashes.append(_Clash(phase, buffer, private=True))
                return False
        self.clashes.append(
            _Clash(phase, buffer, False, _reads_too_early(found) if confined else None)
        )
        return False


def _meet(found: list[Footprint]) -> bool:
    if not found:
        return False
    elements, units = (
        np.concatenate(x) for x in zip(*((f.element, f.unit) for f in found), strict=True)
    )
    return shared_elements(
        elements, units, np.concatenate([np.full(len(f.unit), f.writes) for f in found])
    )


def _agree(found: list[Footprint], in_step: bool) -> bool:
    """Whether waves that write an element all write the same value.

    Waves that are not in step cannot wait for each other, so then it may never change or be read.
    """
    writes = [access for access in found if access.writes]
    if len(writes if in_step else found) != 1 or not writes:
        return False
    keys, values = writes[0].moment if in_step else writes[0].element, writes[0].value
    return not shared_elements(keys, values, np.ones_like(values)) and _reads_own_writes(found)


def _reads_own_writes(found: list[Footprint]) -> bool:
    """Whether each wave has itself written all that it reads of what any wave writes."""
    own = np.empty(0, np.int64)
    changed = np.concatenate([own, *(access.element for access in found if access.writes)])
    for access in found:
        keys = sample.fingerprint([access.element, access.unit])
        if access.writes and not access.exact:
            break
        if access.writes:
            own = np.concatenate([own, keys])
        elif access.exact and not np.isin(keys[np.isin(access.element, changed)], own).all():
            return False
    return True


def _reads_too_early(found: list[Footprint]) -> Stmt | None:
    first_writer: dict[int, int] = {}
    for write in (access for access in found if access.writes):
        for element, unit in zip(write.element.tolist(), write.unit.tolist(), strict=True):
            first_writer[element] = min(unit, first_writer.get(element, unit))
    for read in (access for access in found if not access.writes):
        pairs = zip(read.element.tolist(), read.unit.tolist(), strict=True)
        if any(first_writer.get(element, unit) > unit for element, unit in pairs):
            return read.stmt
    return None


def _resolve(clashes: list[_Clash], kernel: Kernel) -> Kernel:
    """One clash's cure can change the others, so private copies, which don't, come first."""
    units = tuple(kernel.units.values())
    if private := [clash.buffer for clash in clashes if clash.private]:
        waves = tuple(const(unit.extent) for unit in units)
        copies = {tile: dataclasses.replace(tile, shape=(*waves, *tile.shape)) for tile in private}

        def separate(stmt: Stmt) -> Body:
            for tile in copies.keys() & {getattr(stmt, "buffer", None), *buffers_read(stmt)}:
                stmt = moved(stmt, tile, copies[tile], lambda indices: (*units, *indices))
            return (stmt,)

        return dataclasses.replace(kernel, body=rewrite(kernel.body, separate))
    phase, buffer, too_early = clashes[0].phase, clashes[0].buffer, clashes[0].too_early
    if split := _with_common_tail_outside(phase, buffer, kernel):
        return dataclasses.replace(kernel, body=_replaced(kernel.body, phase, split))
    who = "threads" if kernel.per_thread else "waves"
    if too_early:
        raise too_early.site.error(
            f"{who} read what later {who} of the same threadIdx loop have yet to write",
            "allocate the tile outside the loop, and read it in a second threadIdx loop",
            buffer,
        )
    note = f"block '{phase.site.block}': {who} meet in '{buffer.name}', so they run one at a time"
    body = _replaced(kernel.body, phase, _in_turns(phase))
    return dataclasses.replace(kernel, body=body, notes=(*kernel.notes, note))


def _in_turns(phase: Phase) -> Body:
    turns = {unit: var_like("turn", unit) for unit in phase.order}
    own_turn = If(ops.all_of(map(ops.eq, turns, turns.values())), body=phase.body, site=phase.site)
    body: Body = (dataclasses.replace(phase, body=(own_turn,), one_unit=True),)
    for turn in reversed(turns.values()):
        body = (For(turn, const(turn.extent), body=body, site=phase.site),)
    return body


def _replaced(body: Body, old: Stmt, new: Body) -> Body:
    def change(stmt: Stmt) -> Iterable[Stmt]:
        return new if stmt is old else [with_bodies(stmt, lambda inner: _replaced(inner, old, new))]

    return tuple(part for stmt in body for part in change(stmt))


def _with_common_tail_outside(phase: Phase, buffer: Buffer, kernel: Kernel) -> Body | None:
    """Waves fill a tile, then each copies it all out. In order, the last wave's copy is whole."""
    changing = buffers_written(*statements(phase.body))

    def is_common_copy(stmt: Stmt) -> bool:
        parts = list(statements([stmt]))
        others = list(statements(other for other in phase.body if other is not stmt))
        if not all(isinstance(part, Nest | If | For) for part in parts):
            return False
        varying = {s.var for s in others if isinstance(s, For | Let)} | set(kernel.units.values())
        targets = buffers_written(*parts)
        used = buffers_read(*parts, *others) | buffers_written(*others)
        steering = [
            expr
            for part in parts
            for expr in ((part.guard, *part.indices) if isinstance(part, Nest) else part.exprs())
        ]
        return (
            all(target.scope == "global" and target not in used for target in targets)
            and all(expr.buffers.isdisjoint(changing) for expr in steering)
            and all(expr.vars.isdisjoint(varying) for part in parts for expr in part.exprs())
        )

    head = list(phase.body)
    while head and is_common_copy(head[-1]):
        head.pop()
    tail = phase.body[len(head) :]
    sources = buffers_read(*statements(tail))
    if buffer not in sources or any(source.in_registers for source in sources):
        return None
    made = [stmt for stmt in head if isinstance(stmt, Alloc) and not stmt.buffer.in_registers]
    return (*made, dataclasses.replace(phase, body=tuple(s for s in head if s not in made)), *tail)
