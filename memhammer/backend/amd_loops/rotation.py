"""Move the barriers that head a loop to its end, where the last products can run beside them.

    for n:  head(n); rest(n)     becomes     head(0);  for n:  rest(n); head(n + 1)

The head is all that must come before the last barrier in front of the first product.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from memhammer.backend.amd_loops.steady import is_formula, written_by
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Effect,
    For,
    If,
    Let,
    Stmt,
    buffers_read,
    copied,
    statements,
)

BARRIERS = (intrinsics.BARRIER, intrinsics.GLOBAL_BARRIER, intrinsics.COUNTED_BARRIER)


def rotated(
    loop: For, is_product: Callable[[Stmt], bool], written: set[Buffer]
) -> tuple[Body, For] | None:
    """What comes before the loop, and the loop. `written` is the memory that the kernel changes."""
    start = next((i for i, stmt in enumerate(loop.body) if is_product(stmt)), 0)
    barriers = [i for i, stmt in enumerate(loop.body[:start]) if _is_barrier(stmt)]
    if not barriers:
        return None
    front = loop.body[: barriers[-1] + 1]
    head = _needed(front, written)
    # Both parts work out the formulas for themselves. Any other value would have to be carried.
    rest = [stmt for stmt in loop.body if stmt not in head or _is_formula(stmt)]
    own = {stmt.var for stmt in head if isinstance(stmt, Let) and not _is_formula(stmt)}
    tiles = {stmt.buffer for stmt in front if isinstance(stmt, Alloc)}
    if not own.isdisjoint(_names(rest)) or not tiles.isdisjoint(_buffers(head)):
        return None

    def head_of(position: Expr) -> If:
        body = copied(tuple(stmt for stmt in front if stmt in head), {loop.var: position})
        return If(ops.lt(position, loop.extent), body=body)

    body = (*rest, head_of(loop.var + 1))
    return (head_of(const(0, loop.var.dtype)),), dataclasses.replace(loop, body=body)


def _is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Effect) and stmt.value.value in BARRIERS


def _is_formula(stmt: Stmt) -> bool:
    return isinstance(stmt, Let) and is_formula(stmt.value)


def _names(body: list[Stmt]) -> set[Expr]:
    return {name for stmt in statements(body) for expr in stmt.exprs() for name in expr.vars}


def _buffers(body: set[Stmt]) -> set[Buffer]:
    return buffers_read(*statements(body)) | written_by(*body)


def _needed(front: Body, written: set[Buffer]) -> set[Stmt]:
    """Effects, accesses to memory that changes, and whatever they must follow."""
    head: set[Stmt] = set()
    names: set[Expr] = set()
    head_reads: set[Buffer] = set()
    head_writes: set[Buffer] = set()
    for stmt in reversed(front):
        inner = list(statements([stmt]))
        reads, writes = buffers_read(*inner), written_by(stmt)
        if (
            any(isinstance(s, Effect) for s in inner)
            or any(b.scope == "shared" or (b.scope == "global" and b in written) for b in reads)
            or any(not b.in_registers or b in head_reads for b in writes)
            or not head_writes.isdisjoint(reads | writes)
            or (isinstance(stmt, Let) and stmt.var in names)
        ):
            head.add(stmt)
            names |= _names([stmt])
            head_reads |= reads
            head_writes |= writes
    return head
