"""What lowering keeps while it writes out one plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.offsets import global_offset
from memhammer.ir.probes import ProbeBuffer
from memhammer.ir.stmt import statements
from memhammer.lower.addresses import shared_offset, slot_offset
from memhammer.lower.emitter import Emitter
from memhammer.lower.registers import Registers
from memhammer.lower.waves import Waves
from memhammer.plan import Plan
from memhammer.plan.effects import effects
from memhammer.plan.steps import Product


class Context:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.threads, self.emitter = plan, plan.threads, Emitter()
        self.written = {buffer for buffer, writes in effects(*statements(plan.body)) if writes}
        self.flat = {
            buffer: Buffer(
                buffer.name,
                buffer.dtype,
                (const(tile.slots * tile.count),),
                "shared",
                offset=tile.offset,
            )
            for buffer, tile in plan.shared.items()
        }
        self.waves = Waves(self.emitter, plan.threads, plan.exchange and self.flat[plan.exchange])
        self.registers = {
            tile: Registers(tile, placed, self.waves) for tile, placed in plan.registers.items()
        }
        probes = (buffer for buffer in self.written if isinstance(buffer, ProbeBuffer))
        for param in (*plan.kernel.function.params, *probes):
            if isinstance(param, Buffer):
                self.flat[param] = flat_argument(param)
        self.alignment: dict[Buffer, int] = {}  # that the widest access to each argument needs
        self.holders: dict[Hashable, Buffer] = {}
        self.aside: dict[tuple[Expr, bool], Buffer] = {}  # holders that a "peek" fills
        self.positions: dict[Expr, Expr] = {}  # what loop indices and names now stand for
        self.tensor_maps: dict[tuple[Expr, int, int], int] = {}  # by stride, rows and width
        self.only_consumers = False  # whether the producers are elsewhere
        self.wave = plan.threads.unit  # among all that are launched
        if plan.roles:
            waves = plan.threads.count // plan.arch.wave + plan.roles.member.extent
            self.wave = var("wave", "int32", 0, waves - 1)
            self.emitter.paired |= {
                self.registers[tile.value].buffer
                for step in statements(plan.body)
                if isinstance(step, Product)
                for tile in step.nest.tiles()
                if dtypes.size(tile.dtype) == 2 and self.registers[tile.value].buffer.count % 2 == 0
            }

    def holder(self, key: Hashable, source: Buffer, count: int) -> Buffer:
        """Registers for what is fetched ahead."""
        if key not in self.holders:
            self.holders[key] = Buffer(
                f"{source.name}_ahead", source.dtype, (const(count),), "local"
            )
        return self.holders[key]

    def locate(
        self, buffer: Buffer, indices: Sequence[Expr], width: int, bindings: Mapping[Expr, Expr]
    ) -> tuple[Buffer, Expr]:
        """The flat buffer and offset of an element in memory."""
        if buffer.scope == "global":
            size = width * dtypes.size(buffer.dtype)
            self.alignment[buffer] = max(self.alignment.get(buffer, 1), size)
            return self.flat[buffer], global_offset(buffer, indices)
        tile = self.plan.shared[buffer]
        return self.flat[buffer], shared_offset(tile, indices) + slot_offset(tile, bindings)


def flat_argument(buffer: Buffer) -> Buffer:
    return dataclasses.replace(buffer, shape=(_span(buffer),), strides=())


def _span(buffer: Buffer) -> Expr:
    """Elements from the first to the last."""
    last = global_offset(buffer, [ops.cast(size, "int64") - 1 for size in buffer.shape])
    return (
        const(max(last.value + 1, 0), last.dtype)
        if last.is_const
        else var(f"{buffer.name}_span", "int64")
    )
