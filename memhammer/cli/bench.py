"""Check and time the shipped kernels beside whichever peers are installed.

Writes results.json, results.md and results.png. The exit status is 1 if a memhammer kernel fails.
"""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from memhammer.arch import lookup
from memhammer.benchmarks import drawn, instructions, modelled, tables, vllm_peer, workloads
from memhammer.benchmarks.results import OURS, PEERS, Run

_SIMULATED_WORK = 1 << 31  # operations and bytes; more would take the simulator many minutes
_OUTPUT = Path("bench-results")
# The options that each mode makes use of.
_OPTIONS = {
    "list": {"names", "workloads", "seed"},
    "show": {"output"},
    "count_with": {"names", "workloads", "arch"},
    "model": {"names", "workloads", "arch"},
    "simulate": {"names", "workloads", "output", "seed"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a group, a workload or a pattern (default: all)")
    add("--workloads", type=Path, metavar="FILE", help="a JSON file of your own workloads")
    add("--seed", type=int, metavar="N", help="for the drawn groups (default: 0)")
    add("-o", "--output", type=Path, metavar="FOLDER", help=f"default: {_OUTPUT}")
    add("--peers", metavar="A,B", help=f"'none', or some of {', '.join(PEERS)}")
    add("--vllm", type=Path, metavar="FOLDER", help="vLLM's two attention files, if not installed")
    add("-j", "--jobs", type=int, metavar="N", help="processes that compile (default: the cores)")
    add("--arch", action="append", help="for --model or --count-with; may be repeated")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--list", action="store_true", default=None, help="print the workloads' names")
    instead("--show", type=Path, metavar="JSON", help="make the table and plot of an earlier run")
    instead("--simulate", metavar="ARCH", help="only check small workloads, on the simulator")
    instead("--model", action="store_true", default=None, help="model the cycles of AMD's loops")
    instead(
        "--count-with",
        metavar="FILE.py:FUNCTION",
        help="count attention's instructions for 1,000 pairs with this launcher (an emulator)",
    )


def run(args: argparse.Namespace) -> int:
    _refuse_unused_options(args)
    if args.show:
        return _report(Run.read(args.show), args.output or _OUTPUT)
    own = modelled.WORKLOADS if args.model else instructions.WORKLOADS if args.count_with else ()
    known = own if own and not args.workloads else workloads.load(args.workloads)
    drawn_work = [] if own or args.workloads else drawn.workloads(args.seed or 0)
    chosen = workloads.select([*known, *drawn_work], args.names)
    if args.seed is not None and not any(workload in drawn_work for workload in chosen):
        raise ValueError(f"--seed has no meaning without a drawn group: {', '.join(drawn.GROUPS)}")
    if args.list:
        print("\n".join(f"{workload.group:14}{workload.name}" for workload in chosen))
        return 0
    if args.model:
        return _model(chosen, args.arch or modelled.ARCHS)
    if args.count_with:
        return _count(chosen, args.arch or instructions.ARCHS, args.count_with)
    return _measure(chosen, args)


def _refuse_unused_options(args: argparse.Namespace) -> None:
    every = {"names", "workloads", "output", "peers", "vllm", "jobs", "arch", "seed"}
    mode = next((name for name in _OPTIONS if getattr(args, name)), None)
    for name in sorted(every - (_OPTIONS[mode] if mode else every - {"arch"})):
        if getattr(args, name) not in (None, []):
            option = "NAME" if name == "names" else f"--{name}"
            where = (
                f"with --{mode.replace('_', '-')}" if mode else "without --count-with or --model"
            )
            raise ValueError(f"{option} has no meaning {where}")
    if args.jobs is not None and args.jobs < 1:
        raise ValueError("--jobs must be at least 1")


def _left_out(peers: str | None) -> set[str]:
    wanted = set(PEERS) if peers is None else set(peers.split(",")) - {"none"}
    if unknown := wanted - set(PEERS):
        raise ValueError(f"unknown peer '{min(unknown)}': use 'none' or {', '.join(PEERS)}")
    return {peer for peer in PEERS if peer not in wanted and peer.partition("_")[0] not in wanted}


def _measure(chosen: Sequence[workloads.Workload], args: argparse.Namespace) -> int:
    left_out = _left_out("none" if args.simulate else args.peers)
    if args.vllm:
        vllm_peer.sources_in(args.vllm)

    import torch
    from tqdm import tqdm

    from memhammer.benchmarks import harness
    from memhammer.benchmarks.measure import Setup

    if args.simulate:
        lookup(args.simulate)
        if large := [w.name for w in chosen if w.flops + w.bytes > _SIMULATED_WORK]:
            raise ValueError(f"'{large[0]}' is too large to simulate: name smaller workloads")
    elif not torch.cuda.is_available():
        raise ValueError("there is no GPU to time; --simulate ARCH and --count-with need none")
    else:
        bounds = (workloads.CEILINGS[w.group] for w in chosen if w.group in workloads.CEILINGS)
        chosen = [*dict.fromkeys(bounds), *chosen]
    folder = args.output or _OUTPUT
    folder.mkdir(parents=True, exist_ok=True)
    setup = Setup(left_out, args.vllm, args.simulate)
    found = harness.empty_run(shlex.join(["memhammer", *sys.argv[1:]]), setup)
    for result in harness.results(chosen, setup, args.jobs):
        found.results.append(result)
        (folder / "results.json").write_text(found.to_json(), encoding="utf-8")
        tqdm.write(tables.line(result), file=sys.stderr)
    return _report(found, folder)


def _report(found: Run, folder: Path) -> int:
    text = tables.markdown(found)
    print(text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text(text, encoding="utf-8")

    from memhammer.benchmarks import plot

    if not plot.save(found, folder / "results.png"):
        (folder / "results.png").unlink(missing_ok=True)  # it would show an earlier run
    print(f"The results are in {folder}.", file=sys.stderr)
    return int(any(OURS in r.scores and r.scores[OURS].fault for r in found.results))


def _model(chosen: Sequence[workloads.Workload], archs: Sequence[str]) -> int:
    archs = [lookup(arch).name for arch in archs]
    rows = [[w.name, *(modelled.figure(w, arch) for arch in archs)] for w in chosen]
    print("Modelled, not timed: the matrix pipes' busy share, or bytes loaded in a cycle.\n")
    print(tables.table(["Workload", *archs], rows))
    return 0


def _count(chosen: Sequence[workloads.Workload], archs: Sequence[str], name: str) -> int:
    archs = [lookup(arch).name for arch in archs]
    launcher = instructions.load_launcher(name)
    rows = [[workload.name] for workload in chosen]
    for row, workload in zip(rows, chosen, strict=True):
        for arch in archs:
            row.append(f"{instructions.per_thousand_pairs(workload, arch, launcher):,.0f}")
            print(f"{workload.name} on {arch}: {row[-1]}", file=sys.stderr)
    print("Wave-instructions for 1,000 (query row, key) pairs: evidence, not a timing.\n")
    print(tables.table(["Workload", *archs], rows))
    return 0
