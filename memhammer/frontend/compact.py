"""Shrink on-chip buffers to the tile that one workgroup, wave or iteration uses.

A schedule leaves `A_shared` as large as `A`, indexed by `bx * 128 + i`. Terms that all accesses
share, and that stay fixed while the tile lives, only say where the tile is: they are dropped.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from memhammer.frontend.analysis import Region, flows
from memhammer.frontend.kernel import Kernel, Phase
from memhammer.frontend.padding import excess, plainest
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, from_terms, terms
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Control,
    For,
    If,
    Let,
    Stmt,
    While,
    buffers_read,
    buffers_written,
    indices_used,
    reindexed,
    rewrite,
    statements,
    with_bodies,
)

_LARGE = 1 << 14  # elements past which a buffer is surely no single tile
_LONGEST_SIDE = 512  # that a tile may grow to
Path = tuple[Control, ...]


@dataclass(frozen=True)
class _Use:
    stmt: Stmt
    path: Path  # the statements round it, below the allocation
    indices: tuple[Expr, ...]
    overwrites: bool


def compact_tiles(kernel: Kernel) -> Body:
    phases = [stmt for stmt in statements(kernel.body) if isinstance(stmt, Phase)]
    per_unit = buffers_written(*statements(phases))

    def visit(body: Body) -> Body:
        body = tuple(with_bodies(stmt, visit) for stmt in body)
        users = _users(body)
        for alloc in [stmt for stmt in body if isinstance(stmt, Alloc)]:
            changed = _compact(body, alloc, users.get(alloc.buffer, []), kernel, per_unit)
            if changed is not body:
                body, users = changed, _users(changed)
                per_unit.update(buffers_written(*statements(body)) - known)
        return body

    known = buffers_written(*statements(kernel.body)) - per_unit
    return visit(kernel.body)


def _users(body: Body) -> dict[Buffer, list[_Use]]:
    own = {stmt.buffer for stmt in body if isinstance(stmt, Alloc)}
    found: dict[Buffer, list[_Use]] = {}
    for stmt, path in _with_paths(body, ()) if own else ():
        for buffer in own & (buffers_read(stmt) | buffers_written(stmt)):
            found.setdefault(buffer, []).extend(
                _Use(stmt, path, *i) for i in indices_used(stmt, buffer)
            )
    return found


def _with_paths(body: Body, path: Path) -> Iterator[tuple[Stmt, Path]]:
    for stmt in body:
        yield stmt, path
        if isinstance(stmt, Control):
            for inner in stmt.bodies():
                yield from _with_paths(inner, (*path, stmt))


def _compact(
    body: Body, alloc: Alloc, uses: list[_Use], kernel: Kernel, per_unit: Set[Buffer]
) -> Body:
    buffer, units = alloc.buffer, tuple(kernel.units.values())
    if not uses:
        return tuple(stmt for stmt in body if stmt is not alloc)
    if buffer.scope == "global":
        fix = 'give it scope="shared" or "local", or pass it in as an argument'
        raise alloc.site.error("a kernel cannot allocate global memory", fix, buffer)

    @functools.cache
    def region() -> Region:
        return Region(body, [buffer], units, per_unit)

    in_phases = any(isinstance(scope, Phase) for use in uses for scope in use.path)
    if buffer.in_registers and in_phases and flows(region(), buffer, units):
        shared = _in_shared_memory(alloc)
        body = reindexed(body, buffer, shared, lambda indices: indices)
        alloc = next(s for s in body if isinstance(s, Alloc) and s.buffer is shared)
        return _compact(body, alloc, _users(body)[shared], kernel, {*per_unit, shared})

    def origin_in(inner: Body) -> list[Expr]:
        varying = {s.var for s in statements(inner) if isinstance(s, For | Let)}
        varying |= set() if buffer.in_registers else set(units)
        return [
            _origin([use.indices[d] for use in uses], varying) for d in range(len(buffer.shape))
        ]

    home, origin = None, origin_in(body)
    wanted = _size(buffer, uses, origin) > _LARGE or any(use.stmt.site.auto_copy for use in uses)
    is_read = not all(use.overwrites for use in uses)
    counters: list[Expr] = []
    for scope in _common_path(uses) if wanted else ():
        inner = origin_in(scope.body)
        counters += (scope.var,) if isinstance(scope, For) else getattr(scope, "order", ())
        if (scope.site.auto_copy or not is_read) and _size(buffer, uses, origin) <= _LARGE:
            break  # the loops of a copy walk through its tile, not from tile to tile
        if isinstance(scope, For) and inner != origin:
            if flows(region(), buffer, counters):
                break
            home, origin = scope, inner
    shape, corner = _box(alloc, uses, origin)
    if shape == buffer.shape and all(start.value == 0 for start in corner):
        if all(index.dtype == "int32" for use in uses for index in use.indices):
            return body
    # A dimension that a schedule has cut down to one index, such as the batch, disappears.
    kept = [d for d, size in enumerate(shape) if size.value > 1] or [0]
    kept = kept if shape else []
    tile = dataclasses.replace(buffer, shape=tuple(shape[d] for d in kept), strides=())
    if home:
        marker = home.var

        def sink(stmt: Stmt) -> list[Stmt]:
            if isinstance(stmt, For) and stmt.var is marker:
                return [dataclasses.replace(stmt, body=(alloc, *stmt.body))]
            return [] if stmt is alloc else [stmt]

        body = rewrite(body, sink)
    return reindexed(
        body,
        buffer,
        tile,
        lambda old: tuple(
            ops.as_index(old[d] - ops.as_index(corner[d], old[d].dtype)) for d in kept
        ),
    )


def _common_path(uses: list[_Use]) -> Iterator[Control]:
    """The statements round every use."""
    for scopes in zip(*(use.path for use in uses), strict=False):
        if any(scope is not scopes[0] for scope in scopes) or isinstance(scopes[0], While):
            return
        yield scopes[0]


def _origin(indices: list[Expr], varying: set[Expr]) -> Expr:
    """The terms that all indices share and that hold still."""
    first, *others = (terms(ops.cast(index, "int64"))[0] for index in indices)
    still = {a: c for a, c in first.items() if a.vars.isdisjoint(varying) and not a.buffers}
    shared = {atom: c for atom, c in still.items() if all(other.get(atom) == c for other in others)}
    return from_terms(shared, 0, "int64")


def _ranges(uses: list[_Use], origin: list[Expr]) -> list[tuple[int, int]]:
    rests = [
        [ops.cast(use.indices[d], "int64") - start for use in uses]
        for d, start in enumerate(origin)
    ]
    return [(min(e.lo for e in rest), max(e.hi for e in rest)) for rest in rests]


def _size(buffer: Buffer, uses: list[_Use], origin: list[Expr]) -> int:
    pairs = zip(_ranges(uses, origin), buffer.shape, strict=True)
    return math.prod(min(hi - lo + 1, size.hi) for (lo, hi), size in pairs)


def _box(alloc: Alloc, uses: list[_Use], origin: list[Expr]) -> tuple[tuple[Expr, ...], list[Expr]]:
    """The tile's shape, and what to subtract from each index."""
    shape, corner = [], []
    ranges = _ranges(uses, origin)
    for dim, (size, start, (lo, hi)) in enumerate(
        zip(alloc.buffer.shape, origin, ranges, strict=True)
    ):
        if (
            size.is_const
            and hi - lo >= size.value
            and _is_split_past_its_end(uses, dim, start, size)
        ):
            shape.append(const(hi - lo + 1))
            corner.append(start + lo)
        elif size.is_const and (start.is_const or hi - lo + 1 > size.value):
            shape.append(const(size.value))
            corner.append(const(0, "int64"))
        elif hi - lo < 1 << 24:
            shape.append(const(hi - lo + 1))
            corner.append(start + lo)
        else:
            fix = "split the loops that index it, so that each step needs a tile of constant size"
            raise alloc.site.error(f"its size {size} is not constant", fix, alloc.buffer)
    return tuple(shape), corner


