"""Summarize a mask once, for all the layers that share it."""

from __future__ import annotations

import torch

from memhammer.kernels._attention.checked_call import present, require_tensor
from memhammer.kernels._attention.entry_points import dense
from memhammer.kernels._attention.entry_points.keyword_options import ScoreFunction, make_request


def summarize_mask(
    q: torch.Tensor,
    k: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    *,
    attn_mask: torch.Tensor | None = None,
    mask_mod: ScoreFunction | None = None,
) -> torch.Tensor:
    """Which blocks the mask hides, to pass as `mask_summary` together with the same mask.

    The arguments are those of `attention`, or with the lengths and the table those of
    `paged_attention`. Of `q` and `k` only the shapes count.
    """
    batch = present(cu_seqlens_q=cu_seqlens_q, seqused_k=seqused_k, block_table=block_table)
    if len(batch) not in (0, 3):
        raise TypeError("give all of 'cu_seqlens_q', 'seqused_k' and 'block_table', or none")
    if attn_mask is None and mask_mod is None:
        raise TypeError("give an 'attn_mask' or a 'mask_mod' to summarize")
    require_tensor("q", q, 3 if batch else 4)
    require_tensor("k", k, 4)
    if attn_mask is not None:
        if batch:
            raise ValueError("'attn_mask' is for dense tensors; a paged cache takes a 'mask_mod'")
        attn_mask = dense.broadcast_mask(attn_mask, (*q.shape[:3], k.shape[2]))
    # No output is made, so these stand in for the operands that the checks expect.
    out = q.new_empty((), dtype=torch.float16 if q.dtype.itemsize == 1 else q.dtype)
    request = make_request(
        {"q": q, "k": k, "v": k[..., :8], "out": out.expand(*q.shape[:-1], 8)},
        batch,
        present(attn_mask=attn_mask),
        scale=None,
        causal=False,
        window=None,
        softcap=None,
        score_mod=None,
        mask_mod=mask_mod,
        max_seqlen_q=None,
        return_lse=False,
    )
    return request.summarized()
