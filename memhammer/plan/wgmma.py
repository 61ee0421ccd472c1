"""Products that four waves run together, reading shared memory in the background (wgmma)."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from memhammer.arch import Arch
from memhammer.frontend import Nest
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, var
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import Alloc, Body, For, If, Stmt, buffers_read, with_bodies
from memhammer.plan import products
from memhammer.plan.steps import Ahead, Mbarrier, Position, Product, Sync, Tiling, Work
from memhammer.plan.threads import Threads
from memhammer.plan.vectors import InnerDims

WAVES = 4
CORE_ROWS = 8
MOST_COLUMNS = 256
_REGISTER_FILE, _MOST_REGISTERS = 1 << 16, 255  # for a workgroup, and for a thread
_OTHER_REGISTERS = 30  # addresses, page ids and row statistics
_INDEPENDENT = (  # of a running product
    *(intrinsics.COPY_COMMIT, intrinsics.ASYNC_PROXY_FENCE),
    *(intrinsics.TURN_WAIT, intrinsics.TURN_PASS),
)


def panel_width(tile: Buffer, inner: int) -> int:
    """In elements. The hardware knows panels of 32, 64 and 128 bytes."""
    widths = (size // dtypes.size(tile.dtype) for size in (128, 64, 32))
    return next((width for width in widths if tile.extents[inner] % width == 0), 0)


def suits(nest: Nest, tiling: Tiling, threads: Threads, arch: Arch) -> bool:
    """All that can be checked before the layouts of shared tiles are chosen."""
    if (
        not arch.has_wgmma
        or tiling.swapped
        or threads.units[0:1] == ()
        or nest.guard is not ops.TRUE
    ):
        return False
    native = all(bits == tuple(range(len(bits))) for bits in tiling.bits.values())
    b = products.operands(tiling, nest.value)[1]
    in_shared = b.op == "load" and b.value.scope == "shared" and b.buffers == {b.value}
    whole_groups = threads.units[0].extent % WAVES == 0
    sums = tiling.instruction.accumulator
    # On integers, its widths rise in steps of 16.
    wide_enough = sums == "float32" or tiling.axes["n"].extent % 16 == 0
    return native and in_shared and whole_groups and wide_enough and nest.buffer.dtype == sums


def corner(element: Expr, threads: Threads, rows: Expr | None = None) -> Expr | None:
    """The element as the first wave of each four sees it, if the others see the same, or, given
    `rows`, each the next block of rows."""
    wave, member = threads.units[0], var("member", "int32", 0, WAVES - 1)
    values = {wave: wave // WAVES * WAVES + member}
    if rows:
        values[rows] = rows - member * rows.extent
    first = substitute(element, values)
    return None if member in first.vars else first


def is_readable(element: Expr, rows: Expr, columns: Expr, inner: InnerDims, step: int) -> bool:
    """Whether `columns` runs along the tile's panels and `rows` down them, from aligned starts."""
    tile, along = element.value, inner[element.value]
    others = [dim for dim, size in enumerate(tile.extents) if dim != along and size > 1]
    if not others or not panel_width(tile, along) or tile.extents[others[-1]] % CORE_ROWS:
        return False
    starts = list(element.args)
    starts[along] -= columns
    starts[others[-1]] -= rows
    aligned = starts[along].multiple % step == 0 and starts[others[-1]].multiple % CORE_ROWS == 0
    steady = all(start.vars.isdisjoint((rows, columns)) for start in starts)
    return aligned and steady and products.alignment(columns) >= step


def operands(nest: Nest, tiling: Tiling, threads: Threads, inner: InnerDims) -> tuple[bool, bool]:
    """Whether `b` can stay in shared memory, and whether `a` can too."""
    m, n, k = (tiling.axes[role] for role in "mnk")
    a, b = products.operands(tiling, nest.value)
    first = corner(b, threads)
    width = panel_width(b.value, inner[b.value])
    depth, transposes = tiling.instruction.size("k"), dtypes.size(b.dtype) == 2
    if not first or not (
        is_readable(first, n, k, inner, depth)
        or (transposes and is_readable(first, k, n, inner, width))
    ):
        return False, False
    plain = a.op == "load" and a.value.scope == "shared" and a.buffers == {a.value}
    first = corner(a, threads, m) if plain and m.extent == products.alignment(m) else None
    return True, bool(first and is_readable(first, m, k, inner, depth))


@dataclasses.dataclass
class _Running:
    product: Product
    releases: list[Stmt]  # of the slots that it reads


