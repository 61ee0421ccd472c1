"""Give a pipelined loop's copies to waves of their own, the producers.

The program's waves become consumers. Each ring slot has a "full" and a "free" mbarrier, and those
are all that the two roles share. The plan stays one program until `split` projects it onto each
role: producers repeat just the scalar work and the branches that lead to their copies.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from memhammer.frontend import Phase
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Control,
    For,
    If,
    Jump,
    Let,
    Stmt,
    While,
    rewrite,
    statements,
)
from memhammer.plan import wgmma
from memhammer.plan.effects import effects
from memhammer.plan.rings import Ring
from memhammer.plan.steps import Ahead, Mbarrier, Receive, Role, RunningCount, Sync, Work
from memhammer.plan.streams import ahead
from memhammer.plan.threads import Threads

_KEEP = "keep"  # no instruction: it only extends the life of its buffer
_PASSES = 4
_ALL_JUMPS = frozenset({"break", "continue", "exit"})


class CannotProduce(Exception):
    """The copies depend on what only the consumers know, or those cannot spare the registers."""


@dataclass(frozen=True)
class _Channel:
    """Tiles that are handed over together. `position` counts the handovers."""

    works: list[Work]
    mbarriers: Buffer
    position: Expr

    @property
    def tiles(self) -> tuple[Buffer, ...]:
        return tuple(work.nest.buffer for work in self.works)

    def step(self, name: str, free: bool = False) -> Mbarrier:
        slots = self.mbarriers.count // 2
        # A new mbarrier lets a wait for parity 1 pass, so the first lap finds every slot free.
        lap = self.position // slots + int(free)
        slot = self.position % slots + slots * free
        return Mbarrier(name, self.mbarriers, slot, lap % 2, guarded=self.tiles)

    def fill(self, loop: For, position: Expr, reused: bool = True) -> list[Stmt]:
        full = self.step(intrinsics.MBARRIER_ARRIVE_COPIES)
        issue = ahead("issue", self.works, loop, position, ordered=True, checked=False)
        copies = [dataclasses.replace(step, full=full) for step in issue if isinstance(step, Ahead)]
        return [*[self.step(intrinsics.MBARRIER_WAIT, free=True)] * reused, *copies, full]


class Producers:
    """Builds the rings of one kernel, and keeps what its start must set up."""

    def __init__(self, consumers: Threads, resident: bool, in_passes: bool) -> None:
        """They are one warpgroup, the least that can give its registers away. In a `resident`
        workgroup, half of them copy, and the next wave searches for tasks. Their lanes copy
        `in_passes` where an unrolled copy's addresses would not fit their registers."""
        self.consumers, self.member = consumers, var("member", "int32", 0, wgmma.WAVES - 1)
        wave = var("producer", "int32", 0, wgmma.WAVES // (1 + resident) - 1)
        self.threads = dataclasses.replace(
            consumers, indices={"threadIdx.x": consumers.lane, "threadIdx.y": wave}
        )
        self.wanted = (
            Buffer("search_mbarriers", "uint64", (const(2),), "shared") if resident else None
        )
        self.passes = var("pass", "int32", 0, _PASSES - 1 if in_passes else 0)
        self.channels: list[_Channel] = []

    @property
    def copiers(self) -> Threads:
        """What a copy is dealt out to: each pass counts as further waves."""
        more = {"threadIdx.z": self.passes} if self.passes.hi else {}
        return dataclasses.replace(self.threads, indices={**self.threads.indices, **more})

    def ring(
        self, loop: For, works: list[Work], once: list[Work], repeats: bool
    ) -> tuple[Ring, Expr]:
        """The loop's steps, and the count that picks its slots.

        `once` are copies in front of the loop. If the loop `repeats` within an outer one, its rings
        go on where they stopped, so that producers run ahead into the next round.
        """
        zero, before = const(0, loop.var.dtype), list[Stmt]()

        def earlier(name: str, step: Expr, period: int) -> Expr:
            if not repeats:
                return const(0)
            before.append(RunningCount(count := var(name, "int32", 0, period - 1), step))
            return count

        position = earlier("filled", loop.extent, 2 * loop.stages) + ops.cast(loop.var, "int32")
        rest = [stmt for stmt in loop.body if stmt not in works]
        spans = {work: _readers(work.nest.buffer, rest) for work in works}
        channels = {
            span: self._channel([w for w in works if spans[w] == span], loop.stages, position)
            for span in sorted(set(spans.values()))
        }
        waits = [(span[0], c.step(intrinsics.MBARRIER_WAIT)) for span, c in channels.items()]
        releases = [(span[1], _release(channel)) for span, channel in channels.items()]
        fills = [step for channel in channels.values() for step in channel.fill(loop, loop.var)]
        produce, arrive = ahead("lookup", works, loop, zero), list[Stmt]()
        if once and repeats:
            entered = ops.lt(zero, loop.extent)
            first = self._channel(once, 1, earlier("rounds", ops.cast(entered, "int32"), 2))
            arrive = [If(entered, body=(first.step(intrinsics.MBARRIER_WAIT),))]
            last = max(_readers(tile, rest)[1] for tile in first.tiles)
            releases.append((last, _release(first, ops.eq(loop.var + 1, loop.extent))))
            # The first slots are free before these tiles are, so they are filled first.
            fills.append(If(ops.eq(loop.var, 0), body=tuple(first.fill(loop, zero))))
        elif once:
            first = self._channel(once, 1, const(0))
            arrive = [first.step(intrinsics.MBARRIER_WAIT)]
            produce += first.fill(loop, zero, reused=False)
        body: list[Stmt] = []
        for i, stmt in enumerate(rest):
            body += [step for at, step in waits if at == i]
            body += [stmt, *(step for at, step in releases if at == i)]
        fills += ahead("lookup", works, loop, loop.var + 1)
        if self.wanted:
            # Any earlier, and a workgroup would hold a task that an idle one could have had.
            late = ops.eq(loop.var, ops.binary("max", loop.extent - loop.stages - 1, 0))
            ask = Mbarrier(intrinsics.MBARRIER_ARRIVE, self.wanted, const(0), const(0))
            produce.append(dataclasses.replace(ask, only_if=ops.le(loop.extent, 0)))
            fills.insert(0, dataclasses.replace(ask, only_if=late))
        produce.append(dataclasses.replace(loop, body=tuple(fills), stages=1))
        before += [Role(produces=True, body=tuple(produce), site=loop.site), *arrive]
        return Ring(before, body, []), position

    def _channel(self, works: list[Work], slots: int, position: Expr) -> _Channel:
        mbarriers = Buffer(
            f"{works[0].nest.buffer.name}_mbarriers", "uint64", (const(2 * slots),), "shared"
        )
        self.channels.append(_Channel(works, mbarriers, position))
        return self.channels[-1]

    def with_setup(self, body: Body) -> Body:
        """Producers may be far ahead, so their tiles are theirs from the kernel's start."""
        tiles = [tile for channel in self.channels for tile in channel.tiles]
        body = rewrite(body, lambda s: [] if isinstance(s, Alloc) and s.buffer in tiles else [s])
        waves = self.consumers.count // self.consumers.lane.extent
        setup: list[Stmt] = [*map(Alloc, [*tiles, *(c.mbarriers for c in self.channels)])]
        for channel in self.channels:
            setup.append(
                Mbarrier(
                    intrinsics.MBARRIER_INIT,
                    channel.mbarriers,
                    tiles=channel.tiles,
                    arrivals=(self.threads.count, waves),
                )
            )
        copying = self.threads.units[0].extent
        if self.wanted:
            started = Mbarrier(intrinsics.MBARRIER_INIT, self.wanted, arrivals=(copying, 1))
            setup += [Alloc(self.wanted), started]
        for message in (stmt.message for stmt in statements(body) if isinstance(stmt, Receive)):
            tile, mbarriers, arrivals = message.tile, message.mbarriers, (1, waves + copying)
            setup += [Alloc(tile), Alloc(mbarriers)]
            setup += [
                Mbarrier(intrinsics.MBARRIER_INIT, mbarriers, tiles=(tile,), arrivals=arrivals)
            ]
        # A fast wave must not reuse the mbarriers' memory while a slow one still arrives there.
        kept = (s.buffer for s in setup if isinstance(s, Alloc) and s.buffer not in tiles)
        return (*setup, Sync(intrinsics.BARRIER), *body, *(Mbarrier(_KEEP, b) for b in kept))

    def _search(self, receive: Receive) -> For:
        assert self.wanted
        round_ = receive.message.round
        asked = Mbarrier(intrinsics.MBARRIER_WAIT, self.wanted, const(0), 1 - round_ % 2)
        return For(round_, const(round_.hi), body=(asked, *receive.search))

    def split(self, body: Body) -> Body:
        """The setup that `with_setup` put first, and then a program for each role."""
        start = next(i + 1 for i, stmt in enumerate(body) if isinstance(stmt, Sync))
        rest = tuple(s for s in body[start:] if not (isinstance(s, Mbarrier) and s.name == _KEEP))
        written = {buffer for buffer, writes in effects(*statements(rest)) if writes}
        produce = _Slice(frozenset(self.consumers.units), written).of(rest)
        consume = rewrite(rest, lambda stmt: [] if isinstance(stmt, Role) else [stmt])
        drain = (Sync(intrinsics.COPY_COMMIT), Sync(intrinsics.COPY_WAIT, 0))
        produce += drain
        for receive in (stmt for stmt in statements(rest) if isinstance(stmt, Receive)):
            copying = self.threads.units[0].extent
            searches = If(ops.eq(self.member, copying), body=(self._search(receive),))
            produce = (If(ops.lt(self.member, copying), (searches,), body=produce),)
        return (
            *body[:start],
            Role(produces=True, body=produce),
            Role(produces=False, body=consume),
        )


def _release(channel: _Channel, only_if: Expr = ops.TRUE) -> Mbarrier:
    return dataclasses.replace(channel.step(intrinsics.MBARRIER_ARRIVE, free=True), only_if=only_if)


def _readers(tile: Buffer, body: Sequence[Stmt]) -> tuple[int, int]:
    """The positions of the first and the last statement that read the tile."""
    found = [i for i, stmt in enumerate(body) if (tile, False) in effects(*statements([stmt]))]
    return (found[0], found[-1]) if found else (0, 0)


class _Slice:
    """The statements that the producers' steps depend on, found from the last to the first."""

    def __init__(self, units: frozenset[Expr], written: set[Buffer]) -> None:
        self.units, self.written = units, written
        self.needed: set[Expr | Buffer] = set()

    def of(self, body: Body, jumps: frozenset[str] = frozenset()) -> Body:
        """`jumps` are the kinds that could skip something that is kept."""
        kept: list[Stmt] = []
        for stmt in reversed(body):
            if steps := self._part(stmt, _ALL_JUMPS if kept else jumps):
                kept += reversed(steps)
        return tuple(reversed(kept))

    def _part(self, stmt: Stmt, jumps: frozenset[str]) -> Body:
        match stmt:
            case Role():
                return self._need(*stmt.body)
            case Receive(message):
                self.needed |= {buffer for expr in message.scalars for buffer in expr.buffers}
                return (stmt,)
            case Phase():
                return self.of(stmt.body, jumps)
            case If():
                then, otherwise = (self.of(part, jumps) for part in stmt.bodies())
                kept = dataclasses.replace(stmt, body=then, otherwise=otherwise)
                return self._need(kept) if then or otherwise else ()
            case For() | While():
                return self._loop(stmt, jumps)
            case Jump(kind):
                return (stmt,) if kind in jumps else ()
            case Let(name) | RunningCount(name):
                return self._need(stmt) if name in self.needed else ()
            case Alloc(buffer):
                return (stmt,) if buffer in self.needed else ()
            case Work():
                return self._need(stmt) if stmt.nest.buffer in self.needed else ()
        return ()

    def _loop(self, loop: For | While, jumps: frozenset[str]) -> Body:
        if not any(self._matters(stmt, jumps) for stmt in statements(loop.body)):
            return ()
        while True:
            known = len(self.needed)
            kept = self._need(dataclasses.replace(loop, body=self.of(loop.body, _ALL_JUMPS)))
            if known == len(self.needed):
                return kept

    def _matters(self, stmt: Stmt, jumps: frozenset[str]) -> bool:
        if isinstance(stmt, Work):
            return stmt.nest.buffer in self.needed
        return isinstance(stmt, Role | Receive) or (
            isinstance(stmt, Jump) and stmt.kind in jumps & {"exit"}
        )

    def _need(self, *stmts: Stmt) -> Body:
        for stmt in statements(stmts):
            works = stmt.works if isinstance(stmt, Ahead) else [stmt] * isinstance(stmt, Work)
            nests = [work.nest for work in works if isinstance(work, Work)]
            exprs = [*stmt.exprs(), *itertools.chain(*(nest.exprs() for nest in nests))]
            read = {buffer for expr in exprs for buffer in expr.buffers}
            names = {name for expr in exprs for name in expr.vars}
            changing = any(not buffer.in_registers for buffer in read & self.written)
            apart = isinstance(stmt, Control) and stmt.divergent
            if changing or apart or names & self.units or getattr(stmt, "is_wgmma", False):
                raise CannotProduce
            self.needed |= read | names
        return stmts
