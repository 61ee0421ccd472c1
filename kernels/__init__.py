"""The shipped kernels, on PyTorch tensors."""

from memhammer.kernels.unified import unified_attention

__all__ = ["unified_attention"]
