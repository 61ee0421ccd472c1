"""Each architecture as data. No other package tests an architecture's name."""

from memhammer.arch.banks import Banks, Phases
from memhammer.arch.chips import AMD_FAMILIES, ARCHITECTURES, OLDER_FAMILIES, Arch, lookup
from memhammer.arch.instructions import CollectiveLoad, Fragment, MatrixInstruction

__all__ = [
    "AMD_FAMILIES",
    "ARCHITECTURES",
    "OLDER_FAMILIES",
    "Arch",
    "Banks",
    "CollectiveLoad",
    "Fragment",
    "MatrixInstruction",
    "Phases",
    "lookup",
]
