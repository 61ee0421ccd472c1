"""Check every kernel on this GPU, measure bandwidth, and print a report for a bug report.

Kernels run in worker processes, so a fault of the GPU fails one line and not the whole test.
The exit status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING

import memhammer as mh
from memhammer import _toolchain
from memhammer.arch import lookup
from memhammer.benchmarks.results import OURS, PEERS, Result, Score
from memhammer.benchmarks.workers import first_line
from memhammer.runtime import cache, drivers, gpu

if TYPE_CHECKING:
    from memhammer.benchmarks.workloads import Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a group, a check or a pattern (default: all)")
    add("--simulate", metavar="ARCH", help="check on the simulator, and measure nothing")


def run(args: argparse.Namespace) -> int:
    import torch

    from memhammer.benchmarks import harness
    from memhammer.benchmarks.measure import Setup
    from memhammer.benchmarks.selftest_cases import LARGE, SMALL

    simulated = args.simulate and lookup(args.simulate).name
    chosen = _select([*SMALL, *(() if simulated else LARGE)], args.names)
    for name, find in _facts(simulated).items():
        try:
            print(f"{name:12}{find()}", flush=True)
        except Exception as error:  # the report matters most where the installation is broken
            print(f"{name:12}{first_line(error)}", flush=True)
    if not simulated:
        if not torch.cuda.is_available():
            raise ValueError("PyTorch sees no GPU; `selftest --simulate gfx942` needs none")
        lookup(gpu.arch_of(0))
    print(flush=True)
    failed = 0
    results = harness.results(chosen, Setup(set(PEERS), simulate=simulated), None)
    for workload, result in zip(chosen, results, strict=True):
        score = result.scores.get(OURS) or result.scores["torch_eager"]
        failed += bool(score.fault)
        print(_line(result, score, with_bandwidth=workload in LARGE), flush=True)
    print(f"\n{len(chosen) - failed} passed, {failed} failed")
    return int(failed > 0)


def _select(known: list[Workload], patterns: list[str]) -> list[Workload]:
    from memhammer.benchmarks.workloads import select

    try:
        return select(known, patterns)
    except ValueError:
        names = dict.fromkeys(name for w in known for name in (w.group, w.name))
        raise ValueError(f"each NAME must match one of {', '.join(names)}") from None


def _line(result: Result, score: Score, with_bandwidth: bool) -> str:
    line = f"{'FAILED' if score.fault else 'ok':8}{result.group:10}{result.name:22}"
    if score.microseconds:
        line += f"{score.microseconds:10,.1f} us"
        line += f"{result.bytes / score.microseconds / 1000:9,.0f} GB/s" * with_bandwidth
    return (line + (score.fault or "")).rstrip()


def _facts(simulated: str | None) -> dict[str, Callable[[], object]]:
    import torch

    def card() -> str:
        properties = torch.cuda.get_device_properties(0)
        chip = properties.gcnArchName if torch.version.hip else gpu.arch_of(0)
        return (
            f"{properties.name}, {chip}, {properties.multi_processor_count} compute units, "
            f"{properties.total_memory >> 20} MiB; the first of {torch.cuda.device_count()}"
        )

    def tvm() -> str:
        if folder := _toolchain.private_compiler():
            (found,) = importlib.metadata.distributions(name="apache-tvm", path=[str(folder)])
            return f"{found.version}, in a child process, from {folder}"
        return importlib.metadata.version("apache-tvm")

    facts: dict[str, Callable[[], object]] = {
        "memhammer": lambda: f"{mh.__version__} (sources {cache.source_digest()[:12]})",
        "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "PyTorch": lambda: (
            f"{torch.__version__}, HIP {torch.version.hip}, CUDA {torch.version.cuda}"
        ),
        "TVM": tvm,
        "ld.lld": _toolchain.describe_linker,
        "ptxas": lambda: _toolchain.find_ptxas() or "not found",
    }
    if simulated:
        return facts | {"GPU": lambda: f"none: {simulated} is simulated"}
    return facts | {"GPU": card, "driver": lambda: drivers.driver().library._name}
