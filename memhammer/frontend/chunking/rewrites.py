"""Other ways to write a recurrence, made into the one with scalars in registers."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

from memhammer.frontend.analysis import Region, sets_before_reading
from memhammer.frontend.chunking.iteration import assign, define, temporary
from memhammer.frontend.grid import without_continue
from memhammer.frontend.kernel import Nest
from memhammer.frontend.reductions import as_reduction, is_number
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, like, var
from memhammer.ir.rewrite import guarded_loads, loads, replace_load, substitute, walk
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Control,
    For,
    If,
    Stmt,
    buffers_read,
    buffers_written,
    copied,
    leaves,
    reindexed,
    rewrite,
    statements,
    touches,
    with_exprs,
)


def count_uses(body: Iterable[Stmt]) -> Counter[Buffer]:
    """How many statements read each buffer."""
    return Counter(buffer for stmt in statements(body) for buffer in buffers_read(stmt))


def known_numbers(before: Sequence[Stmt]) -> frozenset[Expr]:
    """The register elements that these statements leave with a constant other than NaN."""
    found: set[Expr] = set()
    for stmt in before:
        written = buffers_written(*statements([stmt]))
        found = {element for element in found if element.value not in written}
        if isinstance(stmt, Nest) and stmt.guard is ops.TRUE and is_number(stmt.value):
            found |= {stmt.target} if stmt.buffer.in_registers and not stmt.target.vars else set()
    return frozenset(found)


def without_skips(loop: For) -> For:
    skips = leaves(loop.body, ["continue"]) and not leaves(loop.body, ["break", "exit"])
    return dataclasses.replace(loop, body=without_continue(loop.body)) if skips else loop


def with_private_tiles(loop: For, outside: Counter[Buffer]) -> For:
    """A tile that each iteration sets before reading it, and nothing else reads, is its own."""
    inner = list(statements(loop.body))
    own = {stmt.buffer for stmt in inner if isinstance(stmt, Alloc)}
    nests = [stmt for stmt in inner if isinstance(stmt, Nest)]
    tiles = dict.fromkeys(n.buffer for n in nests if n.buffer.scope == "local")
    for tile in (tile for tile in tiles if tile not in own and not outside[tile]):
        moves = any(nest.buffer is tile and loop.var in nest.target.vars for nest in nests)
        if not moves and sets_before_reading(Region((loop,), [tile]), tile):
            body = reindexed(loop.body, tile, private := dataclasses.replace(tile), lambda i: i)
            loop = dataclasses.replace(loop, body=(Alloc(private, site=loop.site), *body))
    return loop


def with_state_in_registers(loop: For) -> tuple[Body, For, Body]:
    """(before, loop, after), with a special first iteration peeled off, and scalars in place of
    the elements of memory that carry values."""
    before, loop = _without_first_iteration(loop)
    after: Body = ()
    inner = list(statements(loop.body))
    for buffer in dict.fromkeys(s.buffer for s in inner if isinstance(s, Nest)):
        if not buffer.in_registers:
            found = _with_element_in_register(loop, buffer) or _with_neighbour_carried(loop, buffer)
            opening, loop, closing = found or ((), loop, ())
            before, after = before + opening, after + closing
    return before, loop, after


def _runs(loop: For) -> Expr:
    return ops.lt(like(0, loop.extent), loop.extent)


def _without_first_iteration(loop: For) -> tuple[Body, For]:
    zero = like(0, loop.var)
    tests = {ops.eq(loop.var, zero), ops.lt(zero, loop.var), ops.le(like(1, zero), loop.var)}
    exprs = [expr for stmt in statements(loop.body) for expr in stmt.exprs()]
    if tests.isdisjoint(walk(*exprs)) or leaves(loop.body):
        return (), loop
    later = var(loop.var.value, loop.var.dtype, 0, max(loop.var.hi - 1, 0))
    first = If(_runs(loop), body=copied(loop.body, {loop.var: zero}), site=loop.site)
    body = rewrite(copied(loop.body, {loop.var: later + 1}), _taken_branch)
    extent = ops.binary("max", loop.extent, 1) - 1
    return (first,), dataclasses.replace(loop, var=later, extent=extent, body=body)


def _taken_branch(stmt: Stmt) -> Body:
    if isinstance(stmt, If) and stmt.condition.is_const:
        return stmt.body if stmt.condition is ops.TRUE else stmt.otherwise
    return () if isinstance(stmt, Nest) and stmt.guard is ops.FALSE else (stmt,)


def _elements(loop: For, buffer: Buffer) -> tuple[list[Nest], list[Expr]]:
    """The buffer's writers in the loop, and the elements that the loop reads."""
    inner = list(statements(loop.body))
    writers = [stmt for stmt in inner if isinstance(stmt, Nest) and stmt.buffer is buffer]
    read = loads(*(expr for stmt in inner for expr in stmt.exprs()))
    return writers, [element for element in read if element.value is buffer]


