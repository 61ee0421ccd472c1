"""One number that ranks the schedules of a function without a GPU.

It counts instructions on a nominal chip, so it sees edge tiles, idle compute units, spills and low
occupancy. It sees no caches, and predicts no card's time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tvm import tirx

from memhammer.arch import lookup
from memhammer.tuning.estimates import ENOUGH_WAVES, leanest_loop

_COMPUTE_UNITS, _SIMDS, _HERTZ = 100, 4, 2e9
_ELEMENTS_IN_A_LOAD = 8


def nominal_seconds(module: Any, program: Any) -> float:
    (func,) = module.functions.values()
    kernels = getattr(program, "kernels", [program])
    return sum(_cycles(*pair) for pair in zip(_grids(func.body), kernels, strict=True)) / _HERTZ


def _cycles(grid: Any, kernel: Any) -> float:
    report, lanes = kernel.report, lookup(kernel.arch).wave
    workgroups = math.prod(int(loop.extent) for loop in _grid_loops(grid))
    cost, unit = leanest_loop(kernel.assembly)
    waves, points = report.threads // lanes, _most_iterations(grid) / workgroups
    per_wave = 1e6 if "multiply" in unit else _ELEMENTS_IN_A_LOAD * lanes
    instructions = cost * points / per_wave + report.instructions * waves
    stalls = (1 + report.spills) * max(ENOUGH_WAVES / report.occupancy, 1)
    simds = min(workgroups * waves, _COMPUTE_UNITS * _SIMDS, workgroups * _SIMDS)
    return float(instructions * workgroups * stalls / simds)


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
