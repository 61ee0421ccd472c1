"""Infer how each register tile is spread over lanes.

Products anchor their fragments, and layouts spread from there through every nest that holds two
tiles. Tiles that no product reaches start from the global access that they should coalesce.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from memhammer.arch import Arch, Fragment
from memhammer.frontend import Nest
from memhammer.frontend.kernel import Held
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, terms
from memhammer.ir.rewrite import loads
from memhammer.layout import Bit, LaneLayout
from memhammer.plan import products, twins, vectors
from memhammer.plan.products import Factors, Feed
from memhammer.plan.steps import Tiling

_LINE_BYTES = 128  # of global memory that neighbouring lanes should cover together
_LONG_BITS = 8  # of a reduction that is too long for any lane to repeat


def axis_bits(access: Expr, axes: Sequence[Expr]) -> dict[Bit, Bit]:
    """For each coordinate bit of a tile, the bit of an axis that drives it in this access."""
    found: dict[Bit, Bit] = {}
    for dim, index in enumerate(access.args):
        for atom, step in terms(ops.as_index(index))[0].items():
            if atom in axes and step > 0 and step & (step - 1) == 0:
                for bit in range(atom.hi.bit_length()):
                    if (axes.index(atom), bit) not in found.values():
                        found.setdefault(
                            (dim, bit + step.bit_length() - 1), (axes.index(atom), bit)
                        )
    return found


def project(layout: LaneLayout, access: Expr, axes: Sequence[Expr]) -> LaneLayout:
    """The tile's layout in which this access stays within each lane."""
    return layout.mapped({axis: bit for bit, axis in axis_bits(access, axes).items()})


def _size(access: Expr, axes: Sequence[Expr]) -> int:
    return sum(axis.hi.bit_length() for axis in axes if axis in access.vars)


