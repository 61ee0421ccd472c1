"""MetaSchedule's builder and runner for our compiler."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import pickle
import signal
import statistics
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.builder import BuilderResult, PyBuilder
from tvm.s_tir.meta_schedule.runner import PyRunner, PyRunnerFuture, RunnerResult

import memhammer as mh
from memhammer.benchmarks.workers import first_line
from memhammer.runtime import gpu
from memhammer.tuning.nominal_time import nominal_seconds

_LAUNCHES, _REPLAYS = 8, 9

_batch: list[Any] = []  # what a builder's processes inherit to compile


def builder(*, workers: int | None = None, timeout: int = 120) -> Any:
    """Compiles in `workers` processes, one for each core by default, for `timeout` seconds each."""
    for name, value in (("workers", workers), ("timeout", timeout)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"'{name}' is {value!r}, but must be a whole number from 1 on")
    return _Builder(workers or len(os.sched_getaffinity(0)), timeout)


def runner() -> Any:
    """Times each candidate on the current GPU if that is the target's chip, else estimates it."""
    return _Runner()


@dataclass(frozen=True)
class _Artifact:
    """The binary itself waits in the disk cache."""

    module: Any
    arch: str
    nominal_seconds: float


def _compile(module: Any, target: Any) -> Any:
    with warnings.catch_warnings():  # a slow candidate just loses
        warnings.simplefilter("ignore", mh.CompileWarning)
        return mh.compile(module, target)


def _build(position: int, timeout: int) -> tuple[str, float] | str:
    """The architecture and the estimate, or why there are none."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(timeout)  # which ends the process even inside LLVM
    candidate = _batch[position]
    try:
        program = _compile(candidate.mod, candidate.target)
        return program.arch, nominal_seconds(candidate.mod, program)
    except Exception as error:
        return first_line(error)
    finally:
        signal.alarm(0)


@derived_object
class _Builder(PyBuilder):  # type: ignore[misc]
    def __init__(self, workers: int, timeout: int) -> None:
        self._workers, self._timeout = workers, timeout

    def build(self, build_inputs: list[Any]) -> list[Any]:
        _batch[:] = build_inputs
        keys = [(tvm_ffi.structural_hash(x.mod), str(x.target)) for x in _batch]
        # Forked processes need not import TVM again, nor ask a script to guard its main code.
        with multiprocessing.get_context("fork").Pool(self._workers) as pool:
            jobs = {
                key: pool.apply_async(_build, (keys.index(key), self._timeout))
                for key in dict.fromkeys(keys)
            }
            outcomes = {key: self._outcome(job) for key, job in jobs.items()}
        return [_result(x.mod, outcomes[key]) for x, key in zip(_batch, keys, strict=True)]

    def _outcome(self, job: Any) -> Any:
        try:
            return job.get(self._timeout)  # it has started, since all earlier jobs are over
        except multiprocessing.TimeoutError:
            return f"the compiler crashed, or took more than {self._timeout} s"


def _result(module: Any, outcome: tuple[str, float] | str) -> Any:
    if isinstance(outcome, str):
        return BuilderResult(None, outcome)
    path = Path(tempfile.mkdtemp(), "candidate")  # MetaSchedule removes the folder
    path.write_bytes(pickle.dumps(_Artifact(module, *outcome)))
    return BuilderResult(str(path), None)


@derived_object
class _Finished(PyRunnerFuture):  # type: ignore[misc]
    def __init__(self, outcome: Any) -> None:
        self._outcome = outcome

    def done(self) -> bool:
        return True

    def result(self) -> Any:
        return self._outcome


@derived_object
class _Runner(PyRunner):  # type: ignore[misc]
    def run(self, runner_inputs: list[Any]) -> list[Any]:
        return [_Finished(_run(candidate)) for candidate in runner_inputs]


def _run(candidate: Any) -> Any:
    artifact = pickle.loads(Path(candidate.artifact_path).read_bytes())
    if not torch.cuda.is_available() or gpu.arch_of(torch.cuda.current_device()) != artifact.arch:
        return RunnerResult([artifact.nominal_seconds], None)
    try:
        program, args = (
            _compile(artifact.module, artifact.arch),
            list(map(_tensor, candidate.args_info)),
        )
        return RunnerResult(_seconds(lambda: program(*args)), None)
    except (RuntimeError, TypeError, ValueError) as error:
        return RunnerResult(None, first_line(error))


def _seconds(launch: Callable[[], None]) -> list[float]:
    """From a graph, since Python takes longer to launch a short kernel than that to run."""
    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_LAUNCHES):
            launch()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    spans = (start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return [statistics.median(spans) / 1000 / _LAUNCHES]


def _tensor(info: Any) -> torch.Tensor:
    """Integers may be indices, and 0 is one into any buffer."""
    dtype = getattr(torch, str(info.dtype))
    make = torch.randn if dtype.is_floating_point else torch.zeros
    return make(tuple(info.shape), device="cuda").to(dtype)
