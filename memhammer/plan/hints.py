"""Steps that the hardware wants round products: priorities and fences."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

from memhammer.ir import intrinsics
from memhammer.ir.stmt import For, Stmt
from memhammer.plan import shared
from memhammer.plan.pipeline import Pipelines
from memhammer.plan.steps import Ahead, Product, Sync, Work


def with_priorities(stmt: Stmt) -> list[Stmt]:
    """In a loop that alternates products and other work, a wave at its products goes first, and
    the other waves' softmax fills the gaps."""
    if not isinstance(stmt, For) or sum(isinstance(step, Product) for step in stmt.body) < 2:
        return [stmt]
    high, low = (Sync(intrinsics.PRIORITY, level) for level in (1, 0))
    parts = ((high, step, low) if isinstance(step, Product) else (step,) for step in stmt.body)
    return [dataclasses.replace(stmt, body=tuple(itertools.chain(*parts)))]


def published(stmt: Stmt, for_wgmma: Iterable[Product], pipelines: Pipelines) -> list[Stmt]:
    """A wgmma sees ordinary stores only after a fence. Asynchronous copies need none."""
    if isinstance(stmt, Ahead) and stmt.kind == "issue":
        stores = [w for w in stmt.works if not pipelines.always_direct(w)]
    else:
        stores = [stmt] if isinstance(stmt, Work) else []
    tiles = (work.nest.buffer for work in stores if work.nest.buffer.scope == "shared")
    fenced = not set(tiles).isdisjoint(itertools.chain(*map(shared.read_directly, for_wgmma)))
    return [stmt, Sync(intrinsics.ASYNC_PROXY_FENCE)] if fenced else [stmt]
