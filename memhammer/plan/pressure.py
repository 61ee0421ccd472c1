"""Make room in the registers of a loop whose tiles would not fit them.

A fragment that a loop only reads, such as K and V in attention's backward pass, need not stay in
registers: its products can load each piece just before they use it. So it moves to shared memory,
or else is read again from where it came. Either is far cheaper than what a spill does blindly.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from memhammer.arch import Arch
from memhammer.arch.occupancy import registers_per_lane
from memhammer.frontend import Nest, Phase, Team
from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer, const
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    Stmt,
    While,
    buffers_read,
    buffers_written,
    moved,
    rewrite,
    statements,
    touches,
    with_bodies,
)
from memhammer.plan.forward import forward_fragments, inlined
from memhammer.plan.products import find_factors
from memhammer.plan.threads import Threads

_OPERANDS = ("wmma.matrix_a", "wmma.matrix_b")
_ADDRESSES = 24  # registers for what is no tile
_OPERANDS_IN_FLIGHT = 4  # between their loads and their matrix instructions


def crowding_fragments(body: Body, arch: Arch, threads: Threads) -> list[Buffer]:
    """The fragments that must leave the registers for each loop to fit, by an estimate."""
    body, leaving = forward_fragments(body), list[Buffer]()
    everything = list(statements(body))
    for loop in everything:
        if not (isinstance(loop, For | While) and any(map(_is_product, loop.body))):
            continue
        inner = list(statements(loop.body))
        movable = [
            tile
            for tile in dict.fromkeys(s.buffer for s in everything if isinstance(s, Alloc))
            if tile.scope in _OPERANDS
            and touches(loop, tile)
            and _is_movable(tile, inner, everything)
        ]
        excess = _needed(loop, arch, threads) - registers_per_lane(arch, threads.count)
        for tile in sorted(movable, key=lambda tile: (tile not in leaving, -tile.count)):
            if excess > 0:
                excess -= _registers(tile, arch)
                leaving += [tile] * (tile not in leaving)
    return leaving


def _is_product(stmt: Stmt) -> bool:
    return isinstance(stmt, Nest) and find_factors(stmt) is not None


def _is_movable(tile: Buffer, in_loop: Sequence[Stmt], everything: Sequence[Stmt]) -> bool:
    writers = [stmt for stmt in everything if tile in buffers_written(stmt)]
    readers = [stmt for stmt in everything if tile in buffers_read(stmt)]
    is_steady = not any(writer in in_loop or writer in readers for writer in writers)
    return (
        is_steady and all(isinstance(s, Nest) for s in writers) and all(map(_is_product, readers))
    )


def _registers(tile: Buffer, arch: Arch) -> float:
    """In each lane. On some chips several lanes hold each element of an operand."""
    spare_lanes = sum(role == "-" for role, _ in arch.matrix[0].b.lanes)
    copies = 1 << spare_lanes if tile.scope in _OPERANDS else 1
    return tile.count * dtypes.size(tile.dtype) * copies / (4 * arch.wave)


def _needed(loop: For | While, arch: Arch, threads: Threads) -> float:
    """The most registers that are live between two of the loop's statements."""
    steps = [s for s in statements(loop.body) if isinstance(s, Nest)]
    lives: dict[Buffer, range] = {}
    for position, step in enumerate(steps):
        for tile in buffers_read(step):
            known = lives.get(tile, range(len(steps)))  # read before it is written, so carried
            lives[tile] = range(known.start, max(known.stop, position))
        lives.setdefault(step.buffer, range(position, position))
    peak = max(
        sum(
            _registers(tile, arch)
            for tile, life in lives.items()
            if tile.in_registers and at in life
        )
        for at in range(len(steps))
    )
    operand = arch.matrix[0].a.count * dtypes.size(arch.matrix[0].dtype) / 4
    return peak + _fetched_ahead(loop, arch, threads) + _OPERANDS_IN_FLIGHT * operand + _ADDRESSES


def _fetched_ahead(loop: For | While, arch: Arch, threads: Threads) -> float:
    if not isinstance(loop, For) or loop.stages == 1 or arch.async_copy_bytes:
        return 0
    copies = (s for s in loop.body if isinstance(s, Nest) and s.site.auto_copy)
    return sum(
        copy.points
        * dtypes.size(copy.buffer.dtype)
        / 4
        / (threads.count if copy.team is Team.WORKGROUP else arch.wave)
        for copy in copies
        if any(source.value.scope == "global" for source in copy.sources)
    )


def in_shared_memory(body: Body, tile: Buffer, threads: Threads) -> Body:
    """The waves' fragments become the rows of one shared tile."""
    rows, waves = tile.extents[0], threads.count // threads.lane.extent
    parked = Buffer(tile.name, tile.dtype, (const(waves * rows), *tile.shape[1:]), "shared")

    def change(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Phase):
            stmt = dataclasses.replace(stmt, owned=stmt.owned | {parked})
        yield moved(stmt, tile, parked, lambda at: (threads.unit * rows + at[0], *at[1:]))

    return rewrite(body, change)


def read_again(body: Body, tile: Buffer, scopes: Sequence[str]) -> Body | None:
    """Products read the fragment's source instead, if that is in `scopes` and stays as it is."""
    everything = list(statements(body))
    copy, *others = (stmt for stmt in everything if tile in buffers_written(stmt))
    assert isinstance(copy, Nest)
    is_whole = tuple(axis.extent for axis in copy.axes) == tile.extents
    sources = {source.value.scope for source in copy.sources if source.vars & set(copy.axes)}
    if others or not is_whole or not sources or not sources <= set(scopes):
        return None

    def visit(block: Body) -> Body:
        if copy not in block:
            return tuple(with_bodies(stmt, visit) for stmt in block)
        position = block.index(copy)
        end = max(i for i, stmt in enumerate(block) if touches(stmt, tile)) + 1
        users = block[position + 1 : end]
        if buffers_written(*statements(users)) & buffers_read(copy):
            return block
        return (*block[:position], *inlined(copy, list(users)), *block[end:])

    changed = visit(body)
    if any(touches(stmt, tile) for stmt in changed):
        return None
    return rewrite(changed, lambda s: [] if isinstance(s, Alloc) and s.buffer is tile else [s])
