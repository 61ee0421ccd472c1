"""Check each contender's result, then time those that are right."""

from __future__ import annotations

import contextlib
import math
import statistics
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

import memhammer as mh
from memhammer.benchmarks.judging import Call, Inputs, Judge, Trial
from memhammer.benchmarks.results import Result, Score
from memhammer.benchmarks.trials import make_trial
from memhammer.benchmarks.workers import first_line
from memhammer.benchmarks.workloads import Ceiling, Workload

_ROTATED_BYTES = 400_000_000  # several times the largest last-level cache of an NVIDIA card
_CALLS = range(4, 33)  # in one graph
_REPLAYS = range(3, 16)
_ENOUGH_MILLISECONDS = 60  # of replays, after which a slow contender is timed no further


@dataclass(frozen=True)
class Setup:
    left_out: Collection[str] = ()  # contenders
    vllm_folder: Path | None = None
    simulate: str | None = None  # check on this architecture's simulator, and time nothing

    def trial(self, workload: Workload, sets: int) -> Trial:
        torch.manual_seed(0)
        device = "cpu" if self.simulate else "cuda"
        return make_trial(workload, Inputs(device, sets, self.vllm_folder))

    def contenders(self, workload: Workload, trial: Trial) -> dict[str, Call]:
        left_out = () if isinstance(workload, Ceiling) else self.left_out
        return {name: call for name, call in trial.contenders.items() if name not in left_out}

    def running(self) -> contextlib.AbstractContextManager[object]:
        return mh.simulate(self.simulate) if self.simulate else contextlib.nullcontext()


def _poison(result: torch.Tensor) -> None:
    if result.is_floating_point():
        result.fill_(math.nan)


def _check(call: Call, judge: Judge) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # SDPA lists every back end that it did not take
            result = call(0)
        fault = judge(result)
        _poison(result)  # the next contender may be given this memory
    except Exception as error:  # a peer may refuse a workload in any way it likes
        return first_line(error)
    return fault


def _capture(call: Call, calls: int, sets: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """A graph that has been replayed once, and what that gave for input set 0."""
    for i in range(sets):
        call(i)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for i in range(1, calls):
            call(i % sets)
        result = call(0)
    _poison(result)
    graph.replay()
    return graph, result


def _microseconds(graphs: Mapping[str, torch.cuda.CUDAGraph], calls: int) -> dict[str, float]:
    """The median time of one call. Contenders take turns, so a drifting clock is fair to all."""
    times: dict[str, list[float]] = {name: [] for name in graphs}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    for replay in range(_REPLAYS[-1]):
        for name, graph in graphs.items():
            if replay < _REPLAYS[0] or sum(times[name]) < _ENOUGH_MILLISECONDS:
                start.record()
                graph.replay()
                end.record()
                end.synchronize()
                times[name].append(start.elapsed_time(end))
    return {name: 1000 * statistics.median(spans) / calls for name, spans in times.items()}


def warm_up(workload: Workload, setup: Setup) -> None:
    """Compile what `measure` will run. That reports whatever goes wrong here."""
    with contextlib.suppress(torch.OutOfMemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trial = setup.trial(workload, 1)
        trial.make_judge()
        for name, call in setup.contenders(workload, trial).items():
            # cuDNN keeps the winner of its first search, so that needs a quiet GPU.
            if name != "cudnn":
                with contextlib.suppress(Exception):
                    call(0)


def measure(workload: Workload, setup: Setup) -> Result:
    wanted = math.ceil(_ROTATED_BYTES / workload.bytes)
    calls = min(max(wanted, _CALLS[0]), _CALLS[-1])
    sets = 1 if setup.simulate else min(wanted, calls)
    trial = setup.trial(workload, sets)
    contenders, judge = setup.contenders(workload, trial), trial.make_judge()
    with setup.running():
        faults = {name: _check(call, judge) for name, call in contenders.items()}
    graphs = {}
    for name, call in contenders.items():
        if not (setup.simulate or faults[name]):
            graph, result = _capture(call, calls, sets)
            faults[name] = judge(result)  # a kernel may take another path inside a graph
            if not faults[name]:
                graphs[name] = graph
    times = _microseconds(graphs, calls) if graphs else {}
    return Result.of(workload, {name: Score(times.get(name), faults[name]) for name in contenders})
