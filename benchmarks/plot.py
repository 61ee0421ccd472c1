"""A run as a picture: a panel of bars for each group, and a cloud of points for a large one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memhammer.benchmarks import drawn
from memhammer.benchmarks.results import OURS, PEERS, Result, Run
from memhammer.benchmarks.workloads import CEILINGS

_CLOUDS = ("decode_sweep", *drawn.GROUPS)
_OUR_COLOR = "#d55e00"
_PEER_COLORS = ("#56b4e9", "#0072b2", "#999999", "#009e73", "#cc79a7")


def _bars(axes: Axes, results: Sequence[Result], ceiling: float | None) -> None:
    by_bytes = results[0].group in CEILINGS
    timed = [name for name in (OURS, *PEERS) if any(result.time(name) for result in results)]
    colors, height = iter(_PEER_COLORS), 0.8 / len(timed)
    for place, name in enumerate(timed):
        rates = [
            (r.bytes / 1e3 if by_bytes else r.flops / 1e6) / (r.time(name) or math.inf)
            for r in results
        ]
        rows = [row - 0.4 + (place + 0.5) * height for row in range(len(results))]
        color = _OUR_COLOR if name == OURS else next(colors)
        axes.barh(rows, rates, height, color=color, label=PEERS.get(name, name))
    if ceiling:
        axes.axvline(ceiling / 1e3, color="black", linestyle=":", label="ceiling")
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.invert_yaxis()
    axes.set_xlabel("GB/s" if by_bytes else "TFLOP/s")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, frameon=False, fontsize=8)


def _cloud(axes: Axes, results: Sequence[Result]) -> None:
    speedups = [result.speedup(*PEERS) or math.nan for result in results]
    axes.scatter([result.bytes / 1e6 for result in results], speedups, s=12, color=_OUR_COLOR)
    axes.axhline(1, color="black", linestyle=":")
    axes.set(xscale="log", xlabel="MB moved", ylabel="speed over the best peer")
    axes.set_ylim(bottom=0)
    low, high = axes.get_xlim()
    axes.set_xlim(low / 4, high * 4)  # within one decade, the labels would run together


def save(run: Run, path: Path) -> bool:
    """Whether there was anything to draw."""
    groups = {
        group: results
        for group, results in run.groups().items()
        if any(result.time(OURS) for result in results)
    }
    if not groups:
        return False
    columns = min(2, len(groups))
    rows = math.ceil(len(groups) / columns)
    figure = Figure(figsize=(6.5 * columns, 4 * rows), layout="constrained")
    figure.suptitle(f"{run.card}: more is better")
    for place, (group, results) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=group)
        if group in _CLOUDS and any(result.speedup(*PEERS) for result in results):
            _cloud(axes, results)
        else:
            _bars(axes, results, run.ceiling(group))
    figure.savefig(path, dpi=90)
    return True
