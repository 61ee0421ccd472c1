"""Decide who runs each statement, so that waves side by side do what waves in order would."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from memhammer.errors import CompileError
from memhammer.frontend.dependence import shared_elements
from memhammer.frontend.footprints import Footprint, footprints
from memhammer.frontend.kernel import Kernel, Nest, Phase, Team
from memhammer.frontend.variance import Causes, Variance
from memhammer.ir import sample
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Stmt,
    buffers_read,
    buffers_written,
    reindexed,
    rewrite,
    statements,
    touches,
    with_bodies,
)


class _Clash(Exception):
    """Waves of one phase meet in a buffer."""

    def __init__(
        self, phase: Phase, buffer: Buffer, found: list[Footprint], private: bool = False
    ) -> None:
        """`private` says that a copy of the buffer for each wave would keep them apart."""
        self.phase, self.buffer, self.found, self.private = phase, buffer, found, private


def assign_teams(kernel: Kernel) -> Kernel:
    _check_workgroups(kernel)
    while True:
        try:
            return dataclasses.replace(kernel, body=_Teams(kernel).visit(kernel.body))
        except _Clash as clash:
            kernel = dataclasses.replace(kernel, body=_resolve(clash, kernel))


def _together(nest: Nest) -> Nest:
    if nest.buffer.in_registers:
        return nest
    return dataclasses.replace(nest, team=Team.FIRST if nest.tiles() else Team.WORKGROUP)


class _Teams:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.units = kernel, list(kernel.units.values())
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
        self.carried.update(tiles)
        nests = [stmt for stmt in statements(phase.body) if isinstance(stmt, Nest)]
        common = {nest for nest in nests if not variance.of_statement(nest)}
        written = dict.fromkeys(nest.buffer for nest in nests if not nest.buffer.in_registers)
        owned = [b for b in written if not varying or self._is_owned(phase, b, variance, common)]
        body = rewrite(
            map(variance.marked, phase.body),
            lambda s: [_together(s) if isinstance(s, Nest) and s in common else s],
        )
        return dataclasses.replace(phase, body=body, owned=frozenset(owned))

    def _is_owned(
        self, phase: Phase, buffer: Buffer, variance: Variance, common: set[Nest]
    ) -> bool:
        inner = list(statements(phase.body))
        fresh = any(isinstance(stmt, Alloc) and stmt.buffer is buffer for stmt in inner)
        if not variance.names.get(buffer):
            if not fresh and buffer in buffers_read(*inner):
                _check_repeatable(footprints(phase.body, buffer, [], variance), buffer)
            return False
        confined = _only_in(phase, buffer, self.kernel)

        def apart(found: list[Footprint]) -> bool:
            return not _meet([f for f in found if not (confined and f.writes and f.stmt in common)])

        if apart(found := footprints(phase.body, buffer, self.units, variance)):
            return True
        sure = footprints(phase.body, buffer, self.units, variance, sure=True)
        in_step = not any(variance.control[access.stmt] for access in found)
        if _agree(found, in_step):
            return False
        if confined and (_reads_own_writes(found) or _reads_own_writes(sure)):
            raise _Clash(phase, buffer, sure, private=True)
        if apart(sure):
            return True  # only run-time values could bring them together; the simulator checks that
        if _agree(sure, in_step):
            return False
        raise _Clash(phase, buffer, sure)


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


def _check_repeatable(found: list[Footprint], buffer: Buffer) -> None:
    """Work that no wave index touches is done once, which is right only if repeats change nothing."""
    found = [dataclasses.replace(access, exact=True) for access in found]
    if any(access.writes for access in found) and not _reads_own_writes(found):
        raise next(access for access in found if access.writes).stmt.site.error(
            "every wave would update the same elements, each on top of the last",
            "move the update out of the threadIdx loop, or give each wave its own elements",
            buffer,
        )


def _only_in(phase: Phase, buffer: Buffer, kernel: Kernel) -> bool:
    inside = set(statements(phase.body))
    users = (s for s in statements(kernel.body) if buffer in buffers_read(s) | buffers_written(s))
    return buffer.scope == "shared" and all(stmt in inside for stmt in users)


def _resolve(clash: _Clash, kernel: Kernel) -> Body:
    phase, buffer = clash.phase, clash.buffer
    if clash.private:
        units = tuple(kernel.units.values())
        shape = (*(const(unit.extent) for unit in units), *buffer.shape)
        tiles = dataclasses.replace(buffer, shape=shape)
        return reindexed(kernel.body, buffer, tiles, lambda indices: (*units, *indices))
    if split := _with_common_tail_outside(phase, buffer, kernel):
        return _replaced(kernel.body, phase, split)
    raise _clash_error(clash, "threads" if kernel.per_thread else "waves")


def _replaced(body: Body, old: Stmt, new: Body) -> Body:
    def change(stmt: Stmt) -> Iterable[Stmt]:
        return new if stmt is old else [with_bodies(stmt, lambda inner: _replaced(inner, old, new))]

    return tuple(part for stmt in body for part in change(stmt))


def _with_common_tail_outside(phase: Phase, buffer: Buffer, kernel: Kernel) -> Body | None:
    """Waves fill a tile, then each copies all of it out. In order, the last wave's copy is whole."""
    inner = {getattr(s, "var", None) for s in statements(phase.body)} | set(kernel.units.values())

    def is_common_copy(stmt: Stmt) -> bool:
        if not isinstance(stmt, Nest) or stmt.buffer.scope != "global":
            return False
        plain = not (stmt.tiles() or stmt.guard.buffers or stmt.target.buffers - {stmt.buffer})
        others = [other for other in phase.body if other is not stmt]
        alone = stmt.buffer not in buffers_read(stmt) and not any(
            touches(s, stmt.buffer) for s in others
        )
        return plain and alone and all(expr.vars.isdisjoint(inner) for expr in stmt.exprs())

    head = list(phase.body)
    while head and is_common_copy(head[-1]):
        head.pop()
    tail = phase.body[len(head) :]
    if buffer not in buffers_read(*tail) or any(b.in_registers for b in buffers_read(*tail)):
        return None
    made = [stmt for stmt in head if isinstance(stmt, Alloc) and not stmt.buffer.in_registers]
    return (*made, dataclasses.replace(phase, body=tuple(s for s in head if s not in made)), *tail)


def _clash_error(clash: _Clash, units: str) -> CompileError:
    writes = [access for access in clash.found if access.writes]
    verb = (
        "write different values to" if _meet(writes) else "read what other " + units + " write to"
    )
    return writes[-1].stmt.site.error(
        f"{units} of one threadIdx loop {verb} the same elements, but they run side by side",
        "give each its own elements, and combine or exchange them in a second threadIdx loop",
        clash.buffer,
    )


def _check_workgroups(kernel: Kernel) -> None:
    """Workgroups run in no order, so they may only share an element if they agree on its value."""
    for axis, (index, extent) in kernel.grid.items():
        if extent.lo < 2:
            continue
        variance = Variance(kernel.body, [index], {})
        for nest in statements(kernel.body):
            if isinstance(nest, Nest) and nest.buffer.scope == "global":
                apart = variance.control[nest] or variance.of(nest.guard, *nest.indices)
                if not apart and (variance.of(nest.value) or nest.target in nest.sources):
                    raise nest.site.error(
                        f"all workgroups along {axis} write the same elements, in no order",
                        "give each its own elements, and combine them in a second kernel",
                        nest.buffer,
                    )
