"""A run as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from memhammer.benchmarks import drawn
from memhammer.benchmarks.results import OURS, PEERS, Result, Run
from memhammer.benchmarks.workloads import CEILINGS


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(head, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])} |"
        for first, *others in (head, rule, *rows)
    )


def _time(result: Result, contender: str) -> str:
    if contender not in result.scores:
        return ""
    score = result.scores[contender]
    if score.microseconds is None:
        return "failed" if score.fault else "right"
    text = f"{score.microseconds:,.{1 if score.microseconds < 100 else 0}f}"
    speedup = result.speedup(contender)
    return f"{text} ({speedup:.2f}x)" if speedup and contender != OURS else text


def _rate(result: Result, time: float | None, ceiling: float | None = None) -> str:
    if not time:
        return ""
    if result.flops and result.group not in CEILINGS:
        return f"{result.flops / time / 1e6:,.0f} TFLOP/s"
    rate = result.bytes / time
    return f"{rate / 1e3:,.0f} GB/s" + (f" ({rate / ceiling:.0%})" if ceiling else "")


def line(result: Result) -> str:
    """For the terminal, while the run goes on."""
    cells = (
        f"{name} {score.fault or _time(result, name)}" for name, score in result.scores.items()
    )
    return f"{result.name}: {', '.join(cells)}"


def _each_workload(results: Sequence[Result], ceiling: float | None) -> str:
    peers = [peer for peer in PEERS if any(peer in result.scores for result in results)]
    rows = [
        [r.name, _time(r, OURS), _rate(r, r.time(OURS), ceiling), *(_time(r, p) for p in peers)]
        for r in results
    ]
    return table(["Workload", OURS, "Rate", *(PEERS[peer] for peer in peers)], rows)


def _summary(results: Sequence[Result]) -> str:
    speedups = {r.name: speedup for r in results if (speedup := r.speedup(*PEERS))}
    worst = min(speedups, key=speedups.__getitem__)
    return (
        f"geometric mean {statistics.geometric_mean(speedups.values()):.2f}x, "
        f"lowest {speedups[worst]:.2f}x ({worst}), highest {max(speedups.values()):.2f}x, "
        f"{sum(speedup < 1 for speedup in speedups.values())} below 1."
    )


def _sweep(results: Sequence[Result]) -> str:
    speedups = {r.name: speedup for r in results if (speedup := r.speedup(*PEERS))}
    cells: dict[str, dict[str, str]] = {}
    for name, speedup in speedups.items():
        shape, _, context = name.rpartition("-")
        cells.setdefault(shape, {})[context] = f"{speedup:.2f}"
    contexts = list(dict.fromkeys(context for row in cells.values() for context in row))
    rows = [[shape, *(row.get(c, "") for c in contexts)] for shape, row in cells.items()]
    return (
        f"Speed over the better of vLLM's 2D and 3D paths, in {len(speedups)} cells:\n"
        f"{_summary(results)}\n\n"
    ) + table(["Heads, size, queries", *contexts], rows)


def markdown(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    parts = [
        f"{run.card}, {run.date}; {versions}.",
        f"    {run.command}",
        "Times are in µs. Beside a peer's time is memhammer's speed as a multiple of that peer's,"
        "\nso below 1 is a loss. A percentage is the share of the measured ceiling.",
    ]
    for group, results in run.groups().items():
        parts.append(f"### {group}")
        if group == "ceiling":
            rows = [[r.name, _rate(r, r.time("torch_eager"))] for r in results]
            parts.append(table(["Ceiling", "Rate"], rows))
        elif group == "decode_sweep" and any(result.speedup(*PEERS) for result in results):
            parts.append(_sweep(results))
        else:
            if group in drawn.GROUPS and (count := sum(bool(r.speedup(*PEERS)) for r in results)):
                parts.append(
                    f"Speed over the best peer, in {count} of {len(results)} workloads:\n"
                    + _summary(results)
                )
            parts.append(_each_workload(results, run.ceiling(group)))
        faults = [
            f"- {PEERS.get(name, name)} on {result.name}: {score.fault}"
            for result in results
            for name, score in result.scores.items()
            if score.fault
        ]
        if faults:
            parts.append("\n".join(faults))
    return "\n\n".join(parts) + "\n"
