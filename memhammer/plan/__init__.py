"""Decide layouts, thread maps, vector widths, swizzles, LDS offsets, stages and barriers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from memhammer.arch import Arch
from memhammer.errors import CompileError, CompileWarning
from memhammer.frontend import Kernel, Nest
from memhammer.ir.expr import Buffer
from memhammer.ir.stmt import Alloc, Body, Control, For, Jump, Stmt, While, rewrite, statements
from memhammer.plan import boxes, consumers, hints, lds, resident, shared, wgmma
from memhammer.plan.barriers import Barriers, with_tests_inside
from memhammer.plan.conversions import Conversions
from memhammer.plan.effects import effects
from memhammer.plan.exchange import with_exchange
from memhammer.plan.forward import forward_fragments
from memhammer.plan.layouts import Layouts, infer_layouts
from memhammer.plan.lookahead import with_products_ahead
from memhammer.plan.partial_sums import find_partial_sums
from memhammer.plan.pipeline import Pipelines, expose_copies
from memhammer.plan.products import with_guards_in_factors
from memhammer.plan.rescaling import with_skip
from memhammer.plan.roles import CannotProduce, Producers
from memhammer.plan.spare_lds import improved_kernels
from memhammer.plan.steps import Plan, Product, RegisterTile, SharedTile, Work
from memhammer.plan.threads import Threads
from memhammer.plan.twins import common_maps
from memhammer.plan.vectors import InnerDims
from memhammer.plan.widening import widen_factors
from memhammer.plan.works import Dealer

__all__ = ["Plan", "make_plan"]

MOST_REGISTERS = 1024  # elements of one tile in each lane
MOST_OPERATIONS = 1 << 15  # that one statement unrolls to in each lane
_RESIDENT_WAVES = 8  # that LDS should leave room for: two for each of four SIMDs


def make_plan(kernel: Kernel, arch: Arch) -> Plan:
    for improved in improved_kernels(kernel, arch):
        with contextlib.suppress(CompileError):  # it needs more LDS than the chip has
            return with_exchange(_plan(improved, arch))
    try:
        return with_exchange(_plan(kernel, arch))
    except CompileError as error:
        if kernel.threads <= arch.wave:
            raise
        cause = f"the workgroup has a single wave, because with more {error.cause}"
        warning = CompileWarning(cause, error.fix, block=error.block, buffer=error.buffer)
    return _plan(dataclasses.replace(kernel, threads=0, warnings=(*kernel.warnings, warning)), arch)


def _plan(kernel: Kernel, arch: Arch) -> Plan:
    threads = Threads.of(kernel, arch)
    body = rewrite(rewrite(kernel.body, with_tests_inside), expose_copies)
    if not threads.per_thread:
        body = rewrite(
            forward_fragments(body),
            lambda s: [with_guards_in_factors(s) if isinstance(s, Nest) else s],
        )
    body, widened = (body, []) if threads.per_thread else widen_factors(body, arch)
    body = with_products_ahead(body, arch, threads)
    _check_sizes(body, len(threads.lane_bits) - threads.wave_mask.bit_count())
    layouts = infer_layouts(_nests(body), arch, len(threads.lane_bits))
    conversions = Conversions(layouts, threads, arch)
    body = conversions.insert(body)
    registers = _register_tiles(body, layouts)
    nests = _nests(body)
    inner = shared.choose_inner_dims(nests, layouts, threads, arch)
    pipelined = (stmt for stmt in statements(body) if isinstance(stmt, For) and stmt.stages > 1)
    dealer = Dealer(arch, threads, layouts, inner, frozenset(loop.var for loop in pipelined))
    apart = _divergent(body)
    works = {nest: dealer.work(nest, depth > 0, nest not in apart) for nest, depth in nests.items()}
    for nest, dealt in common_maps(works).items():
        works[nest] = dealer.work(nest, nests[nest] > 0, nest not in apart, dealt)
    wgmmas = [work for work in works.values() if isinstance(work, Product) and work.is_wgmma]
    for nest, work in works.items():
        _check_unrolling(work)
        # Under a running wgmma the multiplications are free, and a branch is not.
        if nests[nest] and not wgmmas and not threads.wave_mask:
            works[nest] = with_skip(work, nests, registers)
    body = rewrite(body, lambda stmt: [works[stmt] if isinstance(stmt, Nest) else stmt])
    depths = {work: nests[nest] for nest, work in works.items()}

    def scheduled(kernel: Kernel, body: Body, producers: Producers | None) -> Plan:
        own = conversions.scratch | (resident.divided_tiles(body, threads) if producers else set())
        pipelines = Pipelines(dealer, producers)
        body, roles = pipelines.build(body), None
        tiles, lds_bytes = _shared_tiles(body, inner, depths, pipelines)
        body = Barriers(body, tiles, own, kernel).place(body)
        if wgmmas:
            body = rewrite(body, lambda stmt: hints.published(stmt, wgmmas, pipelines))
            if producers := pipelines.producers:
                panelled = {tile: tiles[tile] for w in wgmmas for tile in shared.read_directly(w)}
                body = rewrite(body, lambda s: boxes.with_boxes(s, panelled, kernel.launch_scalars))
                body = boxes.without_lookups(body, in_passes=bool(producers.passes.hi))
                roles = consumers.share_registers(wgmmas, producers, arch, lds_bytes)
                if boxes.bytes_by_lanes(body) > boxes.FEW_BYTES:
                    roles = consumers.with_spare_for_producers(roles, wgmmas, threads)
                body = consumers.overlapped(producers.split(body), wgmmas, threads, roles)
            body = wgmma.place_waits(body, bool(roles) or wgmma.all_fit_at_once(wgmmas, threads))
        if arch.product_priority:
            body = rewrite(body, hints.with_priorities)
        notes = tuple(
            dict.fromkeys([*kernel.notes, *widened, *conversions.notes, *pipelines.notes])
        )
        placed = body, registers, tiles, lds_bytes
        return Plan(kernel, arch, threads, *placed, notes, kernel.warnings, roles)

    plan = None
    if wgmmas and threads.count + wgmma.WAVES * arch.wave <= arch.max_threads:
        # The producers' tiles share no memory with others, so LDS too may rule them out.
        with contextlib.suppress(CannotProduce, CompileError):
            plan = scheduled(kernel, body, Producers(threads, resident=False, in_passes=False))
            if boxes.have_odd_pages(plan.body):
                plan = scheduled(kernel, body, Producers(threads, resident=False, in_passes=True))
            if resident.would_gain(plan) and (tasks := resident.as_tasks(kernel, body, dealer)):
                plan = scheduled(*tasks, Producers(threads, resident=True, in_passes=True))
    return plan or scheduled(kernel, body, None)


def _shared_tiles(
    body: Body, inner: InnerDims, depths: Mapping[Work, int], pipelines: Pipelines
) -> tuple[dict[Buffer, SharedTile], int]:
    """Padding saves the registers that a swizzle's addresses take, so use it where it is free."""
    arch, used = pipelines.arch, {buffer for buffer, _ in effects(*statements(body))}
    swizzled, padded = {}, {}
    for tile in (
        buffer for buffer in _allocated(body) if buffer.scope == "shared" and buffer in used
    ):
        in_order = arch.copies_in_lane_order and tile in pipelines.direct
        options = shared.lay_out(
            tile, inner.get(tile, 0), depths, pipelines.threads, arch, in_order
        )
        if ring := pipelines.rings.get(tile):
            options = [dataclasses.replace(o, slots=ring[0], index=ring[1]) for o in options]
        # The chip's own copies slow down where a row straddles two lines of banks.
        swizzled[tile], padded[tile] = options[0], options[0 if tile in pipelines.direct else -1]
    tight = lds.place(body, swizzled, arch)
    if padded == swizzled:
        return tight
    roomy = lds.place(body, padded, dataclasses.replace(arch, lds_bytes=2 * arch.lds_bytes))
    wanted = -(-_RESIDENT_WAVES * arch.wave // pipelines.threads.count)
    return roomy if arch.lds_bytes // roomy[1] >= min(arch.lds_bytes // tight[1], wanted) else tight


def _allocated(body: Body) -> list[Buffer]:
    return [stmt.buffer for stmt in statements(body) if isinstance(stmt, Alloc)]


def _nests(body: Body) -> dict[Nest, int]:
    """Each nest with its depth in loops."""

    def visit(block: Body, depth: int) -> Iterator[tuple[Nest, int]]:
        for stmt in block:
            if isinstance(stmt, Nest):
                yield stmt, depth
            for inner in stmt.bodies():
                yield from visit(inner, depth + isinstance(stmt, For | While))

    return dict(visit(body, 0))


def _divergent(body: Body) -> set[Stmt]:
    """The statements that some waves may skip."""
    apart = {
        s
        for c in statements(body)
        if isinstance(c, Control) and c.divergent
        for s in statements([c])
    }
    exits = any(isinstance(stmt, Jump) and stmt.kind == "exit" for stmt in apart)
    return set(statements(body)) if exits else apart


def _register_tiles(body: Body, layouts: Layouts) -> dict[Buffer, RegisterTile]:
    partial = find_partial_sums(body, layouts)
    tiles = [buffer for buffer in _allocated(body) if buffer.in_registers]
    return {tile: RegisterTile(layouts.of(tile), *partial.get(tile, ())) for tile in tiles}


def _check_sizes(body: Body, lane_bits: int) -> None:
    for stmt in statements(body):
        if isinstance(stmt, Alloc) and stmt.buffer.in_registers:
            if (count := stmt.buffer.count >> lane_bits) > MOST_REGISTERS:
                cause = f"a lane would hold {count} elements, and the limit is {MOST_REGISTERS}"
                raise stmt.site.error(cause, "use a smaller tile, or more waves", stmt.buffer)


def _check_unrolling(work: Work) -> None:
    count = work.map.count
    if isinstance(work, Product) and not work.tiling.instruction.is_by_lanes:
        count //= work.tiling.instruction.d.count * work.tiling.instruction.size("k")
    if count > MOST_OPERATIONS:
        cause = f"it unrolls to {count} operations in each lane, and the limit is {MOST_OPERATIONS}"
        raise work.site.error(cause, "use smaller tiles in a loop", work.nest.buffer)
