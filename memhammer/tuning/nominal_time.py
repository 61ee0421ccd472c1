"""One number that ranks the schedules of a function without a GPU.

It spreads the main loop's cost over a nominal chip, so it sees edge tiles, idle compute units,
spills and low occupancy. It sees no caches, and predicts no card's time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tvm import tirx

from memhammer.arch import lookup
from memhammer.arch.timing import SIMDS, timing
from memhammer.tuning.estimates import ENOUGH_WAVES, leanest_loop

_COMPUTE_UNITS, _HERTZ = 100, 2e9
_ELEMENTS_IN_A_LOAD = 8


def nominal_seconds(module: Any, program: Any) -> float:
    (func,) = module.functions.values()
    kernels = getattr(program, "kernels", [program])
    return sum(_cycles(*pair) for pair in zip(_grids(func.body), kernels, strict=True)) / _HERTZ


def _cycles(grid: Any, kernel: Any) -> float:
    report, chip = kernel.report, lookup(kernel.arch)
    workgroups = math.prod(int(loop.extent) for loop in _grid_loops(grid))
    waves = workgroups * report.threads // chip.wave
    times = timing(chip)
    issue = times.issue if times else 1
    work = _loop_cycles(kernel, _most_iterations(grid), issue) + report.instructions * waves * issue
    simds = min(waves, SIMDS * min(workgroups, _COMPUTE_UNITS))
    return float(work * (1 + report.spills) / simds)


def _loop_cycles(kernel: Any, points: int, issue: int) -> float:
    """On one SIMD, for so many multiply-adds or loaded elements."""
    report, chip = kernel.report, lookup(kernel.arch)
    times = timing(chip)
    products = points / times.multiply_adds if times and report.matrix_instructions else 0
    if products and report.cycles and report.cycles.matrix_busy:
        return float(products / report.cycles.matrix_busy)
    cost, _ = leanest_loop(kernel.assembly)
    unit = 1e6 if report.matrix_instructions else _ELEMENTS_IN_A_LOAD * chip.wave
    return float(products + issue * cost * points / unit * max(ENOUGH_WAVES / report.occupancy, 1))


def _grid_loops(stmt: Any) -> Iterator[Any]:
    while isinstance(stmt, tirx.For) and "block" in getattr(stmt.thread_binding, "thread_tag", ""):
        yield stmt
        stmt = stmt.body


def _grids(body: Any) -> list[Any]:
    root = body.block.body
    return [stmt for stmt in getattr(root, "seq", [root]) if isinstance(stmt, tirx.For)]


def _most_iterations(stmt: Any) -> int:
    """Of any one statement, with edge tiles counted as whole ones."""
    if isinstance(stmt, tirx.For):
        return int(getattr(stmt.extent, "value", 1)) * _most_iterations(stmt.body)
    return max(map(_most_iterations, getattr(stmt, "seq", ())), default=1)
