"""The modelled steady loops of AMD kernels. Nothing runs, and nothing is timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import memhammer as mh
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.workloads import Attention, Gemm, Workload

ARCHS = ("gfx942", "gfx950", "gfx1151", "gfx1201")
WORKLOADS = (
    *(
        Attention("prefill", f"prefill-{size}", "bfloat16", 32, 8, size, [(1, 4096, 8192)])
        for size in (64, 128, 256)
    ),
    Gemm("gemm", "gemm-4096", "bfloat16", 4096, 4096, 4096, b_transposed=True),
    Attention("decode", "decode-128", "bfloat16", 32, 8, 128, [(64, 1, 4096)]),
)
_STREAMING_FLOPS = 64  # for each byte; with fewer, any card waits for its memory


def streams(workload: Workload) -> bool:
    """Whether its work is its bytes, and not its products."""
    return 0 < workload.flops < _STREAMING_FLOPS * workload.bytes


def launches(workload: Workload, arch: str, note: Callable[[], object] = tuple) -> Sequence[Any]:
    """What the workload would launch. Its memory is never touched."""
    from memhammer.benchmarks.judging import Inputs
    from memhammer.benchmarks.trials import make_trial

    trial = make_trial(workload, Inputs("cpu", blank=True))
    with mh.simulate(arch, launcher=lambda *_: note()) as run:
        trial.contenders[OURS](0)
    return run.launches


def figure(workload: Workload, arch: str) -> str:
    loops = [cycles for launch in launches(workload, arch) if (cycles := launch.report.cycles)]
    if not loops:
        raise ValueError(f"'{workload.name}' has no loop that can be modelled on {arch}")
    main = max(loops, key=lambda cycles: (cycles.matrix_busy, cycles.loaded_bytes))
    by_bytes = streams(workload) or not main.matrix_busy
    return f"{main.loaded_bytes:.1f} B" if by_bytes else f"{main.matrix_busy:.0%}"
