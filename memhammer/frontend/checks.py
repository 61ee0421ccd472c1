"""Refusals that hold for every architecture."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

from memhammer.frontend.kernel import Kernel, Nest
from memhammer.frontend.variance import Variance
from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import walk
from memhammer.ir.stmt import Alloc, Body, Function, Site, statements

_MOST_THREADS = 1024  # in a workgroup, on every chip
# No chip comes near these. They spare the planner, which enumerates a tile's elements.
_MOST_SHARED_BYTES = 1 << 20
_MOST_REGISTER_ELEMENTS = 1 << 18


def is_known_at_launch(expr: Expr) -> bool:
    """Whether the runtime can work it out from the arguments' sizes, strides and scalars."""
    return not any(
        part.op in ("load", "call", "reinterpret")
        or (part.op == "cast" and dtypes.is_float(part.args[0].dtype + part.dtype))
        for part in walk(expr)
    )


def check_header(function: Function) -> None:
    fix = "use only arithmetic on sizes, strides and scalar parameters"
    for assumption in function.assumptions:
        if not is_known_at_launch(assumption):
            raise Site().error(f"the assumption {assumption} cannot be checked at launch", fix)
    for param in function.params:
        if isinstance(param, Buffer):
            if not all(map(is_known_at_launch, (*param.shape, *param.strides))):
                raise Site().error("its shape or strides cannot be checked at launch", fix, param)


def check_unit_count(extents: Mapping[str, int]) -> None:
    if (count := math.prod(extents.values())) > _MOST_THREADS:
        who = "threads" if "threadIdx.x" in extents else "waves"
        cause = f"a workgroup has {count} {who}, and a chip allows {_MOST_THREADS} threads"
        raise Site().error(cause, f"use fewer {who}, and more workgroups")


def check_tile_sizes(body: Body) -> None:
    for alloc in (stmt for stmt in statements(body) if isinstance(stmt, Alloc)):
        tile = alloc.buffer
        size = tile.count * dtypes.size(tile.dtype)
        if tile.in_registers and tile.count > _MOST_REGISTER_ELEMENTS:
            cause = f"its {tile.count} elements are far more than a wave's registers hold"
        elif not tile.in_registers and size > _MOST_SHARED_BYTES:
            cause = f"its {size} bytes are far more than any chip's LDS holds"
        else:
            continue
        raise alloc.site.error(cause, "use a smaller tile in a loop", tile)


def check_workgroups(kernel: Kernel, commuting: Container[Buffer]) -> None:
    """Workgroups run in no order, so they may only share an element whose value they agree on,
    or that they all update alike, as in the `commuting` buffers."""
    for axis, (index, extent) in kernel.grid.items():
        if extent.hi < 2:
            continue
        variance = Variance(kernel.body, [index], {})
        for nest in statements(kernel.body):
            if isinstance(nest, Nest) and nest.buffer.scope == "global":
                if nest.site.atomic and nest.buffer in commuting:
                    continue
                apart = variance.control[nest] or variance.of(nest.guard, *nest.indices)
                if not apart and (variance.of(nest.value) or nest.target in nest.sources):
                    raise nest.site.error(
                        f"all workgroups along {axis} write the same elements, in no order",
                        "give each its own elements, and combine them in a second kernel; or only "
                        "add to these here, or take extremes, which is atomic",
                        nest.buffer,
                    )
