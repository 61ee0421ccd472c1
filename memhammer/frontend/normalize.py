"""Give each nest the plainest axes, whichever way its loops and indices were written."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from memhammer.frontend.analysis import implies
from memhammer.frontend.checks import check_tile_sizes
from memhammer.frontend.kernel import Kernel, Nest
from memhammer.frontend.reductions import as_atomic, as_reduction
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, terms, var
from memhammer.ir.rewrite import join_digits, substitute, transform, walk
from memhammer.ir.stmt import Alloc, Body, For, If, Stmt, rewrite, with_exprs
from memhammer.ir.updates import among_contributions, identity, updated

# Points that one unit unrolls. A larger nest becomes a loop, where its tiles allow that.
_WAVE_POINTS = 1 << 14
_THREAD_POINTS = 1 << 9
_ONE_THREAD_POINTS = 1 << 6
_REDUCTION_RESULTS = 1 << 10


def normalize(body: Body, kernel: Kernel) -> Body:
    def change(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Nest):
            yield from _limited(_fused(_without_unit_axes(stmt)), kernel)
        elif not (isinstance(stmt, If) and stmt.condition.is_const):
            yield stmt
        else:
            yield from stmt.body if stmt.condition is ops.TRUE else stmt.otherwise

    check_tile_sizes(body)
    return rewrite(body, change)


def reaxed(nest: Nest, values: Mapping[Expr, Expr], axes: Sequence[Expr]) -> Nest:
    changed = with_exprs(nest, lambda expr: join_digits(substitute(expr, values)))
    return dataclasses.replace(changed, axes=tuple(axes))


def _without_unit_axes(nest: Nest) -> Nest:
    units = {axis: const(axis.lo) for axis in nest.axes if axis.extent == 1}
    return reaxed(nest, units, [axis for axis in nest.axes if axis not in units])


def _divisions(nest: Nest) -> list[Expr]:
    return [e for e in walk(*nest.exprs()) if e.op in ("floordiv", "floormod")]


def _fused(nest: Nest) -> Nest:
    """Undo splits: `io * 16 + ii` everywhere becomes one axis."""
    sums = [terms(ops.cast(e, "int64"))[0] for e in walk(*nest.exprs()) if e.op == "sum"]
    for outer, inner in itertools.permutations(nest.axes, 2):
        high, low = ops.cast(outer, "int64"), ops.cast(inner, "int64")
        if any(low in parts and parts.get(high) == parts[low] * inner.extent for parts in sums):
            axis = var(inner.value, "int32", 0, outer.extent * inner.extent - 1)
            axes = [axis if a is inner else a for a in nest.axes if a is not outer]
            fused = reaxed(nest, {outer: axis // inner.extent, inner: axis % inner.extent}, axes)
            if len(_divisions(fused)) <= len(_divisions(nest)) and axis.hi < 1 << 30:
                return _fused(fused)
    return nest


def _split(nest: Nest, accesses: Sequence[Expr], ragged: bool = False) -> Nest:
    """Undo fusions: an axis that these accesses take apart with // and % becomes two.

    With `ragged`, also where that needs a guard.
    """
    for part in walk(*accesses):
        if (
            part.op in ("floordiv", "floormod")
            and part.args[0] in nest.axes
            and part.args[1].is_const
        ):
            axis, size = part.args[0], part.args[1].value
            if 1 < size < axis.extent and (ragged or axis.extent % size == 0) and axis.lo == 0:
                outer = var(f"{axis.value}_outer", "int32", 0, axis.hi // size)
                inner = var(axis.value, "int32", 0, size - 1)
                values = {axis: outer * size + inner}
                axes = [new for a in nest.axes for new in ((outer, inner) if a is axis else (a,))]
                parted = reaxed(nest, values, axes)
                guard = ops.all_of([ops.le(values[axis], axis.hi), parted.guard])
                parted = dataclasses.replace(parted, guard=guard)
                return _split(parted, [substitute(a, values) for a in accesses], ragged)
    return nest


def _limited(nest: Nest, kernel: Kernel) -> Iterator[Stmt]:
    """Peel a loop off a nest that is too large to unroll."""
    fixed = {v for tile in nest.tiles() for v in tile.vars}
    free = [axis for axis in nest.axes if axis not in fixed]
    most = _THREAD_POINTS if kernel.per_thread else _WAVE_POINTS
    most *= max(kernel.threads // 128, 1)
    reduced = nest.reduced_axes
    if kernel.runs_in_one_thread(nest) and not fixed:
        most = _ONE_THREAD_POINTS
    elif not reduced and not fixed:
        most = max(most, _WAVE_POINTS) if nest.site.auto_copy else most
        most *= 1 if kernel.per_thread else kernel.unit_count
    elif nest.buffer.scope == "wmma.accumulator":
        most *= 128
    results = nest.points // math.prod(axis.extent for axis in reduced)
    if reduced and not nest.buffer.in_registers and results > _REDUCTION_RESULTS:
        if spatial := [axis for axis in free if axis not in reduced]:
            free, most = spatial, nest.points * _REDUCTION_RESULTS // results
    if nest.points <= most or not free:
        yield from _with_plain_target(nest)
        return
    axis = free[0]
    size = 1 << max((most * axis.extent // nest.points).bit_length() - 1, 0)
    outer = var(f"{axis.value}_step", "int32", 0, axis.hi // size)
    inner = var(axis.value, "int32", 0, size - 1)
    part = reaxed(
        nest, {axis: outer * size + inner}, [inner if a is axis else a for a in nest.axes]
    )
    inside = ops.all_of([ops.le(outer * size + inner, axis.hi), part.guard])
    body = tuple(_limited(_without_unit_axes(dataclasses.replace(part, guard=inside)), kernel))
    yield For(outer, const(outer.extent), body=body, site=nest.site)


def _with_plain_target(nest: Nest) -> Iterator[Stmt]:
    if nest.guard is ops.FALSE:
        return
    if nest.reduced_axes:
        atomic = as_atomic(nest) if nest.site.atomic else None
        update = atomic[0] if atomic else as_reduction(nest)
        if update is None:  # its guard lets only one point along those axes store
            yield _in_order(nest)
            return
        op, contribution = update
        nest = dataclasses.replace(nest, reduce=among_contributions(op), value=contribution)
        if not nest.buffer.in_registers:
            yield from _through_registers(nest, op)
            return
    if not nest.buffer.in_registers:
        yield _under_branch(nest if nest.tiles() else _split(nest, [nest.target, *nest.sources]))
    elif inverted := _over_coordinates(_split(nest, [nest.target], ragged=True)):
        yield _under_branch(inverted)
    else:
        yield _in_order(nest)


def _under_branch(nest: Nest) -> Stmt:
    """Test once the parts of the guard that no axis changes."""
    outside: list[Expr] = []
    inside: list[Expr] = []
    for part in ops.conjuncts(nest.guard):
        steady = part.vars.isdisjoint(nest.axes) and not (inside and part.buffers)
        (outside if steady else inside).append(part)
    nest = dataclasses.replace(nest, guard=ops.all_of(inside))
    return If(ops.all_of(outside), body=(nest,), site=nest.site) if outside else nest


def _through_registers(nest: Nest, op: str) -> Iterator[Stmt]:
    """Reduce into a register tile, then update memory once."""
    axes = tuple(axis for axis in nest.axes if axis not in nest.reduced_axes)
    fragments = any(tile.value.scope in ("wmma.matrix_a", "wmma.matrix_b") for tile in nest.tiles())
    scope = "wmma.accumulator" if fragments else "local"
    shape = tuple(const(axis.extent) for axis in axes)
    tile = Buffer(f"{nest.buffer.name}_partial", nest.value.dtype, shape, scope)
    start = Nest(tile, axes, identity(nest.reduce, tile.dtype), axes, site=nest.site)
    # Memory may only be touched where some iteration's guard holds. Mostly the first one's does.
    guard = substitute(nest.guard, {axis: const(axis.lo) for axis in nest.reduced_axes})
    ordered = axes + nest.reduced_axes
    if guard is not nest.guard and (guard.buffers or not implies([nest.guard], guard)):
        touched = Buffer(f"{nest.buffer.name}_touched", "int32", shape, "local")
        yield Alloc(touched, site=nest.site)
        yield Nest(touched, axes, const(0), axes, site=nest.site)
        yield _under_branch(
            Nest(touched, axes, const(1), ordered, nest.guard, "max", site=nest.site)
        )
        guard = ops.eq(ops.load(touched, axes), 1)
    value = updated(op, nest.target, start.target)
    yield Alloc(tile, site=nest.site)
    yield start
    yield _under_branch(dataclasses.replace(nest, buffer=tile, indices=axes, axes=ordered))
    yield _under_branch(Nest(nest.buffer, nest.indices, value, axes, guard, site=nest.site))


def _over_coordinates(nest: Nest) -> Nest | None:
    """Invert the target's index map, so that each register can ask which iteration writes it."""
    solved: dict[Expr, Expr] = {}
    coordinates, conditions = [], []
    for dim, (written, size) in enumerate(zip(nest.indices, nest.buffer.extents, strict=True)):
        index = substitute(written, solved)
        if index.lo >= size or index.hi < 0:
            cause = f"index {index} lies outside dimension {dim}, of size {size}"
            raise nest.site.error(cause, "enlarge the tile or correct the index", nest.buffer)
        digits = {atom: c for atom, c in terms(index)[0].items() if atom.vars & set(nest.axes)}
        if not all(atom in nest.axes for atom in digits):
            return None
        name = next(iter(digits)).value if digits else f"x{dim}"
        coordinate = var(name, "int32", max(index.lo, 0), min(index.hi, size - 1))
        coordinates.append(coordinate)
        rest = coordinate - substitute(index, {a: const(a.hi * (c < 0)) for a, c in digits.items()})
        conditions.append(ops.le(const(0), rest))
        order = sorted(digits, key=lambda a: -abs(digits[a]))
        for position, axis in enumerate(order):
            step = abs(digits[axis])
            if sum(abs(digits[lower]) * lower.hi for lower in order[position + 1 :]) >= step:
                return None
            conditions.append(ops.le(rest // step, axis.hi))
            solved[axis] = rest // step if digits[axis] > 0 else axis.hi - rest // step
            rest %= step
        conditions.append(ops.eq(rest, 0))
    inverted = reaxed(nest, solved, [*coordinates, *nest.reduced_axes])
    guard = ops.all_of([*conditions, inverted.guard])
    target = ops.load(nest.buffer, coordinates)
    value = transform(inverted.value, lambda e: target if e is inverted.target else e)
    return dataclasses.replace(inverted, indices=target.args, value=value, guard=guard)


def _in_order(nest: Nest) -> Stmt:
    """Plain loops round a single store, for a register index that has no inverse."""
    value = ops.binary(nest.reduce, nest.target, nest.value) if nest.reduce else nest.value
    body = tuple(_with_plain_target(dataclasses.replace(nest, axes=(), reduce="", value=value)))
    for axis in reversed(nest.axes):
        body = (For(axis, const(axis.extent), body=body, site=nest.site),)
    return body[0]
