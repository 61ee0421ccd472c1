"""Start a loop's copies iterations ahead of their use, as its `num_stages` asks.

Where the chip can copy from global to shared memory by itself, a tile becomes a ring of slots.
Otherwise the next iteration's data waits in registers. Table lookups run one step further ahead.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from memhammer.frontend import Nest, Team
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.stmt import (
    STAGES,
    Alloc,
    Body,
    For,
    If,
    Let,
    Stmt,
    While,
    buffers_read,
    buffers_written,
    leaves,
    rewrite,
    statements,
    substituted,
    with_bodies,
)
from memhammer.plan import halves, lookups, rings, wgmma
from memhammer.plan.direct import direct_copy
from memhammer.plan.effects import effects
from memhammer.plan.roles import Producers
from memhammer.plan.steps import Ahead, Work
from memhammer.plan.streams import ahead, data_loads
from memhammer.plan.works import Dealer


def expose_copies(stmt: Stmt) -> list[Stmt]:
    """Make a pipelined loop's copies plain functions of its index, without names or branches."""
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
        and bool(data_loads(nest, loop.var))
        and nest.buffer.scope != "global"
    )


class Pipelines:
    def __init__(self, dealer: Dealer, producers: Producers | None) -> None:
        self.dealer, self.arch, self.threads = dealer, dealer.arch, dealer.threads
        self.producers = producers
        self.direct: set[Buffer] = set()  # tiles that the chip fills by itself
        self.rings: dict[Buffer, tuple[int, Expr]] = {}  # slots, and the index that picks one
        self.notes: list[str] = []

    def build(self, body: Body) -> Body:
        self.uses: dict[Buffer, int] = {}
        for stmt in statements(body):
            for buffer in {buffer for buffer, _ in effects(stmt)}:
                self.uses[buffer] = self.uses.get(buffer, 0) + 1
        self.written = {buffer for buffer, writes in effects(*statements(body)) if writes}
        outer = (s for s in statements(body) if isinstance(s, For | While))
        self.repeated = {s.var for o in outer for s in statements(o.body) if isinstance(s, For)}
        body = rewrite(self._block(body), _local_stage)
        if self.producers and not self.producers.channels:
            self.producers = None
        return self.producers.with_setup(body) if self.producers else body

    def _block(self, body: Body) -> list[Stmt]:
        done: list[Stmt] = []
        for stmt in (with_bodies(stmt, self._block) for stmt in body):
            steps = (
                list(self._loop(stmt, done))
                if isinstance(stmt, For) and stmt.stages > 1
                else [stmt]
            )
            done += steps
        return done

    def _loop(self, loop: For, earlier: list[Stmt]) -> Iterator[Stmt]:
        """Copies that join the loop's first loads are taken out of `earlier`."""
        if leaves(loop.body):
            fix = "work out the number of iterations before the loop"
            raise loop.site.error(f"a loop with {STAGES} cannot be left early", fix)
        copies = [s for s in loop.body if type(s) is Work and _reads_ahead(s.nest, loop)]
        if not copies:
            raise loop.site.error(
                f"the loop has {STAGES} but no auto_copy from global memory that can run ahead",
                "put such a copy directly in the loop, with sources that the loop does not write",
            )
        ringed = [work for work in copies if self._can_ring(work, loop)]
        direct = [work for work in ringed if self._is_direct(work)]
        staged = [work for work in copies if work not in direct]
        ring = rings.Ring([], list(loop.body), [])
        if not staged and (handed := self._by_producers(loop, direct, earlier)):
            yield from handed
            return
        if ringed == copies and (alternating := self._by_halves(loop, copies, direct)):
            yield from alternating
            return
        if direct:
            ring = self._ring(loop, direct, earlier)
        elif loop.stages > 2 and ringed == copies:
            self.rings |= {work.nest.buffer: (loop.stages - 1, loop.var) for work in copies}
            ring, staged = rings.through_registers(loop, copies), []
        before, body = ring.before, ring.body
        if staged:
            before += self._through_registers(loop, staged, body)
        hoisted = [s for s in body if isinstance(s, Alloc) and s.buffer in self.rings]
        lookups.start_early(before, earlier)
        if not (self.arch.scalar_loads or rings.first_wgmma(body)):
            before, body = map(lookups.ahead_of_copies, (before, body))
        yield from (*hoisted, *before)
        yield dataclasses.replace(loop, body=tuple(s for s in body if s not in hoisted), stages=1)
        yield from ring.after

    def _is_direct(self, work: Work) -> bool:
        fastest = direct_copy(work.variants[0], self.arch, self.threads)
        return bool(fastest) and not work.site.local_stage

    def _can_ring(self, work: Work, loop: For) -> bool:
        nest, tile = work.nest, work.nest.buffer
        if loop.divergent or tile.in_registers:
            return False
        users = [s for s in statements(loop.body) if any(b is tile for b, _ in effects(s))]
        alone = not any((tile, True) in effects(user) for user in users[1:])
        fresh = any(isinstance(s, Alloc) and s.buffer is tile for s in loop.body)
        whole = nest.guard is ops.TRUE and loop.var not in nest.target.vars
        return users[0] is work and alone and len(users) == self.uses[tile] and (fresh or whole)

    def _by_producers(self, loop: For, works: list[Work], earlier: list[Stmt]) -> list[Stmt]:
        """The loop with its copies left to the producers, or nothing if they can't make them."""
        if not self.producers or not rings.first_wgmma(list(statements(loop.body))):
            return []
        dealer = dataclasses.replace(self.dealer, threads=self.producers.copiers)
        dealt = {
            work: dealer.work(work.nest, work in works, True)
            for work in (*works, *self._joining(loop, earlier))
            if work.nest.team is Team.WORKGROUP
        }
        dealt = {old: new for old, new in dealt.items() if self.always_direct(new)}
        if not all(work in dealt for work in works):
            return []
        once = [new for old, new in dealt.items() if old not in works]
        earlier[:] = [stmt for stmt in earlier if stmt not in dealt]
        body = tuple(dealt.get(s, s) if isinstance(s, Work) else s for s in loop.body)
        loop = dataclasses.replace(loop, body=body)
        copies = [dealt[work] for work in works]
        ring, position = self.producers.ring(loop, copies, once, loop.var in self.repeated)
        self.rings |= {work.nest.buffer: (loop.stages, position) for work in works}
        self.direct |= {work.nest.buffer for work in dealt}
        return [
            *ring.before,
            dataclasses.replace(loop, body=tuple(ring.body), stages=1),
        ]

    def _by_halves(self, loop: For, works: list[Work], direct: list[Work]) -> list[Stmt]:
        """The loop for two halves that alternate, or nothing if it does not suit them."""
        slots = loop.stages if direct else loop.stages - 1  # else one stage waits in registers
        alike = not direct or all(map(self.always_direct, works))
        suits = alike and halves.suit(self.arch, self.threads)
        if not (parts := suits and halves.phases(loop, works, slots, self.written)):
            return []
        self.rings |= {work.nest.buffer: (slots, loop.var) for work in works}
        self.direct |= {work.nest.buffer for work in direct}
        return [*halves.alternating(loop, works, parts, slots, bool(direct), self.threads)]

    def _joining(self, loop: For, earlier: list[Stmt]) -> list[Work]:
        return [
            s
            for i, s in enumerate(earlier)
            if type(s) is Work and self._can_join(s, earlier[i + 1 :], loop)
        ]

    def _ring(self, loop: For, works: list[Work], earlier: list[Stmt]) -> rings.Ring:
        self.rings |= {work.nest.buffer: (loop.stages, loop.var) for work in works}
        once = self._joining(loop, earlier)
        self.direct |= {work.nest.buffer for work in works + once}
        earlier[:] = [stmt for stmt in earlier if stmt not in once]
        # mbarriers cost more than a barrier, and pay only where warpgroups can drift apart.
        drifts = self.threads.count > wgmma.WAVES * self.arch.wave and rings.first_wgmma(
            list(loop.body)
        )
        if loop.stages > 2 and drifts and all(map(self.always_direct, works)):
            return rings.by_mbarriers(loop, works, once, self.threads)
        return rings.in_step(
            loop,
            works,
            once,
            self.arch.copies_in_lane_order and all(map(self.always_direct, works)),
        )

    def always_direct(self, work: Work) -> bool:
        return (
            not work.held
            and self._is_direct(work)
            and all(direct_copy(variant, self.arch, self.threads) for variant in work.variants)
        )

    def _can_join(self, work: Work, between: list[Stmt], loop: For) -> bool:
        """Whether a copy in front of the loop fills a tile that only the loop reads."""
        tile, inner = work.nest.buffer, list(statements(loop.body))
        readers = sum((tile, False) in effects(stmt) for stmt in inner)
        changed = {buffer for buffer, writes in effects(*statements(between), *inner) if writes}
        steady = changed.isdisjoint({tile, *buffers_read(work.nest)})
        return self.always_direct(work) and steady and readers + 1 == self.uses[tile]

    def _through_registers(self, loop: For, works: list[Work], body: list[Stmt]) -> list[Stmt]:
        """Change `body` in place, and return what must come before the loop."""
        if loop.stages > 2:
            names = ", ".join(f"'{work.nest.buffer.name}'" for work in works)
            self.notes.append(f"loop '{loop.var.value}': {names} can run only one iteration ahead")
        held = {w: dataclasses.replace(w, held=data_loads(w.nest, loop.var)) for w in works}
        body[:] = [held.get(stmt, stmt) for stmt in body]  # type: ignore[call-overload]
        shared = [work for work in held.values() if not work.nest.buffer.in_registers]
        for work in shared[1:]:
            _move_up(body, work, shared[0])
        batches = [shared, *([work] for work in held.values() if work not in shared)]
        last, late = 0, list[Work]()
        for batch in filter(None, batches):
            # A register tile is fetched again once it is dead, so that it needs no second copy.
            tile = batch[-1].nest.buffer
            users = [
                s for s in body if tile.in_registers and (tile, False) in effects(*statements([s]))
            ]
            end = max(map(body.index, [*batch, *users])) + 1
            if end == len(body) and not (late or shared) and len(held) > 1:
                # The next iteration's start is the same moment, and from there LLVM cannot move
                # the tile's last use behind the fetch, which would need that second copy.
                late = batch
                continue
            fetch = ahead("fetch", batch, loop, loop.var + 1)
            body[end:end] = fetch
            last = max(last, end) + len(fetch)
        # Copies may share a table entry, so it is replaced only when all of them have used it.
        every, zero = list(held.values()), const(0, loop.var.dtype)
        if late:
            body[:0] = [
                *ahead("fetch", late, loop, loop.var, checked=False),
                *ahead("lookup", every, loop, loop.var + 1),
            ]
            early = [work for work in every if work not in late]
            return [*ahead("lookup", every, loop, zero), *ahead("fetch", early, loop, zero)]
        body[last:last] = ahead("lookup", every, loop, loop.var + 2)
        return [
            *ahead("lookup", every, loop, zero),
            *ahead("fetch", every, loop, zero),
            *ahead("lookup", every, loop, zero + 1),
        ]


def _move_up(body: list[Stmt], work: Work, first: Work) -> None:
    """Store all tiles together, so that they share their barriers."""
    start, end = body.index(first) + 1, body.index(work)
    tile = work.nest.buffer
    if not any(buffer is tile for buffer, _ in effects(*statements(body[start:end]))):
        allocs = [s for s in body[start:end] if isinstance(s, Alloc) and s.buffer is tile]
        body[start : end + 1] = [*allocs, work, *(s for s in body[start:end] if s not in allocs)]


def _local_stage(stmt: Stmt) -> list[Stmt]:
    """Load into registers first, so that the loads need not wait for the tile's barrier."""
    if type(stmt) is Work and stmt.site.local_stage and not stmt.held:
        if data := data_loads(stmt.nest, None):
            work, unused = dataclasses.replace(stmt, held=data), var("unused")
            return [Ahead("fetch", (work,), unused, unused, site=stmt.site), work]
    return [stmt]
