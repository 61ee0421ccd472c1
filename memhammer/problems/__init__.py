"""What a GEMM, convolution or permute computes and where its operands lie, as one string."""

from memhammer.problems.files import Entry, read_problems
from memhammer.problems.keys import parse
from memhammer.problems.kinds import ConvProblem, GemmProblem, PermuteProblem, Problem

__all__ = [
    "ConvProblem",
    "Entry",
    "GemmProblem",
    "PermuteProblem",
    "Problem",
    "parse",
    "read_problems",
]
