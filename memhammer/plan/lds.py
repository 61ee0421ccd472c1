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
    lives, sites = _lifetimes(body)
    placed: dict[Buffer, SharedTile] = {}
    for buffer in sorted(tiles, key=lambda b: (-tiles[b].align, -tile_bytes(b, tiles[b]))):
        tile, (first, last) = tiles[buffer], lives[buffer]
        rivals = [b for b in placed if lives[b][0] <= last and first <= lives[b][1]]
        offset = 0
        for start, size in sorted((placed[b].offset, tile_bytes(b, placed[b])) for b in rivals):
            if start < offset + tile_bytes(buffer, tile):
                offset = max(offset, -(-(start + size) // tile.align) * tile.align)
        placed[buffer] = dataclasses.replace(tile, offset=offset)
    needed = max((tile.offset + tile_bytes(b, tile) for b, tile in placed.items()), default=0)
    if needed > arch.lds_bytes:
        largest = max(placed, key=lambda buffer: tile_bytes(buffer, placed[buffer]))
        listed = ", ".join(f"{b.name}: {tile_bytes(b, tile)}" for b, tile in placed.items())
        raise sites[largest].error(
            f"the shared tiles need {needed} bytes of LDS ({listed}), "
            f"and {arch.name} has {arch.lds_bytes}",
            "use smaller tiles or fewer stages",
            largest,
        )
    return placed, needed
