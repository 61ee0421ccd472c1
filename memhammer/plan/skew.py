"""Overlap a loop's products with its other work, by running its last products an iteration late.

    head(n)     up to the first products: attention's Q·K
    tail(n-1)   the last products: P·V
    middle(n)   the rest: the softmax, which now runs while the tail does

The first head and middle stand before the loop, and the last tail after it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memhammer.ir import ops
from memhammer.ir.expr import Expr, const, var
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import Alloc, For, If, Let, Stmt, statements
from memhammer.plan.effects import effects
from memhammer.plan.steps import Mbarrier, Position, Product, Sync, Work


class Parts(NamedTuple):
    head: list[Stmt]
    middle: list[Stmt]
    tail: list[Stmt]


def split(steps: Sequence[Stmt]) -> Parts | None:
    """The parts of a loop's body, without its allocations. A handover stays with its products."""
    body = [stmt for stmt in steps if not isinstance(stmt, Alloc)]
    first = next((i for i, stmt in enumerate(body) if isinstance(stmt, Product)), None)
    if first is None:
        return None
    start = end = len(body)
    for i in range(first, len(body)):
        if isinstance(body[i], Product | Mbarrier):
            start = i + 1
        elif not _is_constant_fill(body[i]):
            break
    while end > start and isinstance(body[end - 1], Product | Mbarrier):
        end -= 1
    if not any(isinstance(stmt, Product) for stmt in body[end:]):
        end = len(body)
    parts = Parts(body[:start], body[start:end], body[end:])
    # The tail moves out of the scope of the iteration's names.
    names = {stmt.var for stmt in body if isinstance(stmt, Let)}
    return None if names & _names_read(parts.tail) else parts


def _is_constant_fill(stmt: Stmt) -> bool:
    return isinstance(stmt, Work) and stmt.nest.value.is_const


def _names_read(part: Sequence[Stmt]) -> set[Expr]:
    stmts = (stmt.nest if isinstance(stmt, Work) else stmt for stmt in statements(part))
    return {name for stmt in stmts for expr in stmt.exprs() for name in expr.vars}


def can_overtake(parts: Parts) -> bool:
    """Whether the next head may go before the tail, which then runs in the background."""
    products = [stmt for stmt in parts.tail if isinstance(stmt, Product)]
    first, last = effects(*statements(parts.head)), effects(*products)
    clash = any(
        (tile, True) in first or (writes and (tile, False) in first) for tile, writes in last
    )
    # Only a ring's slot is sure to outlast the iteration.
    held = {tile for s in parts.tail if isinstance(s, Mbarrier) for tile in s.guarded}
    lasting = all(tile.in_registers or tile in held for tile, _ in last)
    meets = any(isinstance(stmt, Sync) for stmt in statements(parts.head))
    return (
        bool(products) and not meets and all(p.is_wgmma for p in products) and lasting and not clash
    )


def skewed(loop: For, parts: Parts, in_turn: Callable[[list[Stmt]], list[Stmt]]) -> list[Stmt]:
    """`in_turn` puts a warpgroup's turn round the steps that issue products."""
    head, middle, tail = parts
    index, site = loop.var, loop.site
    step = var(index.value, index.dtype, 0, max(index.hi - 1, 0))

    def at(position: Expr, stmts: Sequence[Stmt]) -> list[Stmt]:
        return [Position(index, position), *(moved(s, index, position) for s in stmts)]

    def if_entered(stmts: list[Stmt]) -> Stmt:
        return If(ops.lt(const(0, index.dtype), loop.extent), body=tuple(stmts), site=site)

    steady = (*in_turn([*at(step + 1, head), *at(step, tail)]), *at(step + 1, middle))
    return [
        *(stmt for stmt in loop.body if isinstance(stmt, Alloc)),
        if_entered(at(const(0, index.dtype), head + middle)),
        For(step, loop.extent - 1, body=steady, site=site),
        if_entered(at(loop.extent - 1, tail)),
        Position(index, index),
    ]


def moved(stmt: Stmt, index: Expr, position: Expr) -> Stmt:
    """A handover spells its iteration out, because it may be put off past the next `Position`."""
    if not isinstance(stmt, Mbarrier) or stmt.slot is None or stmt.parity is None:
        return stmt
    slot, parity, only_if = (substitute(expr, {index: position}) for expr in stmt.exprs())
    return dataclasses.replace(stmt, slot=slot, parity=parity, only_if=only_if)
