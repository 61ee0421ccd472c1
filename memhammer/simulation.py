"""`simulate`: launches run on the CPU, or on another executor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

from memhammer import _tvm_runtime
from memhammer.arch import Arch, lookup
from memhammer.definition.images import CachedImage
from memhammer.runtime.image import Dim3, Image
from memhammer.runtime.program import EXECUTOR

if TYPE_CHECKING:  # a launcher runs stored binaries without TVM
    from memhammer.compiler import Build
    from memhammer.report import Report

Launcher = Callable[[bytes, str, Dim3, Dim3, Sequence[Any], int], Any]


def _build_of(image: Any) -> Build:
    build: Build = getattr(image, "build", image)
    return build


def _is_a_childs(image: Image) -> TypeGuard[CachedImage]:
    return isinstance(image, CachedImage) and image.is_built_by_a_child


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
        return _build_of(self._image).report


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
        if image.arch == self.arch and (self.launcher is not None or _is_a_childs(image)):
            return image
        return _build_of(image).retargeted(self.chip)

    def launch(self, image: Image, grid: Dim3, args: Sequence[Any]) -> None:
        conflicts = result = None
        if self.launcher is not None:
            result = self.launcher(
                image.binary, image.name, grid, image.block, args, image.dynamic_lds
            )
        elif _is_a_childs(image):
            conflicts = image.simulate_in_child(grid, args)
        else:
            conflicts = _build_of(image).simulate(grid, args)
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
    if isinstance(arch, str):
        chip = lookup(arch)
    else:
        from memhammer.compiler import arch_of

        chip = arch_of(arch)
    executor = _Executor(chip, launcher, Run(chip.name))
    token = EXECUTOR.set(executor)
    try:
        with _tvm_runtime.simulating():
            yield executor.run
    finally:
        EXECUTOR.reset(token)
