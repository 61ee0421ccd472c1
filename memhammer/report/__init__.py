"""What the compiler decided and what that costs: `program.report` and `memhammer explain`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from memhammer.arch import Arch, lookup
from memhammer.arch.occupancy import occupancy
from memhammer.arch.timing import SIMDS
from memhammer.errors import CompileWarning
from memhammer.ir.lowered import Frame
from memhammer.plan import Plan
from memhammer.report import page, text
from memhammer.report.copies import Copy, Tile, copies_of, notes_of, tiles_of
from memhammer.report.cycles import Cycles, model_cycles
from memhammer.report.resources import read_resources

__all__ = ["Report", "make_report"]


@dataclass(frozen=True, repr=False)
class Report:
    """One kernel on one architecture. Print it, or save `html()`."""

    kernel: str
    arch: str
    threads: int  # in a workgroup
    lds_bytes: int
    registers: int  # for each lane, accumulators included
    scalar_registers: int  # for each wave; NVIDIA reports none
    spills: int  # registers that went to scratch memory
    scratch_bytes: int  # for each lane
    occupancy: float  # resident waves for each SIMD
    occupancy_limit: str
    instructions: int  # in the assembly; for NVIDIA, in the PTX
    matrix_instructions: Mapping[str, int]
    tiles: tuple[Tile, ...]
    copies: tuple[Copy, ...]
    notes: tuple[str, ...]
    warnings: tuple[CompileWarning, ...]
    _assembly: str = field(default="", compare=False)

    @functools.cached_property
    def cycles(self) -> Cycles | None:
        """The model of its steady loop: on AMD chips with matrix units, if it has such a loop."""
        chip = lookup(self.arch)
        waves, workgroup = round(SIMDS * self.occupancy), -(-self.threads // chip.wave)
        return model_cycles(self._assembly, chip, waves, workgroup)

    @property
    def lds_conflicts(self) -> int:
        """LDS cycles lost to bank conflicts if one workgroup runs each copy once."""
        return sum(access.lds_conflicts for copy in self.copies for access in copy.accesses)

    def __repr__(self) -> str:
        return text.describe(self)

    def html(self) -> str:
        """One self-contained page that draws lanes, elements and banks."""
        return page.render([self])


def make_report(
    name: str,
    arch: Arch,
    frame: Frame,
    assembly: str,
    plan: Plan | None,
    warnings: tuple[CompileWarning, ...],
    why_no_plan: str = "already lowered: the original has the copies",
) -> Report:
    used = read_resources(assembly, arch)
    waves, limit = occupancy(arch, frame.threads, used.registers, frame.lds_bytes)
    copies = copies_of(plan) if plan else ()
    return Report(
        kernel=name,
        arch=arch.name,
        threads=frame.threads,
        lds_bytes=frame.lds_bytes,
        occupancy=waves,
        occupancy_limit=limit,
        tiles=tiles_of(plan) if plan else (),
        copies=copies,
        notes=notes_of(plan, copies) if plan else (why_no_plan,),
        warnings=warnings,
        _assembly=assembly,
        **used._asdict(),
    )
