"""The compiler's stages: TensorIR, tile statements, a plan, per-thread TensorIR, a binary."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import tvm
from tvm import tirx

from memhammer import _per_chip, backend
from memhammer._lock import compiler_lock
from memhammer.arch import Arch, lookup
from memhammer.errors import CompileError, CompileWarning, issue
from memhammer.frontend import read_kernel
from memhammer.ir.lowered import ARCH, SIGNATURE, Frame
from memhammer.ir.probes import print_warnings
from memhammer.ir.read import read_function
from memhammer.ir.stmt import Function
from memhammer.ir.write import write_function
from memhammer.lockstep import lower_threads
from memhammer.lower import formula, lower_plan
from memhammer.plan import Plan, make_plan
from memhammer.report import Report, make_report
from memhammer.report.resources import spill_warnings
from memhammer.runtime.sequence import Host
from memhammer.runtime.signature import Signature
from memhammer.source import Reading, read_source

_T = TypeVar("_T")
_RECURSION = 8_000  # expressions are walked recursively; much more would overflow the C stack


@contextmanager
def compiling() -> Iterator[None]:
    with compiler_lock():
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION))
        try:
            yield
        except RecursionError:
            cause = "the program's expressions or statements are nested too deeply"
            raise CompileError(cause, "write long chains as loops, or name their parts") from None
        finally:
            sys.setrecursionlimit(limit)


class _Stage(Generic[_T]):
    """A cached property under the compiler's lock. That of `functools` has a lock of its own."""

    def __init__(self, run: Callable[[Any], _T]) -> None:
        self._run, self._name = run, run.__name__

    def __get__(self, build: Any, owner: type | None = None) -> _T:
        with compiling():
            done: dict[str, _T] = vars(build)
            if self._name not in done:
                done[self._name] = self._run(build)
            return done[self._name]


def arch_of(target: Any) -> Arch:
    if isinstance(target, tvm.target.Target):
        if target.kind.name not in ("rocm", "cuda"):
            raise CompileError(
                f"'{target.kind.name}' is no GPU target", 'use memhammer.target("gfx942")'
            )
        return lookup(str(target.attrs.get("mcpu" if target.kind.name == "rocm" else "arch", "")))
    return lookup(target)


def functions_of(source: Any) -> dict[str, tirx.PrimFunc]:
    if isinstance(source, tirx.PrimFunc):
        return {str((source.attrs or {}).get("global_symbol", "main")): source}
    module = source.mod if isinstance(source, tvm.s_tir.Schedule) else source
    if not isinstance(module, tvm.IRModule):
        raise TypeError(
            f"expected a PrimFunc, an IRModule or a Schedule, not {type(source).__name__}"
        )
    return {
        str(name.name_hint): func
        for name, func in module.functions.items()
        if isinstance(func, tirx.PrimFunc)
    }


