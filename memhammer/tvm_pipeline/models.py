"""Whole Relax models."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

from memhammer._tvm_runtime import has_runtime
from memhammer.compiler import arch_of
from memhammer.tvm_pipeline.scheduling import GENERATED, bound_axes

_PLATFORMS = {"hip": "rocm", "cuda": "cuda"}  # by the kind of module


def relax_pipeline() -> Any:
    """TVM's own for the target, but that it leaves the schedules to our TIR pipeline."""

    def run(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=False)
        stock = getattr(relax.backend, arch_of(target).platform).pipeline
        passes = []
        for each in (
            *stock.library_dispatch_passes(target),
            *stock.legalize_passes(target),
            *stock.dataflow_lower_passes(target),
            *stock.finalize_passes(target),
        ):
            is_dlight = each.info.name == "ApplyDefaultSchedule"
            passes.append(tirx.transform.Apply(_for_scheduling) if is_dlight else each)
            if each.info.name == "RewriteDataflowReshape":  # views need no kernel compiled
                passes.append(relax.transform.DeadCodeElimination())
        return tvm.transform.Sequential(passes)(module)

    return tvm.transform.module_pass(run, opt_level=0, name="memhammer")


def _for_scheduling(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Relax turns a reshape into a view, but sees a chain of them only as one block."""
    if isinstance(func.body, s_tir.SBlockRealize) and not bound_axes(func):
        sch = s_tir.Schedule(func)
        with contextlib.suppress(s_tir.ScheduleError):
            for block in sch.get_child_blocks(dlight.analysis.get_root_block(sch))[:-1]:
                sch.compute_inline(block)
            if relax.analysis.has_reshape_pattern(sch.mod["main"]):
                func = tirx.PrimFunc(sch.mod["main"].params, sch.mod["main"].body, attrs=func.attrs)
    return func.with_attr(GENERATED, True)


def build(stock_build: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`relax.build`, for `tir_pipeline="memhammer"`."""
    if isinstance(arguments["relax_pipeline"], str) and arguments["relax_pipeline"] == "default":
        arguments["relax_pipeline"] = "memhammer"
    arguments["target"] = arguments["target"] or tvm.target.Target.current()
    return _Executable(stock_build(**arguments).mod)


def _runs(module: tvm.runtime.Module) -> bool:
    return module.kind not in _PLATFORMS or has_runtime(_PLATFORMS[module.kind])


class _Executable(relax.VMExecutable):  # type: ignore[misc]
    """The VM looks for its built-in functions in every imported module, and the wheel's stand-in
    for a missing runtime answers with an error. So that is imported only for an export."""

    def __init__(self, module: tvm.runtime.Module) -> None:
        super().__init__(module)
        hosts = (host for host in module.imports if not all(map(_runs, host.imports)))
        self._imports = [(host, list(host.imports)) for host in hosts]
        self._import_only(_runs)

    def _import_only(self, wanted: Callable[[Any], bool]) -> None:
        for host, imports in self._imports:
            host.clear_imports()
            for each in filter(wanted, imports):
                host.import_module(each)

    def export_library(self, *args: Any, **kwargs: Any) -> Any:
        self._import_only(lambda _: True)
        try:
            return super().export_library(*args, **kwargs)
        finally:
            self._import_only(_runs)
