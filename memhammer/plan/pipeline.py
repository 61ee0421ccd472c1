"""Start a loop's copies iterations ahead of their use, as its `num_stages` asks.

Where the chip can copy from global to shared memory by itself, a tile becomes a ring of slots.
Otherwise the next iteration's data waits in registers. Table lookups run one step further ahead.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from memhammer.arch import Arch
from memhammer.frontend import Nest
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.rewrite import loads
from memhammer.ir.stmt import (
    STAGES,
    Alloc,
    Body,
    For,
    If,
    Jump,
    Let,
    Stmt,
    buffers_read,
    buffers_written,
    rewrite,
    statements,
    substituted,
)
from memhammer.plan.effects import effects
from memhammer.plan.steps import Ahead, Product, Sync, Variant, Work


def expose_copies(stmt: Stmt) -> list[Stmt]:
    """Make a pipelined loop's copies plain functions of its index, free of its names and branches."""
    if not isinstance(stmt, For) or stmt.stages == 1:
        return [stmt]
    written = buffers_written(*statements(stmt.body))
    names: dict[Expr, Expr] = {}
    body = []
    for inner in stmt.body:
        plain = inner
        if isinstance(inner, If) and not inner.otherwise and len(inner.body) == 1:
            if isinstance(copy := inner.body[0], Nest) and not inner.divergent:
                plain = dataclasses.replace(copy, guard=ops.all_of([inner.condition, copy.guard]))
        (plain,) = substituted([plain], names)
        if isinstance(plain, Let) and plain.value.buffers.isdisjoint(written):
            names[plain.var] = plain.value
        body.append(plain if isinstance(plain, Nest) and _reads_ahead(plain, stmt) else inner)
    return [dataclasses.replace(stmt, body=tuple(body))]


def _reads_ahead(nest: Nest, loop: For) -> bool:
    """Whether a copy's sources for a later iteration are known now."""
    inner = list(statements(loop.body))
    changing = {buffer for stmt in inner for buffer, writes in effects(stmt) if writes}
    named = {stmt.var for stmt in inner if isinstance(stmt, Let)}
    steady = buffers_read(nest).isdisjoint(changing) and all(
        named.isdisjoint(e.vars) for e in nest.exprs()
    )
    return (
        nest.site.auto_copy
        and steady
        and bool(_data(nest, loop.var))
        and nest.buffer.scope != "global"
    )


def _data(nest: Nest, index: Expr | None) -> frozenset[Expr]:
    """The global loads whose values are copied, as opposed to those that index or guard."""
    found = [e for e in loads(nest.value) if e.value.scope == "global"]
    steering = loads(nest.guard, *(arg for element in found for arg in element.args))
    moving = (e for e in found if index is None or index in e.vars)
    return frozenset(e for e in moving if e not in steering and not e.vars.isdisjoint(nest.axes))


def _lookups(works: list[Work], index: Expr) -> frozenset[Expr]:
    indices = [arg for work in works for element in _data(work.nest, index) for arg in element.args]
    return frozenset(e for e in loads(*indices) if e.value.scope == "global" and index in e.vars)


def direct_copy(variant: Variant, arch: Arch) -> Expr | None:
    """The load, if the variant only moves whole vectors of it, or zeros, into shared memory."""
    value = variant.nest.value
    if value.op == "select" and value.args[2] is const(0, value.dtype):
        value = value.args[1]
    read, write = variant.reads.get(value), variant.write
    if not (read and write and read.buffer.scope == "global" and write.buffer.scope == "shared"):
        return None
    alike = (read.axis, read.width, read.backwards) == (write.axis, write.width, write.backwards)
    return value if alike and read.size in arch.async_copy_bytes else None


