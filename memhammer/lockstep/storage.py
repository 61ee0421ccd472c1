"""Give each buffer its flat form, and each shared one its place in LDS."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from memhammer.arch import Arch
from memhammer.frontend.checks import check_tile_sizes
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.offsets import global_offset
from memhammer.ir.rewrite import join_digits
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Function,
    buffers_read,
    buffers_written,
    rewrite,
    statements,
)
from memhammer.lower.context import flat_argument
from memhammer.plan import MOST_REGISTERS, lds

_ALIGN = 16
_LONGEST = 1 << 16  # elements that a tile of run-time size may have at most


class Storage:
    """As on a GPU, a buffer keeps its contents wherever it was allocated."""

    def __init__(self, function: Function, body: Body, arch: Arch) -> None:
        everything = list(statements(body))
        self.read, self.written = buffers_read(*everything), buffers_written(*everything)
        self.alignment: dict[Buffer, int] = {}
        used = self.read | self.written
        given = (b for b in (*function.params, *used) if isinstance(b, Buffer))
        self.flat = {buffer: flat_argument(buffer) for buffer in given if buffer.scope == "global"}
        allocs = tuple(s for s in everything if isinstance(s, Alloc) and s.buffer in used)
        for alloc in allocs:
            self.flat[alloc.buffer] = _flat_tile(alloc)
        check_tile_sizes(tuple(dataclasses.replace(a, buffer=self.flat[a.buffer]) for a in allocs))
        tiles = [alloc.buffer for alloc in allocs]
        sizes = {tile: self._bytes(tile) for tile in tiles if tile.scope == "shared"}
        rounded = (-(-size // _ALIGN) * _ALIGN for size in sizes.values())
        offsets = dict(zip(sizes, itertools.accumulate(rounded, initial=0), strict=False))
        # Tiles share memory only if they must, as that costs barriers.
        if any(offsets[tile] + sizes[tile] > arch.lds_bytes for tile in sizes):
            plain = rewrite(body, lambda stmt: [] if isinstance(stmt, Alloc) else [stmt])
            offsets = lds.offsets(plain, sizes, dict.fromkeys(sizes, _ALIGN), arch)
        for tile, offset in offsets.items():
            self.flat[tile] = dataclasses.replace(self.flat[tile], offset=offset)
        self.on_chip = [self.flat[tile] for tile in tiles]

    def _bytes(self, tile: Buffer) -> int:
        return self.flat[tile].count * dtypes.size(tile.dtype)

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        if not a.scope == b.scope == "shared":
            return a is b
        first, second = sorted((a, b), key=lambda tile: self.flat[tile].offset)
        return self.flat[second].offset < self.flat[first].offset + self._bytes(first)

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """As a load from the flat buffer."""
        return ops.load(self.flat[buffer], [join_digits(global_offset(buffer, indices))])

    def register(self, dtype: str) -> Expr:
        """A new one, as a load."""
        self.on_chip.append(Buffer("chosen", dtype, (const(1),), "local"))
        return ops.load(self.on_chip[-1], [const(0)])


def _flat_tile(alloc: Alloc) -> Buffer:
    tile = alloc.buffer
    if tile.scope == "global":
        fix = 'give it scope="shared" or "local", or allocate it outside the grid'
        raise alloc.site.error("a kernel cannot allocate global memory", fix, tile)
    # TVM leaves an edge tile's size as `min(n, 4)`, which takes room for 4.
    last = global_offset(tile, [ops.cast(size, "int64") - 1 for size in tile.shape])
    if not last.is_const and last.hi >= _LONGEST:
        fix = "split the loops that index it, so that each step needs a tile of constant size"
        raise alloc.site.error(f"its size {tile.shape} is not constant", fix, tile)
    flat = Buffer(tile.name, tile.dtype, (const(max(last.hi, 0) + 1),), tile.scope)
    if tile.in_registers and flat.count > 4 * MOST_REGISTERS:
        cause = f"a thread would hold {flat.count} elements, and the limit is {4 * MOST_REGISTERS}"
        raise alloc.site.error(cause, "use a smaller tile", tile)
    return flat
