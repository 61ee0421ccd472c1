"""mbarriers, numbered barriers and box copies: how cohorts of waves hand data to each other."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from memhammer.arch import Arch
from memhammer.ir import dtypes, intrinsics
from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.lowered import Frame
from memhammer.sim import background
from memhammer.sim.cohorts import CohortMemory, Scheduler
from memhammer.sim.machine import Machine
from memhammer.sim.memory import Access, GlobalBuffer
from memhammer.sim.probes import ProbeLog
from memhammer.sim.threads import Threads
from memhammer.sim.values import Array, Mask, numpy_type

MBARRIER_STEPS = (
    intrinsics.MBARRIER_INIT,
    intrinsics.MBARRIER_INVAL,
    intrinsics.MBARRIER_ARRIVE_COPIES,
    intrinsics.MBARRIER_ARRIVE,
    intrinsics.MBARRIER_WAIT,
)
_NOT_ALL = "a barrier that not all waves reach"
_VECTOR = 16  # bytes


@dataclass
class _Meeting:
    """A barrier or an mbarrier. Each array has an entry for each workgroup."""

    needed: Array  # arrivals that complete a phase; 0 while an mbarrier is not initialized
    arrivals: Array
    phases: Array
    gathering: Array  # the clocks of those who have arrived
    known: Array  # the same for the completed phases
    # Copies that land by the end of a phase: (each workgroup's phase, what lands them there).
    copies: list[tuple[Array, Callable[[Mask], None]]] = field(default_factory=list)

    def arrive(self, groups: Array, counts: Array, known: Array) -> None:
        self.arrivals[groups] += counts
        self.gathering[groups] = np.maximum(self.gathering[groups], known)
        done = groups[self.arrivals[groups] >= self.needed[groups]]
        self.arrivals[done] -= self.needed[done]
        self.phases[done] += 1
        self.known[done] = self.gathering[done]

    def land_copies(self) -> None:
        for phases, land in self.copies:
            if (landed := (phases >= 0) & (phases < self.phases)).any():
                land(landed)
                phases[landed] = -1
        self.copies = [entry for entry in self.copies if (entry[0] >= 0).any()]


@dataclass
class _Wait:
    meeting: _Meeting
    phases: Array  # on arrival
    mask: Mask
    orders: int

    def is_on(self) -> Array:
        return np.asarray(self.meeting.phases == self.phases)


def resident_groups(tasks: int) -> int:
    """So few that each has several tasks."""
    return -(-tasks // 3)


class CohortMachine(Machine):
    shared: CohortMemory
    scheduler: Scheduler
    meetings: dict[Hashable, _Meeting]
    owed: list[_Wait]
    landing = False  # whether copies finish through an mbarrier

    def _effect(self, name: str, args: Sequence[Expr], mask: Mask) -> None:
        match name:
            case intrinsics.BARRIER | intrinsics.GLOBAL_BARRIER:
                everyone = -(-self.frame.threads // self.arch.wave) * self.arch.wave
                self._barrier(0, everyone, 1 + (name == intrinsics.GLOBAL_BARRIER), mask)
            case intrinsics.NAMED_BARRIER | intrinsics.NAMED_ARRIVE:
                numbers = self.threads.spread(self._value(args[0], mask))
                orders = args[2].value if name == intrinsics.NAMED_BARRIER else None
                for number in np.unique(numbers[mask]):
                    self._barrier(int(number), args[1].value, orders, mask & (numbers == number))
            case intrinsics.COPY_WAIT | intrinsics.COUNTED_BARRIER | intrinsics.TURN_PASS:
                self._catch_up(mask)
                super()._effect(name, args, mask)
            case intrinsics.COPY_BOX:
                self._copy_box(mask, *args[1:])
            case intrinsics.SET_REGISTERS:
                what = "registers are set by whole warpgroups"
                size = min(background.WARPGROUP_THREADS, self.threads.per_group)
                self.threads.check_together(mask, size, what)
            case _ if name in MBARRIER_STEPS:
                for meeting, access, here in self._mbarriers(
                    args[0], mask, name != intrinsics.MBARRIER_INIT
                ):
                    self._mbarrier_step(name, meeting, access, args[1:], here)
            case _:
                super()._effect(name, args, mask)

    def _call(self, name: str, args: Sequence[Expr], mask: Mask) -> Array:
        if name == intrinsics.HAS_TENSOR_MAPS:
            return np.ones(1, bool)
        if name == intrinsics.AFRESH:
            return self._value(args[0], mask)
        if name == intrinsics.DRAW_TASK:
            rounds, tasks = (self._value(arg, mask).astype(np.int64) for arg in args)
            task = self.threads.group_number + rounds * resident_groups(int(tasks[0]))
            return np.asarray(np.minimum(task, tasks), np.int32)
        return super()._call(name, args, mask)

    def _release(self, groups: Array) -> Array:
        """Products that still run go on reading, so nobody learns that they are over."""
        known = self.shared.release(groups)
        for job in self.products.jobs:
            for access, kept in (background.only(read, job.mask) for read in job.reads):
                if kept.any():
                    self.shared.read(access, by_all=True)
        return known

    def _wait(self, waiting: Callable[[], Mask], what: str) -> None:
        """`waiting` gives the threads that cannot go on yet."""
        self.scheduler.wait(
            self.shared.number,
            lambda: not waiting().any(),
            lambda: self.threads.fault(int(waiting().argmax()), what),
        )

    def _barrier(self, number: int, count: int, orders: int | None, mask: Mask) -> None:
        """With `orders` None, only arrive."""
        threads, meeting = self.threads, self.meetings[number]
        groups = np.flatnonzero(threads.check_together(mask, threads.per_group, _NOT_ALL))
        self._catch_up(mask)
        meeting.needed[groups], before = count, meeting.phases.copy()
        known = self._release(groups) if orders else np.array(0)
        meeting.arrive(groups, np.array(threads.per_group), known)
        self.scheduler.progress()
        if orders is not None:
            self.owed.append(_Wait(meeting, before, mask, orders))
        if number:
            self._catch_up(mask)

    def _catch_up(self, mask: Mask) -> None:
        """Wait for the barriers that these threads have arrived at.

        That is put off until they next touch memory, which nothing can tell from waiting at once. A
        half that is a barrier behind could otherwise be held up, in all the workgroups that run in
        step, by one whose loop is shorter.
        """
        threads = self.threads

        def is_on(owed: _Wait, here: Mask) -> Mask:
            return np.asarray(here & owed.is_on()[threads.group])

        for owed in self.owed:
            groups = np.unique(threads.group[mask & owed.mask])
            here, meeting = np.isin(threads.group, groups), owed.meeting
            if len(groups):
                self._wait(functools.partial(is_on, owed, here), _NOT_ALL)
                owed.mask = owed.mask & ~here
            if len(groups) and owed.orders:
                self.shared.acquire(groups, meeting.known[groups])
                self.epochs[groups] += owed.orders - 1
        self.owed = [owed for owed in self.owed if owed.mask.any()]

    def _access(self, buffer: Buffer, index: Expr, width: int, mask: Mask) -> Access:
        if self.owed and (buffer.scope == "shared" or self.memory[buffer].marks):
            self._catch_up(mask)
        return super()._access(buffer, index, width, mask)

    def run(self) -> int:
        conflicts = super().run()
        self._catch_up(self.threads.present)
        return conflicts

    def _mbarriers(
        self, address: Expr, mask: Mask, in_use: bool
    ) -> list[tuple[_Meeting, Access, Mask]]:
        """Each mbarrier that some threads name, and those threads."""
        access = self._access(address.value, address.args[0], 1, mask)
        access.check(access.buffer.count, access.buffer.offset, "mbarrier")
        found = []
        for index in np.unique(access.index):
            here = np.zeros_like(mask)
            here[access.rows[access.index == index]] = True
            meeting, part = (
                self.meetings[access.buffer, int(index)],
                background.only(access, here)[0],
            )
            blank = meeting.needed[self.threads.group[part.rows]] == 0
            part.refuse(blank & in_use, "use of an mbarrier that is not initialized")
            found.append((meeting, part, here))
        return found

    def _mbarrier_step(
        self, name: str, meeting: _Meeting, access: Access, args: Sequence[Expr], mask: Mask
    ) -> None:
        threads = self.threads
        groups, counts = np.unique(threads.group[access.rows], return_counts=True)
        if name in (intrinsics.MBARRIER_INIT, intrinsics.MBARRIER_INVAL):
            meeting.needed[groups] = args[0].value if args else 0
            meeting.arrivals[groups] = meeting.phases[groups] = 0
        elif name == intrinsics.MBARRIER_WAIT:
            parity = self._value(args[0], mask)
            what = f"a wait for an mbarrier that never comes: buffer '{access.buffer.name}'"
            self._wait(lambda: mask & (meeting.phases[threads.group] % 2 == parity), what)
            meeting.land_copies()
            self.shared.acquire(groups, meeting.known[groups])
        else:
            if name == intrinsics.MBARRIER_ARRIVE_COPIES:
                self._hand_over_copies(meeting, groups, mask)
            meeting.arrive(groups, counts, self._release(groups))
            self.scheduler.progress()

    def _land_with(self, meeting: _Meeting, groups: Array, land: Callable[[Mask], None]) -> None:
        """`land` is given the threads whose phase is over."""
        phases = np.full(self.threads.groups, -1)
        phases[groups] = meeting.phases[groups]
        meeting.copies.append((phases, lambda landed: land(landed[self.threads.group])))

    def _hand_over_copies(self, meeting: _Meeting, groups: Array, mask: Mask) -> None:
        jobs = self.copies.take(mask)

        def land(done: Mask) -> None:
            self.landing = True
            for job in jobs:
                if (job.mask & done).any():
                    job.finish(job.mask & done)
            self.landing = False

        self._land_with(meeting, groups, land)

    def _finish_copy(self, access: Access, data: Array) -> None:
        (self.shared.deliver if self.landing else self.shared.write)(access, data)

    def _copy_box(self, mask: Mask, target: Expr, source: Expr, full: Expr, *shape: Expr) -> None:
        """Each wave copies one box, whose rows the hardware swizzles by their shared addresses."""
        threads, tile = self.threads, target.value
        active = threads.check_together(mask, threads.wave_size, "a box is copied by a whole wave")
        waves, size = np.flatnonzero(active), dtypes.size(tile.dtype)
        place, start, stride, missing = (
            threads.by_wave(self._value(expr, mask))[waves, :1].astype(np.int64)
            for expr in (target.args[0], source.args[0], shape[0], shape[3])
        )
        width = shape[2].value
        row, column = (x.ravel() for x in np.indices((shape[1].value, width // _VECTOR)))
        rows = np.repeat(waves * threads.wave_size, row.size)
        offsets = start + (row * stride + column * _VECTOR) // size
        there = (row < shape[1].value - missing).ravel()
        read = Access(threads, source.value, rows[there], offsets.ravel()[there], _VECTOR // size)
        data = np.zeros((len(rows), read.width), numpy_type(tile.dtype))
        if there.any():
            data[there] = self.memory[source.value].read(read, self.epochs)
        address = tile.offset + place * size + row * width + column * _VECTOR
        misplaced = np.repeat(address[:, 0] % (8 * width) != 0, row.size)
        address ^= (address >> 7 & width // _VECTOR - 1) << 4
        write = Access(threads, tile, rows, (address.ravel() - tile.offset) // size, read.width)
        write.refuse(misplaced, "a box that does not start where its swizzle does")
        write.refuse(np.repeat(missing[:, 0] >= shape[1].value, row.size), "a box without a row")
        self.shared.write(write, None)
        for meeting, access, here in self._mbarriers(full, mask, in_use=True):

            def land(done: Mask, here: Mask = here) -> None:
                part, kept = background.only(write, done & here)
                self.shared.deliver(part, data[kept])

            self._land_with(meeting, np.unique(threads.group[access.rows]), land)


def run_cohorts(
    frame: Frame,
    arch: Arch,
    threads: Threads,
    memory: Mapping[Buffer, GlobalBuffer],
    scalars: Mapping[Expr, Array],
    log: ProbeLog,
) -> int:
    """Returns the cycles lost to bank conflicts."""
    ends = [0, *itertools.accumulate(frame.cohorts or [threads.per_group // arch.wave])]
    cohorts = [threads.waves(first, end) for first, end in itertools.pairwise(ends)]
    views = CohortMemory.views(CohortMemory(frame.shared, frame.lds_bytes, threads, arch), cohorts)

    def blank() -> _Meeting:
        return _Meeting(
            *np.zeros((3, threads.groups), int), *np.zeros((2, *views[0].clock.shape), np.int32)
        )

    scheduler, meetings = Scheduler(len(views)), defaultdict[Hashable, _Meeting](blank)
    machines = [CohortMachine(frame, arch, view, memory, scalars, log) for view in views]
    for machine in machines:
        machine.scheduler, machine.meetings, machine.owed = scheduler, meetings, []
    scheduler.run([machine.run for machine in machines])
    return sum(view.conflicts for view in views)
