"""Run AMD code objects on the CPU, through tinygrad's instruction-level emulator.

`TINYGRAD_SRC` names a checkout of tinygrad at commit a9069c17, and `clang` must be on PATH, because
the emulator compiles each instruction form to host code.

| File | Its job |
|---|---|
| `launch` | `run_hsaco`, a launcher for `memhammer.simulate` |
| `code_object` | Load a kernel, and lay out its arguments and first registers |
| `corrections` | Mend tinygrad's faults, and pick the instructions that run in NumPy instead |
| `matrix`, `lanes`, `conversions` | Those instructions. A new one goes here |
| `wave` | The registers and LDS that they work on |

It is not thread-safe. Kernel addresses are host addresses, so a stray global access corrupts or
kills the process. Memory operations complete at once, so it sees no missing wait, hazard or bank
conflict. It knows no gfx10, no buffer load on RDNA and no scratch memory before gfx942.
Where it disagrees with the simulator, AMD's ISA manual decides.
"""

from tests.emulator.launch import run_hsaco

__all__ = ["run_hsaco"]
