"""A plan's copies and tiles, as plain numbers and words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from memhammer.frontend import Nest, Team
from memhammer.ir import sample
from memhammer.ir.expr import Buffer
from memhammer.ir.stmt import Stmt, statements
from memhammer.plan import Plan, steps
from memhammer.plan.lds import tile_bytes
from memhammer.plan.shared import read_directly
from memhammer.report.footprint import Footprint, footprint, thread_values

SECTOR_BYTES = 32  # the least that global memory delivers


@dataclass(frozen=True)
class Tile:
    """A buffer in shared memory."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    bytes: int  # with padding and all stages
    stages: int
    swizzle: str


@dataclass(frozen=True)
class Access:
    """A copy's reads or writes of one buffer in memory."""

    buffer: str
    scope: str
    dtype: str
    writes: bool
    vector_bytes: int
    limit: str  # what kept the vector from being wider
    edge_vector_bytes: int  # on tiles where a guard can fail
    instruction: str  # a collective load, if one is used
    coalescing: float | None  # global: the share of the fetched sectors that a wave wants
    run_bytes: int | None  # global: the mean stretch of adjacent bytes in one instruction
    swizzle: str | None  # shared
    lds_conflicts: int  # cycles lost when one workgroup runs the copy once
    _planned: steps.Access = field(repr=False, compare=False)
    _footprint: Footprint = field(repr=False, compare=False)


@dataclass(frozen=True)
class Copy:
    """A loop nest that moves a tile, or a product."""

    block: str
    line: int  # 0 if the source is not known
    source: str  # the scopes that it reads
    target: str  # the scope that it writes
    axes: tuple[tuple[str, int], ...]
    thread_map: str
    repeats: int  # how many lanes do the same points, since their tile has no more to share out
    product: str  # the matrix instruction, if it is a product
    pipelined: bool
    accesses: tuple[Access, ...]


def _swizzle(buffer: Buffer, tile: steps.SharedTile) -> str:
    padding = tile.count - buffer.count
    return str(tile.swizzle) + f"; the tile is padded by {padding} elements" * (padding > 0)


def tiles_of(plan: Plan) -> tuple[Tile, ...]:
    return tuple(
        Tile(b.name, b.dtype, b.extents, t.offset, tile_bytes(b, t), t.slots, _swizzle(b, t))
        for b, t in sorted(plan.shared.items(), key=lambda item: item[1].offset)
    )


def copies_of(plan: Plan) -> tuple[Copy, ...]:
    works: dict[object, tuple[steps.Work, bool]] = {}
    for stmt in statements(plan.body):
        if isinstance(stmt, steps.Ahead):
            early = not stmt.site.local_stage
            works |= {work.nest: (work, early) for work in stmt.works}
        elif isinstance(stmt, steps.Work):
            works.setdefault(stmt.nest, (stmt, False))
    return tuple(
        _copy(work, early, plan)
        for work, early in works.values()
        if work.site.auto_copy
        or isinstance(work, steps.Product)
        or (work.nest.axes and work.variants[0].accesses)
    )


def notes_of(plan: Plan, copies: tuple[Copy, ...]) -> tuple[str, ...]:
    """The planner's notes, and one for each auto_copy block that has no code of its own."""
    written = dict.fromkeys(s.site.block for s in statements(plan.kernel.body) if _is_copy(s))
    gone = [block for block in written if all(copy.block != block for copy in copies)]
    return (*plan.notes, *(f"block '{b}' is folded into what reads its tile" for b in gone))


def _is_copy(stmt: Stmt) -> bool:
    return isinstance(stmt, Nest) and stmt.site.auto_copy


def _copy(work: steps.Work, pipelined: bool, plan: Plan) -> Copy:
    nest, product = work.nest, ""
    if isinstance(work, steps.Product):
        product = work.tiling.instruction.name
        if direct := " and ".join(tile.name for tile in read_directly(work)):
            product = f"wgmma, which reads {direct} from shared memory by itself"
    return Copy(
        block=work.site.block,
        line=work.site.line,
        source=" + ".join(dict.fromkeys(e.value.scope for e in nest.sources)) or "no memory",
        target=nest.buffer.scope,
        axes=tuple((axis.value, axis.extent) for axis in nest.axes),
        thread_map=_thread_map(work, plan),
        repeats=1 if product or not work.map.layout else 1 << work.map.layout.copies.bit_count(),
        product=product,
        pipelined=pipelined,
        accesses=tuple(_access(access, work, plan) for access in work.variants[0].accesses),
    )


