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

from memhammer.frontend.kernel import Kernel, Nest, Phase
from memhammer.frontend.normalize import reaxed
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, from_terms, terms, var
from memhammer.ir.rewrite import loads, walk
from memhammer.ir.stmt import Alloc, Body, For, Let, Stmt, rewrite, statements


@dataclass(frozen=True)
class _Edge:
    """A tile's elements with `index[dim] * sign + rest < 0`. `rest` is fixed in its life."""

    dim: int
    sign: int
    rest: Expr

    def at(self, element: Expr) -> Expr:
        return plainest(ops.cast(element.args[self.dim], "int64") * self.sign + self.rest)


def pad_edges(body: Body, kernel: Kernel) -> Body:
    body = _with_whole_copies(body)
    edges = dict(_tile_edges(body, kernel))
    zero_past: dict[Buffer, set[_Edge]] = {}
    changed: dict[Stmt, Nest] = {}
    nonzero = {factor for _, extent in kernel.grid.values() for factor in _factors(extent)}
    filling = set(_fillers(body, _writers(body)))
    for nest in statements(body):
        if isinstance(nest, Nest) and nest.guard is not ops.TRUE:
            own = edges.get(nest.buffer, set())
            changed[nest], zeroed = _padded(nest, own, zero_past, nonzero)
            if nest in filling:
                zero_past[nest.buffer] = zeroed
    return rewrite(body, lambda stmt: [changed.get(stmt, stmt)])


def _writers(body: Body) -> dict[Buffer, list[Nest]]:
    found: dict[Buffer, list[Nest]] = {}
    for stmt in statements(body):
        if isinstance(stmt, Nest):
            found.setdefault(stmt.buffer, []).append(stmt)
    return found


def _fillers(body: Body, writers: dict[Buffer, list[Nest]]) -> Iterator[Nest]:
    """The nests that alone write a tile, once in its life, and whose axes cover it."""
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
        for dim, (axis, size) in enumerate(zip(nest.indices, nest.buffer.extents, strict=True)):
            edge = _Edge(dim, 1, const(-axis.extent, "int64"))
            if axis in nest.axes and axis.extent < size:
                if any(edge.at(e) in _comparisons(user) for e, user in readers[nest.buffer]):
                    whole = var(axis.value, "int32", 0, size - 1)
                    nest = reaxed(
                        nest, {axis: whole}, [whole if a is axis else a for a in nest.axes]
                    )
                    guard = ops.all_of([ops.le(whole, axis.hi), nest.guard])
                    nest = dataclasses.replace(nest, guard=guard)
        return nest

    tiles = [tile for tile in readers if tile.scope != "global" and len(writers.get(tile, ())) == 1]
    changed: dict[Stmt, Nest] = {writers[tile][0]: widened(writers[tile][0]) for tile in tiles}
    return rewrite(body, lambda stmt: [changed.get(stmt, stmt)])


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
    pairs = zip(element.args, element.value.shape, strict=True)
    on_chip = element.value.scope != "global"
    return on_chip and all(index.lo >= 0 and index.hi < size.lo for index, size in pairs)


def _factors(index: Expr) -> set[Expr]:
    parts, constant = terms(index)
    if index.op == "sum" and len(parts) == 1 and not constant:
        return _factors(*parts)
    if index.op == "mul" or (index.op == "cast" and index.dtype == "int64"):
        return {factor for arg in index.args for factor in _factors(arg)}
    return {index} if index.lo <= 0 else set()


def _is_harmless(expr: Expr, nonzero: set[Expr]) -> bool:
    """Whether it can be evaluated whatever the guard says."""
    divisions = (e for e in walk(expr) if e.op in ("div", "mod", "floordiv", "floormod"))
    divisors = (e.args[1] for e in divisions if not dtypes.is_float(e.dtype))
    return all(_factors(x) <= nonzero for x in divisors) and all(map(_is_inside, loads(expr)))


def _zero_where_false(value: Expr, zero_past: dict[Buffer, set[_Edge]]) -> set[Expr]:
    """The comparisons, in their plainest form, whose failure makes the value exactly zero."""
    if value.op == "cast":
        return _zero_where_false(value.args[0], zero_past)
    if value.op == "mul":  # one zero is not enough: the other factor could be infinite
        return set.intersection(*(_zero_where_false(arg, zero_past) for arg in value.args))
    if value.op == "load":
        return {edge.at(value) for edge in zero_past.get(value.value, ())}
    return set()


def _padded(
    nest: Nest, edges: set[_Edge], zero_past: dict[Buffer, set[_Edge]], nonzero: set[Expr]
) -> tuple[Nest, set[_Edge]]:
    """The nest without needless guards, and the edges past which it writes zeros."""
    if nest.guard.buffers or not _is_inside(nest.target) or not _is_harmless(nest.guard, nonzero):
        return nest, set()
    comparisons = _comparisons(nest)
    past = {edge.at(nest.target) for edge in edges}
    harmless = _is_harmless(nest.value, nonzero)
    if nest.buffer in nest.value.buffers:
        if harmless and nest.value.op == "add" and nest.value.args[0] is nest.target:
            past |= _zero_where_false(nest.value.args[1], zero_past)
        dropped = [part for form, part in comparisons.items() if form in past and harmless]
        return _without(nest, dropped), set()
    zero = _zero_where_false(nest.value, zero_past) if harmless else set()
    dropped = [part for form, part in comparisons.items() if form in past]
    masks = [part for form, part in comparisons.items() if form in past - zero]
    bare = _without(nest, dropped)
    if nest.value.is_const and nest.value.value != 0:
        return bare, set()
    value, nothing = nest.value, const(0, nest.value.dtype)
    if value.op == "select" and value.args[2] is nothing:
        masks, value = [*masks, value.args[0]], value.args[1]
    value = ops.select(ops.all_of(masks), value, nothing)
    return dataclasses.replace(bare, value=value), edges if bare.guard is ops.TRUE else set()


def _without(nest: Nest, dropped: Sequence[Expr]) -> Nest:
    kept = (part for part in ops.conjuncts(nest.guard) if part not in dropped)
    return dataclasses.replace(nest, guard=ops.all_of(kept))
