"""Which copies Hopper's tensor memory accelerator (TMA) can make.

It moves a box of evenly spaced rows into a swizzled panel. Only the spacing is fixed at launch, so
a box may start wherever an address points: a page of a cache is one as well as a tile of a matrix.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Set

from memhammer.frontend import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, terms, var, widened
from memhammer.ir.offsets import global_offset
from memhammer.ir.rewrite import join_digits, loads, substitute, walk
from memhammer.ir.stmt import Body, If, Stmt, rewrite, statements
from memhammer.plan import wgmma
from memhammer.plan.edges import throughout
from memhammer.plan.steps import Ahead, Box, SharedTile, Variant, Work
from memhammer.plan.vectors import WIDEST

FEW_BYTES = 2048  # that the producers' lanes copy in a step without effort
_MOST_ROWS = 256
_HOST_KNOWS = ("const", "var", "sum", "mul", "cast")  # how to compute a stride from these


def with_boxes(stmt: Stmt, panelled: Mapping[Buffer, SharedTile], scalars: Set[Expr]) -> list[Stmt]:
    """`panelled` are the tiles in wgmma's layout, and `scalars` those that a launch knows."""
    if not isinstance(stmt, Ahead) or stmt.full is None:
        return [stmt]
    found = {
        work: _with_edge(_box(work.variants[0], panelled[work.nest.buffer], scalars), work)
        for work in stmt.works
        if work.nest.buffer in panelled and not _has_inner_edges(work.nest)
    }
    return [dataclasses.replace(stmt, boxes={work: box for work, box in found.items() if box})]


def without_lookups(body: Body, in_passes: bool) -> Body:
    """Copies by boxes read their few table entries themselves, and so do copies `in_passes`."""
    issues = [s for s in statements(body) if isinstance(s, Ahead) and s.full and s.lookups]
    if not in_passes and any(work not in step.boxes for step in issues for work in step.works):
        return body
    boxed = {work for step in issues for work in step.works}

    def change(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Ahead) or boxed.isdisjoint(stmt.works):
            return [] if isinstance(stmt, If) and not (stmt.body or stmt.otherwise) else [stmt]
        return [dataclasses.replace(stmt, lookups=frozenset())] if stmt.full else []

    return rewrite(body, change)


def _has_inner_edges(nest: Nest) -> bool:
    """A guard on a remainder, as that of an image's padding, cuts through nearly every tile."""
    guards = (part.args[0] for part in walk(nest.value) if part.op == "select")
    return any(e.op == "floormod" and not e.vars.isdisjoint(nest.axes) for e in walk(*guards))


def bytes_by_lanes(body: Body) -> int:
    """What the producers copy in each step without TMA."""
    steps = statements(body)
    issues = (s for s in steps if isinstance(s, Ahead) and s.full and not s.position.is_const)
    tiles = (work.nest.buffer for s in issues for work in s.works if work not in s.boxes)
    return sum(tile.count * dtypes.size(tile.dtype) for tile in tiles)


def have_odd_pages(body: Body) -> bool:
    """Whether TMA copies pages whose size is no power of two, and leaves the lanes only the edges.
    Each row of an edge then needs a division, and its registers."""
    boxes = (box for s in statements(body) if isinstance(s, Ahead) for box in s.boxes.values())
    indices = (index for box in boxes for entry in loads(box.source) for index in entry.args)
    sizes = (part.args[1] for part in walk(*indices) if part.op == "floordiv")
    is_odd = any(not size.is_const or size.value.bit_count() > 1 for size in sizes)
    return is_odd and bytes_by_lanes(body) <= FEW_BYTES


def _box(variant: Variant, tile: SharedTile, scalars: Set[Expr]) -> Box | None:
    """The tallest box that the copy is made of."""
    nest, read = variant.nest, variant.reads.get(variant.nest.value)
    if not read or read.size != WIDEST or read.guard is not ops.TRUE or nest.guard is not ops.TRUE:
        return None
    extents = nest.buffer.extents
    dims = sorted(
        (d for d, n in enumerate(extents) if n > 1), key=lambda d: -tile.layout.strides[d][-1]
    )
    place = tuple(var("place", "int32", 0, n - 1) if n > 1 else const(0) for n in extents)
    axes = _axes_at(nest, place)
    if len(dims) != 2 or axes is None:
        return None
    (down, along), columns = (place[dim] for dim in dims), tile.layout.sizes[dims[1]][-1]
    offset = substitute(global_offset(read.buffer, read.element.args), axes)
    heights = range(min(down.extent, _MOST_ROWS), 0, -wgmma.CORE_ROWS)
    for rows in (height for height in heights if down.extent % height == 0):
        block, row = _split(down, rows)
        panel, column = _split(along, columns)
        moved = substitute(offset, {down: block * rows + row, along: panel * columns + column})
        moved = ops.cast(join_digits(moved), "int64")
        within = moved - substitute(moved, {row: const(0), column: const(0)}) - widened(column)
        stride = substitute(within, {row: const(1)})
        known = stride.vars <= scalars and all(e.op in _HOST_KNOWS for e in walk(stride))
        if known and stride.hi > 0 and within is stride * widened(row):
            size = dtypes.size(read.buffer.dtype)
            return Box(place, offset, down, along, rows, columns, stride * size)
    return None


def _with_edge(box: Box | None, work: Work) -> Box | None:
    """A guard that only cuts off the last rows, for zeros, is one that TMA can apply itself."""
    general = work.variants[-1]
    nest, value = general.nest, general.nest.value
    if not box or nest.guard is not ops.TRUE or value.op != "select":
        return box
    axes = _axes_at(nest, box.place)
    if not axes or not general.fills_itself(value):
        return box
    guards = ops.conjuncts(value.args[0])
    for guard in (g for g in guards if g.op in ("lt", "le") and throughout(g, nest)):
        left, right = (ops.cast(substitute(side, axes), "int64") for side in guard.args)
        present = join_digits(right - left + int(guard.op == "le")) + widened(box.down)
        others = [throughout(other, nest) for other in guards if other is not guard]
        if present.vars.isdisjoint((box.down, box.along)) and all(others):
            # The hardware faults on a box without a row.
            reaches_last = ops.lt(const(box.down.extent - box.rows, "int64"), present)
            condition = ops.all_of([*filter(None, others), reaches_last])
            return dataclasses.replace(box, present=present, condition=condition)
    return box


def _split(index: Expr, size: int) -> tuple[Expr, Expr]:
    count = index.extent // size
    outer = var("outer", "int32", 0, count - 1) if count > 1 else const(0)
    return outer, var("inner", "int32", 0, size - 1)


def _axes_at(nest: Nest, place: tuple[Expr, ...]) -> dict[Expr, Expr] | None:
    """The point that writes this element, if the axes are the digits of the tile's indices."""
    axes: dict[Expr, Expr] = {}
    for index, coordinate in zip(nest.indices, place, strict=True):
        (parts, constant), step = terms(index), 1
        for axis in sorted(parts, key=parts.__getitem__):
            if axis not in nest.axes or axis in axes or axis.lo or parts[axis] != step:
                return None
            axes[axis] = ops.cast(coordinate // step % axis.extent, axis.dtype)
            step *= axis.extent
        if constant or step != coordinate.extent:
            return None
    return axes if len(axes) == len(nest.axes) else None
