"""Rings of shared tiles that asynchronous copies fill while earlier slots are read."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.stmt import Alloc, For, If, Stmt
from memhammer.plan.steps import Mbarrier, Product, Sync, Variant, Work
from memhammer.plan.streams import ahead, data_loads
from memhammer.plan.threads import Threads


@dataclass(frozen=True)
class Ring:
    before: list[Stmt]
    body: list[Stmt]
    after: list[Stmt]


def first_wgmma(body: list[Stmt]) -> int:
    """The position just past it, or 0."""
    return next((i + 1 for i, s in enumerate(body) if isinstance(s, Product) and s.is_wgmma), 0)


def _with_first_slot(loop: For, once: list[Work], ordered: bool) -> list[Stmt]:
    """Copies that are made once, and are waited for together with the first iteration's."""
    return ahead("issue", once, loop, const(0, loop.var.dtype), ordered) if once else []


def copy_instructions(works: list[Work]) -> int:
    """How many direct copies every wave is sure to issue for one iteration."""

    def sure(variant: Variant) -> int:
        write = variant.write
        assert write
        batches = sum(batch.guard is ops.TRUE for batch in write.map.batches)
        return batches * len([*write.map.points(write.steps)]) * (write.guard is ops.TRUE)

    return sum(min(map(sure, work.variants)) for work in works)


def counted_barrier(name: str, loop: For, last_issued: Expr, in_flight: int) -> list[Stmt]:
    """AMD's barrier for a ring, which leaves the latest `in_flight` copy instructions running.

    Near the loop's end there is no iteration `last_issued`, and so fewer copies to count on.
    """
    ends, drain = ops.le(loop.extent, last_issued), Sync(intrinsics.COPY_WAIT, 0)
    drained = [If(ends, body=(drain,), site=loop.site)] * (in_flight > 0 and ends is not ops.FALSE)
    return [*drained, Sync(name, in_flight)]


def in_step(loop: For, works: list[Work], once: list[Work], counted: bool) -> Ring:
    """All waves meet once an iteration: then one slot has arrived, and another is free.

    A wait names groups of copies, or if `counted` their instructions.
    """
    lead, commit = loop.stages - 1, Sync(intrinsics.COPY_COMMIT)
    before = ahead("lookup", works, loop, const(0, loop.var.dtype))
    before += _with_first_slot(loop, once, ordered=False)
    for step in range(lead):
        position = const(step, loop.var.dtype)
        before += [*ahead("issue", works, loop, position, ordered=step > 0), commit]
        before += ahead("lookup", works, loop, position + 1)
    refill = [*ahead("issue", works, loop, loop.var + lead, ordered=True), commit]
    refill += ahead("lookup", works, loop, loop.var + lead + 1)
    rest = [stmt for stmt in loop.body if stmt not in works]
    split = first_wgmma(rest)  # while that runs, the waves are free to issue copies
    tiles = tuple(work.nest.buffer for work in works + once)
    arrive: list[Stmt] = [Sync(intrinsics.COPY_WAIT, lead - 1, tiles), Sync(intrinsics.BARRIER)]
    if counted and lead > 1:
        in_flight = (lead - 1) * copy_instructions(works)
        arrive = counted_barrier(intrinsics.BARRIER, loop, loop.var + lead - 1, in_flight)
    return Ring(before, [*arrive, *rest[:split], *refill, *rest[split:]], [])


def through_registers(loop: For, works: list[Work]) -> Ring:
    """One stage waits in registers and the others in slots, so one barrier an iteration will do."""
    lead, zero = loop.stages - 2, const(0, loop.var.dtype)
    held = [dataclasses.replace(work, held=data_loads(work.nest, loop.var)) for work in works]

    def fetch(position: Expr) -> list[Stmt]:
        return ahead("fetch", held, loop, position) + ahead("lookup", held, loop, position + 1)

    before = ahead("lookup", held, loop, zero) + fetch(zero)
    for step in range(lead):
        before += ahead("issue", held, loop, zero + step, ordered=step > 0) + fetch(zero + step + 1)
    refill = ahead("issue", held, loop, loop.var + lead, ordered=True) + fetch(loop.var + lead + 1)
    rest = [stmt for stmt in loop.body if stmt not in works]
    split = first_wgmma(rest)
    return Ring(before, [Sync(intrinsics.BARRIER), *rest[:split], *refill, *rest[split:]], [])


def by_mbarriers(loop: For, works: list[Work], once: list[Work], threads: Threads) -> Ring:
    """Each slot has a "full" and a "free" mbarrier, and there is no barrier.

    Warpgroups can then drift apart, so that one's softmax runs under another's products.
    An iteration's last product runs on into the next, and its slot is freed there.
    """
    slots, index, site = loop.stages, loop.var, loop.site
    mbarriers = Buffer("mbarriers", "uint64", (const(2 * slots),), "shared")

    def mbarrier(name: str, position: Expr, free: bool = False) -> Mbarrier:
        slot, parity = (ops.cast(x, "int32") for x in (position % slots, position // slots % 2))
        return Mbarrier(name, mbarriers, slot + slots * free, parity, site=site)

    def when(condition: Expr, *body: Stmt) -> list[Stmt]:
        return [] if condition is ops.FALSE else [If(condition, body=body, site=site)]

    def fill(position: Expr) -> list[Stmt]:
        freed = mbarrier(intrinsics.MBARRIER_WAIT, position - slots, free=True)
        wait = when(ops.negate(ops.lt(position, slots)), freed)
        copies = ahead("issue", works, loop, position, ordered=True, checked=False)
        full = mbarrier(intrinsics.MBARRIER_ARRIVE_COPIES, position)
        steps = when(ops.lt(position, loop.extent), *wait, *copies, full)
        return steps + ahead("lookup", works, loop, position + 1)

    zero, tiles = const(0, index.dtype), tuple(work.nest.buffer for work in works + once)
    before: list[Stmt] = [Alloc(mbarriers, site=site), *ahead("lookup", works, loop, zero)]
    before += [
        Mbarrier(
            intrinsics.MBARRIER_INIT,
            mbarriers,
            tiles=tiles,
            arrivals=(threads.count, threads.count // threads.lane.extent),
        ),
        Sync(intrinsics.BARRIER),
    ]
    before += _with_first_slot(loop, once, ordered=True)
    for step in range(slots - 1):
        before += fill(zero + step)
    rest = [stmt for stmt in loop.body if stmt not in works]
    split = first_wgmma(rest)
    arrive = [mbarrier(intrinsics.MBARRIER_WAIT, index)]
    free = when(
        ops.lt(zero, index), mbarrier(intrinsics.MBARRIER_ARRIVE, index + slots - 1, free=True)
    )
    body = [*arrive, *rest[:split], *free, *rest[split:], *fill(index + slots - 1)]
    return Ring(
        before, body, [Sync(intrinsics.BARRIER), Mbarrier(intrinsics.MBARRIER_INVAL, mbarriers)]
    )
