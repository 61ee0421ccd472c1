"""Load rows of memory into register tiles: to reduce them across lanes, and to read them once."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator

from memhammer.frontend.analysis import implies
from memhammer.frontend.kernel import Held, Kernel, Nest
from memhammer.ir import ops
from memhammer.ir.expr import Expr, const, like, var
from memhammer.ir.rewrite import guarded_loads, is_inside, loads, replace_load, substitute, walk
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Stmt,
    buffers_written,
    statements,
    with_bodies,
    with_exprs,
)

_FEWEST_POINTS = 16
_FEW_RESULTS = 32  # a reduction with more can give each lane results of its own

# An element and its guard on standard axes, and how often the body has written what they read.
_Key = tuple[Expr, Expr, int]


@functools.cache
def _standard_axis(position: int, extent: int) -> Expr:
    return var(f"x{position}", "int32", 0, extent - 1)


def hold_rows(body: Body, kernel: Kernel) -> Body:
    return body if kernel.per_thread else _Holder(body, kernel).block(body)


class _Holder:
    def __init__(self, body: Body, kernel: Kernel) -> None:
        self.kernel, self.written = kernel, buffers_written(*statements(body))
        self.facts = [
            ops.lt(ops.cast(x, extent.dtype), extent) for x, extent in kernel.grid.values()
        ]

    def block(self, body: Body) -> Body:
        body = tuple(with_bodies(stmt, self.block) for stmt in body)
        writes: Counter[object] = Counter()
        reads: list[dict[Expr, tuple[_Key, bool]]] = []
        stored: list[_Key | None] = []
        for stmt in body:
            spans = isinstance(stmt, Nest) and self._may_hold(stmt)
            reads.append(
                dict(self._reads(stmt, writes)) if isinstance(stmt, Nest) and spans else {}
            )
            writes.update(buffers_written(*statements([stmt])))
            plain = (
                isinstance(stmt, Nest) and spans and not stmt.reduced_axes and not stmt.site.atomic
            )
            stored.append(
                _key(stmt, stmt.target, stmt.guard, writes)
                if isinstance(stmt, Nest) and plain
                else None
            )
        uses = Counter(key for found in reads for key, _ in found.values())
        tiles: dict[_Key, Held] = {}
        result: list[Stmt] = []
        for stmt, found, key in zip(body, reads, stored, strict=True):
            if isinstance(stmt, Nest):
                for element, (row, needed) in found.items():
                    if row not in tiles and (needed or uses[row] > 1):
                        guard = substitute(row[1], {s: a for a, s in _standard(stmt).items()})
                        tiles[row] = _filled(stmt, element, element, guard, result)
                    if row in tiles:
                        stmt = _reading(stmt, element, tiles[row])
                if key and uses[key]:
                    tiles[key] = _filled(stmt, stmt.target, stmt.value, stmt.guard, result)
                    stmt = dataclasses.replace(stmt, value=ops.load(tiles[key], _axes(stmt)))
            result.append(stmt)
        return tuple(result)

    def _may_hold(self, nest: Nest) -> bool:
        named = any(tile.value.scope != "local" for tile in nest.tiles()) or nest.site.auto_copy
        return not named and _FEWEST_POINTS <= nest.points <= self.kernel.row_points

    def _reads(
        self, nest: Nest, writes: Counter[object]
    ) -> Iterator[tuple[Expr, tuple[_Key, bool]]]:
        """Each read that spans the nest, with its key and whether it needs a tile in any case."""
        axes, reduced = set(_axes(nest)), set(nest.reduced_axes) & set(_axes(nest))
        reads = guarded_loads(nest.guard, (*nest.indices, nest.value))
        rows = [e for e in reads if not e.value.in_registers and e.vars >= axes]
        rows = [e for e in rows if not (nest.site.atomic and e is nest.target)]
        rows = [e for e in rows if not _is_packed(e, axes)] or (rows if reduced else [])
        sweeps = reduced and not any(tile.vars & reduced for tile in nest.tiles())
        for element in rows:
            guard = self._cheapest_guard(element, reads[element])
            if any(not buffer.in_registers for buffer in guard.buffers):
                continue
            few = nest.points < _FEW_RESULTS * _points(reduced)
            along = bool(element.args) and element.args[-1].vars & reduced
            spreads = sweeps and (few or (along and element.value.scope == "global"))
            chunked = isinstance(nest.buffer, Held) or any(
                isinstance(t.value, Held) for t in nest.tiles()
            )
            if self.kernel.is_wide or spreads or chunked:
                scatters = element in loads(*nest.indices)
                widens = scatters or guard is not reads[element]
                needed = spreads or widens or nest.buffer.in_registers
                yield element, (_key(nest, element, guard, writes), bool(needed))

    def _cheapest_guard(self, element: Expr, guard: Expr) -> Expr:
        """A guard that depends on data splits vectors. A read that is surely inside needs none."""
        if not guard.buffers or element.value in self.written or element.value.scope != "global":
            return guard
        if any(index.buffers for index in element.args):
            return guard
        plain = ops.all_of(part for part in ops.conjuncts(guard) if not part.buffers)
        pairs = zip(element.args, element.value.shape, strict=True)
        wide = [(ops.cast(index, "int64"), ops.cast(size, "int64")) for index, size in pairs]
        inside = ops.all_of(x for i, n in wide for x in (ops.le(like(0, i), i), ops.lt(i, n)))
        return plain if is_inside(element) or implies([plain, *self.facts], inside) else guard


def _points(axes: set[Expr]) -> int:
    return functools.reduce(lambda count, axis: count * axis.extent, axes, 1)


def _axes(nest: Nest) -> tuple[Expr, ...]:
    return tuple(axis for axis in nest.axes if axis.extent > 1)


def _is_packed(element: Expr, axes: set[Expr]) -> bool:
    """Whether several points share an element, as in `Words[k // 8]`."""
    return any(part.op == "floordiv" and part.vars & axes for part in walk(element)) and not any(
        part.op == "floormod" and part.vars & axes for part in walk(element)
    )


def _standard(nest: Nest) -> dict[Expr, Expr]:
    return {axis: _standard_axis(i, axis.extent) for i, axis in enumerate(_axes(nest))}


def _key(nest: Nest, element: Expr, guard: Expr, writes: Counter[object]) -> _Key:
    values = {axis: const(0) for axis in nest.axes} | _standard(nest)
    age = sum(writes[buffer] for buffer in element.buffers | guard.buffers)
    return substitute(element, values), substitute(guard, values), age


def _filled(nest: Nest, element: Expr, value: Expr, guard: Expr, into: list[Stmt]) -> Held:
    axes, site = _axes(nest), dataclasses.replace(nest.site, atomic=False)
    shape = tuple(const(axis.extent) for axis in axes)
    tile = Held(f"{element.value.name}_row", element.dtype, shape, "local")
    value = ops.select(guard, value, like(0, value))
    into += [Alloc(tile, site=site), Nest(tile, axes, value, nest.axes, site=site)]
    return tile


def _reading(nest: Nest, element: Expr, tile: Held) -> Nest:
    return with_exprs(nest, lambda expr: replace_load(expr, element, ops.load(tile, _axes(nest))))
