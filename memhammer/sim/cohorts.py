"""Groups of a workgroup's waves that run apart from each other, and what orders their accesses.

The waves of a cohort run in step. Each cohort runs until it must wait for another, so that a
producer gets as far ahead as its waits allow. Vector clocks tell which of the others' accesses a
cohort has waited for: any other that it meets is a race, whatever order they happened to run in.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence

import numpy as np

from memhammer.errors import SimulationError
from memhammer.sim.memory import Access, SharedMemory
from memhammer.sim.threads import Threads
from memhammer.sim.values import Array


class _Stopped(Exception):
    pass


class Scheduler:
    """Runs functions as coroutines, each on a thread of its own, one at a time."""

    def __init__(self, count: int) -> None:
        self.batons = [threading.Semaphore(0) for _ in range(count)]
        self.live = list(range(count))
        self.stuck = 0  # cohorts in a row that could not go on
        self.error: BaseException | None = None

    def run(self, functions: Sequence[Callable[[], object]]) -> None:
        def cohort(number: int) -> None:
            try:
                self._await_baton(number)
                functions[number]()
            except BaseException as error:
                self.error = self.error or error
            self.stuck = 0
            following = self._after(number)
            self.live.remove(number)
            following.release()

        others = [threading.Thread(target=cohort, args=(n,), daemon=True) for n in self.live[:-1]]
        for thread in others:
            thread.start()
        self.batons[-1].release()
        cohort(len(others))
        for thread in others:
            thread.join()
        if self.error:
            raise self.error

    def wait(
        self, number: int, ready: Callable[[], bool], fault: Callable[[], SimulationError]
    ) -> None:
        while not ready():
            self.stuck += 1
            if self.stuck > len(self.live):
                raise fault()
            self._after(number).release()
            self._await_baton(number)
        self.stuck = 0

    def progress(self) -> None:
        self.stuck = 0

    def _after(self, number: int) -> threading.Semaphore:
        return self.batons[self.live[self.live.index(number) - 1]]

    def _await_baton(self, number: int) -> None:
        self.batons[number].acquire()
        if self.error:
            raise _Stopped


class CohortMemory(SharedMemory):
    """One cohort's view of shared memory. `clock[group, other]` is the last of the other's moments
    that it has waited for, and each cell keeps every cohort's moments of last write and read."""

    number: int
    clock: Array
    now: Array
    wrote: Array
    read_at: Array

    @classmethod
    def views(cls, whole: CohortMemory, cohorts: Sequence[Threads]) -> list[CohortMemory]:
        count, groups = len(cohorts), whole.threads.groups
        whole.wrote, whole.read_at = np.zeros((2, count, *whole.data.shape), np.int32)
        views = []
        for number, threads in enumerate(cohorts):
            view = copy.copy(whole)
            view.number, view.threads = number, threads
            view.writers, view.readers = np.zeros((2, *whole.data.shape), whole.writers.dtype)
            view.wave_bits = (1 << threads.wave).astype(whole.writers.dtype)
            view.clock, view.now = np.zeros((groups, count), np.int32), np.ones(groups, np.int32)
            views.append(view)
        return views

    def release(self, groups: Array) -> Array:
        """What a cohort that waits for this moment learns, for each of these workgroups."""
        known = self.clock[groups]
        known[:, self.number] = self.now[groups]
        self.now[groups] += 1
        return known

    def acquire(self, groups: Array, known: Array) -> None:
        own = known[:, self.number]
        met = own > self.clock[groups, self.number]  # its own waves have met, up to that moment
        for marks, moments in ((self.writers, self.wrote), (self.readers, self.read_at)):
            if met.any():
                marks[groups[met]] *= moments[self.number, groups[met]] > own[met, None]
        self.clock[groups] = np.maximum(self.clock[groups], known)

    def _meet(
        self, access: Access, rows: Array, table: Array, excused: Array | bool, what: str
    ) -> None:
        known = self.clock[self.threads.group[access.rows]]
        for other, moments in enumerate(table):
            if other != self.number:
                last = self._cells(moments, access).take(rows, 0)
                access.refuse((last > known[:, other, None]) & ~np.asarray(excused), what)

    def _cells(self, table: Array, access: Access) -> Array:
        return table.reshape(-1, access.size // self.cell)

    def _stamp(self, access: Access, rows: Array, table: Array) -> None:
        self._cells(table[self.number], access)[rows] = self.now[
            self.threads.group[access.rows], None
        ]

    def read(self, access: Access, by_all: bool = False) -> Array:
        values = super().read(access, by_all)
        rows, (_, _, writers, _) = self._locate(access, "read")
        also_own = writers.take(rows, 0) != 0
        self._meet(
            access,
            rows,
            self.wrote,
            also_own,
            "race: read of what other waves wrote, without waiting for them",
        )
        self._stamp(access, rows, self.read_at)
        return values

    def write(self, access: Access, values: Array | None) -> None:
        rows, (data, tile, _, _) = self._locate(access, "write")
        old_data, old_tile = data[rows], tile[rows]
        super().write(access, values)
        same = (data[rows] == old_data) & (tile[rows] == old_tile) & (values is not None)
        for table, verb in ((self.wrote, "wrote"), (self.read_at, "read")):
            self._meet(
                access,
                rows,
                table,
                same,
                f"race: write to what other waves {verb}, without waiting for them",
            )
        self._stamp(access, rows, self.wrote)

    def deliver(self, access: Access, values: Array) -> None:
        """An mbarrier has ordered the copy from the moment that it was issued."""
        rows, (data, tile, _, _) = self._locate(access, "write")
        data[rows] = np.ascontiguousarray(values).view(data.dtype).reshape(data[rows].shape)
        tile[rows] = self.numbers[access.buffer]
