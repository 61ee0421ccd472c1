"""The frame of a per-thread function, as the back ends and the simulator need it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from memhammer.ir import dtypes, intrinsics
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.stmt import Alloc, Body, Effect, For, Function, Let, buffers_written, statements

ARCH = "memhammer.arch"
SIGNATURE = "memhammer.signature"
MAY_UNROLL = "memhammer.may_unroll"  # no plan has shaped its loops, so LLVM and ptxas may
COHORTS = "memhammer.cohorts"


def symbols_of(function: Function) -> list[Expr]:
    """The variables that only the arguments' shapes and strides give a value."""
    buffers = [param for param in function.params if isinstance(param, Buffer)]
    sizes = (size for buffer in buffers for size in (*buffer.shape, *buffer.strides))
    return [s for s in dict.fromkeys(sizes) if s.op == "var" and s not in function.params]


def memory_written(body: Body) -> set[Buffer]:
    """By the stores and atomics of per-thread code."""
    inner = list(statements(body))
    calls = (stmt.value for stmt in inner if isinstance(stmt, Effect))
    return buffers_written(*inner) | {
        c.args[0].value for c in calls if c.value == intrinsics.ATOMIC
    }


@dataclass(frozen=True)
class Frame:
    indices: dict[str, Expr]  # "threadIdx.x": variable
    block: tuple[int, int, int]
    body: Body  # of one thread
    shared: tuple[Buffer, ...]
    cohorts: tuple[int, ...] = ()  # the sizes of the groups of waves that wait for each other

    @staticmethod
    def of(function: Function) -> Frame:
        indices, extents, body = {}, {}, function.body
        while len(body) == 1 and isinstance(loop := body[0], For) and loop.thread:
            indices[loop.thread], extents[loop.thread], body = (
                loop.var,
                loop.extent.value,
                loop.body,
            )
        x, y, z = (extents.get(f"threadIdx.{axis}", 1) for axis in "xyz")
        buffers = (stmt.buffer for stmt in statements(body) if isinstance(stmt, Alloc))
        shared = tuple(buffer for buffer in buffers if buffer.scope == "shared")
        cohorts = tuple(map(int, str(function.attrs.get(COHORTS, "")).split()))
        return Frame(indices, (x, y, z), body, shared, cohorts)

    @functools.cached_property
    def is_resident(self) -> bool:
        """Whether a workgroup goes on to other workgroups' tasks."""
        values = (stmt.value for stmt in statements(self.body) if isinstance(stmt, Let))
        return any(value.op == "call" and value.value == intrinsics.DRAW_TASK for value in values)

    def calls(self, name: str) -> list[Expr]:
        """Where an intrinsic is called for its effect."""
        effects = (stmt.value for stmt in statements(self.body) if isinstance(stmt, Effect))
        return [call for call in effects if call.value == name]

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def lds_bytes(self) -> int:
        return max((b.offset + b.count * dtypes.size(b.dtype) for b in self.shared), default=0)
