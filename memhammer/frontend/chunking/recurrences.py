"""What one iteration hands to the next, as reductions, scans, searches and atomic updates."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from memhammer.frontend.atomics import as_atomic_updates
from memhammer.frontend.chunking.iteration import (
    Carried,
    InOrder,
    Iteration,
    define,
    is_read,
    mentions,
    temporary,
)
from memhammer.frontend.chunking.searches import Search, find_searches
from memhammer.frontend.kernel import Kernel, Nest
from memhammer.frontend.nests import keeps_points_apart, meeting_buffers
from memhammer.frontend.reductions import (
    Update,
    as_choice,
    as_reduction,
    as_update,
)
from memhammer.frontend.scans import prefix
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, var
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    Stmt,
    buffers_written,
    rewrite,
    statements,
    substituted,
    touches,
)
from memhammer.ir.updates import among_contributions, identity, updated

# What a chunk puts in: an iteration's place in it, and whether the loop has that iteration.
SLOT, LIVE = var("slot", "int32", 0), var("live", "bool")


@dataclass(frozen=True, eq=False)
class ParallelLoop:
    """Its iterations are independent, but for `reductions`, the scans and `searches`."""

    loop: For
    reductions: frozenset[Buffer]  # the body only updates them, at indices that the loop holds
    updates: tuple[tuple[Carried, Update], ...]  # of the scalars that nothing in the loop reads
    carries: tuple[tuple[Carried, Update], ...]  # of scans, applied after each chunk
    searches: tuple[Search, ...]


def parallelize(
    iteration: Iteration, kernel: Kernel, outside: Counter[Buffer], numbers: frozenset[Expr]
) -> ParallelLoop:
    """`outside` counts uses outside the loop, and `numbers` are elements that start as no NaN."""
    loop = iteration.loop
    body = rewrite(loop.body, _guarded)
    searches, carried = find_searches(list(iteration.carried), body, loop.var, numbers)
    carries = []
    while scanned := next((c for c in carried if _can_scan(c, carried, body)), None):
        body, carry, old = _scan(scanned, body)
        carries.append((scanned, carry))
        carried = [_with(c, scanned.old, old) for c in carried if c is not scanned]
    updates, last = [], dict[Expr, dict[Carried, Expr]]()
    for scalar in carried:
        others = [c for c in carried if c is not scalar]
        condition, value = as_choice(scalar.new, scalar.old) or (ops.TRUE, scalar.new)
        if is_read(scalar, others, body) or any(c.old in scalar.new.vars for c in others):
            raise _unknown(scalar)
        if scalar.old not in condition.vars | value.vars:
            if outside[scalar.element.value]:
                last.setdefault(condition, {})[scalar] = value
        elif update := as_update(scalar.new, scalar.old):
            updates.append((scalar, update))
        else:
            raise _unknown(scalar)
    searches += [Search(condition, values) for condition, values in last.items()]
    loop, reductions = _with_shared_elements_settled(dataclasses.replace(loop, body=body), kernel)
    return ParallelLoop(loop, reductions, tuple(updates), tuple(carries), tuple(searches))


def _unknown(scalar: Carried) -> InOrder:
    return InOrder(
        "a value passes from each iteration to the next",
        "sums, products, extremes, argmax and their running forms are spread over lanes: "
        "write it with those, in several loops if need be, or put a loop over rows round it",
        scalar.element.value,
    )


def _guarded(stmt: Stmt) -> list[Stmt]:
    if not isinstance(stmt, Nest):
        return [stmt]
    return [dataclasses.replace(stmt, guard=ops.all_of([LIVE, stmt.guard]))]


def _with(scalar: Carried, old: Expr, value: Expr) -> Carried:
    return dataclasses.replace(scalar, new=substitute(scalar.new, {old: value}))


def _can_scan(scalar: Carried, carried: Sequence[Carried], body: Body) -> bool:
    alone = not any(c.old in scalar.new.vars for c in carried if c is not scalar)
    return alone and is_read(scalar, carried, body)


def _scan(scalar: Carried, body: Body) -> tuple[Body, Update, Expr]:
    """The body with the scalar's running value made, its update, and that running value."""
    if (update := as_update(scalar.new, scalar.old)) is None:
        raise _unknown(scalar)
    op, dtype, name, site = update.op, scalar.old.dtype, scalar.old.value, scalar.site
    first = next((i for i, stmt in enumerate(body) if mentions(stmt, scalar.old)), len(body))
    early, late = _needed_first(body[first:], update.contribution, scalar)
    term, before = temporary(f"{name}_term", dtype), temporary(f"{name}_before", dtype)
    earlier = prefix(among_contributions(op), term, SLOT)
    made = (
        *define(term, ops.select(LIVE, update.contribution, identity(op, dtype)), site),
        *define(before, updated(op, scalar.element, earlier), site),
    )
    late = substituted(late, {scalar.old: before})
    return (*body[:first], *early, *made, *late), Update(op, term), before


