"""Products on fragments where the chip has no matrix unit.

Each lane sums its own elements of the result. It holds their rows of `a` in full. The four lanes
of a quad share columns of `b`, each with a quarter of their depth, and pass pairs to each other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Expr

if TYPE_CHECKING:
    from memhammer.lower.matrix import Multiplier, Point

Name = tuple[int, ...]
_QUAD = 4
_PAIRS_AT_ONCE = 4  # of depth: one 16-byte read of `a`, used up before the next is needed


def add_products(multiplier: Multiplier, sums: dict[Name, Expr]) -> None:
    """Add the whole product to `sums`, which has a float32 for each register of the result."""
    instruction, axes = multiplier.tiling.instruction, multiplier.tiling.axes
    emitter, k = multiplier.context.emitter, axes["k"]
    has_dot2 = instruction.dtype in multiplier.context.plan.arch.dot2
    pairs = sorted(_pairs(multiplier))
    step = 1 << multiplier.bits["k"][0]

    def pair(expr: Expr, role: str, point: Point, depth: int) -> Expr:
        batch = multiplier.batch(getattr(instruction, role))
        ends = (point | {k: depth + i * step} for i in range(2))
        return ops.pack([multiplier.evaluator.value(expr, batch, end) for end in ends])

    def from_quad(held: Expr, lane: int) -> Expr:
        word = ops.call(intrinsics.QUAD_BROADCAST, "int32", ops.reinterpret(held, "int32"), lane)
        return ops.reinterpret(word, dtypes.vector(instruction.dtype, 2))

    def operands(both: Expr) -> list[Expr]:
        """The pair itself, or else its elements as float32."""
        if both not in prepared:
            named = emitter.bind(both, "pair")
            halves = (ops.cast(ops.extract(named, i), "float32") for i in range(2))
            prepared[both] = [named] if has_dot2 else [emitter.bind(half) for half in halves]
        return prepared[both]

    results = [p for c in multiplier.corners("mn") for p in multiplier.slots(instruction.d, c)]
    results.sort(key=lambda point: point[axes["m"]])
    for first in range(0, len(pairs), _PAIRS_AT_ONCE):
        prepared: dict[Expr, list[Expr]] = {}
        for point in results:
            name = multiplier.name(point)
            for depth, start, lane in pairs[first : first + _PAIRS_AT_ONCE]:
                a = operands(pair(multiplier.a, "a", point, depth))
                b = operands(from_quad(pair(multiplier.b, "b", point, start), lane))
                for x, y in zip(a, b, strict=True):
                    call = intrinsics.DOT2 if has_dot2 else "fma"
                    sums[name] = emitter.bind(ops.call(call, "float32", x, y, sums[name]))


def _pairs(multiplier: Multiplier) -> Iterator[tuple[int, int, int]]:
    """Each pair's depth, the depth that names its register of `b`, and the lane that holds it."""
    k, (_, low, high) = multiplier.tiling.axes["k"], multiplier.bits["k"]
    starts = {corner[k] for corner in multiplier.corners("k")}
    for start, lane in itertools.product(starts, range(_QUAD)):
        yield start + ((lane & 1) << low) + (lane >> 1 << high), start, lane
