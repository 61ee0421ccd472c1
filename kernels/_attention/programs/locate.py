"""How a workgroup finds its segment, from the true lengths.

The segments are numbered through the batch, tile by tile, and each tile of a sequence has as many
as its longest needs. Only those of tiles that are cut take slots in the workspace:

    tiles in each sequence     1         2       1
    cuts (`cutting.py`)        5         1       2
    segments                   0 to 4    5, 6    7, 8
    slots                      0 to 4    -       5, 6
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.programs.cutting import Load, Totals, choose_density, real
from memhammer.kernels._attention.programs.lengths import Expr, find_sequence, first_tile
from memhammer.kernels._attention.programs.workspace import Work

_SCAN = 64  # sequences that are looked at together
_ENDLESS = 1 << 24  # more segments than a launch has


@dataclass(frozen=True)
class Place:
    """Which segment a workgroup takes."""

    seq: Expr
    tile: Expr  # among the sequence's; negative if the workgroup has nothing to do
    part: Expr  # among the tile's segments
    cuts: Expr  # the most segments that the tile may have
    longest: Expr  # chunks in a tile that has all those
    first_slot: Expr  # the tile's


@dataclass(frozen=True)
class _Skipped:
    """The sequences whose segments all come before a workgroup's own."""

    sequences: Expr
    segments: Expr
    slots: Expr