@dataclass
class Layouts:
    nests: Mapping[Nest, int]  # each with its depth in loops
    lane_bits: int
    tiles: dict[Buffer, LaneLayout] = field(default_factory=dict)
    tilings: dict[Nest, Tiling] = field(default_factory=dict)
    mismatches: int = 0
    both_ways: Container[Buffer] = ()  # shared tiles that products read along either dimension

    def of(self, buffer: Buffer) -> LaneLayout:
        return self.tiles.get(buffer) or LaneLayout((None,) * self.lane_bits)

    def seen_from(self, nest: Nest, access: Expr) -> LaneLayout:
        return self.of(access.value).mapped(axis_bits(access, nest.axes))

    def iteration(self, nest: Nest) -> LaneLayout:
        """How the nest's own points are spread."""
        if nest.buffer.in_registers and not nest.reduce:
            return self.of(nest.buffer)
        known = [tile for tile in nest.tiles() if tile.value in self.tiles]
        merged = self._merged(nest, sorted(known, key=lambda tile: -_size(tile, nest.axes)))
        return _along_reduction(nest, merged) if nest.reduce else merged

    def _merged(self, nest: Nest, tiles: Sequence[Expr]) -> LaneLayout:
        """The first tile's layout; later ones may use its spare lanes for axes that it lacks."""
        bits: list[Bit | None] = [None] * self.lane_bits
        covered: set[Expr] = set()
        for tile in tiles:
            for lane, bit in enumerate(self.seen_from(nest, tile).bits):
                if bit and not bits[lane] and nest.axes[bit[0]] not in covered:
                    bits[lane] = bit
            covered |= tile.vars
        return LaneLayout(tuple(bits))

    def _give(self, nest: Nest, layout: LaneLayout, accesses: Sequence[Expr]) -> bool:
        fresh = [a for a in accesses if a.value.in_registers and a.value not in self.tiles]
        for access in sorted(fresh, key=lambda tile: _size(tile, nest.axes)):
            if not access.vars.isdisjoint(nest.axes):
                self.tiles[access.value] = project(layout, access, nest.axes)
        return any(access.value in self.tiles for access in fresh)

    def spread(self, partial: bool = False) -> bool:
        """Pass layouts on from tiles that span their nest, or, once, from any that spans most."""
        progress = False
        for nest in self._hottest_first():
            tiles = nest.tiles()
            known = [tile for tile in tiles if tile.value in self.tiles]
            if not known or len(known) == len(tiles) or products.find_factors(nest):
                continue
            # A shifted or permuted access says nothing about lanes; a later nest may.
            known = [tile for tile in known if axis_bits(tile, nest.axes)]
            if not known:
                continue
            known.sort(key=lambda tile: -_size(tile, nest.axes))
            largest = max(_size(tile, nest.axes) for tile in tiles)
            if _size(known[0], nest.axes) >= (largest if partial else _size_of_all(nest)):
                progress |= self._give(nest, self._merged(nest, known), tiles)
                if partial and progress:
                    return True
        return (self.spread() or True) if progress else False

    def _hottest_first(self) -> list[Nest]:
        return sorted(self.nests, key=lambda nest: (-self.nests[nest], -nest.points))

    def anchor(self, nest: Nest, factors: Factors, arch: Arch, preference: int) -> None:
        options = products.orientations(nest, factors, arch)
        first = preference % len(options)
        scored = []
        for instruction, swapped, axes in options[first:] + options[:first]:
            a, b = (factors.second, factors.first) if swapped else (factors.first, factors.second)
            parts = ((instruction.d, nest.target), (instruction.a, a), (instruction.b, b))
            known = list(self._known(nest, parts))
            feeds = [(fragment, self._feed(nest, operand)) for fragment, operand in parts[1:]]
            bits = products.choose_bits(instruction, axes, nest, known, feeds, arch)
            tiling = Tiling(instruction, swapped, axes, bits)
            wanted = ((products.fragment_layout(tiling, f, nest.axes), have) for f, have in known)
            cost = sum(
                x != y for want, have in wanted for x, y in zip(want.bits, have.bits, strict=True)
            )
            scored.append((cost, tiling, parts))
        cost, tiling, parts = min(scored, key=lambda option: option[0])
        self.mismatches += cost
        self.tilings[nest] = tiling
        for fragment, operand in parts:
            self._give(nest, products.fragment_layout(tiling, fragment, nest.axes), loads(operand))

    def _known(
        self, nest: Nest, parts: Sequence[tuple[Fragment, Expr]]
    ) -> Iterator[tuple[Fragment, LaneLayout]]:
        for fragment, operand in parts:
            for tile in loads(operand):
                if tile.value in self.tiles and tile.vars >= operand.vars & set(nest.axes):
                    yield fragment, self.seen_from(nest, tile)

    def _feed(self, nest: Nest, operand: Expr) -> Feed:
        axes = [axis for axis in nest.axes if axis in operand.vars]
        for access in reversed(loads(operand)):
            if not access.vars.issuperset(axes):
                continue
            if not access.value.in_registers:
                is_widened = dtypes.size(access.dtype) == 1 < dtypes.size(operand.dtype)
                along, is_fixed = self._along(access, axes), access.value in self.both_ways
                return Feed(access.value.scope, along, is_fixed, is_widened)
            for copy, source in self._copies_of(access.value):
                along = self._along(source, copy.axes)
                moving = access.args[copy.axes.index(along)].vars if along else frozenset()
                axis = next((a for a in axes if a in moving), None)
                return Feed(source.value.scope, axis, source.value in self.both_ways)
        return Feed()

    def _along(self, access: Expr, axes: Sequence[Expr]) -> Expr | None:
        inner = {access.value: len(access.args) - 1} if access.value in self.both_ways else {}
        return vectors.fastest_axis(access, axes, inner)

    def _copies_of(self, tile: Buffer) -> Iterator[tuple[Nest, Expr]]:
        for nest in self._hottest_first():
            if nest.buffer is tile and not nest.reduce and (source := _main_access(nest)):
                yield nest, source

    def seed(self) -> bool:
        """Choose a layout for the hottest nest that still has a tile without one."""

        # Between equals, a reduction has more to lose than the copy that feeds it.
        def urgency(nest: Nest) -> tuple[int, ...]:
            return -self.nests[nest], -nest.points, *_pull_of_memory(nest), not nest.reduce

        for nest in sorted(self.nests, key=urgency):
            if fresh := [tile for tile in nest.tiles() if tile.value not in self.tiles]:
                if layout := _outer_product(nest, self.lane_bits):
                    return self._give(nest, layout, nest.tiles())
                access = max(fresh, key=lambda tile: _size(tile, nest.axes))
                self.tiles[access.value] = self._seeded(nest, access)
                return True
        return False

    def _seeded(self, nest: Nest, access: Expr) -> LaneLayout:
        """The first lanes cover a line of memory. The others keep to the nest's known tiles, or
        else off the axes that it reduces, since each lane bit there costs a step."""
        order, line = self._coalescing(access.value)
        head, tail = order[:line], order[line:]
        axes = {bit: nest.axes[axis] for bit, (axis, _) in axis_bits(access, nest.axes).items()}
        known = [tile for tile in nest.tiles() if tile.value in self.tiles]
        given = project(self._merged(nest, known), access, nest.axes).bits
        if any(given) and not any(given[:line]):
            taken = {axes[bit] for bit in given if bit}
            free = iter([bit for bit in order if axes.get(bit) not in taken])
            return LaneLayout(tuple(bit or next(free, None) for bit in given))
        if head and axes.get(head[0]) in nest.reduced_axes:
            tail.sort(key=lambda bit: axes.get(bit) in nest.reduced_axes or _is_padded(access, bit))
        return _lanes_on(head + tail, self.lane_bits)

    def _coalescing(self, tile: Buffer) -> tuple[list[Bit], int]:
        """The tile's bits in the order of its hottest access to memory, but for those of one
        vector, and how many of them make a line."""
        found: list[tuple[bool, int, Nest, Expr, Expr]] = []
        for nest in self._hottest_first():
            for access in nest.tiles():
                if access.value is tile and (memory := _main_access(nest)):
                    found.append((memory.value.scope != "global", len(found), nest, access, memory))
        if not found:
            order = [
                (d, b) for d, n in enumerate(tile.extents) for b in range((n - 1).bit_length())
            ]
            return sorted(order, key=lambda bit: (-bit[0], bit[1])), self.lane_bits
        *_, nest, access, memory = min(found)
        inner = {memory.value: len(memory.args) - 1}
        axes = [axis for axis in reversed(nest.axes) if axis in access.vars]
        # Of a window and the axis that it slides along, the lanes take the longer.
        axes.sort(key=lambda a: (vectors.stride_along(memory, a, inner) or 1 << 62, -a.extent))
        most = vectors.widest(memory.value, nest)
        width = vectors.provable_width(memory, ops.TRUE, axes[0], most, inner)[0]
        order = [(nest.axes.index(a), b) for a in axes for b in range(a.hi.bit_length())]
        padded = [(d, b) for d, b in order if 2 << b > products.alignment(nest.axes[d])]
        order = [bit for bit in order if bit not in padded] + padded
        skipped = max(min(width.bit_length() - 1, len(order) - self.lane_bits), 0)
        in_tile = {axis: bit for bit, axis in axis_bits(access, nest.axes).items()}
        line = (_LINE_BYTES // dtypes.size(memory.dtype)).bit_length() - 1 - skipped
        return [in_tile[bit] for bit in order[skipped:] if bit in in_tile], line


def _along_reduction(nest: Nest, layout: LaneLayout) -> LaneLayout:
    """Lanes that no tile uses share the axes that a long reduction reads from memory."""
    tiled = {axis for tile in nest.tiles() for axis in tile.vars}
    axes = [axis for axis in reversed(nest.reduced_axes) if axis not in tiled]
    order = [(nest.axes.index(a), bit) for a in axes for bit in range(a.hi.bit_length())]
    spare = len(order) - layout.bits.count(None)
    if len(order) < _LONG_BITS and (spare < 0 or any(layout.bits)):
        return layout
    free = iter(order[min(max(spare, 0), 2) :])
    return LaneLayout(tuple(bit or next(free, None) for bit in layout.bits))


def _pull_of_memory(nest: Nest) -> tuple[int, int]:
    """Lowest for a tile of the compiler's own that is loaded in the widest vectors of the widest
    elements. Narrower elements are then coalesced too."""
    if not isinstance(nest.buffer, Held) or not (memory := _main_access(nest)):
        return 0, 0
    inner, size = {memory.value: len(memory.args) - 1}, dtypes.size(memory.dtype)
    axis = vectors.fastest_axis(memory, nest.axes, inner) or nest.axes[-1]
    most = vectors.widest(memory.value, nest)
    return -vectors.provable_width(memory, ops.TRUE, axis, most, inner)[0] * size, -size


def _is_padded(access: Expr, bit: Bit) -> bool:
    """Whether lanes on this bit would reach past the tile's edge."""
    return bool(access.value.extents[bit[0]] % (2 << bit[1]))


def _size_of_all(nest: Nest) -> int:
    return sum(axis.hi.bit_length() for axis in nest.axes)


def _main_access(nest: Nest) -> Expr | None:
    """The access to memory that spans the most of the nest."""
    memory = [
        a
        for a in (nest.target, *nest.sources)
        if not a.value.in_registers and a.vars & set(nest.axes)
    ]
    return max(memory, key=lambda access: _size(access, nest.axes), default=None)


def _lanes_on(order: Sequence[Bit], count: int) -> LaneLayout:
    return LaneLayout(tuple(order[i] if i < len(order) else None for i in range(count)))


def _outer_product(nest: Nest, lane_bits: int) -> LaneLayout | None:
    """For a large product without matrix instructions: each lane owns a block of the result."""
    kept = [dim for dim, axis in enumerate(nest.axes) if axis not in nest.reduced_axes and axis.hi]
    if not nest.reduce or len(kept) < 2 or min(nest.axes[dim].extent for dim in kept[-2:]) < 16:
        return None
    if any(source.vars.issuperset(nest.axes[dim] for dim in kept) for source in nest.sources):
        return None
    order = []
    for dim, count in ((kept[-1], (lane_bits + 1) // 2), (kept[-2], lane_bits // 2)):
        count = min(count, nest.axes[dim].hi.bit_length())
        first = min(2, nest.axes[dim].hi.bit_length() - count)
        order += [(dim, first + bit) for bit in range(count)]
    return _lanes_on(order, lane_bits)


def infer_layouts(nests: Mapping[Nest, int], arch: Arch, lane_bits: int) -> Layouts:
    if not lane_bits:
        return Layouts(nests, 0)
    anchors = {nest: factors for nest in nests if (factors := products.find_factors(nest))}
    attempts, both_ways = [], twins.read_both_ways(list(nests), arch)
    for preference in range(2 * len({i.name for i in arch.matrix if i.dtype == "float16"})):
        attempts.append(layouts := Layouts(nests, lane_bits, both_ways=both_ways))
        for nest, factors in anchors.items():
            layouts.anchor(nest, factors, arch, preference)
            layouts.spread()
        if not layouts.mismatches:
            break
    best = min(attempts, key=lambda attempt: attempt.mismatches)
    while best.spread(partial=True) or best.seed():
        best.spread()
    return best
