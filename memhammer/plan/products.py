"""Recognize products on fragments, and fit them to a matrix instruction."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from memhammer.arch import Arch, Fragment, MatrixInstruction
from memhammer.frontend import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, const
from memhammer.layout import LaneLayout
from memhammer.plan.steps import Tiling

_WIDEST_BYTES = 16  # of an access
_SUM_TYPES = (*dtypes.HALF_TYPES, "float32", "int32")
Orientation = tuple[MatrixInstruction, bool, dict[str, Expr]]  # as in a `Tiling`


@dataclass(frozen=True, eq=False)
class Factors:
    """`target[rows, columns] += first[rows, depth] * second[depth, columns]`."""

    first: Expr
    second: Expr
    rows: Expr
    columns: Expr
    depth: Expr


@dataclass(frozen=True)
class Feed:
    """Where an operand comes from, and the axis along which it is contiguous there."""

    scope: str = ""
    axis: Expr | None = None
    is_fixed: bool = False  # a shared tile whose layout must suit another product too
    is_widened: bool = False  # bytes that are cast on the way, which no collective load deals out


def half_factors(value: Expr) -> tuple[Expr, Expr] | None:
    """The two sides of a multiplication, without the casts that only widen them."""
    if value.op == "cast" and value.dtype == "float32" and value.args[0].op == "mul":
        value = value.args[0]
    if value.op != "mul" or value.dtype not in (*_SUM_TYPES, "float64"):  # bytes would overflow
        return None
    a, b = (x.args[0] if _only_widens(x) else x for x in value.args)
    return a, b


def _only_widens(side: Expr) -> bool:
    if side.op != "cast":
        return False
    return side.dtype == "float32" or (side.dtype == "int32" and "int8" in side.args[0].dtype)


def find_factors(nest: Nest) -> Factors | None:
    on_fragments = any(tile.value.scope.startswith("wmma") for tile in nest.tiles())
    sides = half_factors(nest.value) if nest.reduce == "add" and on_fragments else None
    if sides is None:
        return None
    a, b = sides
    kept = [axis for axis in nest.axes if axis not in nest.reduced_axes]
    choices = (
        [axis for axis in kept if axis in a.vars and axis not in b.vars],
        [axis for axis in kept if axis in b.vars and axis not in a.vars],
        [axis for axis in nest.reduced_axes if axis in a.vars and axis in b.vars],
    )
    if not all(choices):
        return None
    rows, columns, depth = (max(reversed(axes), key=alignment) for axes in choices)
    for part in ops.conjuncts(nest.guard):
        if depth in part.vars and part.vars & {rows, columns}:
            return None  # such a mask must skip single terms, which no matrix instruction does
    return Factors(a, b, rows, columns, depth)


def alignment(axis: Expr) -> int:
    """The largest power of two that divides the axis into whole, aligned blocks."""
    both = axis.lo | axis.extent
    return both & -both


def with_guards_in_factors(nest: Nest) -> Nest:
    """Terms that the guard skips become zero times zero."""
    factors = find_factors(nest)
    if factors is None:
        return nest
    parts = ops.conjuncts(nest.guard)
    kept = ops.all_of(part for part in parts if factors.depth not in part.vars)
    sides, wide = [], "int32" if nest.value.dtype == "int32" else "float32"
    for side, other in ((factors.first, factors.columns), (factors.second, factors.rows)):
        reads_memory = any(not buffer.in_registers for buffer in side.buffers)
        needed = [
            p for p in parts if other not in p.vars and (reads_memory or factors.depth in p.vars)
        ]
        sides.append(ops.cast(ops.select(ops.all_of(needed), side, const(0, side.dtype)), wide))
    return dataclasses.replace(nest, value=ops.binary("mul", *sides), guard=kept)


def can_sum(nest: Nest) -> bool:
    """Whether matrix instructions can add into the product's target."""
    return nest.buffer.dtype in _SUM_TYPES


def _typed(factors: Factors, arch: Arch) -> list[MatrixInstruction]:
    kinds = factors.first.dtype, factors.second.dtype
    return [each for each in arch.matrix if each.dtypes in (kinds, kinds[::-1])]


def fitting(nest: Nest, factors: Factors, arch: Arch) -> list[Orientation]:
    """Each instruction that fits, either way round, the likeliest first."""
    found, unusual = [], {}
    last = max(factors.rows, factors.columns, key=nest.axes.index)
    for instruction in _typed(factors, arch):
        # A lane should hold runs along the target's last dimension, for row sums and wide stores.
        usual = (instruction.d.slots[0][0] == "m") == (last is factors.columns)
        for swapped in (usual, not usual):
            m, n = (factors.columns, factors.rows) if swapped else (factors.rows, factors.columns)
            axes = {"m": m, "n": n, "k": factors.depth}
            fits = all(alignment(axis) >= instruction.size(role) for role, axis in axes.items())
            if fits and instruction.dtype == (factors.second if swapped else factors.first).dtype:
                found.append((instruction, swapped, axes))
                unusual[instruction] = swapped != usual
    # With two types, each way round is an instruction of its own.
    return sorted(found, key=lambda way: bool(way[0].other_dtype) and unusual[way[0]])


