"""Attention over a paged cache, with a short keyword interface."""

from __future__ import annotations

from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import number, present, require_tensor
from memhammer.kernels._attention.entry_points.keyword_options import (
    Result,
    ScoreFunction,
    make_request,
)


@mh.operator(writes=["out"], environment=["MEMHAMMER_DECODE"], traceable=True)
def paged_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    score_mod: ScoreFunction | None = None,
    mask_mod: ScoreFunction | None = None,
    max_seqlen_q: int | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    decode: bool | None = None,
    q_scale: torch.Tensor | float | None = None,
    out_scale: torch.Tensor | float | None = None,
    mask_summary: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> Result:
    """Attend from a ragged batch of queries to their sequences' pages.

    `q` is [tokens, heads, size], and sequence s owns its rows from `cu_seqlens_q[s]` up to
    `cu_seqlens_q[s + 1]`. `k` and `v` are [pages, block size, kv heads, size]. The sequence has
    `seqused_k[s]` keys, its new tokens last, in the pages that `block_table[s]` lists.

    `scale` defaults to 1 / sqrt(size). `window` counts the keys that a query sees, itself included.
    `q_scale`, `k_scale` and `v_scale` multiply fp8 tensors, and `out_scale` divides the output.
    `score_mod(score, head, query, key)` returns a new score, and `mask_mod(head, query, key)`
    whether the query sees the key. `mask_summary` is what `summarize_mask` made of that mask.
    With `batch_invariant`, a sequence's bits do not depend on the rest of the batch.

    Returns the output, and with `return_lse` also the float32 log-sum-exp, [tokens, heads].
    """
    require_tensor("q", q, 3)
    require_tensor("v", v, 4)
    if out is None:
        dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
        out = q.new_empty((*q.shape[:2], v.shape[3]), dtype=dtype)
    tables = present(alibi_slopes=alibi_slopes, qq_bias=qq_bias, sinks=sinks)
    for name, given in (("q", q_scale), ("k", k_scale), ("v", v_scale)):
        if given is not None:
            tables[f"{name}_descale"] = _scale_tensor(f"{name}_scale", given, q)
    if out_scale is not None:
        tables["output_scale"] = _scale_tensor("out_scale", out_scale, q)
    tables.update(present(mask_summary=mask_summary))
    return make_request(
        {"q": q, "k": k, "v": v, "out": out},
        {"cu_seqlens_q": cu_seqlens_q, "seqused_k": seqused_k, "block_table": block_table},
        tables,
        scale=scale,
        causal=causal,
        window=window,
        softcap=softcap,
        score_mod=score_mod,
        mask_mod=mask_mod,
        max_seqlen_q=max_seqlen_q,
        return_lse=return_lse,
    ).run(decode, batch_invariant)


def _scale_tensor(name: str, scale: Any, q: torch.Tensor) -> torch.Tensor:
    if not isinstance(scale, torch.Tensor):
        return q.new_full((), number(name, scale), dtype=torch.float32)
    if scale.numel() != 1:
        raise ValueError(f"'{name}' must be one number, not of shape {(*scale.shape,)}")
    return scale
