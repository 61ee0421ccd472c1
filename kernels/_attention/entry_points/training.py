"""Attention as autograd sees it, and the options that only training needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import FP8_TYPES, checked_call, number
from memhammer.kernels._attention.dispatch import launch_backward
from memhammer.kernels._attention.entry_points.keyword_options import Request, Result
from memhammer.kernels._attention.scores import modifiers
from memhammer.kernels._attention.scores.tracing import dtype_name
from memhammer.schedules.tiles.backward import LARGEST_HEAD

_DIFFERENTIATED = ("q", "k", "v", "sinks")
_RESULTS = ("out", "lse")
_VECTOR_BYTES = 16


def dropout_tables(dropout_p: float, q: torch.Tensor) -> dict[str, torch.Tensor]:
    """The seed is drawn on the device, so each replay of a captured graph gets a new one."""
    if not 0 <= number("dropout_p", dropout_p) <= 1:
        raise ValueError(f"'dropout_p' must be between 0 and 1, not {dropout_p}")
    if not dropout_p:
        return {}
    return {
        "dropout_seed": torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=q.device),
        "dropout_p": q.new_full((), dropout_p, dtype=torch.float32),
    }


def output_like(x: torch.Tensor, size: int) -> torch.Tensor:
    """For dense `x`. It has heads inside tokens if `x` has, which saves a model its transpose."""
    batch, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty((batch, length, heads, size)).transpose(1, 2)
    return x.new_empty((batch, heads, length, size))


def why_no_gradients(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    """Why the backward pass cannot take these operands, or "" if it can."""
    if k.dtype != q.dtype or dtype_name(k.dtype) in FP8_TYPES:
        return f"'key' is {k.dtype}"
    size = max(q.shape[-1], v.shape[-1])
    return f"the head size {size} is above {LARGEST_HEAD}" if size > LARGEST_HEAD else ""


def run(request: Request, decode: bool | None, batch_invariant: bool = False) -> Result:
    """Like `request.run`, and the result joins autograd's graph if a tensor asks for that."""
    learned = [name for name, x in request.tensors.items() if getattr(x, "requires_grad", False)]
    if not (learned and torch.is_grad_enabled()):
        return request.run(decode, batch_invariant)
    try:
        return _run_with_gradients(request, learned, decode, batch_invariant)
    except mh.CompileError:  # a bundle for inference lacks the program that keeps the log-sum-exp
        return request.run(decode, batch_invariant)


def _run_with_gradients(
    request: Request, learned: Sequence[str], decode: bool | None, batch_invariant: bool
) -> Result:
    tensors = request.tensors
    obstacle = why_no_gradients(tensors["q"], tensors["k"], tensors["v"])
    refused = [name for name in learned if obstacle or name not in _DIFFERENTIATED]
    given = {
        name: x.detach() if name in refused else x
        for name, x in tensors.items()
        if name not in _RESULTS
    }
    out, lse = _attend(
        given["q"],
        given["k"],
        given["v"],
        given.get("sinks"),
        [x for name, x in given.items() if name not in _DIFFERENTIATED],
        " ".join(given),
        request.scale,
        request.causal,
        request.window,
        request.softcap,
        modifiers.spelled(request.custom),
        decode,
        batch_invariant,
    )
    for name in refused:
        zero = _zero_without_gradient(tensors[name], _refusal(name, obstacle))
        out, lse = out + zero, lse + zero
    return (out, lse) if "lse" in tensors else out


def _refusal(name: str, obstacle: str) -> str:
    if obstacle:
        return f"attention has no backward pass where {obstacle}"
    what = "a tensor of score_mod or mask_mod" if "captured" in name else f"'{name}'"
    return f"attention's backward pass computes no gradient for {what}: detach it"


def _call_tensors(names: str, own: Sequence[Any], others: Sequence[Any], *results: Any) -> Any:
    """In the order that `checked_call` asks for."""
    known, rest = dict(zip(_DIFFERENTIATED, own, strict=True)), iter(others)
    pairs = [(name, known[name] if name in known else next(rest)) for name in names.split()]
    lengths = 6 if "cu_seqlens_q" in names else 3
    out, lse = zip(_RESULTS, results, strict=True)
    return dict([*pairs[:3], out, *pairs[3:lengths], lse, *pairs[lengths:]])


