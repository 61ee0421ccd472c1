"""What `paged_attention` and `attention` share: their options, their outputs and their operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import Call, checked_call, flag, integer, number
from memhammer.kernels._attention.dispatch import choose_kernel, launch_masks
from memhammer.kernels._attention.entry_points import torch_operators
from memhammer.kernels._attention.scores import modifiers

ScoreFunction = Callable[..., Any]
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Request(NamedTuple):
    """The arguments of `checked_call`. Making one reads no tensor's memory or address."""

    tensors: dict[str, torch.Tensor]
    scale: float
    causal: bool
    window: int
    softcap: float
    alibi_sqrt: bool
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    custom: modifiers.Custom

    def checked(self) -> Call:
        return checked_call(*self)

    def run(self, decode: bool | None, batch_invariant: bool = False) -> Result:
        out, lse = self.tensors["out"], self.tensors.get("lse")
        if torch_operators.is_traced(self.tensors["q"]):
            read = [None if name in ("out", "lse") else t for name, t in self.tensors.items()]
            names, custom = " ".join(self.tensors), modifiers.spelled(self.custom)
            plain = tuple(self)[1:-1]  # PyTorch 2.6 cannot trace a slice of a named tuple
            _attention(out, lse, read, names, *plain, custom, decode, batch_invariant)
        else:
            choose_kernel.attend(self.checked(), decode, batch_invariant)
        return out if lse is None else (out, lse)

    def summarized(self) -> torch.Tensor:
        names, custom = " ".join(self.tensors), modifiers.spelled(self.custom)
        return _summarize_mask([*self.tensors.values()], names, custom)


def make_request(
    operands: dict[str, Any],
    batch: dict[str, Any],
    tables: dict[str, Any],
    *,
    scale: float | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    score_mod: ScoreFunction | None,
    mask_mod: ScoreFunction | None,
    max_seqlen_q: int | None,
    return_lse: bool,
) -> Request:
    """`operands` are q, k, v and out; `batch` the lengths and the table; `tables` the options'."""
    q, tensors = operands["q"], {**operands, **batch}  # PyTorch 2.6 cannot trace `|`
    if return_lse:
        tensors["lse"] = q.new_empty(q.shape[:-1], dtype=torch.float32)
    tensors.update(tables)
    custom = modifiers.NO_CUSTOM
    if score_mod is not None or mask_mod is not None:
        custom, captured = modifiers.trace(score_mod, mask_mod)
        tensors.update({table.name: t for table, t in zip(custom.tables, captured, strict=True)})
    if window is not None and integer("window", window) < 1:
        raise ValueError(f"'window' must be at least 1, or None, not {window}")
    if softcap is not None and number("softcap", softcap) < 0:
        raise ValueError(f"'softcap' must not be negative, but is {softcap}")
    return Request(
        tensors,
        max(q.shape[-1], 1) ** -0.5 if scale is None else number("scale", scale),
        flag("causal", causal),
        int(window or 0),
        float(softcap or 0),
        False,
        None if max_seqlen_q is None else integer("max_seqlen_q", max_seqlen_q),
        None if batch else operands["k"].shape[2],
        custom,
    )


@mh.operator(
    "memhammer::attention(Tensor(a!) out, Tensor(b!)? lse, Tensor?[] read, str names, float scale, "
    "bool causal, int window, float softcap, bool alibi_sqrt, SymInt? max_seqlen_q, "
    "SymInt? max_seqlen_k, str custom, bool? decode, bool batch_invariant=False) -> ()",
    writes=["out", "lse"],
    environment=["MEMHAMMER_DECODE"],
)
def _attention(out: Any, lse: Any, read: Sequence[Any], names: str, *options: Any) -> None:
    *plain, custom = options[:8]  # the dispatcher leaves out a last argument that has its default
    written = {"out": out, "lse": lse}
    tensors = {name: written.get(name, t) for name, t in zip(names.split(), read, strict=True)}
    call = checked_call(tensors, *plain, custom=modifiers.parsed(custom))  # type: ignore[misc]
    choose_kernel.attend(call, *options[8:])


@mh.operator("memhammer::summarize_mask")
def _summarize_mask(read: Sequence[torch.Tensor], names: str, custom: str) -> torch.Tensor:
    tensors = dict(zip(names.split(), read, strict=True))
    tensors["v"] = tensors["k"][..., :8]
    summary = launch_masks.summary(
        checked_call(tensors, 1.0, False, custom=modifiers.parsed(custom))
    )
    if summary is None:
        raise ValueError("a 'mask_mod' that reads the score cannot be summarized")
    return summary
