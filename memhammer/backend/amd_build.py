"""Compile a kernel for an AMD chip, with the boldest schedule that fits the registers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from memhammer.arch import Arch
from memhammer.arch.occupancy import capacity, occupancy
from memhammer.arch.timing import timing
from memhammer.backend import amd_loops, tvm_llvm
from memhammer.backend.amdgpu import AmdGenerator
from memhammer.ir.lowered import Frame
from memhammer.ir.stmt import Function

_WAVES = 2  # on a SIMD, so that one multiplies while the other waits
_HOPELESS = 160  # bytes spilled by each lane, which no leaner schedule saves


class Compiled(NamedTuple):
    llvm_text: str
    code: bytes  # not yet linked
    assembly: str

    def number(self, key: str) -> int:
        return max(map(int, re.findall(rf"\.{key}:\s+(\d+)", self.assembly)))

    @property
    def spills(self) -> bool:
        return self.number("private_segment_fixed_size") > 0


def llvm_text(function: Function, arch: Arch) -> str:
    if amd_loops.has_work(function, arch):  # only compiling shows which schedule fits
        return compile_kernel(function, arch).llvm_text
    return AmdGenerator(function, arch).module()


def compile_kernel(function: Function, arch: Arch) -> Compiled:
    times, fitted = timing(arch), _Fitter()
    if not times or not amd_loops.has_work(function, arch):
        return fitted(lambda: AmdGenerator(function, arch))
    frame, half = Frame.of(function), capacity(arch).registers // _WAVES
    shares = times.overlaps and occupancy(arch, frame.threads, half, frame.lds_bytes)[0] >= _WAVES
    styles = amd_loops.styles(times)

    def scheduled(style: amd_loops.Style, waves: int) -> Compiled:
        changed = amd_loops.schedule_loops(function, arch, style)
        return fitted(lambda: AmdGenerator(changed, arch, waves, interleaves=times.overlaps))

    for style in styles:
        if not (compiled := scheduled(style, _WAVES if shares else 1)).spills:
            return compiled
        if shares and compiled.number("private_segment_fixed_size") > _HOPELESS:
            alone = scheduled(style, 1)
            return _compiled(AmdGenerator(function, arch)) if alone.spills else alone
    plain = fitted(lambda: AmdGenerator(function, arch))
    if shares and plain.number("vgpr_count") > half:  # it has a SIMD to itself in any case
        if not (compiled := scheduled(styles[0], 1)).spills:
            return compiled
    return plain


class _Fitter:
    """After a first spill, products' operands and lanes' addresses get shorter lives."""

    is_frugal = False

    def __call__(self, make: Callable[[], AmdGenerator]) -> Compiled:
        generator = make()
        generator.is_frugal = self.is_frugal
        compiled = _compiled(generator)
        if self.is_frugal or not (compiled.spills and generator.chained_products):
            return compiled
        self.is_frugal = True
        return min(compiled, self(make), key=lambda c: c.number("private_segment_fixed_size"))


def _compiled(generator: AmdGenerator) -> Compiled:
    text, objects = generator.module(), list[bytes]()

    def keep(code: bytes) -> bytes:
        objects.append(code)
        return b""

    module = tvm_llvm.build([text], generator.arch, keep)
    return Compiled(text, objects[0], tvm_llvm.assembly_of(module, generator.arch))
