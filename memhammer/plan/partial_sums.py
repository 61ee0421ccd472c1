"""Put off the cross-lane part of a running sum until the loop is over."""

from __future__ import annotations

from memhammer.frontend import Nest
from memhammer.frontend.kernel import Accumulator
from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer
from memhammer.ir.stmt import Alloc, Body, For, Stmt, While, buffers_read, statements
from memhammer.layout import LaneLayout
from memhammer.plan.finite_factors import finite_factors
from memhammer.plan.layouts import Layouts, project


def crossing_lanes(nest: Nest, layout: LaneLayout) -> int:
    """The lane bits that a reduction has to cross."""
    reduced = nest.reduced_axes
    return sum(1 << i for i, bit in enumerate(layout.bits) if bit and nest.axes[bit[0]] in reduced)


def is_rescaling(nest: Nest) -> bool:
    """`x *= factor`."""
    value = nest.value
    others = [arg for arg in value.args if arg is not nest.target]
    scales = value.op == "mul" and len(others) == 1 and not nest.reduce
    return scales and not any(nest.buffer in expr.buffers for expr in (*others, nest.guard))


def find_partial_sums(body: Body, layouts: Layouts) -> dict[Buffer, tuple[int, str]]:
    """Tiles that a loop only reduces into and rescales, with the lane bits that their reductions
    cross, and the operation.

    Each part of such a tile is rescaled alone, so no factor may be infinite.
    """
    masks: dict[Buffer, set[tuple[int, str]]] = {}
    for nest in statements(body):
        if isinstance(nest, Nest) and nest.reduce:
            layout = layouts.iteration(nest)
            in_place = project(layout, nest.target, nest.axes) == layouts.of(nest.buffer)
            # Integers are added up at once, so that they can stay in scalar registers.
            adds = nest.reduce == "add" and dtypes.is_float(nest.buffer.dtype)
            waits = adds or isinstance(nest.buffer, Accumulator)
            plain = waits and in_place and nest not in layouts.tilings
            mask = crossing_lanes(nest, layout) if plain else 0
            masks.setdefault(nest.buffer, set()).add((mask, nest.reduce))
    found = {tile: kind for tile, (kind, *others) in masks.items() if kind[0] and not others}
    rescalings = [s for s in statements(body) if isinstance(s, Nest) and is_rescaling(s)]
    if any(nest.buffer in found for nest in rescalings):
        for nest in set(rescalings) - finite_factors(body):
            found.pop(nest.buffer, None)
    loops = [list(statements([s])) for s in statements(body) if isinstance(s, For | While)]

    def defers(tile: Buffer, loop: list[Stmt]) -> bool:
        if any(isinstance(stmt, Alloc) and stmt.buffer is tile for stmt in loop):
            return False
        users = [stmt for stmt in loop if tile in buffers_read(stmt)]
        updates = [s for s in users if isinstance(s, Nest) and s.buffer is tile]
        sums = [nest for nest in updates if nest.reduce]
        return bool(sums) and len(users) == sum(bool(n.reduce) or is_rescaling(n) for n in updates)

    return {tile: kind for tile, kind in found.items() if any(defers(tile, loop) for loop in loops)}
