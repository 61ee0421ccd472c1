"""One attention layer of a vLLM server as a call of `unified_attention`.

It needs no vLLM, so `precompile` makes the very calls that the back end will.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from memhammer.kernels._integrations.vllm import unified_attention


@dataclass
class Batch:
    """What is read of the metadata of vLLM's Triton back end, which may stand in for this."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    max_query_len: int
    max_seq_len: int
    causal: bool = True
    mm_prefix_range_tensor: torch.Tensor | None = None


@dataclass(frozen=True)
class Layer:
    scale: float
    window: int = 0  # keys; 0 for none
    softcap: float = 0.0
    alibi_slopes: torch.Tensor | None = None
    alibi_sqrt: bool = False
    sinks: torch.Tensor | None = None
    fp8: torch.dtype | None = None  # of the cache, which vLLM holds as bytes
    scales: Sequence[torch.Tensor] = ()  # of q, k and v, where those are fp8
    clamps_prefix: bool = False  # the window also limits a multimodal prefix
    is_batch_invariant: bool = False  # then prefill and decode must agree too, so one kernel serves

    def split(self, cache: torch.Tensor) -> Sequence[torch.Tensor]:
        """K and V of a [pages, kv heads, tokens, 2 * size] cache, with tokens before heads."""
        return (cache.view(self.fp8) if self.fp8 else cache).transpose(1, 2).chunk(2, -1)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor,
        batch: Batch,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """Over a paged cache."""
        pages = batch.seq_lens, batch.max_seq_len, batch.block_table
        self._attend((q, k, v, out), batch, pages, batch.causal, output_scale)

    def attend_latent(
        self, q: torch.Tensor, cache: torch.Tensor, rank: int, batch: Batch
    ) -> torch.Tensor:
        """Over MLA's [pages, tokens, size] cache, whose first `rank` columns are also V."""
        k, out = cache.unsqueeze(2), q.new_zeros(*q.shape[:2], rank)  # padding is not written
        self.attend(q, k, k[..., :rank], out, batch)
        return out

    def encode(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor,
        batch: Batch,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """An encoder has no cache, so each of the batch's own tokens stands for a page."""
        starts, longest = batch.query_start_loc, batch.max_query_len
        table = starts[:-1, None] + torch.arange(longest, dtype=starts.dtype, device=starts.device)
        operands = q, k.unsqueeze(1), v.unsqueeze(1), out
        self._attend(operands, batch, (starts.diff(), longest, table), False, output_scale)

    def _attend(
        self,
        operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor],
        batch: Batch,
        pages: tuple[torch.Tensor, int, torch.Tensor],
        causal: bool,
        output_scale: torch.Tensor | None,
    ) -> None:
        lengths, longest, table = pages
        q_scale, k_scale, v_scale = map(_scalar, self.scales) if self.fp8 else (None, None, None)
        unified_attention(
            *operands,
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            seqused_k=lengths,
            max_seqlen_k=longest,
            softmax_scale=self.scale,
            causal=causal,
            window_size=(self.window - 1, 0),
            block_table=table,
            softcap=self.softcap,
            q_descale=q_scale if operands[0].dtype == self.fp8 else None,
            k_descale=k_scale,
            v_descale=v_scale,
            kv_quant_mode=int(self.fp8 is not None),
            alibi_slopes=self.alibi_slopes,
            use_alibi_sqrt=self.alibi_sqrt,
            sinks=self.sinks,
            output_scale=None if output_scale is None else _scalar(output_scale),
            mm_prefix_range=batch.mm_prefix_range_tensor,
            mm_prefix_clamp_sliding_window=self.clamps_prefix,
            batch_invariant=self.is_batch_invariant,
            decode=False if self.is_batch_invariant else None,
        )


def _scalar(scale: torch.Tensor) -> torch.Tensor:
    """Checkpoints give a scale in any rank, each of which would need kernels of its own."""
    return scale.view(()) if scale.dim() else scale
