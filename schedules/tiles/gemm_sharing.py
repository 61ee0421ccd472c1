"""Choose a product's tiles, and how the chip's workgroups share them, by a rough model of time.

Tiles run in rounds, one for each workgroup that the chip holds at once. Those that are left over
for the last round, which may be all, can be split along K to fill it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from memhammer.arch import lookup
from memhammer.arch.occupancy import capacity
from memhammer.schedules.tiles.gemm import GemmTiles, gemm_tiles, half_tiles, tall_tiles

_MOST_SPLITS, _MOST_RESIDENT_WAVES = 64, 16
_OVERLAP = 2.5  # the norm that combines two times which overlap, but not perfectly
_FEW_ROWS = 64
_NEGLIGIBLE = 0.2  # microseconds


class Shape(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    item_bytes: int  # of a factor's element
    is_wide: bool = True  # both factors load 16 bytes at a time


class Sharing(NamedTuple):
    """The kernel's parameters."""

    workgroups: int
    band: int
    whole: int  # tiles that are not split
    split_tiles: int  # the others; 1 if there are none
    splits: int  # parts of each of those; 0 if there are none
    split_steps: int  # along K in each part


class _Speeds(NamedTuple):
    """Of one compute unit, in a microsecond."""

    multiply_adds: float  # of 16-bit factors
    cache_bytes: float
    memory_bytes: float  # its share, when all units read
    latency: float = 0.7  # of a step's copies, in microseconds
    job: float = 0.3  # microseconds to start and finish a tile
    launch: float = 1.5  # microseconds that the sum of parts takes at least
    idle_columns: int = 0  # that a product could do while it reads its other factor
    zeros: float = 0  # what a tile's row past the end of M costs, beside one that is loaded


# Hopper's are fitted to timings on an H200. The others are estimates from their makers' figures.
_HOPPER = _Speeds(3.3e6, 1.2e5, 3.3e4, latency=0.52, job=1.1, launch=2)
_SPEEDS = {
    "cdna2": _Speeds(0.7e6, 3e4, 1.2e4, launch=3),
    "cdna3": _Speeds(1.7e6, 5e4, 1.4e4, launch=3),
    "cdna4": _Speeds(3.9e6, 6e4, 2.5e4, launch=3),
    "rdna3": _Speeds(0.5e6, 3e4, 0.8e4, launch=3),
    "rdna4": _Speeds(1.2e6, 3e4, 0.8e4, launch=3),
    "ampere": _Speeds(1.2e6, 4e4, 1.4e4, launch=3),
    "hopper": _HOPPER._replace(multiply_adds=2.2e6),
    "hopper_wgmma": _HOPPER._replace(multiply_adds=3.5e6, idle_columns=16, zeros=4.8),
}


def choose_tiles(arch: str, shape: Shape, units: int) -> GemmTiles:
    if shape.item_bytes > 2 or not shape.is_wide:
        dtype = "float32" if shape.item_bytes > 2 else "float16"
        return gemm_tiles(arch, dtype, *shape[:3], wide=False)
    deeper = 2 // shape.item_bytes  # a step holds as many bytes in any type
    table = *half_tiles(arch), *tall_tiles(arch, shape.n)
    options = [replace(tiles, depth=tiles.depth * deeper) for tiles in table]
    suitable = [t for t in options if not t.transposed or shape.m <= _most_rows(t)]
    times = {tiles: _best(arch, tiles, shape, units)[0] for tiles in suitable}
    # The model flatters tall tiles that are nearly all padding.
    if thin := [t for t in suitable if t.depth_waves > 1 and t.shape[2] <= shape.k]:
        return min(thin, key=times.__getitem__)
    # Where it hardly matters, the smallest plain tiles serve, so that few kernels are compiled.
    plain = min((t for t in suitable if not t.transposed), key=lambda t: t.shape[0] * t.shape[1])
    times[plain] -= _NEGLIGIBLE
    return min(times, key=times.__getitem__)


def _most_rows(tiles: GemmTiles) -> int:
    """A transposed tile serves few rows, or a middling number that other heights divide badly."""
    height = tiles.shape[0]
    return height * tiles.band if height > _FEW_ROWS else height


