"""Move a pipeline's table lookups ahead of the loads that they would otherwise wait behind."""

from __future__ import annotations

import dataclasses

from memhammer.ir import intrinsics
from memhammer.ir.stmt import Alloc, If, Stmt, rewrite
from memhammer.plan.effects import effects
from memhammer.plan.steps import Ahead, Sync, Work


def _step(stmt: Stmt, *kinds: str) -> Ahead | None:
    """The statement as a step of these kinds, without the test for whether its iteration exists."""
    inner = stmt.body[0] if isinstance(stmt, If) and len(stmt.body) == 1 else stmt
    return inner if isinstance(inner, Ahead) and inner.kind in kinds else None


def start_early(before: list[Stmt], earlier: list[Stmt]) -> None:
    """Move the first lookup from `before` into `earlier`, ahead of the work that ends it."""
    if not before or not (lookup := _step(before[0], "lookup")):
        return
    needed = {buffer for buffer, _ in effects(lookup, before[0])}
    position = len(earlier)
    while position and isinstance(last := earlier[position - 1], Work | Alloc):
        if (last.buffer if isinstance(last, Alloc) else last.nest.buffer) in needed:
            break
        position -= 1
    earlier.insert(position, before.pop(0))


def ahead_of_copies(steps: list[Stmt]) -> list[Stmt]:
    """Loads return in order, so an entry that is asked for after a copy arrives after all its data,
    and the next copy could not start until then. Ask first, and keep the entry aside meanwhile."""
    done: list[Stmt] = []
    for stmt in steps:
        position = len(done) - 1
        while position > 0 and _is_commit(done[position]):
            position -= 1
        lookup = _step(stmt, "lookup")
        if lookup and done and _step(done[position], "fetch", "issue"):
            done[position:position] = rewrite([stmt], _as_peek)
            stmt = dataclasses.replace(lookup, kind="take")
        done.append(stmt)
    return done


def _is_commit(stmt: Stmt) -> bool:
    return isinstance(stmt, Sync) and stmt.name == intrinsics.COPY_COMMIT


def _as_peek(stmt: Stmt) -> list[Stmt]:
    return [dataclasses.replace(stmt, kind="peek") if isinstance(stmt, Ahead) else stmt]