def _thread_map(work: steps.Work, plan: Plan) -> str:
    threads = plan.threads_of(work.map)
    size = threads.members(work.nest.team)[1]
    if size == 1:
        return "each thread by itself"
    team = "the workgroup's threads" if work.nest.team is Team.WORKGROUP else "a wave's lanes"
    team = team if threads is plan.threads else "the producers' threads"
    text = f"{team} go {', then '.join(_strides(work, size, plan)) or 'as one'}"
    early = (stmt for stmt in statements(plan.body) if isinstance(stmt, steps.Ahead))
    if box := next((step.boxes[work] for step in early if work in step.boxes), None):
        return f"TMA copies boxes of {box.rows} by {box.columns}; at an edge, {text}"
    return text


def _strides(work: steps.Work, size: int, plan: Plan) -> Iterator[str]:
    """Read the starts of consecutive threads as nested arithmetic progressions."""
    batch, numbers = work.map.batches[0], np.arange(size)
    threads = thread_values(plan.threads_of(work.map), numbers)
    present = np.broadcast_to(sample.evaluate(batch.guard, threads) != 0, size)
    columns = [sample.evaluate(start, threads) + numbers * 0 for start in batch.start.values()]
    starts = np.stack(columns or [numbers * 0], axis=1)[present]
    starts = starts - starts[:1]
    while len(starts) > 1:
        step = starts[1]
        regular = (starts == np.arange(len(starts))[:, None] * step).all(axis=1)
        count = len(starts) if regular.all() else int(regular.argmin())
        moves = [
            f"along {axis.value}" + f" in steps of {n}" * (n != 1)
            for axis, n in zip(batch.start, step.tolist(), strict=False)
            if n
        ]
        yield f"{count} {' and '.join(moves) or 'alike'}"
        starts = starts[::count]


def _access(access: steps.Access, work: steps.Work, plan: Plan) -> Access:
    buffer, wave = access.buffer, plan.arch.wave
    touched = footprint(access, work.nest.team, plan)
    addresses, active = touched.addresses.reshape(-1, wave), touched.active.reshape(-1, wave)
    tile, conflicts, coalescing, run = plan.shared.get(buffer), 0, None, None
    if tile:
        phases = plan.arch.banks.phases(access.size, access.writes)
        conflicts = round(phases.extra_cycles(addresses, access.size, active) / touched.share)
    else:
        coalescing, run = _coalescing(np.where(active, addresses, -1), access.size)
    twins = [
        a for a in work.variants[-1].accesses if (a.buffer, a.writes) == (buffer, access.writes)
    ]
    edges = [twin.size for twin in twins if len(work.variants) > 1]
    return Access(
        buffer=buffer.name,
        scope=buffer.scope,
        dtype=buffer.dtype,
        writes=access.writes,
        vector_bytes=access.size,
        limit=access.limit if access.axis else "each thread wants one element",
        edge_vector_bytes=min(max(edges, default=access.size), access.size),
        instruction=access.collective.instruction.name if access.collective else "",
        coalescing=coalescing,
        run_bytes=run,
        swizzle=_swizzle(buffer, tile) if tile else None,
        lds_conflicts=conflicts,
        _planned=access,
        _footprint=touched,
    )


def _coalescing(addresses: sample.Points, size: int) -> tuple[float, int]:
    """Of [instruction, lane] addresses, with -1 for an idle lane."""
    ordered = np.sort(addresses)
    valid = ordered >= 0
    vectors = (np.diff(ordered, prepend=-1) > 0) & valid
    sectors = (np.diff(ordered // SECTOR_BYTES, prepend=-1) > 0) & valid
    follows = np.diff(ordered, prepend=-1) == size
    follows[:, 1:] &= valid[:, :-1]
    follows[:, 0] = False
    wanted = vectors.sum(axis=1) * size
    if not wanted.any():
        return 1.0, size
    fewest = -(-wanted // SECTOR_BYTES)
    return float(fewest.sum() / sectors.sum()), int(wanted.sum() // (vectors & ~follows).sum())