def choose_sharing(
    arch: str, tiles: GemmTiles, shape: Shape, units: int, may_split: bool = True
) -> Sharing:
    if not may_split:
        return share(tiles, shape, units * _resident(arch, tiles, shape), 1)
    return _best(arch, tiles, shape, units)[1]


def share(tiles: GemmTiles, shape: Shape, slots: int, splits: int) -> Sharing:
    """Splits the tiles that are left after whole rounds of `slots` workgroups."""
    down, across, steps = _counts(tiles, shape)
    count, split_steps = shape.batch * down * across, -(-steps // splits)
    splits = -(-steps // split_steps)
    rest = count % slots if splits > 1 else 0
    jobs = count - rest + rest * splits
    workgroups = min(jobs, slots) if tiles.persistent else jobs
    band = min(tiles.band, down)
    return Sharing(workgroups, band, count - rest, rest or 1, splits if rest else 0, split_steps)


def _counts(tiles: GemmTiles, shape: Shape) -> list[int]:
    """Tiles along M and N, and steps along K."""
    return [-(-size // side) for size, side in zip(shape[1:4], tiles.shape, strict=True)]


def _step_bytes(tiles: GemmTiles, shape: Shape) -> int:
    m, n, k = tiles.shape
    return (m + n) * k * shape.item_bytes


def _resident(arch: str, tiles: GemmTiles, shape: Shape) -> int:
    """Workgroups on one compute unit."""
    chip = lookup(arch)
    slots = tiles.stages if chip.async_copy_bytes else max(tiles.stages - 1, 1)
    by_lds = capacity(chip).lds_bytes // (_step_bytes(tiles, shape) * slots + 8192)
    by_waves = _MOST_RESIDENT_WAVES // (tiles.waves * tiles.column_waves * tiles.depth_waves)
    return max(min(by_lds, by_waves), 1)


def _best(arch: str, tiles: GemmTiles, shape: Shape, units: int) -> tuple[float, Sharing]:
    speeds, resident = lookup(arch).pick(_SPEEDS), _resident(arch, tiles, shape)
    down, across, _ = _counts(tiles, shape)
    rest = shape.batch * down * across % (units * resident) or units * resident
    most = min(units * resident // rest, _MOST_SPLITS)
    splits = {1, most, *(min(units * count // rest, most) or 1 for count in (1, 2)), most // 2 or 1}
    options = [share(tiles, shape, units * resident, count) for count in sorted(splits)]
    return min((microseconds(speeds, tiles, shape, s, units, resident), s) for s in options)


def microseconds(
    speeds: _Speeds, tiles: GemmTiles, shape: Shape, sharing: Sharing, units: int, resident: int
) -> float:
    (m, n, k), steps = tiles.shape, _counts(tiles, shape)[2]
    rows = min(m, shape.m) + max(m - shape.m, 0) * speeds.zeros * tiles.persistent
    loaded = (rows + min(n, shape.n)) * k * shape.item_bytes
    products = m * n * k * shape.item_bytes / 2 * (1 + speeds.idle_columns / tiles.columns)
    step = max(products / speeds.multiply_adds, loaded / speeds.cache_bytes)
    stalled = speeds.latency / max(tiles.stages - 1, 1)

    def time_of(jobs: int, length: int, stored: int) -> float:
        """A unit's workgroups share its speed, but wait for their copies side by side."""
        each_unit = -(-jobs // units)
        busy = each_unit * (length * step + stored / speeds.cache_bytes)
        rounds = -(-each_unit // resident)
        return max(busy, rounds * length * stalled) + rounds * speeds.job

    parts, result = sharing.split_tiles * sharing.splits, min(m, shape.m) * min(n, shape.n)
    time = time_of(sharing.whole, steps, 2 * result) + time_of(
        parts, sharing.split_steps, 4 * result
    )
    factors = shape.batch * (shape.m + shape.n) * shape.k * shape.item_bytes
    reading = factors / (units * speeds.memory_bytes)
    time = (time**_OVERLAP + reading**_OVERLAP) ** (1 / _OVERLAP)
    summing = speeds.launch + parts * 8 * result / (units * speeds.memory_bytes)
    return float(time + summing * bool(parts))
