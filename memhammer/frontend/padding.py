"""Let edge tiles work on zeros, so that only the copies to and from global memory keep guards.

A schedule guards every statement of an edge tile. Where all writers of a tile share a guard that
depends only on the element, the elements past that edge are never defined, so they may hold
anything. A copy from memory puts zeros there, and work on chip just computes them. A product may
then also run past an edge of its sum, if both its factors are zero there.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from memhammer.frontend.analysis import Region, fills, may_meet
from memhammer.frontend.kernel import Kernel, Nest, Phase
from memhammer.frontend.normalize import reaxed
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, from_terms, terms, var
from memhammer.ir.rewrite import is_inside, loads, walk
from memhammer.ir.stmt import Alloc, Body, For, Let, Stmt, rewrite, statements


@dataclass(frozen=True)
class _Edge:
    """A tile's elements with `index[dim] * sign + rest < 0`. `rest` is fixed in its life."""

    dim: int
    sign: int
    rest: Expr

    def at(self, element: Expr) -> Expr:
        return plainest(ops.cast(element.args[self.dim], "int64") * self.sign + self.rest)


@dataclass
class _Known:
    nonzero: set[Expr]  # the factors of the grid's extents
    # The tiles that are set throughout by now, each with the edges past which it holds zeros.
    filled: dict[Buffer, set[_Edge]] = dataclasses.field(default_factory=dict)

    def is_harmless(self, expr: Expr) -> bool:
        """Whether it can be evaluated whatever the guard says."""
        divisions = (e for e in walk(expr) if e.op in ("div", "mod", "floordiv", "floormod"))
        divisors = (e.args[1] for e in divisions if not dtypes.is_float(e.dtype))
        return all(_factors(divisor) <= self.nonzero for divisor in divisors) and all(
            _is_inside(e) and (e.value.in_registers or e.value in self.filled) for e in loads(expr)
        )

    def zero_past(self, value: Expr) -> set[Expr]:
        """The comparisons, in their plainest form, whose failure makes the value exactly zero."""
        if value.op == "cast":
            return self.zero_past(value.args[0])
        if value.op == "mul":  # one zero is not enough: the other factor could be infinite
            return set.intersection(*map(self.zero_past, value.args))
        if value.op == "load":
            return {edge.at(value) for edge in self.filled.get(value.value, ())}
        return set()


def pad_edges(body: Body, kernel: Kernel) -> Body:
    body = _with_whole_copies(body)
    edges = dict(_tile_edges(body, kernel))
    fillers = set(_fillers(body, _writers(body)))
    known = _Known({factor for _, extent in kernel.grid.values() for factor in _factors(extent)})
    changed: dict[Stmt, Nest] = {}
    for nest in statements(body):
        if isinstance(nest, Nest):
            own = edges.get(nest.buffer, set())
            padded, zeroed = _padded(nest, own, known)
            if padded.guard is not nest.guard and _repeats_elements(padded):
                continue
            changed[nest] = padded
            if nest in fillers and padded.guard is ops.TRUE and fills(padded):
                known.filled[nest.buffer] = own if zeroed else set()
    return rewrite(body, lambda stmt: [changed.get(stmt, stmt)])


def _repeats_elements(nest: Nest) -> bool:
    """The guard may have been what kept the nest's points apart."""
    spatial = [axis for axis in nest.axes if axis not in nest.reduced_axes]
    return may_meet(Region((nest,), [nest.buffer]), nest.buffer, spatial)


def _writers(body: Body) -> dict[Buffer, list[Nest]]:
    found: dict[Buffer, list[Nest]] = {}
    for stmt in statements(body):
        if isinstance(stmt, Nest):
            found.setdefault(stmt.buffer, []).append(stmt)
    return found


def _fillers(body: Body, writers: dict[Buffer, list[Nest]]) -> Iterator[Nest]:
    """The nests that alone write a tile, once in its life, and that are large enough to fill it."""
    tiles = {stmt.buffer for stmt in body if isinstance(stmt, Alloc)}
    for stmt in body:
        for nest in stmt.body if isinstance(stmt, Phase) else [stmt]:
            if isinstance(nest, Nest) and nest.buffer in tiles and len(writers[nest.buffer]) == 1:
                if nest.points == nest.buffer.count and not nest.reduced_axes:
                    yield nest
        for inner in stmt.bodies():
            yield from _fillers(inner, writers)


def _with_whole_copies(body: Body) -> Body:
    """Where a buffer is shorter than its tile, a copy's loop stops early. Make that a guard too."""
    writers = _writers(body)
    readers: dict[Buffer, list[tuple[Expr, Nest]]] = {}
    for nest in (nest for nests in writers.values() for nest in nests):
        for element in nest.sources if nest.guard is not ops.TRUE else ():
            readers.setdefault(element.value, []).append((element, nest))

    def widened(nest: Nest) -> Nest:
        for dim, size in enumerate(nest.buffer.extents):
            index = nest.indices[dim]
            edge = _Edge(dim, 1, const(-index.extent, "int64"))
            if (index in nest.axes or index is const(0)) and index.extent < size:
                if any(edge.at(e) in _comparisons(user) for e, user in readers[nest.buffer]):
                    nest = _along_whole_tile(nest, dim)
        return nest

    tiles = [tile for tile in readers if tile.scope != "global" and len(writers.get(tile, ())) == 1]
    changed: dict[Stmt, Nest] = {writers[tile][0]: widened(writers[tile][0]) for tile in tiles}
    return rewrite(body, lambda stmt: [changed.get(stmt, stmt)])


