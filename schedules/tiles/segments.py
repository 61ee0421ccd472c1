"""How far attention's work may be cut, which sizes its launches and its workspace.

A *segment* is one workgroup's work: a tile of a sequence's rows, and a run of the keys that these
see. Where the cuts fall is decided on the device, by `programs/cutting.py`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

TAIL = 8  # floats after a segment's output: two for its softmax sum, and padding for alignment
RECORD = 8  # integers that describe a segment
MERGE_WAVES = 4
_FEWEST_MERGED, _MOST_MERGED = 128, 1024  # floats of each segment for one wave
_MERGE_WORKGROUPS = 12  # for each compute unit
MOST_ROUNDS = 4  # in which the chip runs the segments of cut tiles
_WELL_FILLED = 0.9
_EVEN_ENOUGH = 8  # rounds of equal tiles, of which the last may be all but empty
_SMALL_KEYS = 2048  # for each compute unit, below which a merge would cost much of the time
_TILE_START = 45_000  # rows times keys that take as long as a tall tile does to start and finish
_INVARIANT_SEGMENTS, _INVARIANT_KEYS = 16, 512  # the most of a sequence, and the fewest in each


class Grain(NamedTuple):
    """What one kernel's segments are made of."""

    block: int  # rows in a tile; a row is one token of one query head
    chunk: int  # cuts fall on multiples of this many keys
    shortest: int  # keys in a segment of a cut tile, at least
    overhead: int  # keys that could be read in the time that a segment takes to start and finish
    resident: float  # segments that the chip runs at once, each for all kv heads
    rounds: int  # that the cut tiles of a ragged batch may take


class Extent(NamedTuple):
    """What the host knows of a batch."""

    sequences: int
    rows: int  # of all sequences, for one kv head
    tallest: int  # the most rows of a sequence
    longest: int  # the most keys that a row sees
    own_keys: int  # keys that an average row surely sees, since they are its sequence's new tokens
    is_even: bool  # all sequences are surely alike


class Budget(NamedTuple):
    """What the device may use for one kernel. The programs take these as parameters, in order."""

    above: int  # the kernel takes the sequences with more rows than this,
    up_to: int  # and with no more than this
    segments: int  # that are launched
    slots: int  # segments whose results the workspace holds
    slot_rows: int
    is_numbered: int  # if 1, no tile is cut and segments are numbered as `lengths.first_tile` does
    max_cuts: int  # segments of one tile
    max_density: float  # 1 over the fewest chunks in a segment of a cut tile
    resident: float  # or 0, and then each tile is cut as far as those two allow
    overhead: float  # in chunks
    first_record: int = 0  # in the workspace, which two kernels may share
    first_slot_row: int = 0


def budget(grain: Grain, batch: Extent, rows: range, fixed_cuts: int = 0) -> Budget:
    """For the sequences whose number of rows is in `rows`.

    With `fixed_cuts`, each is cut by its own length alone, into at most so many segments.
    """
    if rows.stop <= batch.tallest:  # most rows may be another kernel's
        batch = batch._replace(own_keys=0)
    if batch.is_even:
        tiles = batch.sequences * -(-(batch.rows // batch.sequences) // grain.block)
    else:
        count = min(batch.sequences, batch.rows // rows.start)
        tiles = (batch.rows + count * (grain.block - 1)) // grain.block
        tiles = min(tiles, count * -(-(rows.stop - 1) // grain.block))
    min_chunks = -(-(_INVARIANT_KEYS if fixed_cuts else grain.shortest) // grain.chunk)
    cuts = max(-(-batch.longest // grain.chunk) // min_chunks, 1)
    if fixed_cuts:
        cuts = min(cuts, fixed_cuts)
        slots = segments = tiles * cuts
    else:
        slots = min(_slots(grain, batch, tiles), 2 * tiles * cuts)
        segments = min(max(slots, tiles + slots // 2), tiles * cuts)
        if batch.is_even and slots <= grain.resident:  # the device has nothing to weigh
            fixed_cuts = cuts = max(min(cuts, slots // tiles), 1)
            slots = segments = tiles * cuts
    if cuts == 1 or slots < 2:
        cuts, slots, segments = 1, 0, tiles
    # That numbering leaves gaps, but is searched faster than the lengths are added up.
    is_numbered = not (slots or batch.is_even) and grain.block < batch.tallest < rows.stop
    if is_numbered:
        segments = batch.rows // grain.block + batch.sequences
    return Budget(
        above=rows.start - 1,
        up_to=rows.stop - 1,
        segments=segments,
        slots=slots,
        slot_rows=min(grain.block, batch.tallest),
        is_numbered=int(is_numbered),
        max_cuts=cuts,
        max_density=1 / min_chunks,
        resident=grain.resident if slots and not fixed_cuts else 0.0,
        overhead=grain.overhead / grain.chunk,
    )


def mergers(kv_heads: int, elements: int, segments: int, compute_units: int) -> int:
    """The merge's workgroups for each segment: for one pass over its `elements` of each kv head, if
    they all fit. Small heads share one, since a waiting workgroup takes a decode's registers."""
    apart = kv_heads * -(-elements // (MERGE_WAVES * _MOST_MERGED))
    wanted = min(apart, -(-kv_heads * elements // (MERGE_WAVES * _FEWEST_MERGED)))
    return max(min(wanted, _MERGE_WORKGROUPS * compute_units // segments), 1)


def is_too_tall(grain: Grain, batch: Extent) -> bool:
    """Whether tiles would be mostly padding, or too few for the chip and too small to cut."""
    tiles = batch.rows / grain.block
    is_small = tiles * batch.longest < _SMALL_KEYS * grain.resident and tiles < grain.resident
    return batch.tallest <= grain.block * 3 // 4 or is_small


def whole_time(grain: Grain, batch: Extent) -> float:
    """Of an even batch whose tiles are not cut, in the time of one row and one key."""
    rounds = batch.sequences * -(-batch.tallest // grain.block) / grain.resident
    keys = batch.own_keys + grain.block / 2 if batch.own_keys else batch.longest
    # Causal tiles differ in length and start longest first, so they end together.
    return (rounds if batch.own_keys else math.ceil(rounds)) * (grain.block * keys + _TILE_START)


def invariant_cuts(is_decode: bool) -> int:
    """Tall tiles stay whole: with cuts that ignore the batch, their workspace would be huge."""
    return _INVARIANT_SEGMENTS if is_decode else 1


def _slots(grain: Grain, batch: Extent, tiles: int) -> int:
    """None if the batch is surely balanced as it is, which saves the merge."""
    rounds = batch.rows / grain.block / grain.resident
    if rounds * batch.own_keys >= 1.5 * batch.longest or (batch.is_even and rounds >= _EVEN_ENOUGH):
        return 0
    # Each slot is a workgroup to launch, so take the fewest rounds that the tiles can fill.
    if not batch.is_even:
        if 4 * tiles <= grain.resident:
            return int(grain.resident)
        return int(grain.resident * (grain.rounds if 2 * rounds >= 1 else min(grain.rounds, 2)))
    rooms = [count * grain.resident for count in range(1, MOST_ROUNDS + 1)]
    filled = (room for room in rooms if room // tiles * tiles >= _WELL_FILLED * room)
    room = next(filled, rooms[-1])
    return int(room) if room >= 2 * tiles else 0
