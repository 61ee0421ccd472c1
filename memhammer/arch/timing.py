"""How long an AMD chip's instructions take, for the loop scheduler and the cycle model.

None of it was measured here. Matrix rates are from AMD's matrix instruction calculator, vector
rates from LLVM's SISchedule.td, and gfx950's rates, queues and barriers from the notes in
ROCm/gfx950-gluon-tutorials. Latencies are from published microbenchmarks of an MI308X and thread
traces of a gfx1100. Other chips are assumed to be like their nearest relative.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from memhammer.arch.chips import KIB, Arch

SIMDS = 4  # in a CU, or on RDNA in a WGP


@dataclass(frozen=True)
class Timing:
    """Times are in cycles, and rates in bytes a cycle for all four SIMDs."""

    issue: int  # from one instruction of a wave to its next
    multiply_adds: int  # of 16-bit factors, in each cycle of a SIMD's matrix pipe
    matrix_hold: int  # for which a matrix instruction keeps vector instructions out
    transcendental: int
    vector_latency: int = 0  # CDNA's code holds its own `s_nop`s
    lds_read_rate: int = 128
    lds_write_rate: int = 128
    lds_latency: int = 64
    load_rate: int = 64
    load_bytes_in_flight: int = 32 * KIB
    load_latency: int = 500  # between that of the L2 cache and that of idle memory
    streaming_latency: int = 1500  # assumed, while the whole chip reads memory as fast as it can
    scalar_latency: int = 64
    queue: int = 8  # requests to LDS, or to memory, that two SIMDs can have waiting
    barrier: int = 28
    taken_branch: int = 16

    @property
    def overlaps(self) -> bool:
        """Whether vector instructions run while a matrix instruction does."""
        return not self.vector_latency


_CDNA3 = Timing(issue=4, multiply_adds=256, matrix_hold=4, transcendental=16, lds_latency=40)
_RDNA3 = Timing(
    issue=1,
    multiply_adds=128,
    matrix_hold=32,
    transcendental=4,
    vector_latency=5,
    lds_read_rate=256,
    lds_write_rate=256,
    lds_latency=32,
    load_rate=128,
    load_bytes_in_flight=64 * KIB,
)
_TIMINGS = {
    "cdna2": replace(_CDNA3, multiply_adds=128),
    "cdna3": _CDNA3,
    "cdna4": Timing(4, multiply_adds=512, matrix_hold=8, transcendental=8, lds_read_rate=256),
    "rdna3": _RDNA3,
    "rdna4": replace(_RDNA3, multiply_adds=256, matrix_hold=16),
}


def timing(arch: Arch) -> Timing | None:
    """None for a chip of which too little is published."""
    return _TIMINGS.get(arch.family)
