"""mbarriers in shared memory, which order a ring's copies and reads without a barrier."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memhammer.ir import intrinsics
from memhammer.ir.expr import Buffer, Expr
from memhammer.sim import background
from memhammer.sim.machine import Machine
from memhammer.sim.memory import Access, SharedMemory
from memhammer.sim.values import Array, Mask

NAMES = (
    intrinsics.MBARRIER_INIT,
    intrinsics.MBARRIER_INVAL,
    intrinsics.MBARRIER_ARRIVE_COPIES,
    intrinsics.MBARRIER_ARRIVE,
    intrinsics.MBARRIER_WAIT,
)


@dataclass
class _Mbarrier:
    """Each array has an entry for each workgroup."""

    needed: Array  # arrivals that complete a phase; 0 while it is not initialized
    arrivals: Array
    commits: Array  # for each thread: the groups of copies that it stands for
    readers: Array | None = None  # the reads that it stands for, until it is waited for


class _MbarrierMemory(SharedMemory):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.mbarriers: dict[tuple[Buffer, int], _Mbarrier] = {}
        self.delivering = False

    def write(self, access: Access, values: Array | None) -> None:
        rows, (_, _, writers, _) = self._locate(access, "write")
        for mbarrier in self.mbarriers.values():
            if mbarrier.readers is not None:
                read = mbarrier.readers.reshape(writers.shape)[rows] != 0
                access.refuse(
                    read, "race: write to what waves read, before waiting for their mbarrier"
                )
        super().write(access, values)
        if self.delivering:  # whoever waits for the mbarrier sees the data
            writers[rows] = 0

    def barrier(self, groups: Mask) -> None:
        super().barrier(groups)
        for mbarrier in self.mbarriers.values():
            if mbarrier.readers is not None:
                mbarrier.readers[groups] = 0


class MbarrierMachine(Machine):
    """All waves run in step, so a wait whose phase is not over would never end."""

    MEMORY = _MbarrierMemory
    shared: _MbarrierMemory

    def _effect(self, name: str, args: Sequence[Expr], mask: Mask) -> None:
        if name not in NAMES:
            super()._effect(name, args, mask)
            return
        access = self._access(args[0].value, args[0].args[0], 1, mask)
        access.check(access.buffer.count, access.buffer.offset, "mbarrier")
        for index in np.unique(access.index):
            here = np.zeros_like(mask)
            here[access.rows[access.index == index]] = True
            self._mbarrier(name, background.only(access, here)[0], args[1:], here)

    def _mbarrier(self, name: str, access: Access, args: Sequence[Expr], mask: Mask) -> None:
        threads, shared = self.threads, self.shared
        needed, arrivals = np.zeros((2, threads.groups), int)
        blank = _Mbarrier(needed, arrivals, np.zeros(len(threads), int))
        mbarrier = shared.mbarriers.setdefault((access.buffer, int(access.index[0])), blank)
        group = threads.group[access.rows]
        if name == intrinsics.MBARRIER_INIT:
            mbarrier.needed[group], mbarrier.arrivals[group] = args[0].value, 0
            return
        access.refuse(mbarrier.needed[group] == 0, "use of an mbarrier that is not initialized")
        if name == intrinsics.MBARRIER_INVAL:
            mbarrier.needed[group] = 0
        elif name == intrinsics.MBARRIER_WAIT:
            phases = mbarrier.arrivals[group] // mbarrier.needed[group]
            parity = threads.spread(self._value(args[0], mask))[access.rows]
            access.refuse(phases % 2 == parity, "a wait for an mbarrier that never comes")
            self._receive(mbarrier, mask, np.unique(group))
        else:
            np.add.at(mbarrier.arrivals, group, 1)
            if name == intrinsics.MBARRIER_ARRIVE_COPIES:
                self.copies.commit(mask)
                mbarrier.commits[mask] = self.copies.commits[mask]
            else:
                self._hand_over_reads(mbarrier, np.unique(group))

    def _hand_over_reads(self, mbarrier: _Mbarrier, groups: Array) -> None:
        """Products that still run are not among the reads that the mbarrier stands for."""
        readers = self.shared.readers
        if mbarrier.readers is None:
            mbarrier.readers = np.zeros_like(readers)
        mbarrier.readers[groups] |= readers[groups]
        readers[groups] = 0
        for job in self.products.jobs:
            for access, kept in (background.only(read, job.mask) for read in job.reads):
                if kept.any():
                    self.shared.read(access, by_all=True)
        mbarrier.readers[readers != 0] = 0

    def _receive(self, mbarrier: _Mbarrier, mask: Mask, groups: Array) -> None:
        if mbarrier.readers is not None:
            mbarrier.readers[groups] = 0
        self.shared.delivering = True
        self.copies.wait(mask, self.copies.commits - mbarrier.commits)
        self.shared.delivering = False
