"""Find the programs that a model needs, by making its calls with nothing behind them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memhammer import kernels
from memhammer.definition.images import CachedImage
from memhammer.deploy.models import Model
from memhammer.kernels._integrations.huggingface import attend_for_transformers
from memhammer.runtime.image import Image
from memhammer.runtime.program import EXECUTOR, Idle

# (sequences, the most queries of one, the most keys). Kernels are chosen by these sizes alone:
# each count of queries that a decode may have, and short and long batches of anything longer.
BATCHES = list(
    itertools.product((1, 2, 64, 1024), (*range(1, 10), 17, 128, 2048), (16, 512, 1 << 17))
)


@dataclass
class _Recorder(Idle):
    images: dict[str, CachedImage]

    def image_for(self, image: Image) -> None:
        if not (isinstance(image, CachedImage) and image.identity):
            raise ValueError("a bundle holds only kernels that have a name: use memhammer.define")
        key, source, obstacle = image.identity
        if obstacle:
            raise ValueError(
                f"no bundle could tell when '{key.name}' is edited, because {obstacle}. Pass such "
                "values as its configuration, or define it with stable=True"
            )
        other = self.images.setdefault(key.text, image).identity
        if other and other.source != source:
            raise ValueError(f"two different programs are both {key}")
        if image.general:
            self.image_for(image.general)


@contextlib.contextmanager
def recording(arch: str, images: dict[str, CachedImage]) -> Iterator[None]:
    """Kernels compute nothing, and add their programs to `images`."""
    token = EXECUTOR.set(_Recorder(arch, images))
    try:
        yield
    finally:
        EXECUTOR.reset(token)


def blank(dtype: str, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def _caches(model: Model, page: int) -> Iterator[Sequence[torch.Tensor]]:
    """K and V with heads inside tokens, with tokens inside heads, and packed into one row."""
    dtype, sizes = model.cache_dtype or model.dtype, [model.head_size, model.value_size]
    yield [blank(dtype, 2, page, model.kv_heads, size) for size in sizes]
    yield [blank(dtype, 2, model.kv_heads, page, size).transpose(1, 2) for size in sizes]
    yield blank(dtype, 2, page, model.kv_heads, sum(sizes)).split(sizes, -1)


def layer_options(model: Model) -> Iterator[dict[str, Any]]:
    """Options for each kind of layer. Models with a window often have layers without one."""
    windows = {None, model.window or None}
    sinks = [blank(dtype, model.heads) for dtype in (model.dtype, "float32")]
    for window, sink in itertools.product(windows, sinks if model.sinks else [None]):
        yield {"window": window, "softcap": model.softcap or None, "sinks": sink}


def _paged_batches(model: Model, page: int) -> Iterator[tuple[list[torch.Tensor], dict[str, Any]]]:
    scales: list[torch.Tensor | None] = [None]
    if model.cache_dtype:  # vLLM passes its one scale as a matrix, and others a vector or a number
        scales += [blank("float32", *[1] * rank) for rank in range(3)]
    every = itertools.product(BATCHES, _caches(model, page), scales)
    for (count, queries, keys), (k, v), scale in every:
        q = blank(model.dtype, queries + count - 1, model.heads, model.head_size)
        table = blank("int32", count, -(-keys // page))
        tensors = [q, k, v, blank("int32", count + 1), blank("int32", count), table]
        for longest in (queries, None):
            yield tensors, {"max_seqlen_q": longest, "k_scale": scale, "v_scale": scale}


def serve_paged(model: Model, page: int) -> None:
    """The calls of `unified_attention` and `paged_attention`."""
    slopes = blank("float32", model.heads) if model.alibi else None
    for (tensors, options), layer in itertools.product(
        _paged_batches(model, page), layer_options(model)
    ):
        for decode, causal in itertools.product((None, False), {True, not model.bidirectional}):
            given: dict[str, Any] = {"alibi_slopes": slopes, "decode": decode, **options, **layer}
            kernels.paged_attention(*tensors, causal=causal, **given)


def serve_sharded(model: Model, page: int, ranks: int) -> None:
    """The calls that `sharded_attention` makes on any rank."""
    for (tensors, options), layer in itertools.product(
        _paged_batches(model, page), layer_options(model)
    ):
        for causal, sinks in itertools.product((True, False), (layer["sinks"], None)):
            options |= {"causal": causal, "sinks": sinks, "softcap": layer["softcap"]}
            kernels.paged_attention(*tensors, return_lse=True, **options)
    outs = blank(model.dtype, ranks, 1, model.value_size)
    kernels.merge_attention(outs, blank("float32", ranks, 1))


def serve_transformers(model: Model) -> None:
    """The calls of a model that uses `register_with_transformers`, with and without padding."""
    for (count, queries, keys), layer in itertools.product(BATCHES, layer_options(model)):
        q = blank(model.dtype, count, model.heads, queries, model.head_size)
        sizes = (model.head_size, model.value_size)
        k, v = (blank(model.dtype, count, model.kv_heads, keys, size) for size in sizes)
        options: dict[str, Any] = {"softcap": layer["softcap"], "sinks": layer["sinks"]}
        attend: Callable[..., Any] = functools.partial(
            attend_for_transformers, torch.nn.Identity(), q, k, v, **options
        )
        # No file says whether a model is an encoder, or which kind of mask its code takes.
        attend(None, is_causal=True)
        attend(None, is_causal=False)
        for dtype in ("bool", model.dtype):
            attend(blank(dtype, count, 1, queries, keys))
        if model.biased:
            for dtype, causal in itertools.product((model.dtype, "float32"), (True, False)):
                bias = blank(dtype, 1, model.heads, queries, keys)
                attend(None, is_causal=causal, position_bias=bias)
