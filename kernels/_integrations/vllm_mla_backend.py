"""vLLM's back end for latent attention (MLA).

As with each of vLLM's own, only decode runs here, on the latent cache. vLLM expands a prompt's keys
and values, and gives them to its prefill back end.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

from memhammer.kernels._integrations.vllm_backend import (
    MemhammerBackend,
    check_chip,
    load_bundles,
)
from memhammer.kernels._integrations.vllm_layer import Batch, Layer
from memhammer.kernels._integrations.vllm_plugin import MLA_NAME


class MemhammerMlaBackend(MLACommonBackend):
    supported_dtypes: ClassVar = MemhammerBackend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar = MemhammerBackend.supported_kv_cache_dtypes

    @staticmethod
    def get_name() -> str:
        return MLA_NAME

    @staticmethod
    def get_impl_cls() -> type[MemhammerMlaImpl]:
        return MemhammerMlaImpl

    @staticmethod
    def get_builder_cls() -> type[MemhammerMlaMetadataBuilder]:
        return MemhammerMlaMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return MemhammerBackend.get_supported_kernel_block_sizes(kv_cache_spec)


class MemhammerMlaMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar = QueryLenSupport.UNIFORM

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        check_chip(device)


class MemhammerMlaImpl(MLACommonImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False
        load_bundles()

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """The batch's decodes come first, and all have as many queries."""
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        decodes, cache = attn_metadata.decode, kv_c_and_k_pe_cache
        count = len(decodes.seq_lens)
        batch = Batch(
            query_start_loc=attn_metadata.query_start_loc[: count + 1],
            seq_lens=decodes.seq_lens,
            block_table=decodes.block_table,
            max_query_len=-(-len(q) // max(count, 1)),
            max_seq_len=attn_metadata.max_seq_len,
            causal=attn_metadata.causal,
        )
        ours = Layer(
            self.scale,
            fp8=cache.dtype if cache.dtype.itemsize == 1 else None,
            scales=(layer._q_scale, layer._k_scale, layer._k_scale),
        )
        return ours.attend_latent(q, cache, self.kv_lora_rank, batch), None