class Pipelines:
    def __init__(self, arch: Arch) -> None:
        self.arch = arch
        self.rings: dict[Buffer, For] = {}
        self.notes: list[str] = []

    def build(self, body: Body) -> Body:
        self.uses: dict[Buffer, int] = {}
        for stmt in statements(body):
            for buffer in {buffer for buffer, _ in effects(stmt)}:
                self.uses[buffer] = self.uses.get(buffer, 0) + 1
        piped = rewrite(
            body, lambda s: self._loop(s) if isinstance(s, For) and s.stages > 1 else [s]
        )
        return rewrite(piped, _local_stage)

    def _loop(self, loop: For) -> Iterator[Stmt]:
        if any(isinstance(stmt, Jump) for stmt in statements(loop.body)):
            fix = "work out the number of iterations before the loop"
            raise loop.site.error(f"a loop with {STAGES} cannot be left early", fix)
        copies = [s for s in loop.body if type(s) is Work and _reads_ahead(s.nest, loop)]
        if not copies:
            raise loop.site.error(
                f"the loop has {STAGES} but no auto_copy from global memory that can run ahead",
                "put such a copy directly in the loop, with sources that the loop does not write",
            )
        direct = [work for work in copies if self._can_ring(work, loop)]
        before: list[Stmt] = []
        body, after = list(loop.body), []
        if direct:
            before, body, after = self._through_ring(loop, direct)
        if staged := [work for work in copies if work not in direct]:
            before += self._through_registers(loop, staged, body)
        rings = [s for s in body if isinstance(s, Alloc) and s.buffer in self.rings]
        yield from (*rings, *before)
        yield dataclasses.replace(loop, body=tuple(s for s in body if s not in rings), stages=1)
        yield from after

    def _can_ring(self, work: Work, loop: For) -> bool:
        nest, tile = work.nest, work.nest.buffer
        if loop.divergent or nest.site.local_stage or not direct_copy(work.variants[0], self.arch):
            return False
        users = [s for s in statements(loop.body) if any(b is tile for b, _ in effects(s))]
        alone = not any((tile, True) in effects(user) for user in users[1:])
        fresh = any(isinstance(s, Alloc) and s.buffer is tile for s in loop.body)
        whole = nest.guard is ops.TRUE and loop.var not in nest.target.vars
        return users[0] is work and alone and len(users) == self.uses[tile] and (fresh or whole)

    def _through_ring(
        self, loop: For, works: list[Work]
    ) -> tuple[list[Stmt], list[Stmt], list[Stmt]]:
        tiles = tuple(work.nest.buffer for work in works)
        self.rings |= dict.fromkeys(tiles, loop)
        lead, commit = loop.stages - 1, Sync(intrinsics.COPY_COMMIT)
        before = _ahead("lookup", works, loop, const(0, loop.var.dtype))
        for step in range(lead):
            position = const(step, loop.var.dtype)
            before += [*_ahead("issue", works, loop, position, ordered=step > 0), commit]
            before += _ahead("lookup", works, loop, position + 1)
        refill = [*_ahead("issue", works, loop, loop.var + lead, ordered=True), commit]
        refill += _ahead("lookup", works, loop, loop.var + lead + 1)
        rest = [stmt for stmt in loop.body if stmt not in works]
        # While a group product runs in the background, the waves are free to issue copies.
        split = next((i + 1 for i, s in enumerate(rest) if isinstance(s, Product) and s.group), 0)
        arrive = [Sync(intrinsics.COPY_WAIT, lead - 1, tiles), Sync(intrinsics.BARRIER)]
        return before, [*arrive, *rest[:split], *refill, *rest[split:]], []

    def _through_registers(self, loop: For, works: list[Work], body: list[Stmt]) -> list[Stmt]:
        """Change `body` in place, and return what must come before the loop."""
        if loop.stages > 2:
            self.notes.append(
                f"loop '{loop.var.value}': registers hold one iteration ahead, not {loop.stages - 1}"
            )
        held = {w: dataclasses.replace(w, held=_data(w.nest, loop.var)) for w in works}
        body[:] = [held.get(stmt, stmt) for stmt in body]  # type: ignore[call-overload]
        shared = [work for work in held.values() if not work.nest.buffer.in_registers]
        for work in shared[1:]:
            _move_up(body, work, shared[0])
        batches = [shared, *([work] for work in held.values() if work not in shared)]
        before = []
        zero = const(0, loop.var.dtype)
        for batch in filter(None, batches):
            before += [*_ahead("lookup", batch, loop, zero), *_ahead("fetch", batch, loop, zero)]
            before += _ahead("lookup", batch, loop, zero + 1)
            # A register tile is fetched again once it is dead, so that it needs no second copy.
            tile = batch[-1].nest.buffer
            users = [
                s for s in body if tile.in_registers and (tile, False) in effects(*statements([s]))
            ]
            end = max(map(body.index, [*batch, *users])) + 1
            body[end:end] = [
                *_ahead("fetch", batch, loop, loop.var + 1),
                *_ahead("lookup", batch, loop, loop.var + 2),
            ]
        return before


def _move_up(body: list[Stmt], work: Work, first: Work) -> None:
    """Store all tiles together, so that they share their barriers."""
    start, end = body.index(first) + 1, body.index(work)
    tile = work.nest.buffer
    if not any(buffer is tile for buffer, _ in effects(*statements(body[start:end]))):
        allocs = [s for s in body[start:end] if isinstance(s, Alloc) and s.buffer is tile]
        body[start : end + 1] = [*allocs, work, *(s for s in body[start:end] if s not in allocs)]


def _ahead(
    kind: str, works: list[Work], loop: For, position: Expr, ordered: bool = False
) -> list[Stmt]:
    lookups, exists = _lookups(works, loop.var), ops.lt(position, loop.extent)
    if exists is ops.FALSE or (kind == "lookup" and not lookups):
        return []
    step = Ahead(kind, tuple(works), loop.var, position, lookups, ordered, site=loop.site)
    return [
        step
        if exists is ops.TRUE
        else If(exists, body=(step,), divergent=loop.divergent, site=loop.site)
    ]


def _local_stage(stmt: Stmt) -> list[Stmt]:
    """Load into registers first, so that the loads need not wait for the tile's barrier."""
    if type(stmt) is Work and stmt.site.local_stage and not stmt.held:
        if data := _data(stmt.nest, None):
            work, unused = dataclasses.replace(stmt, held=data), var("unused")
            return [Ahead("fetch", (work,), unused, unused, site=stmt.site), work]
    return [stmt]
