"""Attention's workloads made concrete, with the peers that can run each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from memhammer import kernels
from memhammer.benchmarks import flashinfer_peer, vllm_peer
from memhammer.benchmarks.judging import Call, Inputs, Trial, matching
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.workloads import Attention, DenseAttention, Training

_REFERENCE_ELEMENTS = 1 << 28  # the most that one step of the reference holds in float32
_SDPA = {"sdpa_flash": SDPBackend.FLASH_ATTENTION, "sdpa_cudnn": SDPBackend.CUDNN_ATTENTION}


def _attend(w: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """One sequence in float32. Each tensor is [tokens, heads, size]."""
    if len(q) > 1 and len(q) * q.shape[1] * len(k) > _REFERENCE_ELEMENTS:
        half = len(q) // 2
        earlier = _attend(w, q[:-half], k[:-half], v[:-half])
        return torch.cat([earlier, _attend(w, q[-half:], k, v)])
    keys = torch.arange(len(k), device=q.device)
    behind = keys[-len(q) :, None] - keys
    hidden = (behind < 0) | (behind >= (w.window or len(k)))
    grouped = q.unflatten(1, (k.shape[1], -1)).float()
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * w.scale
    if w.softcap:
        scores = (scores / w.softcap).tanh_() * w.softcap
    weights = scores.masked_fill_(hidden, -math.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v.float()).flatten(1, 2)


def paged(w: Attention, inputs: Inputs) -> Trial:
    queries, contexts = (list(column) for column in zip(*w.lengths, strict=True))
    counts = [math.ceil(context / w.block_size) for context in contexts]
    pages = torch.randperm(sum(counts), device=inputs.device).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).int()
    starts = torch.tensor([0, *queries], device=inputs.device).cumsum(0).int()
    used = torch.tensor(contexts, device=inputs.device).int()
    q = inputs.random(w, sum(queries), w.q_heads, w.head_size)
    value_size = w.value_size or w.head_size
    out = q.new_full((*q.shape[:2], value_size), math.nan)

    def caches(size: int) -> list[torch.Tensor]:
        made = inputs.each(w, sum(counts), w.block_size, w.kv_heads, size)
        return [cache.to(getattr(torch, w.cache_dtype or w.dtype)) for cache in made]

    ks = caches(w.head_size)
    vs = [k[..., :value_size] for k in ks] if w.is_latent else caches(value_size)
    lengths = (starts, max(queries), used, max(contexts))
    window = (w.window - 1, 0) if w.window else (-1, -1)
    rest = (*lengths, w.scale, True, window, table, w.softcap, None, None, None)

    def expected() -> torch.Tensor:
        group, sequences = w.q_heads // w.kv_heads, []
        k, v = ks[0].to(q.dtype), vs[0].to(q.dtype)
        for rows, ids, context in zip(q.split(queries), pages, contexts, strict=True):
            step = max(1, _REFERENCE_ELEMENTS // (context * max(len(rows) * group, w.head_size)))
            parts = zip(
                rows.split(step * group, 1), k.split(step, 2), v.split(step, 2), strict=True
            )
            heads = [
                _attend(w, part, *(cache[ids].flatten(0, 1)[:context] for cache in pair))
                for part, *pair in parts
            ]
            sequences.append(torch.cat(heads, 1))
        return torch.cat(sequences)

    def ours(i: int) -> torch.Tensor:
        kernels.unified_attention(q, ks[i], vs[i], out, *rest)
        return out

    def vllm(options: dict[str, Any], i: int) -> torch.Tensor:
        vllm_peer.unified_attention(inputs.vllm_folder)(q, ks[i], vs[i], out, *rest, **options)
        return out

    @functools.cache
    def unpaged(i: int) -> tuple[torch.Tensor, torch.Tensor]:
        k, v = (c[i][table].flatten(1, 2)[:, : contexts[0]].transpose(1, 2) for c in (ks, vs))
        return k, v

    def sdpa(backend: SDPBackend, i: int) -> torch.Tensor:
        dense = q.unflatten(0, (len(queries), -1)).transpose(1, 2)
        with sdpa_kernel(backend):
            result = functional.scaled_dot_product_attention(
                dense, *unpaged(i), is_causal=queries[0] > 1, enable_gqa=w.q_heads != w.kv_heads
            )
        return result.transpose(1, 2)

    @functools.cache
    def planned(backend: str) -> flashinfer_peer.Attend:
        return flashinfer_peer.planned(w, backend, starts, used, table)

    def flashinfer(backend: str, i: int) -> torch.Tensor:
        return planned(backend)(q, ks[i], vs[i])

    contenders: dict[str, Call] = {OURS: ours}
    is_sweep = w.group == "decode_sweep"
    for backend in () if is_sweep else flashinfer_peer.backends(w):
        contenders[f"flashinfer_{backend}"] = functools.partial(flashinfer, backend)
    if (inputs.vllm_folder or vllm_peer.is_installed()) and value_size == w.head_size:
        split = functools.partial(vllm, vllm_peer.split_options(q, w.kv_heads, forced=is_sweep))
        both = {"vllm_2d": functools.partial(vllm, {}), "vllm_3d": split}
        contenders |= both if is_sweep else {"vllm": split}
    # SDPA takes no ragged batch, and its causal mask suits only a whole prompt.
    is_dense = len(set(w.lengths)) == 1 and queries[0] in (1, contexts[0])
    if is_dense and not (is_sweep or w.window or w.softcap or w.cache_dtype or w.is_latent):
        contenders |= {name: functools.partial(sdpa, backend) for name, backend in _SDPA.items()}
    return Trial(contenders, matching(expected))


def _flex(is_seen: Callable[..., torch.Tensor], length: int, device: str) -> Callable[[], Any]:
    """Its summary of the mask is made once and is not timed, whereas ours is in every call."""

    @functools.cache
    def compiled() -> Any:
        torch.compiler.reset()
        blocks = create_block_mask(
            lambda b, h, i, j: is_seen(i, j), None, None, length, length, device
        )
        return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)

    return compiled


def dense(w: DenseAttention, inputs: Inputs) -> Trial:
    qs, ks, vs = (inputs.each(w, w.batch, w.heads, w.length, w.head_size) for _ in "qkv")
    positions = torch.arange(w.length, device=inputs.device)
    document = (positions // w.document).int()

    def is_seen(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        if w.mask == "full":
            return key >= 0
        seen = key <= query
        if w.mask == "documents":
            return seen & (document[query] == document[key])
        return seen & (key < w.keys) if w.mask == "padded" else seen

    matrix = is_seen(positions[:, None], positions).expand(w.length, -1)
    options: dict[str, Any] = {"is_causal": w.mask != "full"}
    if w.mask == "padded":
        options = {"attn_mask": matrix}
    if w.mask == "documents":
        options["mask_mod"] = lambda head, query, key: document[query] == document[key]

    def expected() -> torch.Tensor:
        heads = zip(*(x[0].flatten(0, 1) for x in (qs, ks, vs)), strict=True)
        attend = functional.scaled_dot_product_attention
        return torch.stack([attend(q.float(), k.float(), v.float(), matrix) for q, k, v in heads])

    flex = _flex(is_seen, w.length, inputs.device)

    def sdpa(backend: SDPBackend, i: int) -> torch.Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(qs[i], ks[i], vs[i], **options)

    ours: Any = functools.partial(kernels.attention, **options)
    contenders: dict[str, Call] = {
        OURS: lambda i: ours(qs[i], ks[i], vs[i]),
        "flex": lambda i: flex()(qs[i], ks[i], vs[i]),
    }
    for name, backend in _SDPA.items():
        if w.mask in ("full", "causal") or (w.mask, name) == ("padded", "sdpa_cudnn"):
            contenders[name] = functools.partial(sdpa, backend)
    return Trial(contenders, matching(expected))


def training(w: Training, inputs: Inputs) -> Trial:
    """All three gradients are computed. That of q is judged, a head at a time: a row's may be 0."""
    qs, ks, vs, incoming = (
        inputs.each(w, w.batch, heads, w.length, w.head_size)
        for heads in (w.q_heads, w.kv_heads, w.kv_heads, w.q_heads)
    )
    flex = _flex(torch.ge, w.length, inputs.device)
    sdpa = functools.partial(functional.scaled_dot_product_attention, is_causal=True)

    def step(attend: Callable[..., Any], i: int) -> torch.Tensor:
        leaves = [x[i].detach().requires_grad_() for x in (qs, ks, vs)]
        out = attend(*leaves, enable_gqa=w.q_heads != w.kv_heads)
        return torch.autograd.grad(out, leaves, incoming[i])[0]

    def by_sdpa(backend: SDPBackend, i: int) -> torch.Tensor:
        with sdpa_kernel(backend):
            return step(sdpa, i)

    def expected() -> torch.Tensor:
        q = qs[0].float().requires_grad_()
        k, v = (x[0].float().repeat_interleave(w.q_heads // w.kv_heads, 1) for x in (ks, vs))
        return torch.autograd.grad(sdpa(q, k, v), q, incoming[0].float())[0].flatten(2)

    contenders: dict[str, Call] = {
        OURS: functools.partial(step, functools.partial(kernels.attention, is_causal=True)),
        "flex": lambda i: step(flex(), i),
        **{name: functools.partial(by_sdpa, backend) for name, backend in _SDPA.items()},
    }
    return Trial(contenders, matching(expected))
