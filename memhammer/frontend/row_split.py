"""Give each wave some rows of the fragments, where a program has products but names no wave.

The result is the program that an author who names waves would have written, so it is planned alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from memhammer.frontend.kernel import Kernel, Nest, Phase, Team
from memhammer.frontend.normalize import reaxed
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.rewrite import loads, transform
from memhammer.ir.stmt import Alloc, Stmt, rewrite, statements, with_exprs

_FRAGMENT_ROWS = 16
_USUAL_WAVES, _MOST_WAVES = 4, 8
_ELEMENTS_FOR_A_WAVE = 4096  # of accumulators, beyond which registers run short

Rows = dict[Buffer, int]  # the dimension of each tile that is shared out


def with_waves_for_products(kernel: Kernel) -> Kernel:
    allocs = [stmt for stmt in statements(kernel.body) if isinstance(stmt, Alloc)]
    sums = [alloc for alloc in allocs if alloc.buffer.scope == "wmma.accumulator"]
    if kernel.units or not sums:
        return kernel
    largest = max(sums, key=lambda alloc: alloc.buffer.count)
    elements = sum(alloc.buffer.count for alloc in sums)
    wanted = _USUAL_WAVES if elements <= _USUAL_WAVES * _ELEMENTS_FOR_A_WAVE else _MOST_WAVES
    options = []
    for dim, size in enumerate(largest.buffer.extents):
        blocks = size // _FRAGMENT_ROWS
        if size % _FRAGMENT_ROWS == 0 and (rows := _connected(kernel, largest.buffer, dim)):
            options.append((min(blocks & -blocks, wanted), -dim, rows))
    waves, _, rows = max(options, key=lambda option: option[:2], default=(1, 0, {}))
    if waves > 1:
        return _split(kernel, rows, waves)
    if elements <= _ELEMENTS_FOR_A_WAVE:
        return kernel
    warning = largest.site.warning(
        "a single wave does all the work, since no dimension of its tiles can be shared out",
        "name the waves with a threadIdx.y loop",
        largest.buffer,
    )
    return dataclasses.replace(kernel, warnings=(*kernel.warnings, warning))


def _tile_accesses(stmt: Stmt) -> list[Expr]:
    found = loads(*stmt.exprs(), *([stmt.target] if isinstance(stmt, Nest) else []))
    return [access for access in found if access.value.in_registers]


def _connected(kernel: Kernel, tile: Buffer, dim: int) -> Rows | None:
    """The tiles whose rows meet those of this one, if no value passes from row to row."""
    rows, size, known = {tile: dim}, tile.extents[dim], 0
    while known < (known := len(rows)):
        for stmt in statements(kernel.body):
            accesses = _tile_accesses(stmt)
            if not (axes := {a.args[rows[a.value]] for a in accesses if a.value in rows}):
                continue
            axis = axes.pop()
            if axes or not isinstance(stmt, Nest) or axis not in stmt.axes:
                return None
            if axis in stmt.reduced_axes or (axis.lo, axis.extent) != (0, size):
                return None
            for access in (access for access in accesses if axis in access.vars):
                dims = [d for d, index in enumerate(access.args) if axis in index.vars]
                if dims != [rows.setdefault(access.value, dims[0])]:
                    return None
                if access.args[dims[0]] is not axis or access.value.extents[dims[0]] != size:
                    return None
    return rows


def _split(kernel: Kernel, rows: Rows, waves: int) -> Kernel:
    wave = var("ty", "int32", 0, waves - 1)

    def shrunk(tile: Buffer) -> Buffer:
        sizes = (n // waves if d == rows[tile] else n for d, n in enumerate(tile.extents))
        return dataclasses.replace(tile, shape=tuple(map(const, sizes)))

    parts = {tile: shrunk(tile) for tile in rows}

    def change(stmt: Stmt) -> Iterator[Stmt]:
        shared_out = [access for access in _tile_accesses(stmt) if access.value in rows]
        if isinstance(stmt, Alloc):
            yield dataclasses.replace(stmt, buffer=parts.get(stmt.buffer, stmt.buffer))
        elif isinstance(stmt, Nest) and shared_out:
            yield own_rows(stmt, shared_out[0].args[rows[shared_out[0].value]])
        else:
            yield stmt

    def own_rows(nest: Nest, axis: Expr) -> Nest:
        own = var(axis.value, "int32", 0, axis.extent // waves - 1)

        def in_part(access: Expr) -> Expr:
            if access.op != "load" or access.value not in rows:
                return access
            return ops.load(parts[access.value], [own if i is axis else i for i in access.args])

        target = in_part(nest.target)
        nest = with_exprs(nest, lambda expr: transform(expr, in_part, lambda part: part.buffers))
        if nest.buffer in rows:
            nest = dataclasses.replace(nest, buffer=target.value, indices=target.args)
        axes = [own if a is axis else a for a in nest.axes]
        nest = reaxed(nest, {axis: wave * own.extent + own}, axes)
        return dataclasses.replace(nest, team=Team.EACH)

    phase = Phase(order=(wave,), body=rewrite(kernel.body, change))
    note = f"the rows of the products are shared out among {waves} waves"
    units, notes = {"threadIdx.y": wave}, (*kernel.notes, note)
    return dataclasses.replace(kernel, units=units, body=(phase,), notes=notes)
