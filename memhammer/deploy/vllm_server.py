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
from memhammer.kernels._integrations.vllm_layer import Batch, Layer

_HALF_TYPES = ("float16", "bfloat16")
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_WITH_IMAGE_PREFIXES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
_MOST_DRAFTED = 17  # queries of a sequence that MLA's decode is recorded for


@dataclass(frozen=True)
class Server:
    """What decides a server's kernels, beyond the shapes of its layers."""

    dtypes: tuple[str, ...]
    fp8_caches: tuple[bool, ...]  # some layers' caches may be left at 16 bits
    has_encoder: bool = False
    has_image_prefixes: bool = False  # whose tokens see each other both ways
    latent: tuple[int, int] | None = None  # MLA's rank, and the size of its rotary part
    is_batch_invariant: bool = False
    quantizes_output: bool = False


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
    language = outer | text
    prefixes = outer.get("model_type") in _WITH_IMAGE_PREFIXES
    prefixes |= language.get("use_bidirectional_attention") == "vision"
    rank = language.get("kv_lora_rank")
    return Server(
        dtypes,
        tuple(set(fp8)),
        has_encoder=encodes,
        has_image_prefixes=outer.get("is_mm_prefix_lm", prefixes),
        latent=(rank, language.get("qk_rope_head_dim") or 0) if rank else None,
    )


def _has_quantized_cache(quantization: Mapping[str, Any]) -> bool:
    parts = quantization, quantization.get("quantization") or {}
    return any(
        part.get(key) for part in parts for key in ("kv_cache_scheme", "kv_cache_quant_algo")
    )


def _fp8_of(arch: str) -> str:
    """vLLM uses the e4m3 that the chip has."""
    return next((name for name in lookup(arch).fp8 if "e4m3" in name), "float8_e4m3fn")


def layers_of(model: Model, server: Server, arch: str) -> Iterator[Model]:
    if server.latent:
        model = replace(
            model, kv_heads=1, head_size=sum(server.latent), value_size=server.latent[0]
        )
    else:  # V is padded to the size of K
        model = replace(model, value_size=model.head_size)
    for dtype, is_fp8 in itertools.product(server.dtypes, server.fp8_caches):
        yield replace(model, dtype=dtype, cache_dtype=_fp8_of(arch) if is_fp8 else None)


def serve_vllm(model: Model, server: Server, page: int, arch: str) -> None:
    """`model` is one of `layers_of`."""
    for layer, (count, queries, keys) in itertools.product(_layers(model, server), BATCHES):
        lengths = blank("int32", count + 1), blank("int32", count)
        batch = Batch(*lengths, blank("int32", count, -(-keys // page)), queries, keys)
        if not server.latent:
            q = blank(model.dtype, queries + count - 1, model.heads, model.head_size)
            for output, scale in _outputs(model, server, arch):
                _serve_layer(layer, model, server, page, (q, blank(output, *q.shape), scale), batch)
        elif queries <= _MOST_DRAFTED:
            q = blank(model.dtype, queries * count, model.heads, model.head_size)
            cache = blank(model.cache_dtype or model.dtype, 2, page, model.head_size)
            layer.attend_latent(q, cache, model.value_size, batch)


def _outputs(model: Model, server: Server, arch: str) -> Iterator[tuple[str, torch.Tensor | None]]:
    """The output's type and scale. vLLM may fuse the quantization into only some layers."""
    yield model.dtype, None
    if server.quantizes_output:
        yield _fp8_of(arch), blank("float32")


def _serve_layer(
    layer: Layer,
    model: Model,
    server: Server,
    page: int,
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    batch: Batch,
) -> None:
    (q, out, scale), stored = operands, "uint8" if model.cache_dtype else model.dtype
    k, v = layer.split(blank(stored, 2, model.kv_heads, page, 2 * model.head_size))
    layer.attend(q, k, v, out, batch, scale)
    if server.has_image_prefixes:
        ranges = blank("int32", len(batch.seq_lens), 2, 2)
        for clamps in {False, layer.window > 0}:
            with_images = replace(batch, mm_prefix_range_tensor=ranges)
            replace(layer, clamps_prefix=clamps).attend(q, k, v, out, with_images, scale)
    if model.bidirectional:
        layer.attend(q, k, v, out, replace(batch, causal=False), scale)
    if model.bidirectional or server.has_encoder:
        own = blank(model.dtype, len(q), model.kv_heads, model.head_size)
        replace(layer, fp8=None).encode(q, own, own, out, batch, scale)


def _layers(model: Model, server: Server) -> Iterator[Layer]:
    for options in layer_options(model):
        yield Layer(
            scale=model.head_size**-0.5,
            window=options["window"] or 0,
            softcap=model.softcap,
            alibi_slopes=blank("float32", model.heads) if model.alibi else None,
            sinks=options["sinks"],
            fp8=getattr(torch, model.cache_dtype) if model.cache_dtype else None,
            scales=[blank("float32")] * 3,
            is_batch_invariant=server.is_batch_invariant,
        )
