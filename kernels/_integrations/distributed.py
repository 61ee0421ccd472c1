"""Attention over a KV cache that is spread over the ranks of a process group."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from memhammer.kernels._attention.checked_call import flag, require_tensor
from memhammer.kernels._attention.entry_points.merge import merge_attention
from memhammer.kernels._attention.entry_points.paged import paged_attention

_Part = tuple[torch.Tensor, torch.Tensor]  # an output and its log-sum-exp


def sharded_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    scale: float | None = None,
    causal: bool = True,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    return_lse: bool = False,
) -> torch.Tensor | _Part:
    """`paged_attention` over the keys of all ranks. Every rank calls it, and gets the whole result.

    The ranks pass the same queries and options, and each its own cache, table and lengths. A
    sequence's keys are rank 0's, then rank 1's, and so on; any rank may have none.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("there is no process group: call torch.distributed.init_process_group")
    rank, last = dist.get_rank(group), dist.get_world_size(group) - 1
    if rank < 0:
        raise ValueError("this process is no member of 'group'")
    require_tensor("seqused_k", seqused_k, 1)
    attend: Callable[..., Any] = functools.partial(
        paged_attention,
        q,
        k,
        v,
        scale=scale,
        softcap=softcap,
        k_scale=k_scale,
        v_scale=v_scale,
        max_seqlen_q=max_seqlen_q,
        return_lse=True,
    )
    causal = flag("causal", causal) and max_seqlen_q != 1  # a lone query sees every key
    later = _gather(seqused_k, group)[rank + 1 :].sum(0) if causal else None
    if later is None or rank == last:
        own_sinks = sinks if rank == last else None  # they count once
        out, lse = attend(cu_seqlens_q, seqused_k, block_table, causal=causal, sinks=own_sinks)
    else:
        out, lse = _before_other_keys(attend, cu_seqlens_q, seqused_k, block_table, later)
    out, lse = merge_attention(_gather(out, group), _gather(lse, group))
    return (out, lse) if return_lse else out


def _before_other_keys(
    attend: Callable[..., _Part],
    starts: torch.Tensor,
    lengths: torch.Tensor,
    table: torch.Tensor,
    later: torch.Tensor,
) -> _Part:
    """Causal attention over keys that `later` more follow, on other ranks.

    A sequence's last `later` queries see all these keys, and those before them are an ordinary
    causal sequence. So each sequence is cut in two, and each half is given keys in one call.
    """
    require_tensor("cu_seqlens_q", starts, 1)
    require_tensor("block_table", table, 2)
    count, none = len(lengths), torch.zeros_like(lengths)
    if len(starts) <= count:
        raise ValueError(f"'cu_seqlens_q' has {len(starts)} rows, too few for {count} sequences")
    begins, ends = starts[:count], starts[1 : count + 1]
    cuts = torch.maximum(ends - later.to(ends.dtype), begins)
    halves = torch.cat([starts[:1], _interleave(cuts, ends)])
    table = table[:count].repeat_interleave(2, dim=0)
    early, early_lse = attend(halves, _interleave(lengths, none), table, causal=True)
    late, late_lse = attend(halves, _interleave(none, lengths), table, causal=False)
    return early + late, torch.maximum(early_lse, late_lse)  # without keys: 0 and -inf


def _interleave(even: torch.Tensor, odd: torch.Tensor) -> torch.Tensor:
    return torch.stack([even, odd], dim=1).flatten()


def _gather(part: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    parts = part.new_empty((dist.get_world_size(group), *part.shape))
    dist.all_gather(list(parts), part.contiguous(), group)
    return parts
