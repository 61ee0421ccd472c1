"""Set LDS aside for what the lanes of a wide wave pass from one of the chip's waves to another."""

from __future__ import annotations

import dataclasses

from memhammer.ir.expr import Buffer, const
from memhammer.ir.stmt import Site, statements
from memhammer.layout import Layout, Swizzle
from memhammer.plan.steps import Plan, SharedTile, Work

_WORDS_FOR_A_THREAD, _ALIGN = 2, 16


def with_exchange(plan: Plan) -> Plan:
    works = [stmt for stmt in statements(plan.body) if isinstance(stmt, Work)]
    if not plan.threads.wave_mask or not any(
        work.nest.tiles() or work.nest.reduce for work in works
    ):
        return plan
    words, offset = _WORDS_FOR_A_THREAD * plan.threads.count, -(-plan.lds_bytes // _ALIGN) * _ALIGN
    if offset + 4 * words > plan.arch.lds_bytes:
        cause = f"the shared tiles leave no {4 * words} bytes of LDS for waves to exchange values"
        raise Site().error(cause, "use smaller tiles, or name the waves with a threadIdx.y loop")
    exchange = Buffer("exchange", "int32", (const(words),), "shared")
    tile = SharedTile(Layout.dense([words]), Swizzle(), words, _ALIGN, offset=offset)
    shared, size = {**plan.shared, exchange: tile}, offset + 4 * words
    return dataclasses.replace(plan, shared=shared, lds_bytes=size, exchange=exchange)
