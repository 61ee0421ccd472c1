"""Register the "memhammer" pipelines with TVM, whichever of the two is imported first."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from memhammer import _tvm_runtime
from memhammer._toolchain import is_vendored
from memhammer._tvm_macros import speed_up_macros
from memhammer._tvm_messages import explain_scalars_in_blocks


def _pipeline() -> Any:
    return importlib.import_module("memhammer.tvm_pipeline").pipeline()


def _models() -> Any:
    return importlib.import_module("memhammer.tvm_pipeline.models")


def _for_models(stock_build: Callable[..., Any]) -> Callable[..., Any]:
    """Relax's pipeline is not told which TIR pipeline follows, so `relax.build` must choose it.
    Every build that does not ask for ours stays as it was."""

    @functools.wraps(stock_build)
    def build(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock_build).bind(*args, **kwargs)
        given.apply_defaults()
        if str(given.arguments["tir_pipeline"]) != "memhammer":
            return stock_build(*args, **kwargs)
        return _models().build(stock_build, given.arguments)

    return build


def _register() -> None:
    if not hasattr(sys.modules["tvm"], "tirx"):  # an older TVM, which another package is using
        return
    sys.modules["tvm"].tirx.register_tir_pipeline("memhammer", _pipeline)
    explain_scalars_in_blocks(importlib.import_module("tvm.s_tir.analysis"))
    speed_up_macros(importlib.import_module("tvm.script.parser.core.parser").ScriptMacro)
    _tvm_runtime.install()
    relax: Any = importlib.import_module("tvm.relax")
    relax.pipeline.PIPELINE_MAP["memhammer"] = lambda: _models().relax_pipeline()
    relax.build = _for_models(relax.build)


class _AfterTvm(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = (
            importlib.machinery.PathFinder.find_spec(name, path, target) if name == "tvm" else None
        )
        if spec and spec.loader and not is_vendored(spec):
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_pipeline() -> None:
    if tvm := sys.modules.get("tvm"):
        if not is_vendored(tvm.__spec__):
            _register()
    else:
        sys.meta_path.insert(0, _AfterTvm())