def _along_whole_tile(nest: Nest, dim: int) -> Nest:
    old, whole = nest.indices[dim], var(f"x{dim}", "int32", 0, nest.buffer.extents[dim] - 1)
    if old.is_const:
        indices = (*nest.indices[:dim], whole, *nest.indices[dim + 1 :])
        nest = dataclasses.replace(nest, indices=indices, axes=(*nest.axes, whole))
    else:
        nest = reaxed(nest, {old: whole}, [whole if axis is old else axis for axis in nest.axes])
    return dataclasses.replace(nest, guard=ops.all_of([ops.le(whole, old.hi), nest.guard]))


def _tile_edges(body: Body, kernel: Kernel) -> Iterator[tuple[Buffer, set[_Edge]]]:
    """For each tile, the edges that no writer goes past."""
    tiles = [stmt.buffer for stmt in body if isinstance(stmt, Alloc)]
    writers = _writers(body) if tiles else {}
    named = {s.var for s in statements(body) if isinstance(s, For | Let)} if tiles else set()
    for tile in tiles:
        nests = writers.get(tile, [])
        varying = named | {axis for nest in nests for axis in nest.axes}
        varying |= set() if tile.in_registers else set(kernel.units.values())
        candidates = {edge for nest in nests for edge in _edges_of(nest, varying)}
        kept = {e for e in candidates if all(e.at(n.target) in _comparisons(n) for n in nests)}
        if kept and not tile.in_registers:
            # With no reader that stops at an edge, zeros would only hide a read of unset memory.
            readers = [n for found in writers.values() for n in found]
            reads = [(x, _comparisons(n)) for n in readers for x in n.sources if x.value is tile]
            kept = {e for e in kept if any(e.at(x) in known for x, known in reads)}
        yield tile, kept
    for stmt in body:
        for inner in stmt.bodies():
            yield from _tile_edges(inner, kernel)


def excess(comparison: Expr) -> Expr | None:
    """The index that is negative where the comparison holds."""
    if comparison.op not in ("lt", "le") or comparison.args[0].dtype not in dtypes.INDEX_TYPES:
        return None
    left, right = (ops.cast(side, "int64") for side in comparison.args)
    return None if comparison.buffers else left - right - (comparison.op == "le")


def plainest(index: Expr) -> Expr:
    """One form for all the ways to write `index < 0`."""
    comparison = ops.lt(index, 0)
    parts, constant = terms(excess(comparison) or index)
    common = math.gcd(*parts.values()) or 1
    return from_terms({x: c // common for x, c in parts.items()}, constant // common, "int64")


def _comparisons(nest: Nest) -> dict[Expr, Expr]:
    """The guard's comparisons, by their plainest form."""
    return {plainest(e): part for part in ops.conjuncts(nest.guard) if (e := excess(part))}


def _edges_of(nest: Nest, varying: set[Expr]) -> Iterator[_Edge]:
    for form in _comparisons(nest):
        if form.vars.isdisjoint(varying) and nest.indices:
            yield _Edge(0, 0, form)
            continue
        for dim, index in enumerate(nest.indices):
            for sign in (1, -1):
                rest = form - ops.cast(index, "int64") * sign
                if rest.vars.isdisjoint(varying) and not rest.buffers:
                    yield _Edge(dim, sign, rest)


def _is_inside(element: Expr) -> bool:
    return element.value.scope != "global" and is_inside(element)


def _factors(index: Expr) -> set[Expr]:
    parts, constant = terms(index)
    if index.op == "sum" and len(parts) == 1 and not constant:
        return _factors(*parts)
    if index.op == "mul" or (index.op == "cast" and index.dtype == "int64"):
        return {factor for arg in index.args for factor in _factors(arg)}
    return {index} if index.lo <= 0 else set()


def _padded(nest: Nest, edges: set[_Edge], known: _Known) -> tuple[Nest, bool]:
    """The nest without needless guards, and whether it then writes zeros past the tile's edges."""
    if nest.guard is ops.TRUE or not _is_inside(nest.target):
        return nest, False
    if nest.guard.buffers or not known.is_harmless(nest.guard):
        return nest, False
    comparisons = _comparisons(nest)
    past = {edge.at(nest.target) for edge in edges}
    value, harmless = nest.value, known.is_harmless(nest.value)
    if nest.buffer in value.buffers:
        if value.op == "add" and value.args[0] is nest.target:
            past |= known.zero_past(value.args[1])
        return _without(
            nest, [p for form, p in comparisons.items() if form in past and harmless]
        ), False
    bare = _without(nest, [part for form, part in comparisons.items() if form in past])
    if value.is_const:
        return bare, value.value == 0
    masked = past - known.zero_past(value) if harmless else past
    masks = [part for form, part in comparisons.items() if form in masked]
    nothing = const(0, value.dtype)
    if value.op == "select" and value.args[2] is nothing:
        masks, value = [*masks, value.args[0]], value.args[1]
    return dataclasses.replace(bare, value=ops.select(ops.all_of(masks), value, nothing)), True


def _without(nest: Nest, dropped: Sequence[Expr]) -> Nest:
    kept = (part for part in ops.conjuncts(nest.guard) if part not in dropped)
    return dataclasses.replace(nest, guard=ops.all_of(kept))