def _load(work: Work, queries: Expr, past: Expr, length: Expr) -> Load:
    args, budget, rows = work.args, work.budget, T.max(queries, 0) * work.args.config.group
    height = T.min(-(-work.block // args.config.group), queries)

    def chunks(first: Expr) -> Expr:
        end = T.max(args.key_end(first + height - 1, length), 1)
        return T.max(T.ceildiv(end, work.chunk) - args.key_begin(first) // work.chunk, 1)

    first, last = chunks(past), chunks(past + queries - height)
    is_ours = T.And(budget.above < rows, rows <= budget.up_to)
    return Load(
        tiles=T.Select(is_ours, T.ceildiv(rows, work.block), 0),
        longest=T.max(first, last) if args.config.windowed else last,
        shortest=T.min(first, last) if args.config.windowed else first,
        fits_slots=T.min(rows, work.block) <= budget.slot_rows,
    )


def _variables(kind: Any, dtype: str) -> Any:
    """A record of scalars that can be assigned."""
    return kind(*(T.alloc_buffer((1,), dtype, scope="local") for _ in fields(kind)))


def _keep(variables: Any, values: Any) -> None:
    for variable, value in zip(vars(variables).values(), vars(values).values(), strict=True):
        T.buffer_store(variable, value, [0])


def _values(variables: Any) -> Any:
    return type(variables)(*(variable[0] for variable in vars(variables).values()))


@T.inline
def _visit_block(work, block, visit):
    # Calls `visit(i, load)` for a block of sequences. Those past the last have no tiles.
    args = T.meta_var(work.args)
    queries = T.alloc_buffer((_SCAN,), "int32", scope="local")
    pasts = T.alloc_buffer((_SCAN,), "int32", scope="local")
    lengths = T.alloc_buffer((_SCAN,), "int32", scope="local")
    for i in range(_SCAN):
        seq = T.meta_var(T.min(block * _SCAN + i, args.sequences - 1))
        queries[i] = args.queries(seq) * T.cast(block * _SCAN + i < args.sequences, "int32")
        pasts[i] = args.past(seq)
        lengths[i] = args.length(seq)
    for i in range(_SCAN):
        visit(i, _load(work, queries[i], pasts[i], lengths[i]))


@T.inline
def _add_up(work, totals):
    part_sums = T.alloc_buffer((3, _SCAN), "float32", scope="local")
    part_maxima = T.alloc_buffer((2, _SCAN), "float32", scope="local")

    @T.inline
    def add(i, load):
        tiles, longest, shortest = T.meta_var(
            (real(load.tiles), real(load.longest), real(load.shortest))
        )
        part_sums[0, i] += tiles
        part_sums[1, i] += tiles * longest
        part_sums[2, i] += tiles * shortest
        part_maxima[0, i] = T.max(part_maxima[0, i], T.min(tiles, 1.0) * longest)
        part_maxima[1, i] = T.max(part_maxima[1, i], T.min(tiles, 1.0) * shortest)

    for n, i in T.grid(3, _SCAN):
        part_sums[n, i] = T.float32(0)
    for n, i in T.grid(2, _SCAN):
        part_maxima[n, i] = T.float32(0)
    for block in range(T.ceildiv(work.args.sequences, _SCAN)):
        _visit_block(work, block, add)
    tiles = T.float32(0)
    upper = T.float32(0)
    lower = T.float32(0)
    longest = T.float32(0)
    last = T.float32(0)
    for i in range(_SCAN):
        tiles += part_sums[0, i]
        upper += part_sums[1, i]
        lower += part_sums[2, i]
        longest = T.max(longest, part_maxima[0, i])
        last = T.max(last, part_maxima[1, i])
    _keep(totals, Totals(tiles, upper, lower, longest, last))


@T.inline
def _skip_sequences(work, index, density, skipped):
    segments = T.alloc_buffer((_SCAN,), "int32", scope="local")
    slots = T.alloc_buffer((_SCAN,), "int32", scope="local")
    ends = T.alloc_buffer((_SCAN,), "int32", scope="local")
    shifted = T.alloc_buffer((_SCAN,), "int32", scope="local")
    is_before = T.alloc_buffer((_SCAN,), "int32", scope="local")
    last = T.meta_var(work.args.sequences - 1)  # which is never skipped
    for block in range(T.ceildiv(last, _SCAN)):
        if skipped.sequences[0] < block * _SCAN:
            break

        @T.inline
        def count(i, load):
            slots[i] = load.cuts(density[0], work.budget)
            own = T.meta_var(T.min(load.tiles * slots[i], _ENDLESS))
            segments[i] = T.Select(block * _SCAN + i < last, own, _ENDLESS)
            ends[i] = segments[i]

        _visit_block(work, block, count)
        for step in range(_SCAN.bit_length() - 1):
            for i in range(_SCAN):
                back = T.meta_var(i - (1 << step))
                shifted[i] = T.if_then_else(back >= 0, ends[T.max(back, 0)], 0)
            for i in range(_SCAN):
                ends[i] += shifted[i]
        for i in range(_SCAN):
            is_before[i] = T.cast(skipped.segments[0] + ends[i] <= index, "int32")
        for i in range(_SCAN):
            skipped.sequences[0] += is_before[i]
            skipped.segments[0] += is_before[i] * segments[i]
            skipped.slots[0] += T.Select(slots[i] > 1, is_before[i] * segments[i], 0)


@T.inline
def _weigh_batch(work, density):
    args = T.meta_var(work.args)
    totals = T.meta_var(_variables(Totals, "float32"))
    if args.is_ragged and args.sequences > 1:
        _add_up(work, totals)
    else:
        queries, past, length = args.queries(0), args.past(0), args.length(0)
        each = T.meta_var(_load(work, queries, past, length))
        count, high, low = (
            real(each.tiles * args.sequences),
            real(each.longest),
            real(each.shortest),
        )
        _keep(totals, Totals(count, count * high, count * low, high, low))
    choose_density(_values(totals), work.budget, density)


@T.inline
def _find_sequence(work, index, density, skipped):
    args = T.meta_var(work.args)
    if work.budget.is_numbered != 0:
        start = T.meta_var(
            lambda s: first_tile(s, args.first_token(s) * args.config.group, work.block)
        )
        find_sequence(
            args.sequences, index, start, lambda s: _keep(skipped, _Skipped(s, start(s), 0))
        )
    else:
        _skip_sequences(work, index, density, skipped)


@T.inline
def locate_segment(work, index, hurries, then):
    # Calls `then(place)`. No key is loaded until then, so a brief kernel `hurries`. It takes short
    # cuts, such as one jump for a single sequence, that would make the tallest tiles spill.
    args, budget = T.meta_var((work.args, work.budget))
    density = T.alloc_buffer((1,), "float32", scope="local")
    skipped = T.meta_var(_variables(_Skipped, "int32"))
    density[0] = budget.max_density
    _keep(skipped, _Skipped(0, 0, 0))
    if not hurries or budget.resident > 0 or (args.is_ragged and args.sequences > 1):
        if budget.resident > 0:
            _weigh_batch(work, density)
        if args.is_ragged:
            _find_sequence(work, index, density, skipped)
    first = T.max(skipped.sequences[0], 0)
    queries, past, length = args.queries(first), args.past(first), args.length(first)
    load = T.meta_var(_load(work, queries, past, length))
    tiles, cuts, longest = load.tiles, load.cuts(density[0], budget), load.longest
    number = index - skipped.segments[0]
    part = 0
    if cuts > 1:
        part = T.max(number, 0) % T.max(cuts, 1)
        number = T.max(number, 0) // T.max(cuts, 1)
    # Dense sequences are alike, so the search stops at the first, and a division goes on.
    further = 0 if args.is_ragged else T.max(number, 0) // T.max(tiles, 1)
    place = T.meta_var(_variables(Place, "int32"))
    idle = T.meta_var(first if hurries else 0)  # the lengths of `first` need no second load
    _keep(place, Place(seq=idle, tile=-1, part=0, cuts=1, longest=0, first_slot=0))
    if further < args.sequences and number >= 0 and number < (further + 1) * tiles:
        # Late tokens see the most keys, so their tiles start first.
        tile, first_slot = (further + 1) * tiles - 1 - number, skipped.slots[0] + number * cuts
        _keep(place, Place(first + further, tile, part, cuts, longest, first_slot))
    then(_values(place))
