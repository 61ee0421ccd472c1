"""Work that finishes only when it is waited for: asynchronous copies and wgmma."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer
from memhammer.sim.memory import Access, SharedMemory
from memhammer.sim.threads import Threads
from memhammer.sim.values import Array, Mask

WARPGROUP_THREADS = 128
_DEPTH_BYTES = 32  # of one wgmma


@dataclass
class Job:
    mask: Mask  # the threads that have not yet waited for it
    batch: Array  # each thread's count of commits when it began
    finish: Callable[[Mask], None]
    registers: frozenset[tuple[Buffer, int]] = frozenset()
    reads: tuple[Access, ...] = ()


class Queue:
    def __init__(self, threads: Threads) -> None:
        self.commits = np.zeros(len(threads), np.int32)
        self.jobs: list[Job] = []

    def add(
        self, mask: Mask, finish: Callable[[Mask], None] = lambda _: None, **details: Any
    ) -> None:
        self.jobs.append(Job(mask, self.commits, finish, **details))

    def commit(self, mask: Mask) -> None:
        self.commits = self.commits + mask

    def take(self, mask: Mask) -> list[Job]:
        """Remove these threads' jobs, which something else will finish."""
        taken = [replace(job, mask=job.mask & mask) for job in self.jobs]
        self.jobs = [replace(j, mask=j.mask & ~mask) for j in self.jobs if (j.mask & ~mask).any()]
        return taken

    def wait_for_older(self, mask: Mask, count: int) -> None:
        """Finish all but each thread's latest `count` jobs."""
        later = np.zeros(len(mask), int)
        for job in reversed(self.jobs):
            done = mask & job.mask & (later >= count)
            later += job.mask
            if done.any():
                job.finish(done)
                job.mask = job.mask & ~done
        self.jobs = [job for job in self.jobs if job.mask.any()]

    def wait(self, mask: Mask, pending: int | Array) -> None:
        for job in self.jobs:
            done = mask & job.mask & (job.batch < self.commits - pending)
            if done.any():
                job.finish(done)
                job.mask = job.mask & ~done
        self.jobs = [job for job in self.jobs if job.mask.any()]


def only(access: Access, mask: Mask) -> tuple[Access, Mask]:
    """The part of an access that these threads make, and which of its entries that is."""
    kept = mask[access.rows]
    return Access(
        access.threads, access.buffer, access.rows[kept], access.index[kept], access.width
    ), kept


def read_operand(
    shared: SharedMemory,
    tile: Buffer,
    start: Array,
    count: int,
    steps: Mapping[str, int],
    mask: Mask,
) -> tuple[Array, Access]:
    """[group, count, depth], read as the hardware reads a tile from its descriptor."""
    threads, width = shared.threads, steps["width"]
    size = dtypes.size(tile.dtype)
    depth, vector = _DEPTH_BYTES // size, 16 // size
    if steps["transposed"] and size != 2:
        raise threads.fault(int(mask.argmax()), f"wgmma cannot transpose buffer '{tile.name}'")
    corners = threads.spread(start).reshape(-1, WARPGROUP_THREADS)
    differs = (corners != corners[:, :1]).ravel() & mask
    if differs.any():
        raise threads.fault(
            int(differs.argmax()), f"waves disagree on where buffer '{tile.name}' starts"
        )
    down, along = np.indices(
        (depth, count // vector) if steps["transposed"] else (count, depth // vector)
    )
    panel, within = np.divmod(along * 16, width)
    relative = down // 8 * steps["rows"] + down % 8 * width + panel * steps["panels"] + within
    leaders = np.flatnonzero(mask[::WARPGROUP_THREADS])
    address = tile.offset + corners[leaders, :1] * size + relative.ravel()
    address ^= (address >> 7 & width // 16 - 1) << 4
    rows = np.repeat(leaders * WARPGROUP_THREADS, relative.size)
    access = Access(threads, tile, rows, (address.ravel() - tile.offset) // size, vector)
    matrices = np.zeros((len(corners), len(down), down.shape[1] * vector), np.float32)
    matrices[leaders] = shared.read(access, by_all=True).reshape(-1, *matrices.shape[1:])
    return matrices.swapaxes(1, 2) if steps["transposed"] else matrices, access
