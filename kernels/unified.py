"""vLLM's `unified_attention`."""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from memhammer.kernels import library, routing
from memhammer.kernels.call import Call, checked_call, flag, integer, number

_NOT_QUANTIZED, _FP8_PER_TENSOR = 0, 1  # of vLLM's KVQuantMode
_TENSORS = ("q", "k", "v", "out", "cu_seqlens_q", "seqused_k", "block_table")
_OPERATOR = (
    "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor cu_seqlens_q, SymInt max_seqlen_q, "
    "Tensor seqused_k, SymInt max_seqlen_k, float softmax_scale, bool causal, int[] window_size, "
    "Tensor block_table, float? softcap, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, "
    "Tensor? alibi_slopes=None, Tensor? qq_bias=None, Tensor? sinks=None, "
    "bool use_alibi_sqrt=False, int kv_quant_mode=0, bool? decode=None"
)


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

    The hints for vLLM's own launch change nothing, nor does `q_descale`, which is for fp8 queries.
    `decode` forces the decode kernel on or off.
    """
    given = locals()
    if library.is_traced(q):
        _call_operator(given)
    else:
        routing.attend(_checked(given), decode)


def _call_operator(given: dict[str, Any]) -> None:
    window, mode = _window_and_mode(given)
    given = given | {"window_size": (window - 1, 0), "kv_quant_mode": mode, "q_descale": None}
    if mode == _NOT_QUANTIZED:
        given["k_descale"] = given["v_descale"] = None
    torch.ops.memhammer.unified_attention(*[given[name] for name in _OPERATOR_NAMES])


def checked(*args: Any, **kwargs: Any) -> Call:
    """The checked call for the arguments of `unified_attention`, without a launch."""
    return _checked(_DEFAULTS | _SIGNATURE.bind(*args, **kwargs).arguments)


def _checked(given: Mapping[str, Any]) -> Call:
    window, mode = _window_and_mode(given)
    tensors = {name: given[name] for name in _TENSORS}
    for name in ("alibi_slopes", "qq_bias", "sinks"):
        if given[name] is not None:
            tensors[name] = given[name]
    if mode == _FP8_PER_TENSOR:
        tensors["k_descale"], tensors["v_descale"] = given["k_descale"], given["v_descale"]
    return checked_call(
        tensors,
        number("softmax_scale", given["softmax_scale"]),
        flag("causal", given["causal"]),
        window,
        number("softcap", given["softcap"] or 0.0),
        flag("use_alibi_sqrt", given["use_alibi_sqrt"]),
        integer("max_seqlen_q", given["max_seqlen_q"]),
        integer("max_seqlen_k", given["max_seqlen_k"]),
    )


def _window_and_mode(given: Mapping[str, Any]) -> tuple[int, int]:
    """Refuses the options that would change the result in ways that we lack."""
    pair, mode = given["window_size"], given["kv_quant_mode"]
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"'window_size' must be a pair of integers, not {pair!r}")
    window = max(integer("window_size", pair[0]) + 1, 0)
    mode = integer("kv_quant_mode", mode.value if isinstance(mode, enum.Enum) else mode)
    if mode not in (_NOT_QUANTIZED, _FP8_PER_TENSOR):
        raise ValueError(
            f"'kv_quant_mode' {mode} is not supported, nor are 'k_scale_cache' and 'v_scale_cache'"
        )
    for name in ("output_scale", "mm_prefix_range", "k_scale_cache", "v_scale_cache"):
        if given[name] is not None:
            raise ValueError(f"'{name}' is not supported")
    if given["rswa_prefix_lens"] is not None and given["rswa_window"] is not None:
        raise ValueError("'rswa_window' and 'rswa_prefix_lens' are not supported")
    if window and integer("chunk_lookback", given["chunk_lookback"]) >= 0:
        raise ValueError("'chunk_lookback' is not supported")
    return window, mode


def _run(*args: Any) -> None:
    given = _DEFAULTS | dict(zip(_OPERATOR_NAMES, args, strict=False))
    routing.attend(_checked(given), given["decode"])


_SIGNATURE = inspect.signature(unified_attention)
_DEFAULTS = {name: parameter.default for name, parameter in _SIGNATURE.parameters.items()}
_OPERATOR_NAMES = tuple(re.findall(r"(?<= )\w+(?=[,=])", _OPERATOR))
library.register("unified_attention", _OPERATOR, _run)
