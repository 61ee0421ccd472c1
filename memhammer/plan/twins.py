"""Shared tiles that products read both ways, as a backward pass does.

A lane holds a run along a product's depth, and a tile is contiguous in one dimension only. Where
the chip has no load that transposes, the tile gets a twin that is written along with it and laid
out the other way. If there is no room for one, or the tile is computed in registers, lanes load
across the depth and transpose in registers (`products.choose_bits`).
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from memhammer.arch import Arch
from memhammer.frontend import Nest, Phase
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.rewrite import loads, transform
from memhammer.ir.stmt import Alloc, Body, Stmt, Store, rewrite, statements, with_exprs
from memhammer.plan.products import find_factors
from memhammer.plan.steps import Work

if TYPE_CHECKING:
    from memhammer.plan.threads import ThreadMap

Read = tuple[Nest, Expr]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Twin(Buffer):
    original: Buffer


def read_both_ways(nests: Sequence[Nest], arch: Arch) -> dict[Buffer, list[Read]]:
    """Each such tile, with the reads whose depth does not run along its last dimension of those."""
    depths: dict[Buffer, dict[int, list[Read]]] = {}
    for nest in () if arch.collective_loads else nests:
        if factors := find_factors(nest):
            for reader, access, dim in _reads_along(nest, factors.depth, nests):
                depths.setdefault(access.value, {}).setdefault(dim, []).append((reader, access))
    return {tile: reads[min(reads)] for tile, reads in depths.items() if len(reads) > 1}


def _reads_along(
    nest: Nest, depth: Expr, nests: Sequence[Nest], through_fragments: bool = True
) -> Iterator[tuple[Nest, Expr, int]]:
    """Reads of shared tiles by the nest or by its fragments' copies, and the depth's dimension."""
    for access in loads(nest.value):
        dims = [dim for dim, index in enumerate(access.args) if depth in index.vars]
        if not dims or len(access.vars.intersection(nest.axes)) < 2:
            continue
        if access.value.scope == "shared":
            yield nest, access, dims[-1]
        elif access.value.in_registers and through_fragments:
            for copy in nests:
                if copy.buffer is access.value and not copy.reduce:
                    yield from _reads_along(copy, copy.axes[dims[-1]], nests, False)


def with_twins(body: Body, arch: Arch) -> tuple[Body, list[str]]:
    """The body, and a note on each twin."""
    everything = list(statements(body))
    twins: dict[Buffer, Twin] = {}
    moved: dict[Stmt, dict[Expr, Expr]] = {}
    for tile, reads in read_both_ways([s for s in everything if isinstance(s, Nest)], arch).items():
        if all(_is_copy(s) for s in everything if isinstance(s, Store) and s.buffer is tile):
            twin = Twin(f"{tile.name}_transposed", tile.dtype, tile.shape, "shared", original=tile)
            twins[tile] = twin
            for nest, access in reads:
                moved.setdefault(nest, {})[access] = ops.load(twin, access.args)

    def doubled(stmt: Stmt) -> list[Stmt]:
        if reads := moved.get(stmt):
            return [with_exprs(stmt, lambda expr: transform(expr, lambda e: reads.get(e, e)))]
        if isinstance(stmt, Alloc | Nest) and stmt.buffer in twins:
            return [stmt, dataclasses.replace(stmt, buffer=twins[stmt.buffer])]
        if isinstance(stmt, Phase):
            more = {twins[tile] for tile in stmt.owned & twins.keys()}
            return [dataclasses.replace(stmt, owned=stmt.owned | more)]
        return [stmt]

    notes = [f"'{tile.name}' is read both ways, so it has a transposed twin" for tile in twins]
    return rewrite(body, doubled), notes


def _is_copy(stmt: Store) -> bool:
    """Whether it can be made a second time, with lanes in any order."""
    if not isinstance(stmt, Nest) or stmt.reduce or stmt.tiles():
        return False
    return all(source.value is not stmt.buffer for source in stmt.sources)


def common_maps(works: Mapping[Nest, Work]) -> dict[Nest, ThreadMap]:
    """A copy and its twin take the map with the larger blocks, and so share their loads."""
    pairs: dict[tuple[object, ...], list[Nest]] = {}
    for nest in works:
        tile = nest.buffer.original if isinstance(nest.buffer, Twin) else nest.buffer
        pairs.setdefault((tile, nest.axes, nest.guard, nest.value), []).append(nest)
    return {
        nest: max((works[n].map for n in pair), key=lambda dealt: math.prod(dealt.runs.values()))
        for pair in pairs.values()
        if any(isinstance(nest.buffer, Twin) for nest in pair)
        for nest in pair
    }
