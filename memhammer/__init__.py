"""memhammer: GPU kernels from plain TensorIR loops.

The compiler's names load on first use, so that serving precompiled kernels never imports TVM.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from memhammer import _when_tvm_loads
from memhammer.errors import CompileError, SimulationError
from memhammer.specialize import current_arch, jit

if TYPE_CHECKING:
    from memhammer import kernels, schedules
    from memhammer.compiler import compile, lower
    from memhammer.simulation import simulate
    from memhammer.tvm_pipeline import target

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "SimulationError",
    "compile",
    "current_arch",
    "jit",
    "kernels",
    "lower",
    "schedules",
    "simulate",
    "target",
]

_HOMES = {
    "compile": "compiler",
    "lower": "compiler",
    "simulate": "simulation",
    "target": "tvm_pipeline",
}


def __getattr__(name: str) -> Any:
    if name in ("kernels", "schedules"):
        return importlib.import_module(f"memhammer.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'memhammer' has no attribute '{name}'")
    return getattr(importlib.import_module(f"memhammer.{_HOMES[name]}"), name)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the room `memhammer.lower` must not hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
_when_tvm_loads.register_pipeline()
