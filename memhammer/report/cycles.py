"""A model of the cycles that an AMD kernel's steady loop takes, and of what its waves wait for.

All the waves of one CU (on RDNA, one WGP) go round the loop, each in the order of its instructions.
They compete for their SIMD's ports and matrix pipe, and for the LDS and the path to memory. There
are no caches, bank conflicts, instruction fetches or limits of power, so it predicts no timing.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from memhammer.arch import Arch
from memhammer.arch.timing import SIMDS, Timing, timing
from memhammer.report.hot_loop import Instruction, hot_loop

_WARM_UP_TRIPS, _FEWEST_TRIPS, _MOST_TRIPS = 3, 10, 40
_ENOUGH_INSTRUCTIONS = 80_000  # by all waves together
_THIN = 8  # multiply-adds for each byte, as where one tile of 16 rows meets 16-bit keys
_PORTS = {  # a SIMD starts one instruction on each at a time
    **dict.fromkeys(("matrix", "transcendental", "vector"), "vector instructions"),
    **dict.fromkeys(("lds", "memory"), "memory instructions"),
    **dict.fromkeys(("scalar load", "scalar"), "scalar instructions"),
}
_RESOURCES = {"lds": "LDS", "memory": "global memory", "scalar load": "scalar loads"}
_MATRIX_PIPE = "the matrix pipe"


@dataclass(frozen=True)
class Cycles:
    """Modelled, not measured. A trip may hold two iterations of the program's loop."""

    per_trip: float  # until every resident wave has made one
    matrix_busy: float  # the share of cycles in which the matrix pipes work
    loaded_bytes: float  # in each cycle, by the whole CU
    stalls: Mapping[str, float]  # shares of a wave's time, by what it waits for, the largest first

    @property
    def main_stall(self) -> str:
        """To wait for a busy matrix pipe loses nothing, so that comes last."""
        return next((cause for cause in self.stalls if cause != _MATRIX_PIPE), _MATRIX_PIPE)


