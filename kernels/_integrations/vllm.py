"""vLLM's `unified_attention`."""

from __future__ import annotations

import enum
import functools
import inspect
from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import (
    Call,
    Spans,
    checked_call,
    flag,
    integer,
    number,
    present,
)
from memhammer.kernels._attention.dispatch import choose_kernel
from memhammer.kernels._attention.entry_points import torch_operators

_NOT_QUANTIZED, _FP8_PER_TENSOR = 0, 1  # of vLLM's KVQuantMode
_signature = functools.cache(inspect.signature)


@mh.operator(writes=["out"], environment=["MEMHAMMER_DECODE"], rough="max_seqlen_k", traceable=True)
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
    batch_invariant: bool = False,
) -> None:
    """Attention over a paged cache, with vLLM's arguments. Writes `out`.

    The hints for vLLM's own launch change nothing. `decode` forces the decode kernel on or off.
    With `batch_invariant`, a sequence's bits do not depend on the rest of the batch.
    """
    # fmt: off
    mode = _supported_mode(
        rswa_prefix_lens, rswa_window, kv_quant_mode, k_scale_cache, v_scale_cache
    )
    if mode == _NOT_QUANTIZED:
        q_descale = k_descale = v_descale = None
    operands = (
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
        window_size, block_table, softcap, q_descale, k_descale, v_descale, alibi_slopes, qq_bias,
        sinks, use_alibi_sqrt, mode, output_scale, mm_prefix_range, chunk_lookback,
        mm_prefix_clamp_sliding_window,
    )
    # fmt: on
    if torch_operators.is_traced(q):
        _unified_attention(*operands, decode=decode, batch_invariant=batch_invariant)
    else:
        choose_kernel.attend(_checked(*operands), decode, batch_invariant)


def checked(*args: Any, **kwargs: Any) -> Call:
    """The checked call for the arguments of `unified_attention`, without a launch."""
    given = _signature(unified_attention).bind(*args, **kwargs)
    given.apply_defaults()

    def arguments_of(function: Any) -> list[Any]:
        return [given.arguments[name] for name in _signature(function).parameters]

    given.arguments["kv_quant_mode"] = _supported_mode(*arguments_of(_supported_mode))
    return _checked(*arguments_of(_checked))


def _supported_mode(
    rswa_prefix_lens: Any,
    rswa_window: Any,
    kv_quant_mode: Any,
    k_scale_cache: Any,
    v_scale_cache: Any,
) -> int:
    """The cache's mode. Refuses the options that would change the result in ways that we lack."""
    if type(mode := kv_quant_mode) is not int:
        mode = integer("kv_quant_mode", mode.value if isinstance(mode, enum.Enum) else mode)
    if mode > _FP8_PER_TENSOR or k_scale_cache is not None or v_scale_cache is not None:
        raise ValueError(
            "'k_scale_cache', 'v_scale_cache' and a 'kv_quant_mode' above 1 are not supported"
        )
    if rswa_prefix_lens is not None and rswa_window is not None:
        raise ValueError("'rswa_window' and 'rswa_prefix_lens' are not supported")
    return mode


def _window(window_size: Any) -> int:
    """As in vLLM, only the left side counts."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"'window_size' must be a pair of integers, not {window_size!r}")
    left = integer("window_size", window_size[0])
    return left + 1 if left >= 0 else 0


def _checked(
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
    window_size: Any,
    block_table: torch.Tensor,
    softcap: float | None,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    alibi_slopes: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: int = _NOT_QUANTIZED,
    output_scale: torch.Tensor | None = None,
    mm_prefix_range: torch.Tensor | None = None,
    chunk_lookback: int = -1,
    mm_prefix_clamp_sliding_window: bool = False,
) -> Call:
    """Takes the operator's arguments."""
    tensors: dict[str, Any] = {"q": q, "k": k, "v": v, "out": out, "cu_seqlens_q": cu_seqlens_q}
    tensors["seqused_k"], tensors["block_table"] = seqused_k, block_table
    if alibi_slopes is not None or qq_bias is not None or sinks is not None:
        tensors |= present(alibi_slopes=alibi_slopes, qq_bias=qq_bias, sinks=sinks)
    if kv_quant_mode == _FP8_PER_TENSOR:
        if q_descale is not None and isinstance(q, torch.Tensor) and q.dtype.itemsize == 1:
            tensors["q_descale"] = q_descale
        tensors["k_descale"], tensors["v_descale"] = k_descale, v_descale
    elif kv_quant_mode != _NOT_QUANTIZED:
        raise ValueError(f"'kv_quant_mode' {kv_quant_mode} is not supported")
    if output_scale is not None:
        tensors["output_scale"] = output_scale
    window = _window(window_size)
    spans = _spans(mm_prefix_range, mm_prefix_clamp_sliding_window, chunk_lookback, window)
    return checked_call(
        tensors,
        number("softmax_scale", softmax_scale),
        flag("causal", causal),
        window,
        number("softcap", softcap) if softcap else 0.0,
        bool(use_alibi_sqrt),
        integer("max_seqlen_q", max_seqlen_q),
        integer("max_seqlen_k", max_seqlen_k),
        spans=spans,
    )


def _spans(ranges: Any, ranges_keep_window: Any, lookback: Any, window: int) -> Spans | None:
    """As in vLLM, there are no chunks without a window, which they share out."""
    lookback = max(integer("chunk_lookback", lookback), -1) if window else -1
    if 0 < window <= lookback:
        raise ValueError(
            f"'chunk_lookback' is {lookback}, so a window of {window} has no key for each chunk"
        )
    if ranges is None and lookback < 0:
        return None
    return Spans(ranges, flag("mm_prefix_clamp_sliding_window", ranges_keep_window), lookback)


@mh.operator(
    "memhammer::unified_attention("
    "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor cu_seqlens_q, SymInt max_seqlen_q, "
    "Tensor seqused_k, SymInt max_seqlen_k, float softmax_scale, bool causal, int[] window_size, "
    "Tensor block_table, float? softcap, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, "
    "Tensor? alibi_slopes=None, Tensor? qq_bias=None, Tensor? sinks=None, "
    "bool use_alibi_sqrt=False, int kv_quant_mode=0, Tensor? output_scale=None, "
    "Tensor? mm_prefix_range=None, int chunk_lookback=-1, "
    "bool mm_prefix_clamp_sliding_window=False, *, bool? decode=None, "
    "bool batch_invariant=False) -> ()",
    writes=["out"],
    environment=["MEMHAMMER_DECODE"],
)
def _unified_attention(q: Any, k: Any, v: Any, out: Any, *rest: Any, **choices: Any) -> None:
    choose_kernel.attend(_checked(q, k, v, out, *rest), **choices)
