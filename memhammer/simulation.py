"""`simulate`: launches run on the CPU, or on another executor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from memhammer import sim
from memhammer.arch import Arch
from memhammer.compiler import Build, arch_of
from memhammer.report import Report
from memhammer.runtime.program import EXECUTOR, Image

Dim3 = tuple[int, int, int]
Launcher = Callable[[bytes, str, Dim3, Dim3, Sequence[Any], int], Any]


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: Dim3
    block: Dim3
    lds_conflicts: int | None  # extra LDS cycles; None if a launcher ran it
    result: Any  # what the launcher returned
    _image: Image = field(repr=False)

    @property
    def binary(self) -> bytes:
        return self._image.binary

    @property
    def assembly(self) -> str:
        return self._image.assembly

    @property
    def report(self) -> Report:
        return cast(Build, self._image).report


@dataclass(frozen=True)
class Run:
    arch: str
    launches: list[Launch] = field(default_factory=list)


@dataclass(frozen=True)
class _Executor:
    chip: Arch
    launcher: Launcher | None
    run: Run

    @property
    def arch(self) -> str:
        return self.chip.name

    def image_for(self, image: Image) -> Image:
        if isinstance(image, Build):
            return image.retargeted(self.chip)
        if image.arch != self.arch or not self.launcher:
            raise ValueError(
                f"'{image.name}' is a stored binary for {image.arch}, which this cannot simulate"
            )
        return image

    def launch(self, image: Image, grid: Dim3, args: Sequence[Any]) -> None:
        conflicts = result = None
        if self.launcher:
            result = self.launcher(
                image.binary, image.name, grid, image.block, args, image.dynamic_lds
            )
        elif isinstance(image, Build):
            conflicts = sim.run(image.function, self.chip, grid, args)
        self.run.launches.append(Launch(image.name, grid, image.block, conflicts, result, image))


@contextlib.contextmanager
def simulate(arch: Any, launcher: Launcher | None = None) -> Iterator[Run]:
    """Run programs and kernels on CPU tensors and NumPy arrays, as `arch` would run them.

    A program that was compiled for another architecture is compiled again for this one. With
    `launcher(binary, kernel_name, grid, block, args, dynamic_lds_bytes)`, that runs each launch.
    Its `args` are in the binary's order: a flat NumPy view of each tensor's memory, from its first
    element on, and a NumPy scalar for each scalar, size and stride.
    """
    if launcher is not None and not callable(launcher):
        raise TypeError(f"launcher must be callable, not {type(launcher).__name__}")
    chip = arch_of(arch)
    executor = _Executor(chip, launcher, Run(chip.name))
    token = EXECUTOR.set(executor)
    try:
        yield executor.run
    finally:
        EXECUTOR.reset(token)
