"""Global and shared memory, which check every access."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from memhammer.arch import Arch
from memhammer.errors import SimulationError
from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer
from memhammer.sim.threads import Threads
from memhammer.sim.values import Array, Mask, numpy_type

_IN_FLIGHT = -1  # in place of a tile's number: an asynchronous copy has not been waited for
_NO_WORKGROUP = 1 << 62  # a stamp that is ordered with no other
_SEVERAL = -1  # in place of a writer: some waves wrote the same value
Combine = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Access:
    """`width` elements from `index` on, for each of the threads in `rows`."""

    threads: Threads
    buffer: Buffer
    rows: Array
    index: Array
    width: int

    @staticmethod
    def of(threads: Threads, buffer: Buffer, index: Array, width: int, mask: Mask) -> Access:
        rows = np.flatnonzero(mask)
        return Access(threads, buffer, rows, threads.spread(index)[rows].astype(np.int64), width)

    @property
    def size(self) -> int:
        return self.width * dtypes.size(self.buffer.dtype)

    def fault(self, position: int, what: str) -> SimulationError:
        where = f"buffer '{self.buffer.name}', index {self.index[position]}"
        return self.threads.fault(int(self.rows[position]), f"{what}: {where}")

    def refuse(self, bad: Array, what: str) -> None:
        if bad.any():
            raise self.fault(int(bad.reshape(len(bad), -1).any(1).argmax()), what)

    def check(self, count: int, address: int, verb: str) -> None:
        outside = (self.index < 0) | (self.index + self.width > count)
        self.refuse(outside, f"out-of-bounds {verb} (of {count} elements)")
        misaligned = (address + self.index * dtypes.size(self.buffer.dtype)) % self.size != 0
        self.refuse(misaligned, f"misaligned {self.size}-byte {verb}")


def _bits(values: Array, size: int) -> Array:
    return np.ascontiguousarray(values).reshape(len(values), -1).view(f"u{size}")


def _update(data: Array, cells: Array, values: Array, combine: Combine) -> None:
    """Each value in turn, as many at a time as have different cells."""
    cells, values = cells.ravel(), values.ravel()
    order = np.argsort(cells, kind="stable")
    turns = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    by_turn = order[np.argsort(turns, kind="stable")]
    for chosen in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        data[cells[chosen]] = combine(data[cells[chosen]], values[chosen])


class GlobalBuffer:
    """A buffer that the kernel writes remembers who last wrote and read each element, and when."""

    def __init__(self, data: Array, written: bool) -> None:
        self.data = data.view(f"u{data.itemsize}")
        self.marks = [np.zeros(len(data), np.int64) for _ in range(2)] if written else []
        self.updates: Array | None = None  # the same for atomics, once there has been one

    def _stamps(self, access: Access, epochs: Array) -> Array:
        """The workgroup, the number of barriers that it has passed, and the wave."""
        threads, rows = access.threads, access.rows
        moment = (threads.group_number[rows] + 1 << 25) + epochs[threads.group[rows]] % (1 << 25)
        return ((moment << 6) + threads.wave[rows])[:, None]  # type: ignore[no-any-return]

    @staticmethod
    def _unordered(old: Array, new: Array) -> Array:
        return (old > 0) & (old != new) & ((old >> 31 != new >> 31) | (old >> 6 == new >> 6))  # type: ignore[no-any-return]

    def read(self, access: Access, epochs: Array) -> Array:
        access.check(len(self.data), self.data.ctypes.data, "read")
        cells = access.index[:, None] + np.arange(access.width)
        if self.marks:
            now = self._stamps(access, epochs)
            access.refuse(
                self._unordered(self.marks[0][cells], now), "race: read of what another wave writes"
            )
            self._refuse_updated(access, cells, now, "read of")
            self.marks[1][cells] = now
        return self.data[cells].view(numpy_type(access.buffer.dtype))

    def write(self, access: Access, values: Array, epochs: Array) -> None:
        access.check(len(self.data), self.data.ctypes.data, "write")
        cells = access.index[:, None] + np.arange(access.width)
        bits, now = _bits(values, self.data.itemsize), self._stamps(access, epochs)
        rewritten, was_read = (self._unordered(marks[cells], now) for marks in self.marks)
        changes = self.data[cells] != bits
        self._refuse_updated(access, cells, now, "write to")
        access.refuse(rewritten & changes, "race: write to what another wave writes")
        access.refuse(was_read & changes, "race: write to what another wave reads")
        self.data[cells], self.marks[0][cells] = bits, now
        access.refuse(self.data[cells] != bits, "race: threads write different values at once")
        self.marks[0][cells[rewritten | (self.marks[0][cells] != now)]] = _SEVERAL

    def update(self, access: Access, values: Array, combine: Combine, epochs: Array) -> None:
        access.check(len(self.data), self.data.ctypes.data, "atomic")
        cells, now = access.index[:, None] + np.arange(access.width), self._stamps(access, epochs)
        for marks, verb in zip(self.marks, ("writes", "reads"), strict=True):
            race = self._unordered(marks[cells], now)
            access.refuse(race, f"race: atomic update of what another wave {verb}")
        if self.updates is None:
            self.updates = np.zeros(len(self.data), np.int64)
        earlier = self.updates[cells]
        self.updates[cells] = now
        # Once two workgroups have updated an element, no barrier orders a plain access to it.
        others = (earlier != 0) & (earlier >> 31 != now >> 31) | (
            self.updates[cells] >> 31 != now >> 31
        )
        self.updates[cells[others]] = _NO_WORKGROUP
        _update(self.data.view(numpy_type(access.buffer.dtype)), cells, values, combine)

    def _refuse_updated(self, access: Access, cells: Array, now: Array, what: str) -> None:
        if self.updates is not None:
            race = self._unordered(self.updates[cells], now)
            access.refuse(race, f"race: {what} what another wave updates atomically")


class SharedMemory:
    """For each cell: its tile, and the waves that wrote and read it since the last barrier."""

    def __init__(self, tiles: tuple[Buffer, ...], size: int, threads: Threads, arch: Arch) -> None:
        self.threads, self.banks = threads, arch.banks
        self.numbers = {tile: number for number, tile in enumerate(tiles, 1)}
        self.cell = min((dtypes.size(tile.dtype) for tile in tiles), default=1)
        shape = threads.groups, -(-size // 16) * 16 // self.cell
        self.data, self.tile = np.zeros(shape, f"u{self.cell}"), np.zeros(shape, np.int16)
        waves = np.min_scalar_type((1 << threads.per_group // threads.wave_size) - 1)
        self.writers, self.readers = np.zeros((2, *shape), waves)
        self.updaters: Array | None = None  # the same for atomics, once there has been one
        self.wave_bits = (1 << threads.wave).astype(waves)
        self.conflicts = 0

    def _locate(self, access: Access, verb: str) -> tuple[Array, list[Array]]:
        """Each access's row, in views of the four tables with one access to a row."""
        access.check(access.buffer.count, access.buffer.offset, verb)
        start = access.buffer.offset + access.index * dtypes.size(access.buffer.dtype)
        rows = (
            self.threads.group[access.rows] * self.data.shape[1] * self.cell + start
        ) // access.size
        tables = (self.data, self.tile, self.writers, self.readers)
        return rows, [table.reshape(-1, access.size // self.cell) for table in tables]

    def count_conflicts(self, access: Access, write: bool) -> None:
        addresses = np.full(len(self.threads), -1)
        addresses[access.rows] = access.buffer.offset + access.index * dtypes.size(
            access.buffer.dtype
        )
        waves = addresses.reshape(-1, self.threads.wave_size)
        self.conflicts += self.banks.phases(access.size, write).extra_cycles(
            waves, access.size, waves >= 0
        )

    def read(self, access: Access, by_all: bool = False) -> Array:
        """`by_all` is a read on behalf of several waves."""
        rows, (data, tile, writers, readers) = self._locate(access, "read")
        found = tile.take(rows, 0)
        if (found != self.numbers[access.buffer]).any():
            access.refuse(
                found == _IN_FLIGHT,
                "read of shared memory before its asynchronous copy was waited for",
            )
            access.refuse(found != self.numbers[access.buffer], "read of unwritten shared memory")
        own = self.wave_bits[access.rows][:, None]
        self._refuse_updated(access, rows, own, "read of")
        wrote = writers.take(rows, 0)
        if wrote.any():
            race = (wrote != 0) & ((wrote & own == 0) | by_all)
            access.refuse(race, "race: read of what another wave wrote, with no barrier between")
        marks = np.zeros(len(readers), readers.dtype)
        np.bitwise_or.at(marks, rows, ~(own[:, 0] * 0) if by_all else own[:, 0])
        touched = np.flatnonzero(marks)
        readers[touched] |= marks[touched, None]
        return data.take(rows, 0).view(numpy_type(access.buffer.dtype))

    def write(self, access: Access, values: Array | None) -> None:
        """With no values, the cells are claimed for an asynchronous copy."""
        rows, (data, tile, writers, readers) = self._locate(access, "write")
        own, number = self.wave_bits[access.rows][:, None], self.numbers[access.buffer]
        bits = data[rows] if values is None else _bits(values, self.cell)
        changes = (data[rows] != bits) | (tile[rows] != number) | (values is None)
        self._refuse_updated(access, rows, own, "write to")
        for table, verb in ((writers, "wrote"), (readers, "read")):
            race = (table[rows] & ~own != 0) & changes
            access.refuse(race, f"race: write to what another wave {verb}, with no barrier between")
        data[rows], tile[rows] = bits, _IN_FLIGHT if values is None else number
        access.refuse(data[rows] != bits, "race: threads write different values at once")
        np.bitwise_or.at(writers, rows, own)

    def update(self, access: Access, values: Array, combine: Combine) -> None:
        rows, (_, tile, writers, readers) = self._locate(access, "atomic")
        own = self.wave_bits[access.rows][:, None]
        access.refuse(
            tile[rows] != self.numbers[access.buffer], "update of unwritten shared memory"
        )
        for table, verb in ((writers, "wrote"), (readers, "read")):
            what = f"race: atomic update of what another wave {verb}, with no barrier between"
            access.refuse(table[rows] & ~own != 0, what)
        if self.updaters is None:
            self.updaters = np.zeros_like(self.writers)
        np.bitwise_or.at(self.updaters.reshape(writers.shape), rows, own)
        _update(self.data.ravel().view(numpy_type(access.buffer.dtype)), rows, values, combine)

    def _refuse_updated(self, access: Access, rows: Array, own: Array, what: str) -> None:
        if self.updaters is not None:
            race = self.updaters.reshape(-1, access.size // self.cell)[rows] & ~own != 0
            access.refuse(race, f"race: {what} what another wave updated, with no barrier between")

    def barrier(self, groups: Mask) -> None:
        if self.updaters is not None:
            self.updaters[groups] = 0
        self.writers[groups] = self.readers[groups] = 0
