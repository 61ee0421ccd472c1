"""One run over many workloads."""

from __future__ import annotations

import datetime
import importlib.metadata
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from tqdm import tqdm

import memhammer as mh
from memhammer.benchmarks.measure import Setup, measure, warm_up
from memhammer.benchmarks.results import OURS, Result, Run, Score
from memhammer.benchmarks.workers import WorkerError, Workers, default_count
from memhammer.benchmarks.workloads import Workload
from memhammer.tuning import tuned


def start_workers(jobs: int | None, most: int | None, on_gpu: bool) -> Workers:
    memory = torch.cuda.get_device_properties(0).total_memory if on_gpu else None
    count = jobs or default_count(memory)
    return Workers(min(count, most or count), on_gpu)


def empty_run(command: str, setup: Setup) -> Run:
    versions = {"memhammer": mh.__version__, "PyTorch": str(torch.__version__)}
    for name in ("Triton", "vLLM", "flashinfer-python"):
        for package in importlib.metadata.distributions(name=name):
            versions[name] = package.version
    if tuned.winners():
        versions["tuned problems:"] = str(sum(map(len, tuned.winners().values())))
    card = f"Simulated {setup.simulate}" if setup.simulate else torch.cuda.get_device_name()
    return Run(command, datetime.date.today().isoformat(), card, versions)


def results(workloads: Sequence[Workload], setup: Setup, jobs: int | None) -> Iterator[Result]:
    """Each workload's result, as soon as it is known."""
    if setup.simulate:
        yield from (measure(workload, setup) for workload in workloads)
        return
    families: dict[str, list[partial[None]]] = {}
    for workload in workloads:
        families.setdefault(workload.family, []).append(partial(warm_up, workload, setup))
    longest_first = dict(sorted(families.items(), key=lambda item: -len(item[1])))
    with start_workers(jobs, len(families), on_gpu=True) as workers:
        with tqdm(total=len(workloads), desc="compiling", disable=None) as bar:
            workers.together(longest_first, lambda *_: bar.update())
        for workload in tqdm(workloads, desc="timing", disable=None):
            result = workers.alone(workload.family, partial(measure, workload, setup))
            if isinstance(result, WorkerError):
                result = Result.of(workload, {OURS: Score(fault=str(result))})
            yield result
