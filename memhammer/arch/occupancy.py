"""How many waves a chip keeps in flight, given what a kernel takes.

A unit is what runs a workgroup: a CU on CDNA, a pair of them (a WGP) on RDNA, an SM on NVIDIA.
The figures are from LLVM's AMDGPUBaseInfo.cpp and CUDA's cuda_occupancy.h.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from memhammer.arch.chips import KIB, Arch

_SIMDS = 4  # in a unit, on every chip


@dataclass(frozen=True)
class Capacity:
    waves: int  # slots in each SIMD
    registers: int  # for each lane of a SIMD
    register_step: int  # a wave gets a multiple of this
    lds_bytes: int  # in a unit
    lds_step: int
    workgroups: int  # in a unit, if they need a barrier
    lds_reserved: int = 0  # for each workgroup, by the driver
    addressable: int = 256  # registers of one wave


_CDNA = Capacity(8, 512, 8, 64 * KIB, 512, 16, addressable=512)
_RDNA = Capacity(16, 1536, 24, 128 * KIB, 1024, 32)
_SMALL_RDNA = replace(_RDNA, registers=1024, register_step=16)
_AMPERE = Capacity(16, 512, 8, 164 * KIB, 128, 32, lds_reserved=KIB)
_HOPPER = replace(_AMPERE, lds_bytes=228 * KIB)

# By chip where it differs from its family.
_CAPACITIES = {
    **dict.fromkeys(("gcn5", "cdna1"), Capacity(10, 256, 4, 64 * KIB, 512, 16)),
    "cdna2": _CDNA,
    "cdna3": _CDNA,
    "cdna4": replace(_CDNA, lds_bytes=160 * KIB, lds_step=1280),
    "rdna2": _SMALL_RDNA,
    "rdna3": _RDNA,
    "rdna4": _RDNA,
    "ampere": _AMPERE,
    "hopper": _HOPPER,
    "hopper_wgmma": _HOPPER,
    **dict.fromkeys(("gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153"), _SMALL_RDNA),
}


def capacity(arch: Arch) -> Capacity:
    return arch.pick(_CAPACITIES)


def registers_per_lane(arch: Arch, threads: int) -> int:
    """The most that a kernel with such workgroups can have. Past that it spills."""
    unit, waves = capacity(arch), -(-threads // (arch.wave * _SIMDS))
    return min(unit.registers // waves // unit.register_step * unit.register_step, unit.addressable)


def occupancy(arch: Arch, threads: int, registers: int, lds_bytes: int) -> tuple[float, str]:
    """Resident waves for each SIMD, and what keeps that from being more."""
    unit, waves = capacity(arch), -(-threads // arch.wave)
    in_registers = unit.registers // _rounded_up(registers, unit.register_step)
    workgroups = {
        "wave slots": unit.waves * _SIMDS // waves,
        "registers": in_registers * _SIMDS // waves,
        "LDS": unit.lds_bytes // _rounded_up(lds_bytes + unit.lds_reserved, unit.lds_step),
    }
    if waves > 1 or arch.platform == "cuda":
        workgroups["workgroup slots"] = unit.workgroups
    limit = min(workgroups, key=workgroups.__getitem__)
    return workgroups[limit] * waves / _SIMDS, limit


def _rounded_up(amount: int, step: int) -> int:
    return max(-(-amount // step), 1) * step
