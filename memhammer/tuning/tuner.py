"""Run a workload's kernel with each candidate's tiles: on the GPU, or else on paper."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

from tqdm import tqdm

import memhammer as mh
from memhammer.benchmarks import modelled
from memhammer.benchmarks.measure import Setup, measure, warm_up
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.workers import WorkerError, Workers, first_line
from memhammer.benchmarks.workloads import Workload
from memhammer.tuning import tuned
from memhammer.tuning.estimates import estimate
from memhammer.tuning.search import Outcome, Search


def _questions(workload: Workload, setup: Setup) -> list[tuned.Question]:
    run: Any
    if setup.simulate:
        run = partial(modelled.launches, workload, setup.simulate)
    else:
        run = partial(setup.trial(workload, 1).contenders[OURS], 0)
        run()  # a first call also builds kernels that this workload does not launch
    with tuned.trying() as asked:
        run()
    return list(dict.fromkeys(asked))


def _compile(workload: Workload, setup: Setup, kernel: str, tiles: Any) -> None:
    with tuned.trying(kernel, tiles):
        warm_up(workload, setup)


def _checked(workload: Workload, setup: Setup, kernel: str, tiles: Any) -> Outcome:
    with tuned.trying(kernel, tiles) as asked:
        score = measure(workload, setup).scores[OURS]
    is_used = any(question.kernel == kernel for question in asked)
    fault = score.fault or (None if is_used else "the check did not reach this kernel")
    return Outcome(tiles, score.microseconds, fault=fault)


def _estimated(workload: Workload, setup: Setup, kernel: str, tiles: Any) -> Outcome:
    assert setup.simulate
    try:
        with tuned.trying(kernel, tiles) as asked:
            launches = modelled.launches(workload, setup.simulate, note=lambda: asked[-1:])
    except (mh.CompileError, ValueError) as error:
        return Outcome(tiles, fault=first_line(error))
    # The tiles shape what is launched right after they are asked for; a second pass is far shorter.
    shaped = [x for x in launches if any(q.kernel == kernel for q in x.result)]
    main = max(shaped or launches, key=lambda launch: launch.report.instructions)
    found = estimate(main, streams=modelled.streams(workload))
    return dataclasses.replace(_checked(workload.miniature(), setup, kernel, tiles), estimate=found)


def questions(workload: Workload, setup: Setup, workers: Workers) -> list[tuned.Question]:
    """The problems that a workload's kernels want tiles for."""
    found = workers.alone(None, partial(_questions, workload, setup))
    if isinstance(found, WorkerError):
        raise ValueError(str(found))
    return found


def explore(
    search: Search, workload: Workload, setup: Setup, workers: Workers, limit: int | None
) -> None:
    kernel, candidates = search.question.kernel, search.candidates(limit)
    batch = 2 * len(workers)  # small enough that an early interruption has something to keep
    with tqdm(total=len(candidates), unit="candidate") as bar:
        for start in range(0, len(candidates), batch):
            some = candidates[start : start + batch]
            prepare: Any = _estimated if setup.simulate else _compile
            prepared: dict[Any, Outcome | WorkerError | None] = {}
            jobs = {tiles: [partial(prepare, workload, setup, kernel, tiles)] for tiles in some}
            workers.together(jobs, prepared.__setitem__)
            for tiles in some:
                found = prepared[tiles] or workers.alone(
                    tiles, partial(_checked, workload, setup, kernel, tiles)
                )
                search.add(
                    found if isinstance(found, Outcome) else Outcome(tiles, fault=str(found))
                )
                bar.update()
