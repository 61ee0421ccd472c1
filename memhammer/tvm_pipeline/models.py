"""Whole Relax models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx

from memhammer._tvm_runtime import has_runtime
from memhammer.compiler import arch_of
from memhammer.tvm_pipeline.scheduling import GENERATED

_PLATFORMS = {"hip": "rocm", "cuda": "cuda"}  # by the kind of module


def relax_pipeline() -> Any:
    """TVM's own for the target, but that it leaves the schedules to our TIR pipeline."""

    mark = tirx.transform.Apply(lambda func: func.with_attr(GENERATED, True))

    def run(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=False)
        stock = getattr(relax.backend, arch_of(target).platform).pipeline
        passes = [
            *stock.library_dispatch_passes(target),
            *stock.legalize_passes(target),
            *stock.dataflow_lower_passes(target),
            *stock.finalize_passes(target),
        ]
        ours = [mark if each.info.name == "ApplyDefaultSchedule" else each for each in passes]
        return tvm.transform.Sequential(ours)(module)

    return tvm.transform.module_pass(run, opt_level=0, name="memhammer")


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
