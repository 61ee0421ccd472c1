"""What a GEMM, convolution, permute or attention computes and where its operands lie, as a key."""

from memhammer.problems.files import Entry, read_problems
from memhammer.problems.keys import parse
from memhammer.problems.kinds import (
    AttentionProblem,
    ConvProblem,
    GemmProblem,
    PermuteProblem,
    Problem,
)

__all__ = [
    "AttentionProblem",
    "ConvProblem",
    "Entry",
    "GemmProblem",
    "PermuteProblem",
    "Problem",
    "parse",
    "read_problems",
]