def _new_result(like: torch.Tensor, size: int, names: str) -> torch.Tensor:
    """A packed tensor may have rows that belong to no sequence."""
    if "cu_seqlens_q" in names:
        return like.new_zeros((*like.shape[:-1], size))
    return output_like(like, size)


def _gradients(incoming: Any, q: Any, k: Any, v: Any, sinks: Any, *rest: Any, result: Any) -> Any:
    *options, _, _ = rest
    names, lse = options[1], result[1]
    gradients = [_new_result(x, x.shape[-1], names) for x in (q, k, v)]
    make = lse.new_empty if sinks is None else lse.new_zeros
    statistics = make((launch_backward.STATISTICS, *lse.shape))
    _backward(*gradients, statistics, *incoming, *result, q, k, v, sinks, *options)
    if sinks is None:
        return gradients
    return *gradients, statistics[-1].transpose(0, 1).flatten(1).sum(1).to(sinks.dtype)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor[] others, str names, float scale, "
    "bool causal, int window, float softcap, str custom"
)


@mh.operator(
    f"memhammer::trainable_attention({_ARGUMENTS}, bool? decode, bool batch_invariant) "
    "-> (Tensor, Tensor)",
    backward=_gradients,
)
def _attend(
    q: Any,
    k: Any,
    v: Any,
    sinks: Any,
    others: Sequence[Any],
    names: str,
    scale: float,
    causal: bool,
    window: int,
    softcap: float,
    custom: str,
    decode: bool | None,
    batch_invariant: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = _new_result(q, v.shape[-1], names), q.new_empty(q.shape[:-1], dtype=torch.float32)
    tensors = _call_tensors(names, (q, k, v, sinks), others, out, lse)
    queries, keys = (None, None) if "cu_seqlens_q" in names else (q.shape[2], k.shape[2])
    scores = modifiers.parsed(custom)
    request = Request(tensors, scale, causal, window, softcap, False, queries, keys, scores)
    request.run(decode, batch_invariant)
    return out, lse


@mh.operator(
    "memhammer::attention_backward(Tensor(a!) grad_q, Tensor(b!) grad_k, Tensor(c!) grad_v, "
    "Tensor(d!) statistics, Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, "
    f"{_ARGUMENTS}) -> ()",
    writes=["grad_q", "grad_k", "grad_v", "statistics"],
)
def _backward(grad_q: Any, grad_k: Any, grad_v: Any, statistics: Any, *read: Any) -> None:
    grad_out, grad_lse, out, lse, q, k, v, sinks, others, names, *options, custom = read
    grad_out, q, k, v = map(_in_vectors, (grad_out, q, k, v))
    tensors = _call_tensors(names, (q, k, v, sinks), others, out, lse)
    call = checked_call(tensors, *options, custom=modifiers.parsed(custom))  # type: ignore[misc]
    launch_backward.launch(call, grad_out, grad_q, grad_k, grad_v, grad_lse, statistics)


def _in_vectors(x: torch.Tensor) -> torch.Tensor:
    """A copy, unless whole vectors can be read. Each element is read many times, so that pays."""
    steps = (x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1]))
    if x.stride(-1) == 1 and not any(step % _VECTOR_BYTES for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


@mh.operator("memhammer::refuse_gradient(Tensor(a!) gradient, str why) -> ()", writes=["gradient"])
def _refuse(gradient: Any, why: str) -> None:
    """`torch.compile` traces the backward pass even if it is never run, so an operator raises."""
    raise NotImplementedError(why)


def _refused_gradient(gradient: Any, tensor: Any, why: str) -> Any:
    never = gradient.to(tensor.dtype, copy=True)
    _refuse(never, why)
    return never.expand(tensor.shape)


@mh.operator("memhammer::zero_without_gradient", backward=_refused_gradient)
def _zero_without_gradient(tensor: torch.Tensor, why: str) -> torch.Tensor:
    return tensor.new_zeros((), dtype=torch.float32)
