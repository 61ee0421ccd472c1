"""vLLM's attention back end. Only a server that chooses it imports this.

The cache's layout, the kernel that writes it and the metadata are those of vLLM's Triton back end.
What is advertised starts from vLLM's base class, which claims nothing.
"""

from __future__ import annotations

import functools
import os
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionImpl,
    TritonAttentionMetadataBuilder,
)

import memhammer as mh
from memhammer.arch import lookup
from memhammer.kernels._attention.checked_call import LARGEST_HEAD
from memhammer.kernels._integrations.vllm_layer import Layer
from memhammer.kernels._integrations.vllm_plugin import NAME

_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class MemhammerBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    # vLLM's writer would store "fp8_e5m2" as e4m3.
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[MemhammerImpl]:
        return MemhammerImpl

    @staticmethod
    def get_builder_cls() -> type[MemhammerMetadataBuilder]:
        return MemhammerMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and 0 < head_size <= LARGEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_ENCODERS)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class MemhammerMetadataBuilder(TritonAttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        check_chip(device)


class MemhammerImpl(TritonAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        if config and config.diffusion_config is not None:
            raise ValueError(
                f"{NAME} cannot serve diffusion models, whose batches are causal for only some "
                "sequences: use --attention-backend TRITON_ATTN"
            )
        self.supports_quant_query_input = False  # the products would only widen it again
        self._is_batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        load_bundles()

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return bool(quant_key == kFp8StaticTensorSym)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_block_scale is not None:
            raise ValueError("'output_block_scale' is not supported")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.fill_(0)
        ours, tokens = self._as_layer(layer), attn_metadata.num_actual_tokens
        q, out = (query, output) if len(query) == tokens else (query[:tokens], output[:tokens])
        if self.attn_type in _ENCODERS:
            ours.encode(q, key, value, out, attn_metadata, output_scale)
        else:  # views that outlived the call would keep a cache that vLLM has dropped
            k, v = ours.split(kv_cache)
            ours.attend(q, k, v, out, attn_metadata, output_scale)
        return output

    def _as_layer(self, layer: Any) -> Layer:
        is_fp8 = self.kv_cache_dtype.startswith("fp8") and self.attn_type not in _ENCODERS
        return Layer(
            scale=self.scale,
            window=self.sliding_window[0] + 1,
            softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            alibi_sqrt=self.use_alibi_sqrt,
            sinks=self.sinks,
            fp8=self.fp8_dtype if is_fp8 else None,
            scales=(layer._q_scale, layer._k_scale, layer._v_scale) if is_fp8 else (),
            clamps_prefix=getattr(layer, "mm_prefix_clamp_sliding_window", False),
            is_batch_invariant=self._is_batch_invariant,
        )


def check_chip(device: torch.device) -> None:
    """An unknown chip is refused at start-up, and not at the first request."""
    if device.type == "cuda":
        lookup(mh.current_arch(torch.empty(0, device=device)))


def load_bundles() -> None:
    """In a worker, since loading looks at the GPUs."""
    for path in filter(None, os.environ.get("MEMHAMMER_BUNDLE", "").split(os.pathsep)):
        _load_once(os.path.expanduser(path))


_load_once = functools.cache(mh.load_bundle)
