"""Attention on dense tensors, with the arguments of `scaled_dot_product_attention`."""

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


@mh.operator(environment=["MEMHAMMER_DECODE"], traceable=True)
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: ScoreFunction | None = None,
    mask_mod: ScoreFunction | None = None,
    return_lse: bool = False,
    decode: bool | None = None,
    mask_summary: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> Result:
    """Attention on [batch, heads, length, size] tensors with any strides, and its gradients.

    Query i is at position i, so `is_causal` hides the keys after key i. `attn_mask` broadcasts to
    [batch, heads, queries, keys]; it is true where a key is seen, or a float to add to the score.
    The keyword-only options are those of `paged_attention`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor, 4)
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError("'query' and 'key' have different numbers of heads, and enable_gqa is off")
    if attn_mask is not None:
        attn_mask = broadcast_mask(attn_mask, (*query.shape[:3], key.shape[2]))
    request = make_request(
        {"q": query, "k": key, "v": value, "out": training.output_like(query, value.shape[3])},
        {},
        {
            **present(sinks=sinks, attn_mask=attn_mask, mask_summary=mask_summary),
            **training.dropout_tables(dropout_p, query),
        },
        scale=scale,
        causal=flag("is_causal", is_causal),
        window=window,
        softcap=softcap,
        score_mod=score_mod,
        mask_mod=mask_mod,
        max_seqlen_q=query.shape[2],
        return_lse=return_lse,
    )
    return training.run(request, decode, batch_invariant)


def broadcast_mask(mask: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    require_tensor("attn_mask", mask)
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(f"'attn_mask' of shape {(*mask.shape,)} does not broadcast to {shape}")
    return mask.expand(shape)
