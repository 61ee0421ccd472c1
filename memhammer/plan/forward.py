"""Let products read shared memory themselves, just in time, in place of a fragment's copy."""

from __future__ import annotations

from collections import Counter

from memhammer.frontend import Nest
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.rewrite import replace_loads, substitute
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    Stmt,
    While,
    buffers_read,
    buffers_written,
    rewrite,
    statements,
    with_bodies,
    with_exprs,
)
from memhammer.plan.products import find_factors


def forward_fragments(body: Body) -> Body:
    everything = list(statements(body))
    writers = Counter(buffer for stmt in everything for buffer in buffers_written(stmt))
    readers = Counter(buffer for stmt in everything for buffer in buffers_read(stmt))
    gone: set[Buffer] = set()

    def visit(block: Body) -> Body:
        result = [with_bodies(stmt, visit) for stmt in block]
        for position in reversed(range(len(result))):
            copy = result[position]
            if isinstance(copy, Nest) and writers[copy.buffer] == 1 and _fills_from_shared(copy):
                if end := _last_use(copy, result, position, readers[copy.buffer]):
                    result[position:end] = inlined(copy, result[position + 1 : end])
                    gone.add(copy.buffer)
        return tuple(result)

    return rewrite(visit(body), lambda s: [] if isinstance(s, Alloc) and s.buffer in gone else [s])


def _fills_from_shared(nest: Nest) -> bool:
    whole = nest.buffer.in_registers and tuple(a.extent for a in nest.axes) == nest.buffer.extents
    shared = {source.value.scope for source in nest.sources} == {"shared"}
    return whole and shared and not nest.reduce and nest.site.vector_bytes >= 16


def _last_use(copy: Nest, block: list[Stmt], position: int, readers: int) -> int | None:
    """Where the fragment's uses end, if all are products that see the source unchanged."""
    for end in range(position + 1, len(block)):
        inner = list(statements([block[end]]))
        users = [stmt for stmt in inner if copy.buffer in buffers_read(stmt)]
        in_loop = any(isinstance(stmt, For | While) for stmt in inner)
        if buffers_written(*inner) & buffers_read(copy) or (users and in_loop):
            return None
        if not all(isinstance(user, Nest) and find_factors(user) for user in users):
            return None
        readers -= len(users)
        if users and not readers:
            return end + 1
    return None


def inlined(copy: Nest, users: list[Stmt]) -> Body:
    def element(indices: tuple[Expr, ...]) -> Expr:
        value = ops.select(copy.guard, copy.value, const(0, copy.value.dtype))
        return substitute(value, dict(zip(copy.axes, indices, strict=True)))

    return rewrite(
        users, lambda s: [with_exprs(s, lambda e: replace_loads(e, copy.buffer, element))]
    )