def _is_split_past_its_end(uses: list[_Use], dim: int, start: Expr, size: Expr) -> bool:
    """Whether a schedule's tile is longer than the buffer. Matrix instructions need all of it."""

    def is_guarded(use: _Use) -> bool:
        index = ops.cast(use.indices[dim], "int64")
        guards = [ops.conjuncts(s.condition) for s in use.path if isinstance(s, If)]
        inside = plainest(index - size.value)
        known = (excess(part) for parts in guards for part in parts)
        return index.hi < size.value or inside in (plainest(e) for e in known if e)

    rests = [ops.cast(use.indices[dim], "int64") - start for use in uses]
    bounded = all(rest.lo >= 0 and rest.hi < _LONGEST_SIDE and not rest.buffers for rest in rests)
    staged = any(use.stmt.site.auto_copy for use in uses)
    return bounded and staged and all(map(is_guarded, uses))


def _in_shared_memory(alloc: Alloc) -> Buffer:
    """In order, a tile allocated outside a wave loop can carry one wave's values to another."""
    if alloc.buffer.scope != "local":
        raise alloc.site.error(
            "it is allocated outside a threadIdx loop that writes it, and read before it's set",
            "allocate it inside the loop, index it by the loop's variable, or make it shared",
            alloc.buffer,
        )
    return dataclasses.replace(alloc.buffer, scope="shared")
