"""A workload made concrete: random inputs, the right answer, and each contender's call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from memhammer import kernels
from memhammer.benchmarks import vllm_peer
from memhammer.benchmarks.problem_workload import Keyed
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.workloads import Attention, Ceiling, Convolution, Gemm, Permute, Workload
from memhammer.kernels import _run_problem as running

Call = Callable[[int], torch.Tensor]  # runs on the input set of this number, and gives the output
Judge = Callable[[torch.Tensor], str | None]  # says why an output is wrong
_REFERENCE_ELEMENTS = 1 << 28  # the most that one step of the reference holds in float32


@dataclass(frozen=True)
class Inputs:
    """Where the inputs live, and how many sets of them there are."""

    device: str
    sets: int = 1
    vllm_folder: Path | None = None
    blank: bool = False  # for launches that never run

    def random(self, workload: Workload, *shape: int) -> torch.Tensor:
        make = torch.empty if self.blank else torch.randn
        return make(shape, device=self.device, dtype=getattr(torch, workload.dtype))

    def each(self, workload: Workload, *shape: int) -> list[torch.Tensor]:
        return [self.random(workload, *shape) for _ in range(self.sets)]


@dataclass(frozen=True)
class Trial:
    contenders: Mapping[str, Call]
    make_judge: Callable[[], Judge]  # works out the right answer for input set 0


def mismatch(result: torch.Tensor, expected: torch.Tensor, exact: bool) -> str | None:
    """Why a result is wrong. Each row is judged by itself, so that one bad row cannot hide."""
    if result.numel() != expected.numel():
        return f"wrong result: its shape is {tuple(result.shape)}"
    result = result.reshape(expected.shape)
    if exact:
        return None if torch.equal(result, expected) else "wrong result: some elements differ"
    error = float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    limit = max(2 * torch.finfo(result.dtype).eps, 1e-4)
    return None if error <= limit else f"wrong result: a row is off by {error:.1e} of its norm"


def matching(expected: Callable[[], torch.Tensor], exact: bool = False) -> Callable[[], Judge]:
    return lambda: functools.partial(mismatch, expected=expected(), exact=exact)


@functools.singledispatch
def make_trial(workload: Workload, inputs: Inputs) -> Trial:
    raise TypeError(f"{type(workload).__name__} is no kind of workload")


def _attend(w: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """One sequence in float32. Each tensor is [tokens, heads, size]."""
    keys = torch.arange(len(k), device=q.device)
    behind = keys[-len(q) :, None] - keys
    hidden = (behind < 0) | (behind >= (w.window or len(k)))
    grouped = q.unflatten(1, (k.shape[1], -1)).float()
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * w.head_size**-0.5
    if w.softcap:
        scores = (scores / w.softcap).tanh_() * w.softcap
    weights = scores.masked_fill_(hidden, -math.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v.float()).flatten(1, 2)


@make_trial.register
def _attention(w: Attention, inputs: Inputs) -> Trial:
    queries, contexts = (list(column) for column in zip(*w.lengths, strict=True))
    counts = [math.ceil(context / w.block_size) for context in contexts]
    pages = torch.randperm(sum(counts), device=inputs.device).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).int()
    starts = torch.tensor([0, *queries], device=inputs.device).cumsum(0).int()
    used = torch.tensor(contexts, device=inputs.device).int()
    q = inputs.random(w, sum(queries), w.q_heads, w.head_size)
    out = torch.full_like(q, math.nan)
    ks, vs = (inputs.each(w, sum(counts), w.block_size, w.kv_heads, w.head_size) for _ in "kv")
    lengths = (starts, max(queries), used, max(contexts))
    window = (w.window - 1, 0) if w.window else (-1, -1)
    rest = (*lengths, w.head_size**-0.5, True, window, table, w.softcap, None, None, None)

    def expected() -> torch.Tensor:
        group, sequences = w.q_heads // w.kv_heads, []
        for rows, ids, context in zip(q.split(queries), pages, contexts, strict=True):
            step = max(1, _REFERENCE_ELEMENTS // (context * max(len(rows) * group, w.head_size)))
            parts = zip(
                rows.split(step * group, 1), ks[0].split(step, 2), vs[0].split(step, 2), strict=True
            )
            heads = [
                _attend(w, part, *(cache[ids].flatten(0, 1)[:context] for cache in caches))
                for part, *caches in parts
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

    contenders: dict[str, Call] = {OURS: ours}
    is_sweep = w.group == "decode_sweep"
    if inputs.vllm_folder or vllm_peer.is_installed():
        split = functools.partial(vllm, vllm_peer.split_options(q, w.kv_heads, forced=is_sweep))
        both = {"vllm_2d": functools.partial(vllm, {}), "vllm_3d": split}
        contenders |= both if is_sweep else {"vllm": split}
    # SDPA takes no ragged batch, and its causal mask suits only a whole prompt.
    is_dense = len(set(w.lengths)) == 1 and queries[0] in (1, contexts[0])
    if is_dense and not (is_sweep or w.window or w.softcap):
        contenders["sdpa_flash"] = functools.partial(sdpa, SDPBackend.FLASH_ATTENTION)
        contenders["sdpa_cudnn"] = functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION)
    return Trial(contenders, matching(expected))


@make_trial.register
def _permute(w: Permute, inputs: Inputs) -> Trial:
    xs, order = inputs.each(w, *w.shape), tuple(w.order)

    def eager(x: torch.Tensor) -> torch.Tensor:
        return x.permute(order).clone(memory_format=torch.contiguous_format)

    @functools.cache
    def compiled() -> Callable[[torch.Tensor], torch.Tensor]:
        from torch._inductor.codecache import PyCodeCache

        # Inductor times its own tile sizes on first use. It must not keep a choice that it made
        # while other workers were using the GPU.
        torch.compiler.reset()
        PyCodeCache.cache_clear()
        options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
        return torch.compile(eager, dynamic=False, options=options)

    contenders: dict[str, Call] = {
        OURS: lambda i: kernels.permute(xs[i], order),
        "torch_compile": lambda i: compiled()(xs[i]),
        "torch_eager": lambda i: eager(xs[i]),
    }
    return Trial(contenders, matching(lambda: xs[0].permute(order), exact=True))


@make_trial.register
def _gemm(w: Gemm, inputs: Inputs) -> Trial:
    a = inputs.each(w, w.m, w.k)
    b = [x.T for x in inputs.each(w, w.n, w.k)] if w.b_transposed else inputs.each(w, w.k, w.n)
    contenders: dict[str, Call] = {
        OURS: lambda i: kernels.gemm(a[i], b[i]),
        "cublas": lambda i: a[i] @ b[i],
    }
    return Trial(contenders, matching(lambda: a[0].float() @ b[0].float()))


@make_trial.register
def _convolution(w: Convolution, inputs: Inputs) -> Trial:
    xs = [x.permute(0, 3, 1, 2) for x in inputs.each(w, w.batch, w.side, w.side, w.channels)]
    weight = inputs.random(w, w.filters, w.filter_side, w.filter_side, w.channels)
    weight = weight.permute(0, 3, 1, 2)

    def convolve(function: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        result = function(x, weight.to(x.dtype), stride=w.stride, padding=w.padding)
        return result.permute(0, 2, 3, 1)

    def by_torch(x: torch.Tensor, search: bool) -> torch.Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=search, allow_tf32=False):
            return convolve(functional.conv2d, x)

    contenders: dict[str, Call] = {
        OURS: lambda i: convolve(kernels.conv2d, xs[i]),
        "cudnn": lambda i: by_torch(xs[i], search=True),
    }
    return Trial(contenders, matching(lambda: by_torch(xs[0].float(), search=False)))


@make_trial.register
def _keyed(w: Keyed, inputs: Inputs) -> Trial:
    sets = [
        running.operands(w.problem, inputs.device, not inputs.blank) for _ in range(inputs.sets)
    ]

    def ours(i: int) -> Any:
        running.launch(w.problem, sets[i])
        return sets[i][-1].memory

    def judge(_: torch.Tensor) -> str | None:
        try:
            running.check(w.problem, sets[0])
        except ValueError as error:
            return f"wrong result: {error}"
        return None

    return Trial({OURS: ours}, lambda: judge)


@make_trial.register
def _ceiling(w: Ceiling, inputs: Inputs) -> Trial:
    x = inputs.random(w, w.size).abs_()
    if w.writes:  # `copy_` becomes a memcpy node in a graph, which is slower than a kernel
        return Trial({"torch_eager": lambda _: x.neg()}, matching(lambda: -x, exact=True))
    return Trial({"torch_eager": lambda _: x.sum()}, matching(lambda: x.sum(dtype=torch.float64)))
