"""The shipped kernels, on PyTorch tensors."""

from typing import TYPE_CHECKING

from memhammer import _lazy

if TYPE_CHECKING:
    from memhammer.kernels._attention.entry_points.decode import can_decode, decode_attention
    from memhammer.kernels._attention.entry_points.dense import attention
    from memhammer.kernels._attention.entry_points.merge import merge_attention
    from memhammer.kernels._attention.entry_points.packed import packed_attention
    from memhammer.kernels._attention.entry_points.paged import paged_attention
    from memhammer.kernels._attention.entry_points.summary import summarize_mask
    from memhammer.kernels._gemm.convolution import conv2d
    from memhammer.kernels._gemm.matmul import gemm
    from memhammer.kernels._integrations.distributed import sharded_attention
    from memhammer.kernels._integrations.huggingface import register_with_transformers
    from memhammer.kernels._integrations.sdpa import replace_sdpa
    from memhammer.kernels._integrations.vllm import unified_attention
    from memhammer.kernels._permute.entry_point import permute

__all__ = [
    "attention",
    "can_decode",
    "conv2d",
    "decode_attention",
    "gemm",
    "merge_attention",
    "packed_attention",
    "paged_attention",
    "permute",
    "register_with_transformers",
    "replace_sdpa",
    "sharded_attention",
    "summarize_mask",
    "unified_attention",
]

_lazy.export(
    __name__,
    {
        "attention": "_attention.entry_points.dense",
        "can_decode": "_attention.entry_points.decode",
        "conv2d": "_gemm.convolution",
        "decode_attention": "_attention.entry_points.decode",
        "gemm": "_gemm.matmul",
        "merge_attention": "_attention.entry_points.merge",
        "packed_attention": "_attention.entry_points.packed",
        "paged_attention": "_attention.entry_points.paged",
        "permute": "_permute.entry_point",
        "register_with_transformers": "_integrations.huggingface",
        "replace_sdpa": "_integrations.sdpa",
        "sharded_attention": "_integrations.distributed",
        "summarize_mask": "_attention.entry_points.summary",
        "unified_attention": "_integrations.vllm",
    },
)
