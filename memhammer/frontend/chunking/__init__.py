"""Turn loops into nests: whole where they are short, and else chunk by chunk.

    total = 0                          total = 0
    for j in range(n):                 for chunk in range(ceil(n / 4096)):
        x = X[j] * 2          ->           x[c] = X[4096 * chunk + c] * 2      for all c below n
        total += x                         partial += x[c]                     for all c below n
                                       total += partial

`iteration` reads one iteration, `recurrences` finds what it carries to the next, `alignment` cuts
the range where vectors start, and `chunks` writes the result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memhammer.errors import CompileWarning
from memhammer.frontend.chunking import alignment, rewrites
from memhammer.frontend.chunking.chunks import in_chunks
from memhammer.frontend.chunking.iteration import InOrder, read_iteration
from memhammer.frontend.chunking.recurrences import ParallelLoop, parallelize
from memhammer.frontend.kernel import Kernel, Nest, Phase
from memhammer.frontend.nests import Collector, hoist_first_iteration, left_in_order, static_length
from memhammer.frontend.scalars import is_scalar
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.probes import ProbeBuffer
from memhammer.ir.rewrite import loads
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    Stmt,
    Store,
    While,
    buffers_written,
    statements,
    with_bodies,
)

_SHORT = 16  # iterations that are not worth a scan or a search across lanes
_LONG = 256  # iterations, from which on it matters whether they are spread and aligned
_LANES = 64
_NARROW_COPY = 128  # points of a copy that, as vectors, leave most lanes idle
_MOST_RESERVED = 256  # points of a chunk that an inner loop leaves to the one along memory


def gather_loops(body: Body, kernel: Kernel) -> tuple[Body, tuple[CompileWarning, ...]]:
    """The body as nests, and a warning for each long loop that could not be spread over lanes."""
    chunker = _Chunker(body, kernel)
    result = chunker.block(body, kernel.chunk_points, shared=True)
    return result, tuple(dict.fromkeys(_serial_loops(result, chunker.obstacles, kernel)))


class _Around(NamedTuple):
    """What a loop's surroundings do."""

    reads: Counter[Buffer]
    numbers: frozenset[Expr]  # register elements that they leave with a value other than NaN


