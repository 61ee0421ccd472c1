"""FlashInfer's paged kernels. Its planning runs once, and is not timed."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable

import torch

from memhammer.benchmarks.workloads import Attention

_LARGEST_FA3_HEAD = 256
_WORKSPACE_BYTES = 1 << 29
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # of q, k and v


def backends(w: Attention) -> list[str]:
    if not importlib.util.find_spec("flashinfer"):
        return []
    # FA3 wants an fp8 q beside an fp8 cache.
    has_fa3 = not w.cache_dtype and (w.is_latent or w.head_size <= _LARGEST_FA3_HEAD)
    return ["fa2", *["fa3"] * has_fa3]


def planned(
    w: Attention, backend: str, starts: torch.Tensor, used: torch.Tensor, table: torch.Tensor
) -> Attend:
    flashinfer = importlib.import_module("flashinfer")
    workspace = starts.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
    counts = (used + w.block_size - 1) // w.block_size
    first_pages = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    pages = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
    causal = any(queries > 1 for queries, _ in w.lengths)
    dtype, cache_dtype = getattr(torch, w.dtype), getattr(torch, w.cache_dtype or w.dtype)
    if w.is_latent:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
        sizes = [w.value_size, w.head_size - w.value_size]
        shape = w.q_heads, *sizes, w.block_size
        wrapper.plan(starts, first_pages, pages, used, *shape, causal, w.scale, dtype, cache_dtype)
        return lambda q, k, _: wrapper.run(*q.split(sizes, -1), *k[:, :, 0].split(sizes, -1))
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
    wrapper.plan(
        *(starts, first_pages, pages, (used - 1) % w.block_size + 1),
        *(w.q_heads, w.kv_heads, w.head_size, w.block_size),
        head_dim_vo=w.value_size or w.head_size,
        causal=causal,
        window_left=w.window - 1,
        logits_soft_cap=w.softcap,
        q_data_type=dtype,
        kv_data_type=cache_dtype,
    )
    return lambda q, k, v: wrapper.run(q, (k, v))
