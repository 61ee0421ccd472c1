"""Deal each nest out to threads, and settle its accesses."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from memhammer.arch import Arch
from memhammer.arch.banks import BANK_BYTES
from memhammer.frontend import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr
from memhammer.ir.rewrite import loads
from memhammer.plan import products, vectors, wgmma
from memhammer.plan.atomics import as_contribution
from memhammer.plan.conversions import parts_of
from memhammer.plan.edges import interior
from memhammer.plan.layouts import Layouts
from memhammer.plan.steps import Access, Product, Tiling, Variant, Work
from memhammer.plan.threads import Batch, Digit, ThreadMap, Threads, digit_map, lane_map
from memhammer.plan.vectors import InnerDims

_LINE_BYTES = 128  # of global memory that neighbouring lanes should cover together


@dataclass(frozen=True)
class Dealer:
    arch: Arch
    threads: Threads
    layouts: Layouts
    inner: InnerDims
    counters: frozenset[Expr] = frozenset()  # of the pipelined loops

    def work(
        self, nest: Nest, in_loop: bool, in_step: bool, copy_map: ThreadMap | None = None
    ) -> Work:
        """`in_step` says that all waves reach the nest together."""
        tiling = self.layouts.tilings.get(nest)
        nest, atomic = as_contribution(nest, self.arch)
        condition, inside = interior(nest) or (ops.FALSE, nest)
        if tiling:
            layout = products.fragment_layout(tiling, tiling.instruction.d, nest.axes)
            dealt = lane_map(nest.axes, layout, self.threads)
        elif nest.buffer.in_registers or nest.tiles():
            dealt = lane_map(nest.axes, self.layouts.iteration(nest), self.threads)
            dealt = dealt if nest.buffer.in_registers else self._by_one_wave(dealt)
        else:
            dealt = copy_map or self._copy_map(inside)
            # A wave that keeps to one page of a gather needs one table entry and one base.
            gathers = any(loads(*source.args) for source in nest.sources)
            if gathers and in_loop and self.arch.scalar_loads and not copy_map:
                dealt = digit_map(dealt.digits, dealt.runs, nest.team, self.threads, by_wave=True)
        variants: tuple[Variant, ...] = (self._variant(ops.TRUE, nest, dealt, tiling),)
        if inside is not nest:
            fast = self._variant(condition, inside, dealt, tiling)
            wider = sum(a.width for a in fast.accesses) > sum(a.width for a in variants[0].accesses)
            if wider or (in_loop and dealt.count > 2):
                variants = (fast, *variants)
            if len(variants) > 1 and not wider and self._guards_freely(nest):
                moving = interior(nest, self.counters)
                fasts = [self._variant(*moving, dealt, tiling)] if moving else []
                variants = (*fasts, variants[-1])
        if not tiling:
            return Work(dealt, variants, site=nest.site, atomic=atomic)
        is_wgmma = a_in_shared = False
        if in_step and wgmma.suits(nest, tiling, self.threads, self.arch):
            is_wgmma, a_in_shared = wgmma.operands(nest, tiling, self.threads, self.inner)
        if is_wgmma:
            direct = products.operands(tiling, nest.value)[0 if a_in_shared else 1 :]
            reads = {e: access for e, access in variants[-1].reads.items() if e not in direct}
            variants = (dataclasses.replace(variants[-1], reads=reads),)
        return Product(
            dealt,
            variants,
            site=nest.site,
            tiling=tiling,
            is_wgmma=is_wgmma,
            a_in_shared=a_in_shared,
        )

    def _by_one_wave(self, dealt: ThreadMap) -> ThreadMap:
        """Of the chip's waves that hold the same points, the others must not even read."""
        copies = dealt.layout.copies if dealt.layout else 0
        first = Batch(dealt.batches[0].start, self.threads.zero_in(copies & self.threads.wave_mask))
        return dataclasses.replace(dealt, batches=(first,))

    def _guards_freely(self, nest: Nest) -> bool:
        """A buffer load pays nothing for a guard that no iteration changes, and a tile that hangs
        over such an edge would otherwise never reach the steady loop."""
        sources = (source for source in nest.sources if source.value.scope == "global")
        streams = nest.site.auto_copy and any(source.vars & self.counters for source in sources)
        return streams and "buffer_loads" in self.arch.features

    def _variant(
        self, condition: Expr, nest: Nest, dealt: ThreadMap, tiling: Tiling | None
    ) -> Variant:
        reads: dict[Expr, Access] = {}
        for part, part_map in self._parts(nest, dealt, tiling):
            for element, guard in vectors.guarded_reads(part).items():
                access = self._access(element, False, guard, nest, part_map)
                reads[element] = (
                    _serving_both(access, reads[element]) if element in reads else access
                )
        in_memory = not nest.buffer.in_registers
        write = self._access(nest.target, True, nest.guard, nest, dealt) if in_memory else None
        return Variant(condition, nest, reads, write)

    def _parts(
        self, nest: Nest, dealt: ThreadMap, tiling: Tiling | None
    ) -> Iterator[tuple[Nest, ThreadMap]]:
        if tiling is None:
            yield nest, dealt
            return
        self.layouts.tilings[nest] = tiling
        for layout, (expr,) in parts_of(nest, self.layouts):
            part = dataclasses.replace(nest, value=expr, guard=ops.TRUE)
            yield part, lane_map(nest.axes, layout, self.threads)

    def _access(
        self, element: Expr, writes: bool, guard: Expr, nest: Nest, dealt: ThreadMap
    ) -> Access:
        access = vectors.plan_access(element, writes, guard, nest, dealt, self.inner)
        return vectors.with_collective(
            access, nest, self.arch.collective_loads, self.threads, self.inner
        )

    def _copy_map(self, nest: Nest) -> ThreadMap:
        """Consecutive threads take consecutive vectors of the global side, whichever that is.

        Where the other side runs along another axis, each thread takes a small block and transposes
        it in registers.
        """
        runs = dict.fromkeys(nest.axes, 1)
        sides = self._sides(nest)
        if not sides:
            return digit_map(
                [Digit(a, a.extent, 1) for a in reversed(nest.axes)], runs, nest.team, self.threads
            )
        size = self.threads.members(nest.team)[1]
        main, lead, runs[sides[0][1]] = sides[0]
        strides = {a: vectors.stride_along(main, a, self.inner) for a in reversed(nest.axes)}
        order = sorted(strides, key=lambda axis: strides[axis] or math.inf)
        turned = next((side for side in sides if side[1] is not lead), None)
        if turned is None:
            runs[lead] = max(
                runs[lead], *(min(w, _share(nest, size)) for *_, w in sides if runs[lead] > 1), 1
            )
            return digit_map(
                [Digit(a, a.extent // runs[a], runs[a]) for a in order],
                runs,
                nest.team,
                self.threads,
            )
        other, across, width = turned
        word = BANK_BYTES // dtypes.size(other.dtype)
        runs[across] = min(width, max(_share(nest, size) // runs[lead], word, 1))
        if runs[across] == 1 and len(order) > 2:  # nothing is turned, so follow global memory
            digits = [Digit(axis, axis.extent // runs[axis], runs[axis]) for axis in order]
            return digit_map(digits, runs, nest.team, self.threads)
        line = _LINE_BYTES // dtypes.size(sides[0][0].dtype) // runs[lead]
        first = (
            math.gcd(line, lead.extent // runs[lead])
            if runs[across] > 1
            else lead.extent // runs[lead]
        )
        digits = [
            Digit(lead, first, runs[lead]),
            Digit(across, across.extent // runs[across], runs[across]),
            Digit(lead, lead.extent // runs[lead] // first, runs[lead] * first),
            *(Digit(axis, axis.extent, 1) for axis in order if axis not in (lead, across)),
        ]
        return digit_map(digits, runs, nest.team, self.threads)

    def _sides(self, nest: Nest) -> list[tuple[Expr, Expr, int]]:
        """(element, its fastest axis, its widest vector) for full-size accesses, global first."""
        guards = {nest.target: nest.guard, **vectors.guarded_reads(nest)}
        found = []
        for element in _spanning([nest.target, *loads(nest.value)], nest.axes):
            axis = vectors.fastest_axis(element, nest.axes, self.inner)
            if axis and element in guards:
                most = vectors.widest(element.value, nest)
                width = vectors.provable_width(element, guards[element], axis, most, self.inner)[0]
                found.append((element, axis, width))
        return sorted(found, key=lambda side: side[0].value.scope != "global")


def _serving_both(first: Access, second: Access) -> Access:
    """One access for an element, such as a mask, that a product needs in two layouts."""
    guard = min(first.guard, second.guard, key=lambda guard: len(ops.conjuncts(guard)))
    return Access(first.element, False, guard, first.map, limit="it is needed in two layouts")


def _share(nest: Nest, threads: int) -> int:
    """The power of two nearest below the elements that each thread gets."""
    return 1 << max((nest.points // threads).bit_length() - 1, 0)


def _spanning(elements: Sequence[Expr], axes: Sequence[Expr]) -> list[Expr]:
    def span(element: Expr) -> int:
        return math.prod(axis.extent for axis in axes if axis in element.vars)

    sources = [element for element in elements[1:] if not element.value.in_registers]
    largest = max(map(span, sources), default=0)
    return [elements[0], *(element for element in reversed(sources) if span(element) == largest)]