def _is_always_read(loop: For, element: Expr) -> bool:
    """Whether each iteration reads the value that the element had at its start."""
    for stmt in loop.body:
        guard = stmt.guard if isinstance(stmt, Nest) else ops.TRUE
        if guarded_loads(guard, stmt.exprs()).get(element) is ops.TRUE:
            return True
        if leaves([stmt]) or any(_stores_to(inner, element) for inner in statements([stmt])):
            break
    return False


def _stores_to(stmt: Stmt, element: Expr) -> bool:
    return isinstance(stmt, Nest) and stmt.target is element


def _is_known_outside(element: Expr, loop: For) -> bool:
    """Whether its indices depend on nothing that the loop's body defines or changes."""
    inner = list(statements(loop.body))
    defined = {getattr(s, "var", None) for s in inner}
    defined |= {axis for s in inner if isinstance(s, Nest) for axis in s.axes}
    changing = buffers_written(*inner)
    return element.vars.isdisjoint(defined) and all(
        i.buffers.isdisjoint(changing) for i in element.args
    )


def _reading(body: Body, element: Expr, scalar: Expr) -> Body:
    return rewrite(body, lambda s: [with_exprs(s, lambda e: replace_load(e, element, scalar))])


def _with_element_in_register(loop: For, buffer: Buffer) -> tuple[Body, For, Body] | None:
    """`if x > Best[r]: Best[r] = x`."""
    writers, read = _elements(loop, buffer)
    element, site = writers[0].target, writers[0].site
    if {*read, *(nest.target for nest in writers)} != {element} or loop.var in element.vars:
        return None
    users = [s for s in statements(loop.body) if touches(s, buffer) and not isinstance(s, Control)]
    tested = any(buffer in buffers_read(s) for s in statements(loop.body) if isinstance(s, Control))
    if not tested and all(s in writers and as_reduction(s) for s in users if isinstance(s, Nest)):
        if len(users) == len(writers):
            return None
    if not _is_known_outside(element, loop) or (read and not _is_always_read(loop, element)):
        return None
    scalar, changed = temporary(buffer.name, buffer.dtype), temporary("changed", "int32")

    def in_register(stmt: Stmt) -> list[Stmt]:
        if not (isinstance(stmt, Nest) and stmt.buffer is buffer):
            return [stmt]
        return [
            dataclasses.replace(stmt, buffer=changed.value, indices=changed.args, value=const(1)),
            dataclasses.replace(stmt, buffer=scalar.value, indices=scalar.args),
        ]

    first = ops.select(_runs(loop), element, like(0, element)) if read else like(0, element)
    body = rewrite(_reading(loop.body, element, scalar), in_register)
    return (
        (*define(scalar, first, site), *define(changed, const(0), site)),
        dataclasses.replace(loop, body=body),
        (assign(element, scalar, site, ops.eq(changed, 1)),),
    )


def _with_neighbour_carried(loop: For, buffer: Buffer) -> tuple[Body, For, Body] | None:
    """`Y[j] = Y[j - 1] + X[j]`."""
    (store, *others), read = _elements(loop, buffer)
    element, site = store.target, store.site
    if others or store not in loop.body or store.axes or store.guard is not ops.TRUE:
        return None
    neighbour = substitute(element, {loop.var: loop.var - 1})
    apart = any(
        (a - b).is_const and a is not b for a, b in zip(element.args, neighbour.args, strict=True)
    )
    if not (apart and _is_known_outside(element, loop) and _is_always_read(loop, neighbour)):
        return None
    if neighbour not in read or leaves(loop.body):
        return None
    previous, current = (temporary(buffer.name, buffer.dtype) for _ in range(2))
    at = loop.body.index(store)
    body = (
        *loop.body[:at],
        *define(current, store.value, site),
        dataclasses.replace(store, value=current),
        *loop.body[at + 1 :],
        assign(previous, current, site),
    )
    first = substitute(neighbour, {loop.var: like(0, loop.var)})
    return (
        define(previous, ops.select(_runs(loop), first, like(0, first)), site),
        dataclasses.replace(loop, body=_reading(body, neighbour, previous)),
        (),
    )