class _Chunker:
    def __init__(self, body: Body, kernel: Kernel) -> None:
        self.kernel, self.collector = kernel, Collector(kernel)
        self.uses = rewrites.count_uses(body)
        self.obstacles: dict[Expr, InOrder] = {}  # by the loop's variable
        self._loop = functools.cache(self._gather)

    def block(self, body: Body, room: int, shared: bool) -> Body:
        """`room` is the points that a nest may have. All waves run a `shared` body alike."""
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For):
                result += self._loop(stmt, room, shared, rewrites.known_numbers(result))
            elif isinstance(stmt, Store):
                result += self.collector.statement(stmt)
            else:
                alike = shared and not isinstance(stmt, Phase)
                result.append(
                    with_bodies(stmt, functools.partial(self.block, room=room, shared=alike))
                )
        return tuple(result)

    def _gather(self, loop: For, room: int, shared: bool, numbers: frozenset[Expr]) -> Body:
        whole = self.collector.statement(loop)
        gathered = not any(isinstance(stmt, For | While) for stmt in statements(whole))
        if gathered and self._suits(loop, whole, room):
            return whole
        if not self._may_chunk(loop):
            return whole if gathered else self._in_order(loop, room, shared)
        reserved = min(_power_of_two_above(loop.extent.hi), _MOST_RESERVED, room)
        inner_room = room // reserved if alignment.runs_along_memory(loop) else room
        first, rest = hoist_first_iteration(
            dataclasses.replace(loop, body=self.block(loop.body, inner_room, shared))
        )
        outside = self.uses - rewrites.count_uses([loop]) + rewrites.count_uses(first)
        numbers = frozenset(x for x in numbers if x.value not in buffers_written(*first))
        try:
            chunks = self._chunks(rest, room, shared, _Around(outside, numbers), must=gathered)
        except InOrder as obstacle:
            self.obstacles[loop.var] = obstacle
            chunks = None
        if chunks is not None:
            return (*first, *chunks)
        return whole if gathered and inner_room < room else self._in_order(loop, room, shared)

    def _in_order(self, loop: For, room: int, shared: bool) -> Body:
        return left_in_order(dataclasses.replace(loop, body=self.block(loop.body, room, shared)))

    def _may_chunk(self, loop: For) -> bool:
        """Tiles, copies and threads that the author has named stay as they are."""
        inner = list(statements(loop.body))
        stores = [stmt for stmt in inner if isinstance(stmt, Store)]
        if loop.stages > 1 or any(isinstance(stmt, For) and stmt.stages > 1 for stmt in inner):
            return False
        if any(isinstance(s.buffer, ProbeBuffer) and loop.var not in s.indices for s in stores):
            return False  # chunks would keep only the last of an element's stores
        if loop.site.auto_copy:
            return bool(stores)
        tiles = [stmt.buffer for stmt in inner if isinstance(stmt, Alloc)]
        used = [access.value for access in _accesses(inner)]
        return (
            not self.kernel.per_thread
            and not any(store.site.auto_copy for store in stores)
            and not any(buffer.scope.startswith("wmma") for buffer in used)
            and all(is_scalar(t) or (t.scope == "local" and self.kernel.is_wide) for t in tiles)
        )

    def _suits(self, loop: For, whole: Body, room: int) -> bool:
        """Whether the nests of a whole loop are as good as chunks would be."""
        if loop.site.auto_copy and not self.kernel.is_wide:
            return True
        if loop.extent.hi >= _LONG and alignment.is_ragged(loop):
            return False
        own = {stmt.buffer for stmt in whole if isinstance(stmt, Alloc)}
        nests = [stmt for stmt in statements(whole) if isinstance(stmt, Nest)]
        if any(tile.value not in own for nest in nests for tile in _indexed(nest, loop)):
            return True
        most = self.kernel.row_points if room == self.kernel.chunk_points else room
        return all(
            nest.footprint <= most * (1 if nest.tiles() or nest.reduced_axes else self._units)
            for nest in nests
        )

    @property
    def _units(self) -> int:
        return self.kernel.unit_count

    def _chunks(
        self, loop: For, room: int, shared: bool, around: _Around, must: bool
    ) -> Body | None:
        """None if the loops inside already fill the lanes, or there is too little to do."""
        nests = [stmt for stmt in statements(loop.body) if isinstance(stmt, Nest)]
        points = max((nest.points for nest in nests), default=0)
        if not points or loop.extent.hi * points < _SHORT:
            return None
        if points >= _LANES and not (self.kernel.is_wide or must or loop.site.auto_copy):
            return None
        if (
            len(nests) == 1
            and not nests[0].tiles()
            and nests[0].buffer not in nests[0].value.buffers
        ):
            units = self.kernel.units.values()
            alike = shared or all(e.vars.isdisjoint(units) for e in nests[0].exprs())
            room *= self._units if alike else 1
        length = 1 << max((room // points).bit_length() - 1, 0)
        fits = (
            loop.extent.hi * points <= self.kernel.row_points and room == self.kernel.chunk_points
        )
        walked = _register_indices(loop)
        bound = static_length(loop, nests) if walked else None
        if any(index.op != "floormod" for index in walked):
            length = min(length, _LANES)  # each point chooses among all of the tile's registers
        if bound:
            length = bound
        elif fits and loop.extent.is_const:
            length = loop.extent.hi
        elif length == 1:
            return None
        elif self.kernel.is_wide and not loop.extent.is_const and room == self.kernel.chunk_points:
            length //= 2  # the row may turn out short, and then small workgroups waste less
        length = min(length, loop.extent.hi if loop.extent.is_const else length)
        before, parallel, after = self._parallel(loop, around)
        chunks = in_chunks(parallel, length, self.kernel, whole=bool(bound))
        return (*before, *chunks, *after)

    def _parallel(self, loop: For, around: _Around) -> tuple[Body, ParallelLoop, Body]:
        """Try the loop as it is, and then with its other ways of carrying values made plain."""
        outside, numbers = around
        loop = rewrites.with_private_tiles(rewrites.without_skips(loop), outside)
        try:
            return (), parallelize(read_iteration(loop), self.kernel, outside, numbers), ()
        except InOrder:
            before, plainer, after = rewrites.with_state_in_registers(loop)
            if not before:
                raise
        outside.update(rewrites.count_uses([*before, *after]))
        return (
            before,
            parallelize(read_iteration(plainer), self.kernel, outside, frozenset()),
            after,
        )


def _power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _accesses(stmts: Sequence[Stmt]) -> list[Expr]:
    targets = [Nest(s.buffer, s.indices, s.value).target for s in stmts if isinstance(s, Store)]
    return loads(*targets, *(expr for stmt in stmts for expr in stmt.exprs()))


def _indexed(nest: Nest, loop: For) -> list[Expr]:
    """The nest's accesses to register tiles along its outermost axis, which was the loop."""
    along = nest.axes[0] if nest.axes else loop.var
    return [tile for tile in nest.tiles() if _steps_through(tile, along)]


def _steps_through(access: Expr, index: Expr) -> bool:
    return any(index in part.vars and not part.buffers for part in access.args)


def _register_indices(loop: For) -> list[Expr]:
    """The indices by which the loop steps through register tiles from outside it."""
    inner = list(statements(loop.body))
    own = {stmt.buffer for stmt in inner if isinstance(stmt, Alloc)}
    tiles = (a for a in _accesses(inner) if a.value.in_registers and a.value not in own)
    return [i for tile in tiles for i in tile.args if loop.var in i.vars and not i.buffers]


def _serial_loops(
    body: Body, obstacles: dict[Expr, InOrder], kernel: Kernel
) -> Iterator[CompileWarning]:
    for stmt in body:
        inner = list(statements([stmt]))
        points = max((nest.points for nest in inner if isinstance(nest, Nest)), default=1)
        spread = points > (_NARROW_COPY if stmt.site.auto_copy else 1)
        loops = [loop for loop in inner if isinstance(loop, For)]
        if isinstance(stmt, For) and stmt.var in obstacles and not spread:
            memory = [access for access in _accesses(inner) if not access.value.in_registers]
            streams = any(_steps_through(access, stmt.var) for access in memory)
            if streams and points * math.prod(loop.extent.hi for loop in loops) >= _LONG:
                obstacle = obstacles[stmt.var]
                cause = f"the loop over '{stmt.var.value}' runs one iteration at a time, "
                cause += "which every lane repeats" if points == 1 else "on a few lanes"
                cause += f", because {obstacle.cause}"
                yield stmt.site.warning(cause, obstacle.fix, obstacle.buffer)
                continue
        for part in stmt.bodies():
            yield from _serial_loops(part, obstacles, kernel)
