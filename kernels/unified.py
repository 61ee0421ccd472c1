"""vLLM's `unified_attention`."""

from __future__ import annotations

from typing import Any

import torch

from memhammer.kernels import routing
from memhammer.kernels.call import checked_call, integer, number

_NOT_QUANTIZED, _FP8_PER_TENSOR = 0, 1  # of vLLM's KVQuantMode


def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    seq_threshold_3D: int | None = None,
    num_par_softmax_segments: int | None = None,
    softmax_segm_output: torch.Tensor | None = None,
    softmax_segm_max: torch.Tensor | None = None,
    softmax_segm_expsum: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    mm_prefix_range: torch.Tensor | None = None,
    rswa_prefix_lens: torch.Tensor | None = None,
    rswa_window: int | None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: Any = _NOT_QUANTIZED,
    k_scale_cache: torch.Tensor | None = None,
    v_scale_cache: torch.Tensor | None = None,
    chunk_lookback: int = -1,
    use_td: bool = False,
    mm_prefix_clamp_sliding_window: bool = False,
    window_aware_segments: bool = True,
    *,
    decode: bool | None = None,
) -> None:
    """Attention over a paged cache, with vLLM's arguments. Writes `out`."""
    window = max(integer("window_size", window_size[0]) + 1, 0)
    tensors = {"q": q, "k": k, "v": v, "out": out, "cu_seqlens_q": cu_seqlens_q}
    tensors |= {"seqused_k": seqused_k, "block_table": block_table}
    optional = {"alibi_slopes": alibi_slopes, "qq_bias": qq_bias, "sinks": sinks}
    if kv_quant_mode == _FP8_PER_TENSOR:
        optional |= {"k_descale": k_descale, "v_descale": v_descale}
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    scale, softcap = number("softmax_scale", softmax_scale), number("softcap", softcap)
    call = checked_call(tensors, scale, causal, window, softcap, use_alibi_sqrt, max_seqlen_q)
    routing.attend(call, decode)
