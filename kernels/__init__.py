"""The shipped kernels, on PyTorch tensors."""

from typing import TYPE_CHECKING

from memhammer import _lazy

if TYPE_CHECKING:
    from memhammer.kernels.convolution import conv2d
    from memhammer.kernels.decode import can_decode, decode_attention
    from memhammer.kernels.dense import attention
    from memhammer.kernels.huggingface import register_with_transformers
    from memhammer.kernels.matmul import gemm
    from memhammer.kernels.merge import merge_attention
    from memhammer.kernels.paged import paged_attention
    from memhammer.kernels.permutation import permute
    from memhammer.kernels.sharded import sharded_attention
    from memhammer.kernels.unified import unified_attention

__all__ = [
    "attention",
    "can_decode",
    "conv2d",
    "decode_attention",
    "gemm",
    "merge_attention",
    "paged_attention",
    "permute",
    "register_with_transformers",
    "sharded_attention",
    "unified_attention",
]

_lazy.export(
    __name__,
    {
        "attention": "dense",
        "can_decode": "decode",
        "conv2d": "convolution",
        "decode_attention": "decode",
        "gemm": "matmul",
        "merge_attention": "merge",
        "paged_attention": "paged",
        "permute": "permutation",
        "register_with_transformers": "huggingface",
        "sharded_attention": "sharded",
        "unified_attention": "unified",
    },
)
