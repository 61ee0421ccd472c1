"""A nest's expressions at single points, with each vector loaded once, when first needed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping

from memhammer.frontend import Nest
from memhammer.frontend.scans import scanned_by
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import Site
from memhammer.lower import functions
from memhammer.lower.context import Context
from memhammer.lower.registers import Registers
from memhammer.lower.scans import scan
from memhammer.plan.steps import Access, RegisterTile, Variant, Work
from memhammer.plan.threads import Batch, Offsets, ThreadMap
from memhammer.plan.vectors import guarded_reads

NOWHERE = Batch({})
_NO_TARGET = Buffer("scalar", "int32", (), "local")


def inside(axes: Iterable[Expr], batch: Batch, offsets: Offsets) -> Expr:
    """Whether a point lies within the nest; a layout may have lanes to spare."""
    where = batch.at(offsets)
    bounds = ((ops.le(const(a.lo), where[a]), ops.le(where[a], a.hi)) for a in axes)
    return ops.all_of([batch.guard, *itertools.chain(*bounds)])


def moves_with(access: Access) -> list[Expr]:
    """The axes that change what an access gives, the vector's axis last."""
    used = access.element.vars | access.guard.vars
    return sorted(
        (axis for axis in access.map.offsets if axis in used), key=lambda a: a is access.axis
    )


