"""Place shared tiles in LDS. Tiles whose lives don't overlap share memory."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

from memhammer.arch import Arch
from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer
from memhammer.ir.stmt import Alloc, Body, Control, For, Site, While
from memhammer.plan.effects import effects
from memhammer.plan.steps import SharedTile


def tile_bytes(buffer: Buffer, tile: SharedTile) -> int:
    return tile.slots * tile.count * dtypes.size(buffer.dtype)


def _lifetimes(body: Body) -> tuple[dict[Buffer, tuple[int, int]], dict[Buffer, Site]]:
    clock = itertools.count()
    lives: dict[Buffer, tuple[int, int]] = {}
    sites: dict[Buffer, Site] = {}

    def extend(buffer: Buffer, first: int, last: int) -> None:
        start, end = lives.get(buffer, (first, last))
        lives[buffer] = min(start, first), max(end, last)

    def visit(block: Body) -> set[Buffer]:
        """Returns the buffers used in the block that live on outside it."""
        outer: set[Buffer] = set()
        for stmt in block:
            first = next(clock)
            used = {buffer for buffer, _ in effects(stmt)}
            sites.update(dict.fromkeys(used - sites.keys(), stmt.site))
            known = set(lives)
            inner = set().union(*map(visit, stmt.bodies()))
            last = next(clock)
            # A loop may carry a tile round; waves that go their own ways cannot hand memory over.
            held = inner if isinstance(stmt, For | While) else set()
            if isinstance(stmt, Control) and stmt.divergent:
                held = inner | (lives.keys() - known)
            for buffer in used | held:
                extend(buffer, first, last)
            outer |= used | inner
        return outer - {stmt.buffer for stmt in block if isinstance(stmt, Alloc)}

    visit(body)
    return lives, sites


def place(
    body: Body, tiles: Mapping[Buffer, SharedTile], arch: Arch
) -> tuple[dict[Buffer, SharedTile], int]:
    """The tiles with their offsets, and the bytes that they take together."""
    sizes = {buffer: tile_bytes(buffer, tile) for buffer, tile in tiles.items()}
    starts = offsets(body, sizes, {buffer: tile.align for buffer, tile in tiles.items()}, arch)
    placed = {b: dataclasses.replace(tiles[b], offset=start) for b, start in starts.items()}
    return placed, max((start + sizes[b] for b, start in starts.items()), default=0)


def offsets(
    body: Body, sizes: Mapping[Buffer, int], aligns: Mapping[Buffer, int], arch: Arch
) -> dict[Buffer, int]:
    """All in bytes."""
    lives, sites = _lifetimes(body)
    starts: dict[Buffer, int] = {}
    for buffer in sorted(sizes, key=lambda b: (-aligns[b], -sizes[b])):
        first, last = lives[buffer]
        rivals = [b for b in starts if lives[b][0] <= last and first <= lives[b][1]]
        offset = 0
        for start, size in sorted((starts[b], sizes[b]) for b in rivals):
            if start < offset + sizes[buffer]:
                offset = max(offset, -(-(start + size) // aligns[buffer]) * aligns[buffer])
        starts[buffer] = offset
    needed = max((start + sizes[b] for b, start in starts.items()), default=0)
    if needed > arch.lds_bytes:
        largest = max(starts, key=sizes.__getitem__)
        listed = ", ".join(f"{b.name}: {sizes[b]}" for b in starts)
        raise sites[largest].error(
            f"the shared tiles need {needed} bytes of LDS ({listed}), "
            f"and {arch.name} has {arch.lds_bytes}",
            "use smaller tiles or fewer stages",
            largest,
        )
    return starts