def _needed_first(rest: Body, contribution: Expr, scalar: Carried) -> tuple[Body, Body]:
    """Split off the statements that make the contribution, if they may go ahead of the others."""
    needed, early = set(contribution.buffers), list[Stmt]()
    for position in reversed(range(len(rest))):
        stmt = rest[position]
        inner = list(statements([stmt]))
        made = buffers_written(*inner) | {s.buffer for s in inner if isinstance(s, Alloc)}
        if not made.isdisjoint(needed):
            if mentions(stmt, scalar.old) or not all(buffer.in_registers for buffer in made):
                raise _unknown(scalar)
            needed |= {buffer for s in inner for expr in s.exprs() for buffer in expr.buffers}
            early.insert(0, stmt)
    for stmt in early:
        passed = [other for other in rest[: rest.index(stmt)] if other not in early]
        if any(touches(o, b) for o in passed for b in buffers_written(*statements([stmt]))):
            raise _unknown(scalar)
    return tuple(early), tuple(stmt for stmt in rest if stmt not in early)


def _with_shared_elements_settled(loop: For, kernel: Kernel) -> tuple[For, frozenset[Buffer]]:
    """Where iterations meet in a buffer, they must only reduce into it, or update it atomically."""
    inner = list(statements(loop.body))
    own = {stmt.buffer for stmt in inner if isinstance(stmt, Alloc)}
    nests = [stmt for stmt in inner if isinstance(stmt, Nest)]
    users = {b: [n for n in nests if touches(n, b)] for b in dict.fromkeys(n.buffer for n in nests)}
    changing = set(users)

    def stays(nest: Nest) -> bool:
        return all(loop.var not in i.vars and i.buffers.isdisjoint(changing) for i in nest.indices)

    def reduces(buffer: Buffer) -> bool:
        kinds = {
            n.buffer is buffer and stays(n) and (u := as_reduction(n)) and u.op
            for n in users[buffer]
        }
        apart = (keeps_points_apart(nest, loop.var, changing, kernel) for nest in users[buffer])
        return len(kinds) == 1 and bool(kinds.pop()) and all(apart)

    reductions = frozenset(buffer for buffer in users if buffer not in own and reduces(buffer))
    spatial = [buffer for buffer in users if buffer not in own and buffer not in reductions]
    plain = dataclasses.replace(loop, body=substituted(loop.body, {LIVE: ops.TRUE}))
    atomic: dict[Stmt, Nest] = {}
    # Even if a guard lets only one iteration write such an element, which one takes a search.
    fixed = [b for b in spatial if any(nest.buffer is b and stays(nest) for nest in nests)]
    for buffer in fixed + meeting_buffers(plain, [b for b in spatial if b not in fixed], kernel):
        if not (updates := as_atomic_updates(users[buffer], buffer)):
            raise InOrder(*_why_they_meet(buffer), buffer)
        atomic |= updates
    body = rewrite(loop.body, lambda stmt: [atomic.get(stmt, stmt)])
    return dataclasses.replace(loop, body=body), reductions


def _why_they_meet(buffer: Buffer) -> tuple[str, str]:
    fix = "give each iteration its own elements"
    if buffer.in_registers:
        fix += ', or give a tile that they only add to scope="shared"'
    else:
        fix += ", or mark a scatter that never repeats one as auto_copy"
    return "its iterations may touch the same elements", fix
