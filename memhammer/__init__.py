"""memhammer: GPU kernels from plain TensorIR loops."""

from typing import TYPE_CHECKING

from memhammer import _lazy, _version, _when_tvm_loads
from memhammer.errors import CompileError, CompileWarning, SimulationError
from memhammer.specialize import current_arch, jit

if TYPE_CHECKING:
    from memhammer import kernels, schedules
    from memhammer.compiler import compile, lower
    from memhammer.printing import device_print
    from memhammer.runtime.bundle import load_bundle
    from memhammer.simulation import simulate
    from memhammer.tvm_pipeline import target
    from memhammer.views import View, as_view, interpret_memory

__version__ = _version.VERSION
__all__ = [
    "CompileError",
    "CompileWarning",
    "SimulationError",
    "View",
    "as_view",
    "compile",
    "current_arch",
    "device_print",
    "interpret_memory",
    "jit",
    "kernels",
    "load_bundle",
    "lower",
    "schedules",
    "simulate",
    "target",
]

_lazy.export(
    __name__,
    {
        "View": "views",
        "as_view": "views",
        "compile": "compiler",
        "device_print": "printing",
        "interpret_memory": "views",
        "kernels": "",
        "load_bundle": "runtime.bundle",
        "lower": "compiler",
        "schedules": "",
        "simulate": "simulation",
        "target": "tvm_pipeline",
    },
)
_when_tvm_loads.register_pipeline()
