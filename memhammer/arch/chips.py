"""The table of architectures. A new chip is one entry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from memhammer.arch import banks, byte_instructions, instructions
from memhammer.arch.banks import Banks
from memhammer.arch.instructions import CollectiveLoad, MatrixInstruction
from memhammer.errors import CompileError

KIB = 1024
_OCP_FP8 = ("float8_e4m3fn", "float8_e5m2")
Row = TypeVar("Row")
# Whose row a family takes, in a table that has none for it.
_RELATIVES = {"cdna1": "cdna2", "gcn5": "rdna3", "rdna2": "rdna3"}


@dataclass(frozen=True, eq=False)
class Arch:
    name: str
    family: str  # chips that share instructions and tile tables
    platform: str  # "rocm" or "cuda"
    wave: int
    lds_bytes: int  # the most that a workgroup may use
    banks: Banks
    matrix: tuple[MatrixInstruction, ...]  # the best first
    collective_loads: tuple[CollectiveLoad, ...] = ()
    dot2: tuple[str, ...] = ()  # element types with a two-element dot product
    fp8: tuple[str, ...] = ()  # the formats that it has conversion instructions for
    async_copy_bytes: tuple[int, ...] = ()  # sizes that can go from global to shared directly
    copies_in_lane_order: bool = False  # such a copy fills consecutive places, lane by lane
    has_wgmma: bool = False  # four waves multiply together, from shared memory (wgmma)
    product_priority: bool = False  # its matrix units run beside its vector units
    scalar_loads: bool = False  # what all lanes share is loaded apart from their own loads
    early_launch: bool = False  # a grid can be set up while the stream's previous one runs
    products_flush: bool = False  # its matrix and dot2 instructions take subnormals for zero
    flushing_functions: tuple[str, ...] = ("exp2", "reciprocal", "rsqrt")  # and so do these
    features: frozenset[str] = frozenset()  # instructions that only the back end asks about
    # The bytes that one atomic add takes, for the types of which that is several elements.
    packed_atomics: tuple[tuple[str, int], ...] = (("float16", 4), ("bfloat16", 4))
    max_threads: int = 1024
    dies: int = 1  # each with an L2 cache of its own; workgroups are dealt out to them in turn
    units_in_a_multiprocessor: int = 1  # RDNA's runtime counts pairs of compute units (WGPs)

    def pick(self, table: Mapping[str, Row]) -> Row:
        """The table's row for this chip, for its family, or for the nearest family with one."""
        key = self.name if self.name in table else self.family
        while key not in table and key in _RELATIVES:
            key = _RELATIVES[key]
        return table[key]


_GCN5 = Arch(
    "gfx906",
    "gcn5",
    "rocm",
    64,
    64 * KIB,
    banks.CDNA_BANKS,
    instructions.lane_products(64),
    dot2=("float16",),
    scalar_loads=True,
)
_CDNA1 = replace(
    _GCN5,
    name="gfx908",
    family="cdna1",
    matrix=instructions.MFMA_CDNA1 + byte_instructions.CDNA2,
    product_priority=True,
)
_CDNA2 = Arch(
    "gfx90a",
    "cdna2",
    "rocm",
    64,
    64 * KIB,
    banks.CDNA_BANKS,
    instructions.MFMA + byte_instructions.CDNA2,
    dot2=("float16",),
    product_priority=True,
    products_flush=True,
    scalar_loads=True,
    features=frozenset({"buffer_loads"}),
)
_CDNA3 = replace(
    _CDNA2,
    name="gfx942",
    family="cdna3",
    dies=8,
    matrix=instructions.MFMA + byte_instructions.CDNA3,
    products_flush=False,
    fp8=("float8_e4m3fnuz",),
)
_CDNA4 = replace(
    _CDNA3,
    name="gfx950",
    family="cdna4",
    lds_bytes=160 * KIB,
    banks=banks.CDNA4_BANKS,
    matrix=instructions.MFMA_DOUBLE_K + instructions.MFMA + byte_instructions.CDNA4,
    collective_loads=instructions.DS_READ_TRANSPOSED,
    dot2=("float16", "bfloat16"),
    fp8=_OCP_FP8,
    async_copy_bytes=(16,),
    copies_in_lane_order=True,
    features=_CDNA3.features | {"bf16_convert", "scaled_convert", "permlane_swap"},
)
_RDNA2 = Arch(
    "gfx1030",
    "rdna2",
    "rocm",
    32,
    64 * KIB,
    banks.RDNA3_BANKS,
    instructions.lane_products(32),
    dot2=("float16",),
    scalar_loads=True,
    features=frozenset({"row_xmask", "permlanex16", "store_counter", "old_wait_fields"}),
    units_in_a_multiprocessor=2,
)
_RDNA3 = Arch(
    "gfx1100",
    "rdna3",
    "rocm",
    32,
    64 * KIB,
    banks.RDNA3_BANKS,
    instructions.WMMA_RDNA3 + byte_instructions.RDNA3,
    dot2=("float16", "bfloat16"),
    scalar_loads=True,
    features=frozenset({"row_xmask", "permlanex16", "store_counter"}),
    units_in_a_multiprocessor=2,
)
_RDNA4 = replace(
    _RDNA3,
    name="gfx1201",
    family="rdna4",
    banks=banks.PLAIN_BANKS,
    matrix=instructions.WMMA_RDNA4 + byte_instructions.RDNA4,
    fp8=_OCP_FP8,
    features=_RDNA3.features | {"split_counters"},
)
_AMPERE = Arch(
    "sm_80",
    "ampere",
    "cuda",
    32,
    163 * KIB,
    banks.PLAIN_BANKS,
    instructions.MMA_SYNC + byte_instructions.AMPERE,
    collective_loads=instructions.LDMATRIX,
    async_copy_bytes=(4, 8, 16),
    flushing_functions=("exp2", "reciprocal"),
    packed_atomics=(("float16", 4),),
)
_HOPPER = replace(
    _AMPERE,
    name="sm_90",
    family="hopper",
    lds_bytes=227 * KIB,
    matrix=instructions.MMA_SYNC + byte_instructions.HOPPER,
    early_launch=True,
    packed_atomics=(("float16", 16), ("bfloat16", 16), ("float32", 16)),
    fp8=_OCP_FP8,
)

ARCHITECTURES = {
    arch.name: arch
    for arch in (
        _GCN5,
        _CDNA1,
        _CDNA2,
        _CDNA3,
        _CDNA4,
        *(replace(_RDNA2, name=f"gfx{n}") for n in range(1030, 1037)),
        *(
            replace(_RDNA3, name=f"gfx{n}")
            for n in (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153)
        ),
        replace(_RDNA4, name="gfx1200"),
        _RDNA4,
        _AMPERE,
        _HOPPER,
        replace(_HOPPER, name="sm_90a", family="hopper_wgmma", has_wgmma=True),
    )
}
# One chip for each kind of AMD machine code: the current ones, and the older ones.
AMD_FAMILIES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201")
OLDER_FAMILIES = ("gfx906", "gfx908", "gfx1030")


def lookup(name: str) -> Arch:
    """The architecture of this name. ROCm's suffixes, as in "gfx942:xnack-", are allowed."""
    if not isinstance(name, str):
        raise TypeError(f"arch must be a name such as 'gfx942', not {type(name).__name__}")
    found = ARCHITECTURES.get(name.partition(":")[0])
    if found is None:
        raise CompileError(
            f"unknown architecture '{name}'", f"use one of {', '.join(ARCHITECTURES)}"
        )
    return found