class Build:
    """One kernel on its way to one architecture. Each stage runs when first asked for.

    `part` says which kernel, of a function that takes several launches.
    """

    def __init__(self, func: tirx.PrimFunc, name: str, arch: Arch, part: int | None = None) -> None:
        self.part = part
        self._given, self.source = func, _per_chip.for_chip(func, arch.name)
        self.source_name, self.chip, self.arch = name, arch, arch.name
        self.is_lowered = ARCH in (func.attrs or {})
        if self.is_lowered and str(func.attrs[ARCH]) != arch.name:
            cause = f"'{name}' is already lowered for {func.attrs[ARCH]}"
            raise CompileError(cause, f"lower the original function for {arch.name}")
        self._others = {arch: self}

    def retargeted(self, arch: Arch) -> Build:
        if arch not in self._others:
            self._others[arch] = Build(self._given, self.source_name, arch, self.part)
        return self._others[arch]

    @_Stage
    def reading(self) -> Reading:
        return read_source(self.source, self.source_name)

    @property
    def kernel(self) -> Function:
        """As the author wrote it."""
        launches = self.reading.launches
        if self.part is None and not launches.is_single:
            cause = f"'{self.source_name}' has several grids or global temporaries"
            raise CompileError(cause, "give it to memhammer.compile or tvm.build, or split it")
        return launches.kernels[self.part or 0]

    @property
    def has_plan(self) -> bool:
        return not self.is_lowered and not self.reading.runs_in_lockstep(self.kernel)

    @_Stage
    def plan(self) -> Plan:
        return make_plan(read_kernel(self.kernel), self.chip)

    @property
    def warnings(self) -> tuple[CompileWarning, ...]:
        read = () if self.is_lowered or self.part else self.reading.warnings
        planned = self.plan.warnings if self.has_plan else ()
        # The simulator needs no binary, so none is built for this.
        spills = spill_warnings(self.assembly, self.chip) if "_built" in vars(self) else ()
        return (*read, *planned, *print_warnings(self.function), *spills)

    @_Stage
    def lowered(self) -> tirx.PrimFunc:
        if self.is_lowered:
            return self.source
        if self.has_plan:
            return write_function(lower_plan(self.plan))
        return write_function(lower_threads(self.kernel, self.chip))

    @_Stage
    def function(self) -> Function:
        """What the back end and the simulator both receive."""
        return read_function(self.lowered, self.source_name)

    @_Stage
    def frame(self) -> Frame:
        return Frame.of(self.function)

    @_Stage
    def signature(self) -> Signature:
        return Signature.from_json(json.loads(str(self.lowered.attrs[SIGNATURE])))

    @_Stage
    def _built(self) -> tuple[bytes, str]:
        return backend.build(self.function, self.chip)

    @property
    def name(self) -> str:
        return backend.kernel_name(self.function)

    @property
    def block(self) -> tuple[int, int, int]:
        return self.frame.block

    @property
    def dynamic_lds(self) -> int:
        """AMD code objects declare their LDS; CUDA allows large amounts only at launch."""
        return self.frame.lds_bytes if self.chip.platform == "cuda" else 0

    @property
    def binary(self) -> bytes:
        return self._built[0]

    @property
    def assembly(self) -> str:
        return self._built[1]

    def simulate(self, grid: Sequence[int], args: Sequence[Any]) -> int:
        """Returns the LDS cycles lost to bank conflicts."""
        from memhammer import sim

        return sim.run(self.function, self.chip, grid, args)

    @_Stage
    def report(self) -> Report:
        known = self.name, self.chip, self.frame, self.assembly
        if self.has_plan or self.is_lowered:
            return make_report(*known, self.plan if self.has_plan else None, self.warnings)
        return make_report(*known, None, self.warnings, "the program gives each thread its work")

    @property
    def host(self) -> Host:
        """How the function's kernels are launched."""
        launches = self.reading.launches
        counts = len(launches.function.params), len(launches.temporaries)
        return Host(*counts, launches.steps(formula))

    def launched(self) -> list[Build]:
        """A build for each of the function's kernels."""
        if self.is_lowered or self.reading.launches.is_single:
            return [self]
        parts = range(len(self.reading.launches.kernels))
        return [Build(self._given, self.source_name, self.chip, part) for part in parts]


def start_build(source: Any, arch: Any) -> Build:
    chip, functions = arch_of(arch), functions_of(source)
    if len(functions) != 1:
        cause = f"the module holds {len(functions)} functions ({', '.join(functions)})"
        raise CompileError(cause, 'compile one at a time, as in module["name"]')
    ((name, func),) = functions.items()
    return Build(func, name, chip)


def lower(func: Any, arch: Any) -> tvm.IRModule:
    """The per-thread TensorIR of a PrimFunc, an IRModule or a Schedule."""
    chip = arch_of(arch)
    builds = {
        name if build.part is None else build.kernel.name: build
        for name, function in functions_of(func).items()
        for build in Build(function, name, chip).launched()
    }
    issue(warning for build in builds.values() for warning in build.warnings)
    return tvm.IRModule({name: build.lowered for name, build in builds.items()})
