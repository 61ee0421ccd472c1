"""Gather loops into nests, from the inside out. A loop whose order matters stays a loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Set

from memhammer.frontend.analysis import Region, may_meet
from memhammer.frontend.kernel import Kernel, Nest
from memhammer.frontend.reductions import as_reduction
from memhammer.frontend.scalars import is_scalar
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.rewrite import loads, walk
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Jump,
    Let,
    Stmt,
    Store,
    buffers_read,
    buffers_written,
    reindexed,
    statements,
    substituted,
    touches,
    with_bodies,
)

_LONGEST_BOUND = 1 << 12  # of a run-time extent that is taken whole, under a guard
_LONGEST_AXIS = 1 << 30
_MOST_TEMPORARIES = 1 << 14  # elements that a scalar may grow to


class Collector:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._grown: set[Buffer] = set()  # scalars that became tiles
        self._done: dict[Stmt, Body] = {}

    def statement(self, stmt: Stmt) -> Body:
        """With each loop in it taken whole into the nests of its body, where that is possible."""
        if stmt not in self._done:
            self._done[stmt] = self._collect(stmt)
        return self._done[stmt]

    def _collect(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Store):
            return (Nest(stmt.buffer, stmt.indices, stmt.value, site=stmt.site),)
        stmt = with_bodies(stmt, lambda body: (x for s in body for x in self.statement(s)))
        if not isinstance(stmt, For) or _runs_once(stmt):
            return left_in_order(stmt) if isinstance(stmt, For) else (stmt,)
        first, loop = hoist_first_iteration(stmt)
        return (*first, *(_absorb(loop, self._grown, self.kernel) or [loop]))


def left_in_order(loop: For) -> Body:
    if _runs_once(loop):
        return substituted(loop.body, {loop.var: const(0, loop.var.dtype)})
    first, rest = hoist_first_iteration(loop)
    return (*first, rest)


def _runs_once(loop: For) -> bool:
    once = loop.extent.is_const and loop.extent.value == 1
    return once and not any(isinstance(stmt, Jump) for stmt in statements(loop.body))


def _guarded(nest: Nest, condition: Expr) -> Nest:
    return dataclasses.replace(nest, guard=ops.all_of([condition, nest.guard]))


def hoist_first_iteration(loop: For) -> tuple[list[Stmt], For]:
    """Move `if k == 0: x = 0`, which is what `T.init` means, in front of the loop over k."""
    first = ops.eq(loop.var, 0)
    runs = ops.lt(const(0, loop.extent.dtype), loop.extent)
    hoisted: list[Stmt] = []
    kept: list[Stmt] = []
    for stmt in loop.body:
        early, rest = _first_iteration_part(stmt, first)
        movable = early and early.buffer not in loop.extent.buffers
        if early and movable and all(_commute(early, earlier) for earlier in kept):
            hoisted += substituted([_guarded(early, runs)], {loop.var: const(0, loop.var.dtype)})
            kept += rest
        else:
            kept.append(stmt)
    return hoisted, dataclasses.replace(loop, body=tuple(kept))


def _first_iteration_part(stmt: Stmt, first: Expr) -> tuple[Nest | None, Body]:
    """A nest that opens the statement and does nothing unless `first` holds, and what is left."""
    if isinstance(stmt, Nest):
        return (stmt if first in ops.conjuncts(stmt.guard) else None), ()
    if not isinstance(stmt, If) or stmt.otherwise or not stmt.body:
        return None, ()
    head, *tail = stmt.body
    if isinstance(head, Nest):
        head = _guarded(head, stmt.condition)
    early, rest = _first_iteration_part(head, first)
    if early is None or early.buffer in stmt.condition.buffers:
        return None, ()
    left = (*rest, *tail)
    return _guarded(early, stmt.condition), (dataclasses.replace(stmt, body=left),) if left else ()


def _commute(nest: Stmt, earlier: Stmt) -> bool:
    inner = list(statements([earlier]))
    used = buffers_read(nest) | buffers_written(nest)
    if isinstance(earlier, Alloc):
        return earlier.buffer not in used
    if isinstance(earlier, Let) and any(earlier.var in expr.vars for expr in nest.exprs()):
        return False
    plain = all(isinstance(stmt, Nest | For | If | Let | Alloc) for stmt in inner)
    clash = used & buffers_written(*inner) or buffers_written(nest) & buffers_read(*inner)
    return plain and not clash


def _as_nests(body: Iterable[Stmt]) -> list[Stmt] | None:
    """The body as nests and allocations only, with branches as guards."""
    pending, done = list(body), []
    while pending:
        stmt = pending.pop(0)
        if isinstance(stmt, Let):
            pending = _without_let(stmt, pending)
        elif isinstance(stmt, If) and (branches := _branches(stmt)) is not None:
            done += branches
        elif isinstance(stmt, Nest | Alloc):
            done.append(stmt)
        else:
            return None
    return done


def _without_let(let: Let, rest: list[Stmt]) -> list[Stmt]:
    later = [stmt for stmt in statements(rest) if isinstance(stmt, Nest)]
    if later and not later[-1].axes:  # a last single store comes after every use
        later.pop()
    if let.value.buffers.isdisjoint(buffers_written(*later)):
        return list(substituted(rest, {let.var: let.value}))
    holder = Buffer(let.var.value, let.var.dtype, (const(1),), "local")
    keep = Nest(holder, (const(0),), let.value, site=let.site)
    return [Alloc(holder, site=let.site), keep, *substituted(rest, {let.var: keep.target})]


def merged_branches(branch: If) -> Stmt:
    """One store of a select, if both sides only store to the same element."""
    sides = [merged_branches(s) if isinstance(s, If) else s for s in branch.body + branch.otherwise]
    nests = [s for s in sides if isinstance(s, Nest) and not s.axes and s.guard is ops.TRUE]
    if len(branch.body) == len(branch.otherwise) == 1 and len(nests) == 2:
        if nests[0].target is nests[1].target:
            value = ops.select(branch.condition, nests[0].value, nests[1].value)
            return dataclasses.replace(nests[0], value=value)
    return branch


def _branches(branch: If) -> list[Stmt] | None:
    then, otherwise = _as_nests(branch.body), _as_nests(branch.otherwise)
    if then is None or otherwise is None:
        return None
    merged = merged_branches(If(branch.condition, tuple(otherwise), body=tuple(then)))
    if isinstance(merged, Nest):
        return [merged]
    nests = [stmt for stmt in then + otherwise if isinstance(stmt, Nest)]
    settled = nests[:-1] if nests and not nests[-1].axes else nests
    if not branch.condition.buffers.isdisjoint(buffers_written(*settled)):
        return None
    sides = ((then, branch.condition), (otherwise, ops.negate(branch.condition)))
    return [_guarded(s, when) if isinstance(s, Nest) else s for side, when in sides for s in side]


def _absorb(loop: For, grown: set[Buffer], kernel: Kernel) -> Body | None:
    parts = _as_nests(loop.body) if loop.stages == 1 else None
    if not parts:
        return None
    nests = [stmt for stmt in parts if isinstance(stmt, Nest)]
    if not loop.extent.buffers.isdisjoint(buffers_written(*nests)):
        return None
    if (length := static_length(loop, nests)) is None:
        return None
    axis = var(loop.var.value, "int32", 0, length - 1)
    position = ops.cast(axis, loop.var.dtype)
    inside = ops.lt(position, loop.extent)
    body = substituted(parts, {loop.var: position})
    tiles = []
    for scalar in [stmt.buffer for stmt in parts if isinstance(stmt, Alloc)]:
        if not (is_scalar(scalar) or scalar in grown) or scalar.count * length > _MOST_TEMPORARIES:
            return None
        tiles.append(dataclasses.replace(scalar, shape=(const(length), *scalar.shape)))
        body = reindexed(body, scalar, tiles[-1], lambda indices: (axis, *indices))
    nests = [stmt for stmt in body if isinstance(stmt, Nest)]
    if not _any_order(axis, [_guarded(nest, inside) for nest in nests], kernel):
        return None
    grown.update(tiles)
    return tuple(
        dataclasses.replace(_guarded(s, inside), axes=(axis, *s.axes)) if isinstance(s, Nest) else s
        for s in body
    )


def static_length(loop: For, nests: list[Nest]) -> int | None:
    """The most iterations that the loop can run: its own bound, or a tile's that it indexes."""
    if loop.extent.hi <= (_LONGEST_AXIS if loop.extent.is_const else _LONGEST_BOUND):
        return loop.extent.hi
    accesses = [a for n in nests if n.guard is ops.TRUE for a in (n.target, *_always_read(n))]
    tiles = [access for access in accesses if access.value.scope != "global"]
    index = ops.as_index(loop.var)
    sizes = [n for a in tiles for i, n in zip(a.args, a.value.extents, strict=True) if i is index]
    return min(sizes, default=None)