def model_cycles(assembly: str, arch: Arch, waves: int, workgroup: int) -> Cycles | None:
    """For `waves` resident waves, in workgroups of so many. None without a loop, or timings."""
    times = timing(arch)
    if not times or not waves or not (loop := hot_loop(assembly)):
        return None
    products = sum(instruction.multiply_adds for instruction in loop) / times.multiply_adds
    lane_bytes = sum(instruction.loaded_bytes for instruction in loop)
    # A loop streams from memory if it hardly reuses its loads, or they far outlast its products.
    loading = SIMDS * arch.wave * lane_bytes / times.load_rate
    is_thin = products * times.multiply_adds <= _THIN * arch.wave * lane_bytes
    streams = is_thin or loading > 1.5 * products
    times = replace(times, load_latency=times.streaming_latency) if streams else times
    trips = min(max(_ENOUGH_INSTRUCTIONS // (waves * len(loop)), _FEWEST_TRIPS), _MOST_TRIPS)
    unit = _ComputeUnit([_Step(i, arch, times) for i in loop], times, waves, workgroup)
    start = unit.run(_WARM_UP_TRIPS)
    unit.waited.clear()
    cycles = (unit.run(trips) - start) / trips
    busy, loaded = waves / SIMDS * products / cycles, waves * arch.wave * lane_bytes / cycles
    total = cycles * trips * waves
    stalls = {cause: waited / total for cause, waited in unit.waited.most_common() if waited}
    return Cycles(cycles, busy, loaded, stalls)


class _Step:
    """What an instruction takes on this chip."""

    def __init__(self, instruction: Instruction, arch: Arch, times: Timing) -> None:
        name, kind = instruction.name, instruction.kind
        self.kind, self.port, self.awaits = kind, _PORTS.get(kind, ""), instruction.awaits
        self.issue = times.issue * (kind != "hint") + times.taken_branch * instruction.jumps
        self.holds_port: float = times.issue
        self.in_pipe = instruction.multiply_adds / times.multiply_adds
        self.needs_pipe = kind == "matrix" or (name.startswith("v_pk_") and "f32" in name)
        self.bytes = max(instruction.lane_bytes, 4) * arch.wave
        self.priority = int(instruction.operands) if name == "s_setprio" else None
        tracked = times.vector_latency and self.port == _PORTS["vector"]
        self.writes, self.reads = instruction.registers if tracked else ([], [])
        self.counter = kind
        writes_lds = "write" in name or "store" in name
        self.lds_rate = times.lds_write_rate if writes_lds else times.lds_read_rate
        if kind == "matrix":
            self.holds_port = min(times.matrix_hold, self.in_pipe)
        elif kind == "transcendental":  # RDNA has a unit of its own for these
            self.issue = times.transcendental
            self.holds_port = self.issue if times.overlaps else times.issue
        elif kind == "nop":
            self.issue = times.issue * (int(instruction.operands, 0) + 1)
        elif kind == "scalar load" and "split_counters" not in arch.features:
            self.counter = "lds"


@dataclass
class _Wave:
    place: int = 0
    priority: int = 0
    arrivals: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    results: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by register


class _ComputeUnit:
    def __init__(self, loop: list[_Step], times: Timing, waves: int, workgroup: int) -> None:
        self.loop, self.times, self.workgroup = loop, times, workgroup
        self.waves = [_Wave() for _ in range(waves)]
        lag = sum(step.in_pipe for step in loop) + 100  # workgroups do not start together
        self.agenda = [(number // workgroup * lag, 0, number) for number in range(waves)]
        self.free: dict[tuple[str, int], float] = defaultdict(float)  # from when, by name and SIMD
        self.queues: dict[tuple[str, int], deque[float]] = defaultdict(
            lambda: deque([0.0] * times.queue, times.queue)
        )
        self.in_flight: deque[tuple[float, int]] = deque()  # the arrival and the bytes of each load
        self.at_barrier: dict[int, list[tuple[float, int]]] = defaultdict(list)
        self.waited: Counter[str] = Counter()

    def run(self, trips: int) -> float:
        """Until the waves have made so many more trips on average. Returns the time."""
        left, now = trips * len(self.waves) * len(self.loop), 0.0
        while left:
            now, _, number = heapq.heappop(self.agenda)
            wave = self.waves[number]
            step = self.loop[wave.place]
            until, cause = self._obstacle(wave, step, number % SIMDS)
            if until > now:
                self.waited[cause] += round(until - now)
                self._wake(number, until)
                continue
            self._issue(wave, step, number % SIMDS, now)
            wave.place, left = (wave.place + 1) % len(self.loop), left - 1
            if step.kind == "barrier":
                self._arrive(number, now)
            else:
                self._wake(number, now + step.issue)
        return now

    def _wake(self, number: int, time: float) -> None:
        heapq.heappush(self.agenda, (time, -self.waves[number].priority, number))

    def _obstacle(self, wave: _Wave, step: _Step, simd: int) -> tuple[float, str]:
        found = [(self.free[step.port, simd] if step.port else 0.0, f"other waves' {step.port}")]
        if step.needs_pipe:
            found.append((self.free[_MATRIX_PIPE, simd], _MATRIX_PIPE))
        if step.kind in ("lds", "memory"):
            found.append((self.queues[step.kind, simd // 2][0], _RESOURCES[step.kind]))
        if step.reads:
            found.append((max(wave.results[r] for r in step.reads), "its own earlier results"))
        for counter, allowed in step.awaits.items():
            if len(arrivals := sorted(wave.arrivals[counter])) > allowed:
                found.append((arrivals[-1 - allowed], _RESOURCES[counter]))
        return max(found)

    def _issue(self, wave: _Wave, step: _Step, simd: int, now: float) -> None:
        self.free[step.port, simd] = now + step.holds_port
        if step.kind == "matrix":
            self.free[_MATRIX_PIPE, simd] = now + step.in_pipe
        elif step.kind in _RESOURCES:
            wave.arrivals[step.counter].append(self._access(step, simd, now))
        elif step.kind == "nop":
            self.waited["hazards (s_nop)"] += step.issue
        elif step.priority is not None:
            wave.priority = step.priority
        done = now + max(step.holds_port, step.issue) + self.times.vector_latency - 1
        wave.results.update(dict.fromkeys(step.writes, done))
        for counter in step.awaits:
            wave.arrivals[counter] = [time for time in wave.arrivals[counter] if time > now]

    def _access(self, step: _Step, simd: int, now: float) -> float:
        """When its data arrives."""
        times, start = self.times, max(self.free[step.kind, 0], now)
        if step.kind == "scalar load":
            return now + times.scalar_latency
        while step.kind == "memory" and self.in_flight:
            room = times.load_bytes_in_flight - sum(size for _, size in self.in_flight)
            if self.in_flight[0][0] > start and step.bytes <= room:
                break
            start = max(start, self.in_flight.popleft()[0])
        rate = step.lds_rate if step.kind == "lds" else times.load_rate
        served = self.free[step.kind, 0] = start + step.bytes / rate
        self.queues[step.kind, simd // 2].append(served)
        if step.kind == "lds":
            return served + times.lds_latency
        self.in_flight.append((served + times.load_latency, step.bytes))
        return served + times.load_latency

    def _arrive(self, number: int, now: float) -> None:
        waiting = self.at_barrier[number // self.workgroup]
        waiting.append((now, number))
        if len(waiting) == self.workgroup:
            for since, other in waiting:
                self.waited["barriers"] += round(now + self.times.barrier - since)
                self._wake(other, now + self.times.barrier)
            waiting.clear()
