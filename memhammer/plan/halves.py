"""On CDNA, let two halves of a workgroup alternate between multiplying and loading.

Each SIMD holds one wave of either half. An iteration has two phases, with a barrier after each, and
the second half runs one barrier behind:

    first half     products(n)    rest(n)        products(n + 1)
    second half    rest(n - 1)    products(n)    rest(n)

`rest` is the vector work and the copies. As in `skew.py`, the products that end an iteration join
those that start the next.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Set

from memhammer.arch import Arch
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.stmt import Alloc, For, If, Let, Stmt, statements
from memhammer.plan import rings, skew
from memhammer.plan.effects import effects
from memhammer.plan.steps import Position, Sync, Work
from memhammer.plan.streams import ahead, data_loads
from memhammer.plan.threads import Threads

WAVES = 8
# A slot must be full a barrier before the first half reads it, and the second half fills it last.
_LEAST_LEAD = 2


def phases(loop: For, works: list[Work], slots: int, written: Set[Buffer]) -> skew.Parts | None:
    """The loop's computation in parts, if its ring is long enough, and if that ring is all that its
    waves share: a barrier for anything else would meet the wrong one of the other half."""
    rest = [stmt for stmt in loop.body if stmt not in works]
    parts, tiles = skew.split(rest), {work.nest.buffer for work in works}
    if not parts or _lead(slots, parts) < _LEAST_LEAD:
        return None
    changing = {buffer for buffer in written if not buffer.in_registers}
    touched = effects(*statements(rest))
    writes = any(buffer in changing for buffer, is_written in touched if is_written)
    in_global = any(buffer in changing and buffer.scope == "global" for buffer, _ in touched)
    in_middle = any(buffer in changing for buffer, _ in effects(*statements(parts.middle)))
    # The head's names are worked out again for the middle.
    names = effects(*(stmt for stmt in parts.head if isinstance(stmt, Let)))
    sources = {buffer for buffer, _ in effects(*works)} - tiles
    stale = any(buffer in changing or (buffer, True) in touched for buffer, _ in names)
    return None if writes or in_global or in_middle or stale or sources & changing else parts


def suit(arch: Arch, threads: Threads) -> bool:
    return arch.product_priority and not threads.per_thread and threads.count == WAVES * arch.wave


def take_over(loop: For, arch: Arch, threads: Threads) -> bool:
    """Whether a loop with products at both ends has stages enough for the halves."""
    slots = loop.stages - (not arch.async_copy_bytes)
    return suit(arch, threads) and slots - 2 >= _LEAST_LEAD


def _lead(slots: int, parts: skew.Parts) -> int:
    """How many iterations the copies run ahead."""
    return slots - 1 - bool(parts.tail)


def alternating(
    loop: For, works: list[Work], parts: skew.Parts, slots: int, direct: bool, threads: Threads
) -> Iterator[Stmt]:
    """The loop and what stands round it. Copies are `direct`, or pass through registers."""
    index, lead, zero = loop.var, _lead(slots, parts), const(0, loop.var.dtype)
    step = var(index.value, index.dtype, 0, index.hi + 1)
    each = rings.copy_instructions(works) if direct else 0
    if not direct:
        works = [dataclasses.replace(work, held=data_loads(work.nest, index)) for work in works]

    def fill(position: Expr, ordered: bool = True) -> list[Stmt]:
        issue = ahead("issue", works, loop, position, ordered)
        if direct:
            commit = Sync(intrinsics.COPY_COMMIT)
            return [*issue, commit, *ahead("lookup", works, loop, position + 1)]
        return [*issue, *fetch(position + 1)]

    def fetch(position: Expr) -> list[Stmt]:
        return ahead("fetch", works, loop, position) + ahead("lookup", works, loop, position + 1)

    def end_phase(name: str, last_issued: Expr, in_flight: int) -> list[Stmt]:
        return rings.counted_barrier(name, loop, last_issued, in_flight * each)

    def when(condition: Expr, position: Expr, stmts: list[Stmt]) -> list[Stmt]:
        steps = [Position(index, position), *stmts]
        if condition is ops.TRUE or not stmts:
            return steps * bool(stmts)
        return [If(condition, body=tuple(steps), site=loop.site)]

    def extra_barrier(half: int) -> If:
        is_in_half = ops.eq(threads.unit // (WAVES // 2), half)
        return If(is_in_half, body=(Sync(intrinsics.TURN_PASS, (lead - 1) * each),), site=loop.site)

    exists = ops.lt(step, loop.extent) if parts.tail else ops.TRUE
    names = [stmt for stmt in parts.head if isinstance(stmt, Let)]
    body = (
        Sync(intrinsics.PRIORITY, 1),
        *when(ops.lt(zero, step), step - 1, parts.tail),
        *when(exists, step, parts.head),
        Sync(intrinsics.PRIORITY, 0),
        *end_phase(intrinsics.TURN_PASS, step + lead - 1, lead - 2),
        *fill(step + lead),
        *when(exists, step, [*names, *parts.middle] if parts.tail else parts.middle),
        Sync(intrinsics.TURN_PASS, (lead - 1) * each),
    )
    steps = loop.extent
    if parts.tail:
        steps = ops.select(ops.lt(zero, loop.extent), loop.extent + 1, zero)
    yield from (stmt for stmt in loop.body if isinstance(stmt, Alloc))
    yield from ahead("lookup", works, loop, zero)
    yield from [] if direct else fetch(zero)
    for first in range(lead):
        yield from fill(zero + first, ordered=first > 0)
    yield from end_phase(intrinsics.BARRIER, zero + lead - 1, lead - 1)
    yield extra_barrier(1)
    yield For(step, steps, body=body, site=loop.site)
    yield extra_barrier(0)
    yield Position(index, index)
