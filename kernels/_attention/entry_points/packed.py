"""Attention on sequences of different lengths that follow each other without padding."""

from __future__ import annotations

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import flag, present, require_tensor
from memhammer.kernels._attention.entry_points import training
from memhammer.kernels._attention.entry_points.keyword_options import (
    Result,
    ScoreFunction,
    make_request,
)


@mh.operator(traceable=True)
def packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: ScoreFunction | None = None,
    mask_mod: ScoreFunction | None = None,
    return_lse: bool = False,
) -> Result:
    """Attention on [tokens, heads, size] tensors, with gradients.

    Sequence s owns the queries from `cu_seqlens_q[s]` up to `cu_seqlens_q[s + 1]`, and likewise
    the keys by `cu_seqlens_k`, which defaults to `cu_seqlens_q`. Its last query is at the position
    of its last key. Rows that belong to no sequence get zeros, in the output and the gradients.
    The keywords are those of `attention`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor, 3)
    if cu_seqlens_k is None:
        if query.shape[0] != key.shape[0]:
            raise ValueError("'query' and 'key' differ in their tokens, so give 'cu_seqlens_k'")
        cu_seqlens_k = cu_seqlens_q
    query_starts = _starts("cu_seqlens_q", cu_seqlens_q, query)
    key_starts = _starts("cu_seqlens_k", cu_seqlens_k, query)
    if len(query_starts) != len(key_starts):
        raise ValueError(
            f"'cu_seqlens_q' has {len(query_starts)} entries, but 'cu_seqlens_k' {len(key_starts)}"
        )
    out = query.new_zeros((*query.shape[:2], value.shape[2]))
    request = make_request(
        {"q": query, "k": key.unsqueeze(1), "v": value.unsqueeze(1), "out": out},
        {"cu_seqlens_q": query_starts, "seqused_k": key_starts.diff(), "cu_seqlens_k": key_starts},
        {**present(sinks=sinks), **training.dropout_tables(dropout_p, query)},
        scale=scale,
        causal=flag("is_causal", is_causal),
        window=window,
        softcap=softcap,
        score_mod=score_mod,
        mask_mod=mask_mod,
        max_seqlen_q=None,
        return_lse=return_lse,
    )
    return training.run(request, None)


def _starts(name: str, starts: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    require_tensor(name, starts, 1)
    if starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"'{name}' must be int32 or int64, not {starts.dtype}")
    if starts.device != query.device:
        raise ValueError(f"'{name}' is on {starts.device}, but 'query' is on {query.device}")
    if not len(starts):
        raise ValueError(f"'{name}' must have one entry more than there are sequences")
    return starts.int().contiguous()
