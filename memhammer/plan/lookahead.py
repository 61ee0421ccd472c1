"""Run a loop's first products an iteration ahead, so that its vector work need not wait for them.

    for n in range(steps):          for n in range(steps + 1):
        copy K(n), V(n)                 copy K(n), V(n - 1)
        S = Q K(n)                      if n > 0:      P = softmax(S);  acc += P V(n - 1)
        P = softmax(S)                  if n < steps:  S = Q K(n)
        acc += P V(n)

Only the copies change their order. But now one tile's softmax and the next tile's products lie
between the same two barriers, where the back end interleaves them.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from memhammer.arch import Arch
from memhammer.arch.occupancy import capacity
from memhammer.arch.timing import timing
from memhammer.frontend import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Let,
    Stmt,
    buffers_read,
    buffers_written,
    copied,
    leaves,
    rewrite,
    statements,
    substituted,
)
from memhammer.plan import halves
from memhammer.plan.pipeline import _reads_ahead as reads_ahead
from memhammer.plan.products import find_factors
from memhammer.plan.threads import Threads

_FEWEST_STEPS = 4  # one more iteration would cost a shorter loop too much
_OTHER_REGISTERS = 56  # for addresses, statistics of rows, and fragments on their way from LDS


def with_products_ahead(body: Body, arch: Arch, threads: Threads) -> Body:
    times = timing(arch)
    if threads.per_thread or not (times and times.overlaps):
        return body
    uses = _uses(body)

    def change(stmt: Stmt) -> Iterator[Stmt]:
        parts = _parts(stmt, uses) if isinstance(stmt, For) else None
        own = isinstance(stmt, For) and not halves.take_over(stmt, arch, threads)
        if isinstance(stmt, For) and own and parts and _fits(parts, arch, threads):
            yield from _shifted(stmt, parts)
        else:
            yield stmt

    return rewrite(body, change)


@dataclasses.dataclass(frozen=True)
class _Parts:
    copies: list[Nest]
    front: list[Stmt]  # up to the first vector work on a product's result
    back: list[Stmt]


def _is_product(stmt: Stmt) -> bool:
    return isinstance(stmt, Nest) and find_factors(stmt) is not None


def _reads(stmts: list[Stmt]) -> set[Buffer]:
    return buffers_read(*statements(stmts))


def _uses(body: Body) -> Counter[Buffer]:
    return Counter(b for s in statements(body) for b in buffers_read(s) | buffers_written(s))


def _parts(loop: For, uses: Counter[Buffer]) -> _Parts | None:
    if loop.stages == 1 or loop.divergent or leaves(loop.body) or loop.extent.hi < _FEWEST_STEPS:
        return None
    written = buffers_written(*statements(loop.body))
    copies = [s for s in loop.body if isinstance(s, Nest) and reads_ahead(s, loop)]
    rest = [s for s in loop.body if s not in copies and not isinstance(s, Alloc | Let)]
    results: set[Buffer] = set()
    split = 0
    for position, stmt in enumerate(rest):
        if _is_product(stmt):
            results, split = results | buffers_written(stmt), position + 1
        elif not results.isdisjoint(_reads([stmt])):
            break
    front, back = rest[:split], rest[split:]
    tiles = [copy.buffer for copy in copies]
    names = (stmt for stmt in loop.body if isinstance(stmt, Let))
    if (
        not (copies and front and any(map(_is_product, back)))
        or not written.isdisjoint(buffers_read(loop, *names))
        or not all(buffer.in_registers for buffer in buffers_written(*statements(rest)))
        or len(set(tiles)) < len(tiles)
        or any(_uses(loop.body)[tile] < uses[tile] for tile in tiles)
        or not all(_is_for_one_part(copy, loop, front, back) for copy in copies)
    ):
        return None
    return _Parts(copies, front, back)


def _is_for_one_part(copy: Nest, loop: For, front: list[Stmt], back: list[Stmt]) -> bool:
    """Whether it fills a shared tile afresh, before the one part that reads it."""
    tile, earlier = copy.buffer, list(loop.body[: loop.body.index(copy)])
    new = any(isinstance(stmt, Alloc) and stmt.buffer is tile for stmt in earlier)
    whole = copy.guard is ops.TRUE and loop.var not in copy.target.vars
    one_part = (tile in _reads(front)) != (tile in _reads(back))
    return tile.scope == "shared" and (new or whole) and one_part and tile not in _reads(earlier)


def _fits(parts: _Parts, arch: Arch, threads: Threads) -> bool:
    """Whether a second set of the front's results fits, without costing the SIMD a wave."""

    def registers(tiles: set[Buffer], lanes: int) -> int:
        return sum(tile.count * dtypes.size(tile.dtype) for tile in tiles) // (4 * lanes)

    results = buffers_written(*filter(_is_product, parts.front))
    products = [stmt for stmt in parts.front + parts.back if _is_product(stmt)]
    kept = buffers_written(*products) | (_reads(products) - buffers_written(*parts.back))
    needed = registers({tile for tile in kept if tile.in_registers}, arch.wave)
    needed += _OTHER_REGISTERS
    if not arch.async_copy_bytes:
        needed += registers({copy.buffer for copy in parts.copies}, threads.count)
    room = capacity(arch).registers
    return needed + registers(results, arch.wave) <= (room if needed > room // 2 else room // 2)


def _shifted(loop: For, parts: _Parts) -> Iterator[Stmt]:
    index = var(loop.var.value, loop.var.dtype, 0, max(loop.extent.hi, 0))
    steps = ops.binary("max", loop.extent, 0)
    names = [stmt for stmt in loop.body if isinstance(stmt, Let)]
    early, late = (index, ops.lt(index, steps)), (index - 1, ops.lt(index * 0, index))

    def part(stmts: list[Stmt], position: Expr, exists: Expr) -> If:
        return If(exists, body=copied((*names, *stmts), {loop.var: position}), site=loop.site)

    def copy(nest: Nest) -> Nest:
        position, exists = early if nest.buffer in _reads(parts.front) else late
        (moved,) = substituted([nest], {loop.var: position})
        assert isinstance(moved, Nest)
        return _only_if(exists, moved)

    tiles = [stmt for stmt in loop.body if isinstance(stmt, Alloc)]
    yield from (tile for tile in tiles if tile.buffer.in_registers)
    shared = (tile for tile in tiles if not tile.buffer.in_registers)
    body = (*shared, *map(copy, parts.copies), part(parts.back, *late), part(parts.front, *early))
    yield dataclasses.replace(loop, var=index, extent=steps + 1, body=body)


def _only_if(exists: Expr, copy: Nest) -> Nest:
    """A copy for an iteration that the loop does not have reads nothing."""
    value, zero = copy.value, const(0, copy.value.dtype)
    if copy.guard is not ops.TRUE:
        return dataclasses.replace(copy, guard=ops.all_of([exists, copy.guard]))
    if value.op == "select" and value.args[2] is zero:
        exists, value = ops.all_of([exists, value.args[0]]), value.args[1]
    return dataclasses.replace(copy, value=ops.select(exists, value, zero))