def orientations(nest: Nest, factors: Factors, arch: Arch) -> list[Orientation]:
    """What is `fitting`, or an error that says why nothing is."""
    usable = _typed(factors, arch)
    if not usable or not can_sum(nest):
        raise nest.site.error(
            f"no matrix instruction of {arch.name} multiplies {factors.first.dtype} by "
            f"{factors.second.dtype} into {nest.buffer.dtype}",
            "make both factors float16, bfloat16 or fp8 and sum in float32, or int8 and sum in "
            'int32, or give the tiles scope="local"',
            nest.buffer,
        )
    if not (found := fitting(nest, factors, arch)):
        sizes = "x".join(str(usable[-1].size(role)) for role in "mnk")
        extents = "x".join(str(a.extent) for a in (factors.rows, factors.columns, factors.depth))
        raise nest.site.error(
            f"a {extents} product does not fit {arch.name}'s {sizes} matrix instruction",
            'pad the tiles to multiples of 16, or give them scope="local"',
            nest.buffer,
        )
    return found


def fragment_layout(tiling: Tiling, fragment: Fragment, axes: Sequence[Expr]) -> LaneLayout:
    """The fragment's lanes, on the nest's axes."""
    return LaneLayout(
        tuple(
            (axes.index(tiling.axes[role]), tiling.bits[role][bit]) if role in tiling.axes else None
            for role, bit in fragment.lanes
        )
    )


def operands(tiling: Tiling, value: Expr) -> tuple[Expr, Expr]:
    """The instruction's `a` and `b`."""
    first, second = half_factors(value) or (value, value)
    return (second, first) if tiling.swapped else (first, second)


def choose_bits(
    instruction: MatrixInstruction,
    axes: Mapping[str, Expr],
    nest: Nest,
    known: Sequence[tuple[Fragment, LaneLayout]],
    feeds: Sequence[tuple[Fragment, Feed]],
    arch: Arch,
) -> dict[str, tuple[int, ...]]:
    """Rows, columns and depth may each be visited in any order, as long as the operands agree.

    Follow the layouts that are already `known`. Where there are none, order the bits so that each
    lane holds the longest runs.
    """
    chosen = {}
    for role, axis in axes.items():
        room = alignment(axis).bit_length() - 1
        bits: dict[int, int] = {}
        for fragment, layout in known:
            for (lane_role, bit), target in zip(fragment.lanes, layout.bits, strict=True):
                if lane_role == role and target and nest.axes[target[0]] is axis:
                    if target[1] < room and target[1] not in bits.values():
                        bits.setdefault(bit, target[1])
        spread = [] if bits else list(_bits_to_raise(instruction, role, axis, feeds, arch))
        run = _WIDEST_BYTES // (dtypes.size(instruction.dtype) if role == "k" else 2)
        first = min(run.bit_length() - 1, room - len(spread))
        bits |= {bit: first + position for position, bit in enumerate(spread)}
        free = (target for target in range(room) if target not in bits.values())
        count = instruction.size(role).bit_length() - 1
        chosen[role] = tuple(bits[bit] if bit in bits else next(free) for bit in range(count))
    return chosen


def _bits_to_raise(
    instruction: MatrixInstruction,
    role: str,
    axis: Expr,
    feeds: Sequence[tuple[Fragment, Feed]],
    arch: Arch,
) -> Iterator[int]:
    """The role's lane bits that should sit above a full vector."""
    involved = [(f, feed) for f, feed in feeds if any(r == role for r, _ in f.lanes + f.slots)]
    is_collective = (feed.scope == "shared" and not feed.is_widened for _, feed in involved)
    if arch.collective_loads and any(is_collective):
        # Collective loads deliver the instruction's own order. One that only transposes allows
        # another, but two raised bits would send its lanes to every other bank.
        deals_pairs = any(("s", 0) in load.element for load in arch.collective_loads)
        if deals_pairs or (role != "k" and sum(r == role for r, _ in instruction.d.lanes) > 1):
            return
    direct = [
        f
        for f, feed in involved
        if (feed.scope == "global" or feed.is_fixed or feed.is_widened) and feed.axis is axis
    ]
    fragment = direct[0] if direct else instruction.a if role == "k" else instruction.d
    if direct or fragment.slots[0][0] == role:
        yield from (bit for r, bit in fragment.lanes if r == role)
