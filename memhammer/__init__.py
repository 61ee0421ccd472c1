"""memhammer: GPU kernels from plain TensorIR loops."""

from typing import TYPE_CHECKING

from memhammer import _lazy, _version, _when_tvm_loads
from memhammer.errors import CompileError, CompileWarning, SimulationError

if TYPE_CHECKING:
    from memhammer import kernels, schedules
    from memhammer.compiler import lower
    from memhammer.definition.kernel import define
    from memhammer.definition.operators import operator
    from memhammer.definition.programs import compile, jit
    from memhammer.printing import device_print
    from memhammer.runtime.bundle import load_bundle
    from memhammer.runtime.program import current_arch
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
    "define",
    "device_print",
    "interpret_memory",
    "jit",
    "kernels",
    "load_bundle",
    "lower",
    "operator",
    "schedules",
    "simulate",
    "target",
]

_lazy.export(
    __name__,
    {
        "View": "views",
        "as_view": "views",
        "compile": "definition.programs",
        "current_arch": "runtime.program",
        "define": "definition.kernel",
        "device_print": "printing",
        "interpret_memory": "views",
        "jit": "definition.programs",
        "kernels": "",
        "load_bundle": "runtime.bundle",
        "lower": "compiler",
        "operator": "definition.operators",
        "schedules": "",
        "simulate": "simulation",
        "target": "tvm_pipeline",
    },
)
_when_tvm_loads.register_pipeline()
