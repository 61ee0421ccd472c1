"""Write a parallel loop out as nests over chunks of its iterations."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from memhammer.frontend.chunking.alignment import Span, versions
from memhammer.frontend.chunking.iteration import Carried, assign, define, temporary
from memhammer.frontend.chunking.recurrences import LIVE, SLOT, ParallelLoop
from memhammer.frontend.chunking.searches import Search
from memhammer.frontend.kernel import Accumulator, Held, Kernel, Nest
from memhammer.frontend.reductions import Update, as_reduction
from memhammer.ir import ops
from memhammer.ir.expr import Expr, const, like, var, var_like
from memhammer.ir.rewrite import is_inside, substitute
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Let,
    Site,
    Stmt,
    buffers_written,
    copied,
    reindexed,
    rewrite,
    statements,
)
from memhammer.ir.updates import among_contributions, identity, updated


def in_chunks(parallel: ParallelLoop, length: int, kernel: Kernel, whole: bool) -> Body:
    """A `whole` loop is one chunk of this length."""
    loop, lets = parallel.loop, list[Stmt]()
    if loop.extent.buffers:
        lets.append(Let(extent := var_like("extent", loop.extent), loop.extent, site=loop.site))
        loop = dataclasses.replace(loop, extent=extent)

    def run(spans: list[Span]) -> Body:
        return tuple(s for span in spans for s in _Chunks(parallel, span, length).statements())

    if whole:
        count = ops.binary("min", ops.binary("max", loop.extent, 0), length)
        return (*lets, *run([Span(const(0, count.dtype), count)]))
    formulas = [update.contribution for _, update in parallel.updates]
    formulas += [
        e for search in parallel.searches for e in (search.condition, *search.values.values())
    ]
    *special, (_, general) = versions(loop, formulas, kernel)
    body = run(general)
    for condition, spans in special:
        body = (If(condition, body, body=run(spans), site=loop.site),)
    return (*lets, *body)


@dataclass
class _Parts:
    """`start`, `step` and `finish` are per slot, and written as if for a single one."""

    before: list[Stmt] = field(default_factory=list)
    start: list[Stmt] = field(default_factory=list)
    step: list[Stmt] = field(default_factory=list)
    finish: list[Stmt] = field(default_factory=list)
    after: list[Stmt] = field(default_factory=list)


class _Chunks:
    def __init__(self, parallel: ParallelLoop, span: Span, length: int) -> None:
        self.parallel, self.span, self.index = parallel, span, parallel.loop.var
        self.length = max(min(length, span.count.hi), 1)
        self.site, self.parts = parallel.loop.site, _Parts()
        name, dtype = self.index.value, self.index.dtype
        self.slot = var(name, "int32", 0, self.length - 1)
        self.repeats = span.count.hi > self.length
        self.chunk = var(f"{name}_chunk", dtype, 0, max(span.count.hi - 1, 0) // self.length)

    def statements(self) -> Body:
        if self.span.count.hi <= 0:
            return ()
        parallel, parts, count = self.parallel, self.parts, self.span.count
        parts.step += self._with_accumulators(parallel.loop.body)
        for scalar, update in parallel.updates:
            total = self._accumulator(scalar, update, parts.before)
            parts.step.append(self._add(total, update, scalar.site))
            parts.after.append(self._apply(scalar, update.op, total))
        for search in parallel.searches:
            self._search(search)
        opening, closing = list[Stmt](), list[Stmt]()
        for scalar, update in parallel.carries:
            total = self._accumulator(scalar, update, opening)
            parts.step.append(self._add(total, update, scalar.site, guard=ops.TRUE))
            closing.append(self._apply(scalar, update.op, total))
        offset = ops.cast(self.slot, count.dtype) + (
            self.chunk * self.length if self.repeats else 0
        )
        values = {
            self.index: self.span.start + offset,
            LIVE: ops.lt(offset, count),
            SLOT: self.slot,
        }
        step: Body = (*opening, *self._for_all_slots(copied(tuple(parts.step), values)), *closing)
        if self.repeats:
            chunks = (count - 1) // self.length + 1
            step = (For(self.chunk, chunks, body=step, site=self.site),)
        start, finish = (
            self._for_all_slots(tuple(x), grow=False) for x in (parts.start, parts.finish)
        )
        body = self._grown((*start, *step, *finish), parts.start)
        body = (*parts.before, *body, *parts.after)
        runs = ops.lt(const(0, count.dtype), count)
        return body if runs is ops.TRUE else (If(runs, body=body, site=self.site),)

    def _for_all_slots(self, body: Body, grow: bool = True) -> Body:
        def along_slots(stmt: Stmt) -> list[Stmt]:
            if isinstance(stmt, Nest):
                return [dataclasses.replace(stmt, axes=(self.slot, *stmt.axes))]
            return [stmt]

        body = rewrite(body, along_slots)
        return self._grown(body, list(statements(body))) if grow else body

    def _grown(self, body: Body, owners: list[Stmt]) -> Body:
        """With an element for each slot in the tiles that these statements allocate."""
        for tile in [stmt.buffer for stmt in owners if isinstance(stmt, Alloc)]:
            kind = Accumulator if isinstance(tile, Accumulator) else Held
            wider = kind(tile.name, tile.dtype, (const(self.length), *tile.shape), "local")
            body = reindexed(body, tile, wider, lambda indices: (self.slot, *indices))
        return body

    def _accumulator(self, scalar: Carried, update: Update, into: list[Stmt]) -> Expr:
        dtype, site = scalar.old.dtype, scalar.site
        total = ops.load(Accumulator(f"{scalar.old.value}_part", dtype, (), "local"), ())
        into += define(total, identity(update.op, dtype), site)
        return total

    @staticmethod
    def _add(total: Expr, update: Update, site: Site, guard: Expr = LIVE) -> Nest:
        value = ops.binary(among_contributions(update.op), total, update.contribution)
        return assign(total, value, site, guard)

    @staticmethod
    def _apply(scalar: Carried, op: str, total: Expr) -> Nest:
        return assign(scalar.element, updated(op, scalar.element, total), scalar.site)

    def _with_accumulators(self, body: Body) -> Body:
        """Reduce into tiles of our own, so that lanes combine their parts once, after the loop."""
        counters = {stmt.var for stmt in statements(body) if isinstance(stmt, For)}
        changing = buffers_written(*statements(body))

        def change(nest: Stmt) -> list[Stmt]:
            if not (isinstance(nest, Nest) and nest.buffer in self.parallel.reductions):
                return [nest]
            if not self.repeats or not nest.target.vars.isdisjoint(counters):
                return [nest]
            update, site = as_reduction(nest), nest.site
            assert update
            kept = tuple(axis for axis in nest.axes if axis not in nest.reduced_axes)
            shape = tuple(const(axis.extent) for axis in kept)
            moving = {LIVE, self.index, *nest.reduced_axes, *counters}
            parts = [part for part in ops.conjuncts(nest.guard) if part is not LIVE]
            steady = all(
                p.vars.isdisjoint(moving) and p.buffers.isdisjoint(changing) for p in parts
            )

            def reduction(op: str, start: Expr, contribution: Expr) -> tuple[Expr, Nest]:
                tile = Accumulator(f"{nest.buffer.name}_part", start.dtype, shape, "local")
                self.parts.before += [
                    Alloc(tile, site=site),
                    Nest(tile, kept, start, kept, site=site),
                ]
                total = ops.load(tile, kept)
                value = ops.binary(op, total, contribution)
                return total, dataclasses.replace(nest, buffer=tile, indices=kept, value=value)

            total, adding = reduction(update.op, identity(update.op, nest.buffer.dtype), update[1])
            result: list[Stmt] = [adding]
            guard = ops.all_of(parts) if steady and not counters else ops.TRUE
            if (parts and not steady) or counters:
                if not (nest.buffer.in_registers and is_inside(nest.target)):
                    # Memory may only be touched where some iteration did.
                    touched, marking = reduction("max", const(0), const(1))
                    guard, result = ops.eq(touched, 1), [adding, marking]
            value = ops.binary(update.op, nest.target, total)
            self.parts.after.append(dataclasses.replace(nest, value=value, axes=kept, guard=guard))
            return result

        return rewrite(body, change)

    def _search(self, search: Search) -> None:
        """Each slot searches its own iterations, as the author wrote. Then the slots compete."""
        parts, best, dtype = self.parts, search.best, self.index.dtype
        site = next(iter(search.values)).site
        # What can be worked out again from the winning iteration's number need not be kept.
        changing = buffers_written(*statements(self.parallel.loop.body))
        starts = {
            v: like(0, v) for v in search.values.values() if not v.buffers.isdisjoint(changing)
        }
        starts |= {best.contest.candidate: best.start} if best else {}
        kept = {value: temporary("kept", value.dtype) for value in starts}
        place, wins = temporary("place", dtype), temporary("wins", "bool")
        for slot, start in ((place, const(-1, dtype)), *((kept[v], starts[v]) for v in kept)):
            parts.start += define(slot, start, site)
        found, condition = ops.le(const(0, dtype), place), search.condition
        if best:
            condition = substitute(condition, {best.name: kept[best.contest.candidate]})
        elif search.takes_first:
            condition = ops.all_of([condition, ops.negate(found)])
        parts.step += define(wins, ops.all_of([LIVE, condition]), site)
        for value, slot in ((self.index, place), *kept.items()):
            parts.step.append(assign(slot, ops.select(wins, value, slot), site))

        def reduced(name: str, op: str, value: Expr, guard: Expr) -> Expr:
            total = temporary(name, value.dtype)
            parts.before += define(total, identity(op, value.dtype), site)
            parts.finish.append(assign(total, ops.binary(op, total, value), site, guard))
            return total

        if best:
            own = kept[best.contest.candidate]
            overall = reduced("best", among_contributions(best.contest.op), own, found)
            found = ops.all_of([found, ops.eq(own, overall)])
        op = "min" if search.takes_first else "max"
        winner = reduced("winner", op, place, found)
        any_found = ops.negate(ops.eq(winner, identity(op, dtype)))
        for scalar, value in search.values.items():
            if value.buffers.isdisjoint(changing):
                value = substitute(value, {self.index: winner})
            else:
                value = reduced(scalar.old.value, "max", kept[value], ops.eq(place, winner))
            parts.after.append(assign(scalar.element, value, site, any_found))