class Evaluator:
    """`bindings` moves a pipelined loop's index ahead. `held` and `lookups` are the reads that
    earlier steps have left in registers."""

    def __init__(
        self,
        context: Context,
        site: Site,
        variant: Variant,
        work: Work | None = None,
        bindings: Mapping[Expr, Expr] | None = None,
        held: frozenset[Expr] = frozenset(),
        lookups: frozenset[Expr] = frozenset(),
    ) -> None:
        self.context, self.site, self.work = context, site, work
        self.variant, self.reads = variant, variant.reads
        self.bindings, self.held, self.lookups = (
            context.positions | dict(bindings or {}),
            held,
            lookups,
        )
        self._values: dict[Hashable, Expr] = {}
        self._vectors: dict[Hashable, Expr] = {}
        self._axes = functools.cache(self._axes_of)
        self._scanned = functools.cache(self._scan)

    def _axes_of(self, expr: Expr) -> frozenset[Expr]:
        guard = self.reads[expr].guard.vars if expr in self.reads else ()
        return expr.vars.union(guard, *map(self._axes, expr.args if expr.buffers else ()))

    def value(self, expr: Expr, batch: Batch = NOWHERE, offsets: Offsets | None = None) -> Expr:
        offsets = offsets or {}
        if expr.op == "var":
            start = batch.start.get(expr)
            return start + offsets[expr] if start else self.bindings.get(expr, expr)
        if not expr.args and expr.op != "load":
            return expr
        used = self._axes(expr)
        key = (expr, batch, *(offset for axis, offset in offsets.items() if axis in used))
        if key not in self._values:
            self._values[key] = self._compute(expr, batch, offsets)
        return self._values[key]

    def _compute(self, expr: Expr, batch: Batch, offsets: Offsets) -> Expr:
        if expr.op == "load" and not expr.value.in_registers:
            return self._memory(expr, batch, offsets)
        if scanned_by(expr):
            indices = [self.value(index, batch, offsets) for index in expr.args[0].args]
            return self._scanned(expr).element(indices)
        if expr.op == "select":
            if self.variant.fills_itself(expr):
                return self.value(expr.args[1], batch, offsets)
            if (condition := self.value(expr.args[0], batch, offsets)).is_const:
                return self.value(expr.args[2 - condition.value], batch, offsets)
        args = [self.value(arg, batch, offsets) for arg in expr.args]
        if expr.op == "load":
            return self.context.registers[expr.value].element(args)
        if expr.op != "call":
            return ops.rebuild(expr, args)
        return functions.expand(expr.value, expr.dtype, args, self.site)

    def _scan(self, call: Expr) -> Registers:
        element, axis = call.args
        terms = self.context.registers[element.value]
        result = Registers(element.value, RegisterTile(terms.layout), self.context.waves)
        # Only its values are used, so it never reaches a buffer.
        values = scan(terms, element.args.index(axis), scanned_by(call))
        self.context.emitter.remember({result.slots[name]: x for name, x in values.items()})
        return result

    def _memory(self, element: Expr, batch: Batch, offsets: Offsets) -> Expr:
        if element in self.lookups:
            # Rings run further ahead than registers, so each kind holds its own entries.
            entry = substitute(element, batch.at(offsets)), bool(self.work and self.work.held)
            return self.context.emitter.read(ops.load(self.context.holders[entry], [const(0)]))
        access = self.reads[element]
        first, position = _vector_of(access, offsets)
        key = (element, batch, *(first[axis] for axis in moves_with(access)))
        if key not in self._vectors:
            take = self._from_holder if element in self.held else self.load
            self._vectors[key] = take(access, batch, first)
        return ops.extract(self._vectors[key], position)

    def place(self, access: Access, batch: Batch, first: Offsets) -> tuple[Buffer, Expr, Expr]:
        """The flat buffer, offset and guard of the vector that starts at `first`."""
        guard = ops.all_of(
            [inside(moves_with(access), batch, first), self.value(access.guard, batch, first)]
        )
        if guard is ops.FALSE:
            return access.buffer, const(0), guard
        lowest = (
            {**first, access.axis: first[access.axis] + access.width - 1}
            if access.backwards and access.axis
            else first
        )
        indices = [self.value(index, batch, lowest) for index in access.element.args]
        return *self.context.locate(access.buffer, indices, access.width, self.bindings), guard

    def load(self, access: Access, batch: Batch, first: Offsets) -> Expr:
        emitter, name = self.context.emitter, access.buffer.name + "_value"
        if access.collective:
            buffer, offset, _ = self.place(access, access.collective.source, first)
            load = access.collective.instruction
            dtype = dtypes.vector(buffer.dtype, load.count)
            return emitter.bind(ops.call(load.name, dtype, ops.address(buffer, offset)), name)
        buffer, offset, guard = self.place(access, batch, first)
        vector = ops.load(buffer, [offset], access.width)
        vector = ops.select(guard, vector, ops.zeros(vector.dtype))
        constant = access.buffer not in self.context.written
        return emitter.read(vector, name) if constant else emitter.bind(vector, name)

    def holding_place(self, access: Access, batch: Batch, first: Offsets) -> tuple[Buffer, Expr]:
        """Where a fetched vector waits. All variants of a copy agree on it."""
        assert self.work
        general = self.work.variants[-1].reads[access.element]
        position, count = access.map.batches.index(batch), len(access.map.batches)
        for axis in moves_with(general):
            offsets = access.map.offsets[axis]
            position, count = (
                position * len(offsets) + offsets.index(first[axis]),
                count * len(offsets),
            )
        return self.context.holder((self.work.map, access.element), access.buffer, count), const(
            position
        )

    def _from_holder(self, access: Access, batch: Batch, first: Offsets) -> Expr:
        holder, position = self.holding_place(access, batch, first)
        return self.context.emitter.bind(ops.load(holder, [position], access.width), holder.name)


def _vector_of(access: Access, offsets: Offsets) -> tuple[dict[Expr, int], int]:
    """The first point of the vector that holds a point, and the point's position in it."""
    first, position = dict(offsets), 0
    if access.collective:
        for slot, (axis, bit) in enumerate(access.collective.slots):
            position |= (first[axis] >> bit & 1) << slot
            first[axis] &= ~(1 << bit)
    elif access.axis:
        position = first[access.axis] % access.width
        first[access.axis] -= position
    return first, access.width - 1 - position if access.backwards else position


def scalar(
    context: Context, expr: Expr, site: Site, bindings: Mapping[Expr, Expr] | None = None
) -> Expr:
    """An expression outside any nest, such as a loop's extent."""
    nest = Nest(_NO_TARGET, (), expr)
    everyone = ThreadMap((NOWHERE,), {}, {})
    reads = {e: Access(e, False, guard, everyone) for e, guard in guarded_reads(nest).items()}
    return Evaluator(context, site, Variant(ops.TRUE, nest, reads, None), bindings=bindings).value(
        expr
    )
