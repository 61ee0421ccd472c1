"""See through scalar variables, so that `row = bx * 64` hides nothing from later proofs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var, var_like
from memhammer.ir.rewrite import substitute, transform, walk
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Effect,
    For,
    If,
    Jump,
    Let,
    Stmt,
    Store,
    buffers_read,
    buffers_written,
    statements,
    with_bodies,
    with_exprs,
)

BARRIERS = (intrinsics.BARRIER, intrinsics.WAVE_SYNC)  # mean nothing to loops that run in order
_DEEPEST = 200  # operations in a row that an inlined value may have, as passes recurse on them


def is_scalar(buffer: Buffer) -> bool:
    return buffer.in_registers and all(size.value == 1 for size in buffer.shape)


def inline_scalars(body: Body, keep_barriers: bool) -> Body:
    """Replace each scalar that is assigned once by its value, or by a name if that reads memory."""
    stores: dict[Buffer, int] = {}
    for stmt in statements(body):
        if any(dtypes.split(part.dtype)[1] > 1 for part in walk(*stmt.exprs())):
            fix = "write it as a loop; copies are vectorized for you"
            raise stmt.site.error("a value is a vector", fix, getattr(stmt, "buffer", None))
        if isinstance(stmt, Store):
            stores[stmt.buffer] = stores.get(stmt.buffer, 0) + 1
        elif isinstance(stmt, Effect) and stmt.value.value not in BARRIERS:
            fix = "the compiler picks instructions; write plain loops"
            raise stmt.site.error(f"the call '{stmt.value.value}' is not part of the language", fix)
    names: dict[Expr, Expr] = {}
    scalars: dict[Buffer, Expr] = {}
    depths: dict[Expr, int] = {}

    def depth(expr: Expr) -> int:
        if expr not in depths:
            depths[expr] = 1 + max(map(depth, expr.args), default=0)
        return depths[expr]

    def resolve(expr: Expr) -> Expr:
        return transform(
            substitute(expr, names),
            lambda e: scalars.get(e.value, e) if e.op == "load" else e,
            lambda e: not e.buffers.isdisjoint(scalars),
        )

    def visit(block: Body) -> Iterator[Stmt]:
        constant = _assigned_once(block, stores)
        for original in block:
            stmt = with_exprs(original, resolve)
            if isinstance(stmt, Effect) and not keep_barriers:
                continue
            if isinstance(stmt, Alloc) and stmt.buffer in constant:
                continue
            if isinstance(stmt, Let) or (isinstance(stmt, Store) and stmt.buffer in constant):
                value = stmt.value
                name = stmt.var.value if isinstance(stmt, Let) else stmt.buffer.name
                if depth(value) > _DEEPEST:
                    holder = Buffer(name, value.dtype, (const(1),), "local")
                    yield Alloc(holder, site=stmt.site)
                    yield Store(holder, (const(0),), value, site=stmt.site)
                    value = ops.load(holder, [const(0)])
                elif value.buffers:
                    value = var_like(name, value)
                    depths[value] = depth(stmt.value)
                    yield Let(value, stmt.value, site=stmt.site)
                if isinstance(stmt, Let):
                    names[stmt.var] = value
                else:
                    scalars[stmt.buffer] = value
            elif isinstance(stmt, For):
                yield from loop(stmt)
            elif isinstance(stmt, If) and stmt.condition.is_const:
                yield from visit(stmt.body if stmt.condition is ops.TRUE else stmt.otherwise)
            else:
                yield with_bodies(stmt, visit)

    def loop(stmt: For) -> Iterator[Stmt]:
        jumps = any(isinstance(inner, Jump) for inner in statements(stmt.body))
        if stmt.extent.value == 1 and not stmt.thread and not jumps:
            names[stmt.var] = const(0, stmt.var.dtype)
            yield from visit(stmt.body)
        elif stmt.extent.hi > 0 or stmt.thread:
            last = max(stmt.extent.hi - 1, 0)
            dtype = "int32" if last < (1 << 31) - 1 or stmt.thread else stmt.var.dtype
            index = var(stmt.var.value, dtype, 0, last)
            names[stmt.var] = ops.cast(index, stmt.var.dtype)
            extent = stmt.extent
            if not stmt.thread and extent.dtype != dtype:
                fits = extent.lo >= dtypes.limits(dtype)[0]
                extent = ops.cast(extent if fits else ops.binary("max", extent, 0), dtype)
            if not extent.buffers.isdisjoint(buffers_written(*statements(stmt.body))):
                extent, first = var_like("extent", extent), extent  # it is read once, at the start
                yield Let(extent, first, site=stmt.site)
            yield with_bodies(dataclasses.replace(stmt, var=index, extent=extent), visit)

    return tuple(visit(body))


def _assigned_once(block: Body, stores: dict[Buffer, int]) -> set[Buffer]:
    """Scalars of this block whose only store stands in it, before every read."""
    waiting = {s.buffer for s in block if isinstance(s, Alloc) and is_scalar(s.buffer)}
    found = set()
    for stmt in block:
        if waiting:
            waiting -= buffers_read(*statements([stmt]))
        if isinstance(stmt, Store) and stmt.buffer in waiting and stores[stmt.buffer] == 1:
            waiting.remove(stmt.buffer)
            found.add(stmt.buffer)
    return found
