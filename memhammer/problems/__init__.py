"""What a GEMM, convolution or permute computes and where its operands lie, as one string."""

from memhammer.problems.kinds import ConvProblem, GemmProblem, PermuteProblem, Problem

__all__ = ["ConvProblem", "GemmProblem", "PermuteProblem", "Problem"]
