"""vLLM's `unified_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from memhammer.kernels import library, routing
from memhammer.kernels.call import checked_call, flag, integer, number, present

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
    """Attention over a paged cache, with vLLM's arguments. Writes `out`.

    `max_seqlen_k`, `q_descale` (which only an fp8 query uses) and the hints for vLLM's own launch
    change nothing. `decode` forces the decode kernel on or off.
    """
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"'window_size' must be a pair of integers, not {window_size!r}")
    left = integer("window_size", window_size[0])
    mode = integer("kv_quant_mode", getattr(kv_quant_mode, "value", kv_quant_mode))
    if mode not in (_NOT_QUANTIZED, _FP8_PER_TENSOR):
        _refuse(f"kv_quant_mode={mode}, with a k_scale_cache and v_scale_cache,")
    if k_scale_cache is not None or v_scale_cache is not None:
        _refuse("'k_scale_cache'" if k_scale_cache is not None else "'v_scale_cache'")
    if output_scale is not None:
        _refuse("'output_scale'")
    if mm_prefix_range is not None:
        _refuse("'mm_prefix_range'")
    if rswa_prefix_lens is not None and rswa_window is not None:
        _refuse("'rswa_window' with 'rswa_prefix_lens'")
    if left >= 0 and integer("chunk_lookback", chunk_lookback) >= 0:
        _refuse("'chunk_lookback'")
    if isinstance(causal, torch.Tensor):
        _refuse("a tensor for 'causal'")
    if mode == _NOT_QUANTIZED:
        k_descale = v_descale = None
    elif k_descale is None or v_descale is None:
        raise ValueError("kv_quant_mode=1 needs both 'k_descale' and 'v_descale'")
    run = torch.ops.memhammer.unified_attention if library.is_traced(q) else _run
    run(
        *(
            q,
            k,
            v,
            out,
            cu_seqlens_q,
            max_seqlen_q,
            seqused_k,
            0,
            softmax_scale,
            flag("causal", causal),
        ),
        *((left, 0), block_table, softcap or 0.0, None, k_descale, v_descale),
        *(alibi_slopes, qq_bias, sinks, bool(use_alibi_sqrt), mode, decode),
    )


def _refuse(option: str) -> NoReturn:
    raise ValueError(f"{option} is not supported")


def _run(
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
    window_size: Sequence[int],
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    alibi_slopes: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: int = _NOT_QUANTIZED,
    decode: bool | None = None,
) -> None:
    tensors = {"q": q, "k": k, "v": v, "out": out, "cu_seqlens_q": cu_seqlens_q}
    tensors["seqused_k"], tensors["block_table"] = seqused_k, block_table
    tensors |= present(alibi_slopes=alibi_slopes, qq_bias=qq_bias, sinks=sinks)
    if kv_quant_mode == _FP8_PER_TENSOR:
        tensors |= present(k_descale=k_descale, v_descale=v_descale)
    elif kv_quant_mode != _NOT_QUANTIZED:
        _refuse(f"kv_quant_mode={kv_quant_mode}")
    scale, softcap = number("softmax_scale", softmax_scale), number("softcap", softcap)
    window, longest = max(window_size[0] + 1, 0), integer("max_seqlen_q", max_seqlen_q)
    call = checked_call(tensors, scale, causal, window, softcap, use_alibi_sqrt, longest)
    routing.attend(call, decode)


library.register("unified_attention", _run, writes=("out",))
