"""vLLM's `unified_attention`."""

from __future__ import annotations

from typing import Any

import torch

import memhammer as mh
from memhammer.schedules.tiles import AttentionTiles, attention_tiles


@mh.jit
def _program(
    arch: str, dtype: str, size: int, group: int, page_size: int, tiles: AttentionTiles
) -> Any:
    from memhammer.kernels.programs.attention import attention

    return attention(dtype, size, group, page_size, tiles)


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
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    **options: Any,
) -> None:
    """Causal attention over a paged cache. Writes `out`."""
    given = {"causal=False": not causal, "window_size": window_size[0] >= 0, "softcap": softcap}
    for name, value in (
        given | {name: value is not None for name, value in options.items()}
    ).items():
        if value:
            raise ValueError(f"{name} is not supported")
    arch, size = mh.current_arch(q, "q"), q.shape[2]
    dtype, group = str(q.dtype).removeprefix("torch."), q.shape[1] // k.shape[2]
    program = _program(arch, dtype, size, group, k.shape[1], attention_tiles(arch, size))
    program(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale)
