"""Search tile sizes, waves and stages, and store the winners for later calls.

Each candidate's result is checked, and then it is timed on the GPU at hand. Without a GPU, or with
--arch, candidates are checked on the simulator and ranked by spills, occupancy and instructions.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from memhammer.arch import lookup
from memhammer.benchmarks import tables, workloads
from memhammer.benchmarks.results import PEERS
from memhammer.tuning import tuned

if TYPE_CHECKING:
    from memhammer.tuning.search import Outcome, Search

_USUAL_ARCH = "gfx942"
_USUAL_GROUPS = ("prefill", "decode", "mla", "training", "permute", "gemm", "conv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "a workload, group or pattern of `bench --list`, a problem key, or a file of keys"
    add("names", nargs="*", metavar="PROBLEM", help=f"{what} (default: all but the sweep)")
    add("--workloads", type=Path, metavar="FILE", help="a JSON file of your own workloads")
    add("--script", type=Path, metavar="FILE.py", help="the calls of your own operators in this")
    add("--arch", help=f"rank for this architecture without a GPU (default: {_USUAL_ARCH})")
    add("--limit", type=int, metavar="N", help="try only the first N candidates of each problem")
    add("-j", "--jobs", type=int, metavar="N", help="processes that compile (default: the cores)")


def run(args: argparse.Namespace) -> int:
    for name in ("limit", "jobs"):
        if getattr(args, name) is not None and getattr(args, name) < 1:
            raise ValueError(f"--{name} must be at least 1")
    arch = args.arch and lookup(args.arch).name
    only_script = args.script and not (args.names or args.workloads)
    chosen, failed = ([], False) if only_script else _choose(args.names, args.workloads)
    if not chosen and not args.script:
        return 1
    tuned.check_writable()

    import torch

    from memhammer.benchmarks import harness
    from memhammer.benchmarks.measure import Setup
    from memhammer.tuning import tuner
    from memhammer.tuning.search import Search

    card = torch.cuda.get_device_name() if not arch and torch.cuda.is_available() else None
    setup = Setup(left_out=tuple(PEERS), simulate=None if card else arch or _USUAL_ARCH)
    if args.script:
        from memhammer.runtime.gpu import arch_of
        from memhammer.tuning.scripts import workloads_of

        chosen += workloads_of(args.script, setup.simulate or arch_of(0))
    if card:
        print(f"Timing candidates on the {card}.")
    else:
        print(
            f"No GPU is used, so nothing is timed. Candidates for {setup.simulate} are checked on "
            "the simulator\nand ranked by spills and a model of the main loop: an estimate."
        )
    searched: dict[tuned.Question, str] = {}
    with harness.start_workers(args.jobs, args.limit, on_gpu=bool(card)) as workers:
        for workload in chosen:
            print(f"\n{workload.name}", flush=True)
            try:
                questions = tuner.questions(workload, setup, workers)
            except ValueError as error:
                print(f"It cannot run: {error}")
                failed = True
                continue
            if not questions:
                print("Its kernel has no tiles to choose.")
            for question in questions:
                if question in searched:
                    print(f"It shares a key with {searched[question]}: {question.key}")
                    continue
                searched[question] = workload.name
                search = Search(question, card)
                try:
                    tuner.explore(search, workload, setup, workers, args.limit)
                finally:
                    print(_describe(search), flush=True)
                failed |= search.best is None
    return int(failed)


def _choose(names: Sequence[str], file: Path | None) -> tuple[list[workloads.Workload], bool]:
    """The workloads, and whether some line of a file had to be left out."""
    from memhammer.benchmarks.problem_workload import Keyed
    from memhammer.problems import read_problems

    known, failed = workloads.load(file), False
    if not names:
        return workloads.select(known, () if file else _USUAL_GROUPS), failed
    chosen = []
    for name in names:
        if len(name.split()) == 1 and name != "-" and not os.path.isfile(name):
            chosen += workloads.select(known, [name])
            continue
        for where, problem, error in read_problems(name):
            if problem:
                chosen.append(Keyed(problem.KIND, where, problem.dtype, problem))
            else:
                print(f"memhammer: {where}: {error}", file=sys.stderr)
                failed = True
    return chosen, failed


def _figures(outcome: Outcome) -> dict[str, str]:
    if not (estimate := outcome.estimate):
        return {"µs": f"{outcome.microseconds:,.1f}"}
    return {
        "spills": str(estimate.spills),
        "waves a SIMD": f"{estimate.occupancy:g}",
        estimate.unit: f"{estimate.cost:,.1f}",
    } | ({"main stall": estimate.stall} if estimate.stall else {})


def _describe(search: Search) -> str:
    lines, rows = [f"Key: {search.question.key}"], []
    for outcome in sorted(search.outcomes, key=lambda outcome: outcome.rank):
        tiles = {name: str(value) for name, value in vars(outcome.tiles).items()}
        if outcome.fault:
            spelled = " ".join(f"{name}={value}" for name, value in tiles.items())
            lines.append(f"Left out, {spelled}: {outcome.fault}")
            continue
        marks = {
            "best": outcome is search.best,
            "default": outcome.tiles == search.question.default,
        }
        rows.append({"": ", ".join(m for m in marks if marks[m])} | tiles | _figures(outcome))
    if not rows:
        return "\n".join([*lines, "No candidate has passed, so nothing is stored."])
    head = list(dict.fromkeys(name for row in rows for name in row))
    lines.append(tables.table(head, [[row.get(name, "") for name in head] for row in rows]))
    kept = "The best is stored in" if search.is_stored else "A measured winner stays in"
    return "\n".join([*lines, f"{kept} {tuned.path()}."])
