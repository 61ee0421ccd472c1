"""Signals in shared memory, which order a ring's copies and reads without a barrier."""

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
    intrinsics.SIGNAL_OPEN,
    intrinsics.SIGNAL_CLOSE,
    intrinsics.SIGNAL_COPIES,
    intrinsics.SIGNAL_READS,
    intrinsics.SIGNAL_WAIT,
)


@dataclass
class _Signal:
    """Each array has an entry for each workgroup."""

    needed: Array  # arrivals that complete a round; 0 while it is not open
    arrivals: Array
    commits: Array  # for each thread: the groups of copies that it stands for
    readers: Array | None = None  # the reads that it stands for, until it is waited for


class _SignalledMemory(SharedMemory):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.signals: dict[tuple[Buffer, int], _Signal] = {}
        self.delivering = False

    def write(self, access: Access, values: Array | None) -> None:
        rows, (_, _, writers, _) = self._locate(access, "write")
        for signal in self.signals.values():
            if signal.readers is not None:
                read = signal.readers.reshape(writers.shape)[rows] != 0
                access.refuse(
                    read, "race: write to what waves read, before waiting for their signal"
                )
        super().write(access, values)
        if self.delivering:  # whoever waits for the signal sees the data
            writers[rows] = 0

    def barrier(self, groups: Mask) -> None:
        super().barrier(groups)
        for signal in self.signals.values():
            if signal.readers is not None:
                signal.readers[groups] = 0


class SignallingMachine(Machine):
    """All waves run in step, so a wait whose round is not over would never end."""

    MEMORY = _SignalledMemory
    shared: _SignalledMemory

    def _effect(self, name: str, args: Sequence[Expr], mask: Mask) -> None:
        if name not in NAMES:
            super()._effect(name, args, mask)
            return
        access = self._access(args[0].value, args[0].args[0], 1, mask)
        access.check(access.buffer.count, access.buffer.offset, "signal")
        for index in np.unique(access.index):
            here = np.zeros_like(mask)
            here[access.rows[access.index == index]] = True
            self._signal(name, background.only(access, here)[0], args[1:], here)

    def _signal(self, name: str, access: Access, args: Sequence[Expr], mask: Mask) -> None:
        threads, shared = self.threads, self.shared
        needed, arrivals = np.zeros((2, threads.groups), int)
        blank = _Signal(needed, arrivals, np.zeros(len(threads), int))
        signal = shared.signals.setdefault((access.buffer, int(access.index[0])), blank)
        group = threads.group[access.rows]
        if name == intrinsics.SIGNAL_OPEN:
            signal.needed[group], signal.arrivals[group] = args[0].value, 0
            return
        access.refuse(signal.needed[group] == 0, "use of a signal that is not open")
        if name == intrinsics.SIGNAL_CLOSE:
            signal.needed[group] = 0
        elif name == intrinsics.SIGNAL_WAIT:
            rounds = signal.arrivals[group] // signal.needed[group]
            parity = threads.spread(self._value(args[0], mask))[access.rows]
            access.refuse(rounds % 2 == parity, "a wait for a signal that never comes")
            self._receive(signal, mask, np.unique(group))
        else:
            np.add.at(signal.arrivals, group, 1)
            if name == intrinsics.SIGNAL_COPIES:
                self.copies.commit(mask)
                signal.commits[mask] = self.copies.commits[mask]
            else:
                self._hand_over_reads(signal, np.unique(group))

    def _hand_over_reads(self, signal: _Signal, groups: Array) -> None:
        """Products that still run are not among the reads that the signal stands for."""
        readers = self.shared.readers
        if signal.readers is None:
            signal.readers = np.zeros_like(readers)
        signal.readers[groups] |= readers[groups]
        readers[groups] = 0
        for job in self.products.jobs:
            for access, kept in (background.only(read, job.mask) for read in job.reads):
                if kept.any():
                    self.shared.read(access, by_all=True)
        signal.readers[readers != 0] = 0

    def _receive(self, signal: _Signal, mask: Mask, groups: Array) -> None:
        if signal.readers is not None:
            signal.readers[groups] = 0
        self.shared.delivering = True
        self.copies.wait(mask, self.copies.commits - signal.commits)
        self.shared.delivering = False
