"""Products as matrix instructions."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

from memhammer.arch import Fragment
from memhammer.frontend import Nest
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Expr, const
from memhammer.lower.addresses import slot_offset
from memhammer.lower.context import Context
from memhammer.lower.evaluate import Evaluator
from memhammer.lower.lane_products import add_products
from memhammer.lower.reductions import accumulate
from memhammer.lower.registers import Registers
from memhammer.plan import products, wgmma
from memhammer.plan.steps import Product, RegisterTile
from memhammer.plan.threads import Batch, lane_map

Point = dict[Expr, int]

# This gain makes every float16 subnormal normal, and leaves numbers below the limit finite.
_GAIN, _GAIN_LIMIT = 1024, 64


class Multiplier:
    def __init__(
        self, context: Context, product: Product, nest: Nest, evaluator: Evaluator
    ) -> None:
        self.context, self.product, self.nest, self.evaluator = context, product, nest, evaluator
        self.tiling = tiling = product.tiling
        self.bits = dict(tiling.bits)
        self.a, self.b = products.operands(tiling, nest.value)
        self.batches: dict[Fragment, Batch] = {}
        self.packed: dict[Expr, Expr] = {}
        self.gains: dict[Expr, Expr] = {}  # by factor

    def corners(self, roles: str) -> Iterator[Point]:
        """The first point of each instruction, over these roles and every axis that has none."""
        steps = {axis: list(range(axis.lo, axis.hi + 1)) for axis in self.nest.axes}
        for role in "kmn":  # innermost last
            axis, mask = self.tiling.axes[role], sum(1 << bit for bit in self.bits[role])
            starts = [coordinate for coordinate in steps.pop(axis) if not coordinate & mask]
            steps[axis] = starts if role in roles else starts[:1]
        for point in itertools.product(*steps.values()):
            where = dict(zip(steps, point, strict=True))
            yield {axis: where[axis] for axis in self.nest.axes}

    def slots(self, fragment: Fragment, corner: Mapping[Expr, int]) -> Iterator[Point]:
        for slot in range(fragment.count):
            point = dict(corner)
            for position, (role, bit) in enumerate(fragment.slots):
                point[self.tiling.axes[role]] += (slot >> position & 1) << self.bits[role][bit]
            yield point

    def operand(self, fragment: Fragment, expr: Expr, corner: Point) -> Expr:
        values = [
            self.evaluator.value(expr, self.batch(fragment), p)
            for p in self.slots(fragment, corner)
        ]
        if gain := self.gains.get(expr):
            values = [ops.binary("mul", value, gain) for value in values]
        vector = ops.pack(values)
        if vector not in self.packed:
            self.packed[vector] = self.context.emitter.bind(vector, "fragment")
        return self.packed[vector]

    def lift_subnormals(self) -> Expr | None:
        """Give the factors in registers a gain, if need be. Returns what undoes it in the sum."""
        instruction, emitter = self.tiling.instruction, self.context.emitter
        flushes = self.context.plan.arch.products_flush and instruction.dtype == "float16"
        if not (flushes and self.nest.site.keep_subnormals):
            return None
        inverses = []
        for fragment, factor, roles in (
            (instruction.a, self.a, "km"),
            (instruction.b, self.b, "kn"),
        ):
            if any(buffer.in_registers for buffer in factor.buffers):
                points = (p for corner in self.corners(roles) for p in self.slots(fragment, corner))
                values = (self.evaluator.value(factor, self.batch(fragment), p) for p in points)
                largest = ops.fold("max", (ops.call("fabs", "float16", x) for x in values))
                too_large = ops.negate(ops.lt(largest, _GAIN_LIMIT))
                stays = emitter.bind(ops.call(intrinsics.ANY, "bool", too_large))
                gain = ops.select(stays, const(1, "float16"), const(_GAIN, "float16"))
                self.gains[factor] = emitter.bind(gain, "gain")
                inverses.append(ops.select(stays, const(1, "float32"), const(1 / _GAIN, "float32")))
        return emitter.bind(ops.fold("mul", inverses), "inverse_gain") if inverses else None

    def batch(self, fragment: Fragment) -> Batch:
        if fragment not in self.batches:
            layout = products.fragment_layout(self.tiling, fragment, self.nest.axes)
            self.batches[fragment] = lane_map(self.nest.axes, layout, self.context.threads).batches[
                0
            ]
        return self.batches[fragment]

    def name(self, point: Point) -> tuple[int, ...]:
        return tuple(point.values())[: len(self.nest.indices)]

    def by_each_wave(self, tile: Registers) -> None:
        instruction, emitter = self.tiling.instruction, self.context.emitter
        sums: dict[tuple[int, ...], tuple[Point, Expr]] = {}
        inverse_gain = self.lift_subnormals()
        for corner in self.corners("kmn"):
            if self.name(corner) in sums:
                c = sums[self.name(corner)][1]
            elif inverse_gain:
                c = ops.zeros(dtypes.vector("float32", instruction.d.count))
            else:
                c = ops.pack(
                    [
                        ops.cast(tile.get(self.name(p)), instruction.accumulator)
                        for p in self.slots(instruction.d, corner)
                    ]
                )
            a, b = (
                self.operand(instruction.a, self.a, corner),
                self.operand(instruction.b, self.b, corner),
            )
            d = emitter.bind(ops.call(instruction.name, c.dtype, a, b, c), tile.buffer.name)
            sums[self.name(corner)] = corner, d
        for corner, d in sums.values():
            for slot, point in enumerate(self.slots(instruction.d, corner)):
                value = ops.extract(d, slot)
                if inverse_gain:
                    old = ops.cast(tile.get(self.name(point)), "float32")
                    value = ops.call("fma", "float32", value, inverse_gain, old)
                self.store(tile, point, value)

    def by_each_lane(self, tile: Registers) -> None:
        d = self.tiling.instruction.d
        points = {self.name(p): p for corner in self.corners("mn") for p in self.slots(d, corner)}
        sums = {name: ops.cast(tile.get(name), "float32") for name in points}
        add_products(self, sums)
        for name, point in points.items():
            self.store(tile, point, sums[name])

    def store(self, tile: Registers, point: Point, value: Expr) -> None:
        guard = self.evaluator.value(self.nest.guard, self.batch(self.tiling.instruction.d), point)
        name, value = self.name(point), ops.cast(value, tile.buffer.dtype)
        tile.set(name, value if guard is ops.TRUE else ops.select(guard, value, tile.get(name)))

    def by_wgmma(self, tile: Registers) -> None:
        instruction, emitter = self.tiling.instruction, self.context.emitter
        m, n = self.tiling.axes["m"], self.tiling.axes["n"]
        if self.product.a_in_shared:  # the hardware steps evenly through eights of rows, two a wave
            self.bits["m"] = (0, 1, 2, m.extent.bit_length() - 2)
        step = (
            64
            if n.extent % 64 == 0
            else 32
            if n.extent % 32 == 0
            else 16
            if n.extent % 16 == 0
            else 8
        )
        width = max(w for w in range(step, wgmma.MOST_COLUMNS + 1, step) if n.extent % w == 0)
        zero, started, calls = const(0, instruction.accumulator), set(), []
        for corner in (
            dict(c) | {n: first} for c in self.corners("km") for first in range(n.lo, n.hi, width)
        ):
            columns = (corner | {n: corner[n] + c} for c in range(0, width, instruction.size("n")))
            registers = [
                tile.slots[self.name(p)] for c in columns for p in self.slots(instruction.d, c)
            ]
            adds = registers[0] in started or any(emitter.peek(r) is not zero for r in registers)
            started.add(registers[0])
            a = (
                self._shared_a(corner)
                if self.product.a_in_shared
                else (self.operand(instruction.a, self.a, corner), 0, 0)
            )
            addresses = [ops.address(tile.buffer, register.args[0]) for register in registers]
            calls.append((const(adds, "bool"), *a, *self._shared_b(corner), *addresses))
        emitter.save({tile.buffer})
        emitter.forget({tile.buffer})
        first_use = {call[-1]: call for call in reversed(calls)}.values()
        live = (
            x
            for call in first_use
            if call[0] is ops.TRUE
            for x in call[len(intrinsics.WGMMA_ARGUMENTS) :]
        )
        emitter.effect(intrinsics.WGMMA_FENCE, *live)
        for call in calls:
            emitter.effect(intrinsics.WGMMA, *call)
        emitter.effect(intrinsics.WGMMA_COMMIT)

    def _shared(
        self, element: Expr, corner: Point, rows: Expr | None
    ) -> tuple[Expr, int, int, Expr]:
        """(address, a panel's width in bytes, bytes between panels, the index along a panel)."""
        first = wgmma.corner(element, self.context.threads, rows)
        assert first
        tile, size = self.context.plan.shared[element.value], dtypes.size(element.dtype)
        batch = Batch(dict.fromkeys(corner, const(0)))
        offset = tile.layout.offset(
            [self.evaluator.value(index, batch, corner) for index in first.args]
        )
        inner = next(
            d
            for d, n in enumerate(element.value.extents)
            if tile.layout.strides[d][-1] == 1 and n > 1
        )
        width = tile.layout.sizes[inner][-1]
        address = ops.address(
            self.context.flat[element.value], offset + slot_offset(tile, self.evaluator.bindings)
        )
        return address, width * size, tile.layout.strides[inner][0] * size, element.args[inner]

    def _shared_a(self, corner: Point) -> tuple[Expr, int, int]:
        m = self.tiling.axes["m"]
        address, width, *_ = self._shared(self.a, corner, m)
        return address, width, width * m.extent // 2

    def _shared_b(self, corner: Point) -> tuple[Expr | int, ...]:
        address, width, panels, along = self._shared(self.b, corner, None)
        transposed = self.tiling.axes["n"] in along.vars
        return address, width, width * wgmma.CORE_ROWS, max(panels, 16), const(transposed, "bool")


def multiply(context: Context, product: Product, nest: Nest, evaluator: Evaluator) -> None:
    multiplier = Multiplier(context, product, nest, evaluator)
    assert product.map.layout
    add_into = multiplier.by_wgmma if product.is_wgmma else multiplier.by_each_wave
    if product.tiling.instruction.is_by_lanes:
        add_into = multiplier.by_each_lane
    sums = product.tiling.instruction.accumulator
    if dtypes.is_float(sums) != dtypes.is_float(nest.buffer.dtype):
        add_into = functools.partial(_summed_apart, add_into, nest, sums)
    accumulate(context, nest, product.map.layout, add_into)


def _summed_apart(
    add_into: Callable[[Registers], None], nest: Nest, dtype: str, tile: Registers
) -> None:
    """Integers are summed as floats or the reverse, so only this product's terms may take part."""
    buffer = dataclasses.replace(nest.buffer, dtype=dtype)
    sums = Registers(buffer, RegisterTile(tile.layout), tile.waves)
    for name in sums.slots:
        sums.set(name, const(0, dtype))
    add_into(sums)
    for name in sums.slots:
        tile.set(
            name, ops.binary("add", tile.get(name), ops.cast(sums.get(name), nest.buffer.dtype))
        )
    tile.emitter.forget({sums.buffer})
