"""Whole Relax models."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax import dpl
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
        passes = [relax.transform.function_pass(_with_selections_as_slices, opt_level=0)]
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


def _with_selections_as_slices(func: relax.Function, *_: Any) -> relax.Function:
    """PyTorch's `x[1]` arrives as a gather, which costs a launch of its own. A slice is fused."""
    data, index = dpl.wildcard(), dpl.is_const()

    def rewrite(call: Any, found: Any) -> Any:
        chosen, axis = found[index].value.numpy(), call.attrs.axis
        if chosen.ndim or axis is None or not isinstance(found[data].ty.shape, relax.ShapeExpr):
            return call
        size = found[data].ty.shape[int(axis)]
        if not isinstance(size, tirx.IntImm) or not 0 <= chosen < size.value:
            return call
        part = relax.op.strided_slice(found[data], [axis], [int(chosen)], [int(chosen) + 1])
        return relax.op.squeeze(part, axis)

    return dpl.rewrite_call(dpl.is_op("relax.take")(data, index), rewrite, func)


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
