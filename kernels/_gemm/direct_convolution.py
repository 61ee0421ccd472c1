"""Depthwise convolution, and that of other small groups, by plain multiply-adds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import memhammer as mh
from memhammer.kernels._gemm.description import Formula, Matrix, Task
from memhammer.kernels._gemm.implicit_gemm import Run
from memhammer.layout import Layout
from memhammer.problems import ConvProblem
from memhammer.schedules.tiles.direct_conv import DirectTiles, direct_tiles

_VECTOR = 8  # channels that a matrix product needs for wide loads
_MOST_FILTERS = 64  # in a group
_MOST_SHARED = 48 << 10  # bytes


@dataclass(frozen=True)
class Direct:
    """All that is compiled in: everything but the number of images."""

    x: Matrix
    weight: Matrix
    out: Matrix
    bias: Matrix | None
    epilogue: str | Formula | None
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    @property
    def group(self) -> tuple[int, int]:
        """The channels and the filters of one group."""
        filters, channels, *_ = self.weight.layout.shape
        return channels, filters // self.groups

    def patch(self, tiles: DirectTiles) -> tuple[int, int, int]:
        """The rows and columns of the input that a tile reads, and the columns loaded before them,
        so that rows in memory begin and end on whole vectors."""
        sides = zip(
            tiles.shape, self.stride, self.weight.layout.shape[2:], self.dilation, strict=False
        )
        rows, columns = ((n - 1) * step + (taps - 1) * gap + 1 for n, step, taps, gap in sides)
        unit = self.x.vector if self.x.layout.strides[3][-1] == 1 else 1
        margin = -self.padding[1] % unit
        return rows, -(-(margin + columns) // unit) * unit, margin

    def fits(self, tiles: DirectTiles) -> bool:
        inputs = math.prod(self.patch(tiles)[:2]) * self.x.item_bytes
        taps = math.prod(self.weight.layout.shape[2:]) * self.group[1] * 4
        return bool((inputs + taps) * self.group[0] * tiles.shape[2] <= _MOST_SHARED)


@mh.define("memhammer.direct_conv2d", version=1, stable=True)
def _program(arch: str, direct: Direct, tiles: DirectTiles) -> Any:
    from memhammer.kernels._gemm.direct_program import direct_convolution

    return direct_convolution(direct, tiles)


def prepare_direct(problem: ConvProblem, task: Task, arch: str) -> Run | None:
    """None if matrix instructions serve better, or a window's inputs fit no tile."""
    filters = task.sizes[2]
    channels = problem.filter.shape[1]
    is_small = channels < _VECTOR or channels * filters < _VECTOR**2
    if problem.groups == 1 or not is_small or filters > _MOST_FILTERS or 0 in task.sizes:
        return None
    x, weight, out = (_for_any_batch(task.matrices, name) for name in ("a", "b", "out"))
    window = problem.stride, problem.padding, problem.dilation, problem.groups
    direct = Direct(x, weight, out, task.matrices.get("bias"), task.epilogue, *window)
    channels_last = problem.output.strides[1][-1] == 1
    default: DirectTiles | None
    default = direct_tiles(arch, problem.groups, filters, problem.output.shape[3], channels_last)
    while default and not direct.fits(default):
        default = default.halved()
    if default is None:
        return None
    program, _ = _program.choose(
        arch,
        lambda tiles: (direct,) if direct.fits(tiles) else None,
        key=f"direct {problem.key}",
        default=default,
    )
    images = problem.input.shape[0]
    return lambda *memory: program(*memory, images)


def _for_any_batch(matrices: Mapping[str, Matrix], name: str) -> Matrix:
    """The number of images moves no element, unless they run backwards or are nested."""
    matrix = matrices[name]
    (size, stride), *inner = matrix.layout.dims[0]
    first = [(2 if name != "b" and stride >= 0 else size, stride), *inner]
    return Matrix(matrix.dtype, matrix.align, Layout.of([first, *matrix.layout.dims[1:]]))