def place_waits(body: Body, runs_on: bool) -> Body:
    """Wait for products as late as possible: before their registers or tiles are next touched.

    With `runs_on`, a loop's last product may still run when the next iteration starts.
    """
    running: list[_Running] = []
    return (*_with_waits(body, running, runs_on), *_finish(running, len(running)))


def all_fit_at_once(steps: Iterable[Product], threads: Threads) -> bool:
    """Whether the registers of all products can be live together, as running on needs."""
    tiles = {tile.value for product in steps for tile in product.nest.tiles()}
    held = sum(tile.count * dtypes.size(tile.dtype) for tile in tiles) // (4 * threads.lane.extent)
    return held + _OTHER_REGISTERS <= min(_REGISTER_FILE // threads.count, _MOST_REGISTERS)


def _finish(running: list[_Running], count: int) -> list[Stmt]:
    done = tuple(dict.fromkeys(run.product.nest.buffer for run in running[:count]))
    releases = [release for run in running[:count] for release in run.releases]
    del running[:count]
    busy = {run.product.nest.buffer for run in running}
    idle = tuple(buffer for buffer in done if buffer not in busy)
    return [Sync(intrinsics.WGMMA_WAIT, len(running), idle), *releases] if done else []


def _with_waits(body: Body, running: list[_Running], runs_on: bool) -> Iterator[Stmt]:
    """`running` comes in as what the last iteration left, and goes out as what this one leaves."""
    issued, computed = 0, list[Buffer]()
    for stmt in body:
        if isinstance(stmt, Mbarrier) and is_release(stmt):
            readers = [run for run in running if buffers_read(run.product.nest) & {*stmt.guarded}]
            if readers:
                readers[-1].releases.append(stmt)
                continue
        needed = [i + 1 for i, run in enumerate(running) if _must_follow(stmt, run.product)]
        if _frees_slot(stmt):
            # ptxas serializes all products if a wait tells apart two with different targets.
            alike = len({run.product.nest.buffer for run in running}) == 1
            needed.append(max(len(running) - issued * alike, 0))
        if waits := _finish(running, max(needed, default=0)):
            if computed:
                yield Sync(intrinsics.SCHEDULE_FENCE, buffers=tuple(dict.fromkeys(computed)))
            yield from waits
            computed = []
        if running and type(stmt) is Work and not stmt.nest.value.is_const:
            tile = stmt.nest.buffer
            computed += [tile] * (tile.in_registers and tile.dtype == "float32")
        if runs_on and isinstance(stmt, For) and any(map(_frees_slot, stmt.body)):
            left: list[_Running] = []
            list(_with_waits(stmt.body, left, runs_on))
            yield dataclasses.replace(stmt, body=tuple(_with_waits(stmt.body, left, runs_on)))
            yield from _finish(left, len(left))
        else:
            yield (
                stmt
                if _only_fetches(stmt)
                else with_bodies(stmt, lambda inner: place_waits(inner, runs_on))
            )
        if isinstance(stmt, Product) and stmt.is_wgmma:
            running.append(_Running(stmt, []))
            issued += 1


def is_release(stmt: Stmt) -> bool:
    return isinstance(stmt, Mbarrier) and stmt.name == intrinsics.MBARRIER_ARRIVE


def _frees_slot(stmt: Stmt) -> bool:
    """Whether this frees the slots of the iteration before."""
    return isinstance(stmt, If) and all(map(is_release, stmt.body)) and bool(stmt.body)


def _only_fetches(stmt: Stmt) -> bool:
    if isinstance(stmt, Ahead):
        return stmt.ordered or stmt.kind != "issue"
    if isinstance(stmt, Mbarrier):
        return not stmt.tiles
    return isinstance(stmt, If) and all(_only_fetches(s) for body in stmt.bodies() for s in body)


def _must_follow(stmt: Stmt, product: Product) -> bool:
    target, used = product.nest.buffer, buffers_read(product.nest)
    if isinstance(stmt, Product) and stmt.is_wgmma:
        sources = {source.value for source in stmt.nest.sources}
        reloads = stmt is product and not stmt.a_in_shared  # into registers that it still reads
        return reloads or target in sources or stmt.nest.buffer in used - {target}
    if isinstance(stmt, Work):
        return stmt.nest.buffer in used or target in buffers_read(stmt.nest)
    if isinstance(stmt, Sync):
        return stmt.name not in _INDEPENDENT
    return not (isinstance(stmt, Alloc | Position) or _only_fetches(stmt))
