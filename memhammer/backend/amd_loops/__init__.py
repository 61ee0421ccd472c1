"""Schedule the innermost loops of a kernel for AMD chips, instruction by instruction.

    for n in range(steps):        for n in range(first):        as it was
        body                      for n in range(first, end):   without branches, and scheduled
                                  for n in range(end, steps):   as it was

| File | Its job |
|---|---|
| `rotation` | Move a loop's leading barriers to its end |
| `steady` | Find the iterations that need no branch |
| `graph` | Take their code apart into instructions and dependences |
| `addresses` | Split global addresses into a scalar base and 32-bit offsets |
| `order` | Interleave the other instructions with the products |
| `uniformity` | Find the values that a wave's lanes share |
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from memhammer.arch import Arch
from memhammer.arch.timing import Timing, timing
from memhammer.backend.amd_loops.calls import KEEP_ORDER, OPAQUE, OPAQUE_SCALAR
from memhammer.backend.amd_loops.graph import Graph, Kind, Surroundings, period, prefetched_tiles
from memhammer.backend.amd_loops.order import Order, runs_ahead
from memhammer.backend.amd_loops.rotation import rotated
from memhammer.backend.amd_loops.steady import find_steady, formulas_of, written_by
from memhammer.backend.amd_loops.uniformity import Uniformity
from memhammer.ir import ops
from memhammer.ir.expr import Expr, const, var, var_like
from memhammer.ir.lowered import Frame
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import (
    Body,
    Effect,
    For,
    Function,
    If,
    Jump,
    Let,
    Stmt,
    While,
    copied,
    rewrite,
    statements,
    substituted,
    with_bodies,
)

_FEWEST_ITERATIONS = 4  # of a loop that is worth a second copy


class Style(NamedTuple):
    lead: int  # cycles from an LDS read to its product; 0 leaves the order to LLVM
    rotates: bool = False


def styles(times: Timing) -> tuple[Style, ...]:
    """From the fastest to the one that needs the fewest registers."""
    if not times.overlaps:
        return (Style(64), Style(0))
    return Style(128, rotates=True), Style(32)


def has_work(function: Function, arch: Arch) -> bool:
    loops = (stmt for stmt in statements(function.body) if _is_candidate(stmt, arch))
    return bool(timing(arch)) and any(loops)


def schedule_loops(function: Function, arch: Arch, style: Style) -> Function:
    times = timing(arch)
    assert times
    written = written_by(*function.body)
    turned: set[Expr] = set()  # the indices of rotated loops

    def rotate(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, For) and _is_candidate(stmt, arch):
            steps = var_like("steps", stmt.extent)  # a bound is read only once
            yield Let(steps, stmt.extent)
            stmt = dataclasses.replace(stmt, extent=steps)
            parts = rotated(stmt, lambda inner: _multiplies(inner, arch), written)
            if parts and style.rotates:
                turned.add(stmt.var)
                yield from parts[0]
                stmt = parts[1]
        yield stmt

    body = rewrite(function.body, rotate)
    lane = Frame.of(function).indices["threadIdx.x"]
    around = Surroundings(arch, times, Uniformity(body), formulas_of(body), written, lane)

    def schedule(block: Body) -> Iterator[Stmt]:
        for position, stmt in enumerate(block):
            if stmt in around.uniformity.partial:
                yield stmt
            elif isinstance(stmt, For) and _is_candidate(stmt, arch):
                *steady, last = _scheduled(stmt, around, style.lead, stmt.var in turned)
                yield from steady
                yield from _with_own_indices((last, *schedule(block[position + 1 :])), around)
                return
            else:
                yield with_bodies(stmt, schedule)

    return dataclasses.replace(function, body=tuple(schedule(body)))


def _multiplies(stmt: Stmt, arch: Arch) -> bool:
    values = (inner.value for inner in statements([stmt]) if isinstance(inner, Let))
    calls = {value.value for value in values if value.op == "call"}
    return any(product.name in calls for product in arch.matrix)


def _is_candidate(stmt: Stmt, arch: Arch) -> bool:
    """An innermost loop that multiplies matrices, or that prefetches under a condition."""
    if not isinstance(stmt, For) or stmt.thread or stmt.extent.hi < _FEWEST_ITERATIONS:
        return False
    if any(isinstance(inner, For | While | Jump) for inner in statements(stmt.body)):
        return False
    tests = (inner for inner in stmt.body if isinstance(inner, If))
    prefetches = bool(prefetched_tiles(statements(tests)))
    return prefetches or _multiplies(stmt, arch)


def _scheduled(loop: For, around: Surroundings, lead: int, is_rotated: bool) -> Iterator[Stmt]:
    steady, steps = find_steady(loop, around.uniformity), loop.extent

    dtype = loop.var.dtype

    def unrolled(count: int) -> Graph:
        """Its index is a multiple of `count`, and its first iteration `phase` further."""
        index = var("n", dtype, 0, loop.var.hi, multiple=count)
        graph = Graph(dataclasses.replace(loop, var=index, body=steady.body), around)
        for offset in range(count):
            graph.add_iteration(steady.body, {loop.var: index + phase % count + offset})
        return graph

    # Two iterations at a time have constant addresses in a ring of two slots, and two sets of
    # registers for products that run ahead.
    phase = steady.first.value % 2 if steady.first.is_const else 0
    exprs = (expr for stmt in statements(steady.body) for expr in stmt.exprs())
    slots = period(exprs, loop.var)
    graph = unrolled(2 if slots == 2 else 1)
    if graph.iterations == 1 and lead and runs_ahead(graph):
        graph = unrolled(2)
    index, unroll, phase = graph.index, graph.iterations, phase % graph.iterations
    first_reads: list[Stmt] = []
    if any(node.kind is Kind.MATRIX for node in graph.nodes) and lead:
        order = Order(graph, lead)
        if is_rotated:
            first_reads = order.carry_first_reads(unroll)
        ordered = list(order.statements())
    else:
        ordered = list(_in_program_order(graph))

    wanted = ops.all_of([*steady.conditions, *graph.addresses.conditions])
    start = ops.binary(
        "min", (steady.first - phase + unroll - 1) // unroll * unroll + phase, _wide(steps)
    )
    rounds = ops.select(wanted, ops.binary("max", (steady.end - start) // unroll, 0), start * 0)
    first = const(0, dtype) if steady.first.hi == 0 else var("first", dtype, 0, steps.hi)
    count, round_ = var("rounds", dtype, 0, steps.hi), var("round", dtype, 0, steps.hi)
    yield from (*graph.before, *graph.addresses.before)
    if not first.is_const:
        yield Let(first, ops.cast(ops.binary("max", start, 0), dtype))
        yield _part(loop, first * 0, first)
    yield Let(count, ops.cast(rounds, dtype))
    position = first - phase + round_ * unroll
    if slots > 2:  # or LLVM gives each address in the ring a register that counts along
        position = ops.call(OPAQUE_SCALAR, dtype, position)
    body = (Let(index, position), *graph.tiles, *ordered, *graph.ending)
    main = For(round_, count, body=body)
    yield If(
        ops.lt(count * 0, count), body=(*substituted(first_reads, {index: first - phase}), main)
    )
    has_others = steady.resolved or unroll > 1 or wanted is not ops.TRUE
    yield _part(loop, first + count * unroll, steps) if has_others else If(ops.FALSE, body=())


def _with_own_indices(body: Body, around: Surroundings) -> Body:
    """What follows a steady loop works its addresses out afresh, and so leaves it the registers."""
    lane, own = around.lane, {stmt.var for stmt in statements(body) if isinstance(stmt, Let)}
    again = var_like("lane", lane)
    values = {
        name: substitute(formula, {lane: again})
        for name, formula in around.formulas.items()
        if lane in formula.vars and name not in own
    }
    hidden = ops.call(OPAQUE, "int32", ops.cast(lane, "int32")) % (1 << lane.hi.bit_length())
    return Let(again, ops.cast(hidden, lane.dtype)), *substituted(body, {lane: again, **values})


def _wide(index: Expr) -> Expr:
    return ops.cast(index, "int64")


def _part(loop: For, first: Expr, end: Expr) -> For:
    step, index = var("step", loop.var.dtype, 0), var_like("n", loop.var)
    body = copied(loop.body, {loop.var: index})
    return For(step, end - first, body=(Let(index, first + step), *body))


def _in_program_order(graph: Graph) -> Iterator[Stmt]:
    """LLVM schedules it, but may not put a prefetch off."""
    for node, following in zip(graph.nodes, [*graph.nodes[1:], None], strict=True):
        yield from node.stmts
        if node.kind is Kind.LOAD and (not following or following.kind is not Kind.LOAD):
            yield Effect(ops.call(KEEP_ORDER, "void"))
