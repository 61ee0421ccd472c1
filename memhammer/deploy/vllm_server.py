"""The calls that a vLLM server makes through our back end, given its model and options."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from memhammer.arch import lookup
from memhammer.deploy.models import Model, read_config
from memhammer.deploy.recording import BATCHES, blank, layer_options
from memhammer.kernels._integrations.vllm_layer import Layer

_HALF_TYPES = ("float16", "bfloat16")
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@dataclass(frozen=True)
class Server:
    """What decides a server's kernels, beyond the shapes of its layers."""

    dtypes: tuple[str, ...]
    fp8_caches: tuple[bool, ...]  # some layers' caches may be left at 16 bits
    has_encoder: bool = False


def make_server(config: Path | None, dtype: str | None, cache_dtypes: list[str]) -> Server:
    """As vLLM resolves "auto". Where that depends on the weights or the task, both are served."""
    outer = read_config(config) if config else {}
    text = outer.get("text_config") or {}
    stated = dtype or next(
        filter(None, (part.get(key) for part in (outer, text) for key in ("dtype", "torch_dtype"))),
        None,
    )
    dtypes = (stated,) if stated in _HALF_TYPES else _HALF_TYPES
    for chosen in set(cache_dtypes).intersection(_HALF_TYPES):
        if chosen not in dtypes:
            raise ValueError(f"--kv-cache-dtype {chosen} differs from the model's {stated}")
        dtypes = (chosen,)
    checkpoint = _has_quantized_cache(outer.get("quantization_config") or {})
    fp8 = (name.startswith("fp8") or (name == "auto" and checkpoint) for name in cache_dtypes)
    encodes = any(not name.endswith(_GENERATIVE) for name in outer.get("architectures") or ())
    return Server(dtypes, tuple(set(fp8)), has_encoder=encodes)


def _has_quantized_cache(quantization: Mapping[str, Any]) -> bool:
    parts = quantization, quantization.get("quantization") or {}
    return any(
        part.get(key) for part in parts for key in ("kv_cache_scheme", "kv_cache_quant_algo")
    )


def layers_of(model: Model, server: Server, arch: str) -> Iterator[Model]:
    """vLLM pads V to the size of K, and uses the e4m3 that the chip has."""
    fp8 = next((name for name in lookup(arch).fp8 if "e4m3" in name), "float8_e4m3fn")
    for dtype, is_fp8 in itertools.product(server.dtypes, server.fp8_caches):
        cache_dtype = fp8 if is_fp8 else None
        yield replace(model, dtype=dtype, cache_dtype=cache_dtype, value_size=model.head_size)


@dataclass
class _Batch:
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    max_query_len: int
    max_seq_len: int
    causal: bool
    mm_prefix_range_tensor: torch.Tensor | None = None


def serve_vllm(model: Model, server: Server, page: int) -> None:
    size, dtype = model.head_size, model.dtype
    cache = blank("uint8" if model.cache_dtype else dtype, 2, model.kv_heads, page, 2 * size)
    for layer, (count, queries, keys) in itertools.product(_layers(model), BATCHES):
        q = blank(dtype, queries + count - 1, model.heads, size)
        lengths = blank("int32", count + 1), blank("int32", count)
        batch = _Batch(*lengths, blank("int32", count, -(-keys // page)), queries, keys, True)
        out, (k, v) = torch.empty_like(q), layer.split(cache)
        layer.attend(q, k, v, out, batch)
        if model.bidirectional:
            layer.attend(q, k, v, out, replace(batch, causal=False))
        if model.bidirectional or server.has_encoder:
            own = blank(dtype, len(q), model.kv_heads, size)
            replace(layer, fp8=None).encode(q, own, own, out, batch)


def _layers(model: Model) -> Iterator[Layer]:
    for options in layer_options(model):
        yield Layer(
            scale=model.head_size**-0.5,
            window=options["window"] or 0,
            softcap=model.softcap,
            alibi_slopes=blank("float32", model.heads) if model.alibi else None,
            sinks=options["sinks"],
            fp8=getattr(torch, model.cache_dtype) if model.cache_dtype else None,
            scales=[blank("float32")] * 3,
        )
