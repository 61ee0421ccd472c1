"""Gather what prints and failed assertions report, and put it in the order of the loops."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from memhammer.errors import SimulationError
from memhammer.ir.probes import Probe
from memhammer.sim.threads import Threads
from memhammer.sim.values import Array, Mask


class ProbeLog:
    """A report's fields arrive one at a time, perhaps from different lanes, under one index."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self._probes = probes
        self._pending: dict[tuple[int, int, int], dict[int, deque[Any]]] = {}
        self._lines: list[tuple[list[int], str]] = []

    def add(
        self, threads: Threads, mask: Mask, which: int, field: int, index: Array, value: Array
    ) -> None:
        probe, failures = self._probes[which], []
        columns = (threads.group_number, threads.spread(index), threads.spread(value))
        groups, indices, values = (column[mask].tolist() for column in columns)
        # Lanes that hold the same element count once.
        for place, given in dict(zip(zip(groups, indices), values)).items():  # noqa: B905
            queues = self._pending.setdefault((which, *place), defaultdict(deque))
            queues[field].append(given)
            if all(queues[number] for number in range(probe.fields)):
                fields = [queues[number].popleft() for number in range(probe.fields)]
                if probe.fails:
                    failures.append(fields)
                else:
                    line = probe.text.format(*fields[len(probe.loops) :])
                    self._lines.append((_moment(probe, fields), line))
        if failures:
            pairs = zip(probe.loops, min(failures), strict=False)
            iteration = ", ".join(f"{name}={count}" for name, count in pairs)
            raise SimulationError(
                f"assertion failed: {probe.text} ({probe.where}), "
                f"in iteration ({iteration}) of kernel '{threads.kernel}'"
            )

    def print_lines(self) -> None:
        for _, line in sorted(self._lines):
            print(line)


def _moment(probe: Probe, fields: Sequence[int]) -> list[int]:
    """Sorts as the loops would reach it, running in order."""
    *loops, own = probe.positions
    return [*(n for pair in zip(loops, fields, strict=False) for n in pair), own]