def _always_read(nest: Nest) -> list[Expr]:
    lazy = any(e.op in ("select", "and", "or") for e in walk(nest.value))
    return [] if lazy else loads(nest.value)


def _any_order(axis: Expr, nests: list[Nest], kernel: Kernel) -> bool:
    """Whether the iterations of a loop round these nests are independent, or only reduce."""
    spatial, written = [], dict.fromkeys(nest.buffer for nest in nests)

    def only_reduces(nest: Nest) -> bool:
        return bool(as_reduction(nest)) and keeps_points_apart(nest, axis, written.keys(), kernel)

    for buffer in written:
        users = [nest for nest in nests if touches(nest, buffer)]
        if all(axis in nest.target.vars for nest in users if nest.buffer is buffer):
            spatial.append(buffer)
        elif len(users) > 1 or not only_reduces(users[0]):
            return False
    return not meeting_buffers(For(axis, const(axis.extent), body=tuple(nests)), spatial, kernel)


def keeps_points_apart(nest: Nest, counter: Expr, changing: Set[Buffer], kernel: Kernel) -> bool:
    """Whether a reducing nest's points have their own elements throughout a loop round it.
    Within one iteration, that may be the doing of a guard that changes."""
    axes = [axis for axis in nest.axes if axis in nest.target.vars]
    guards = ops.conjuncts(nest.guard)
    lasting = [g for g in guards if counter not in g.vars and changing.isdisjoint(g.buffers)]
    if all(guard in lasting or guard.vars.isdisjoint(axes) for guard in guards):
        return True
    alone = dataclasses.replace(nest, guard=ops.all_of(lasting))
    region = Region((alone,), [nest.buffer], scalars=kernel.scalars)
    return not may_meet(region, nest.buffer, axes, trust_scatters=True)


def meeting_buffers(loop: For, buffers: list[Buffer], kernel: Kernel) -> list[Buffer]:
    """Those in which one iteration may touch an element that another writes."""
    region = Region((loop,), buffers, scalars=kernel.scalars)
    return [b for b in buffers if may_meet(region, b, [loop.var], trust_scatters=True)]
