"""Combine attention over separate sets of keys into attention over all of them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import HALF_TYPES, require_tensor
from memhammer.kernels._attention.entry_points import torch_operators
from memhammer.kernels._attention.scores.tracing import dtype_name

MOST_PARTS = 64


@mh.define("memhammer.attention.merge_outputs", version=1, stable=True)
def program(arch: str, dtype: str, size: int, parts: int) -> Any:
    from memhammer.kernels._attention.programs.merge_outputs import merge

    return merge(dtype, size, parts)


@functools.lru_cache(maxsize=1024)
def _program(arch: str, dtype: torch.dtype, size: int, parts: int, generation: Hashable) -> Any:
    """This call is never replayed, and a definition's own cache takes microseconds."""
    return program(arch, dtype_name(dtype), size, parts)


def merge_attention(
    outs: Sequence[torch.Tensor] | torch.Tensor, lses: Sequence[torch.Tensor] | torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and log-sum-exp over all keys, from those over each part of the keys.

    Each of `outs` is [..., size] and each of `lses` is [...], in lists or stacked along a first
    axis. A row of a part whose log-sum-exp is -inf weighs nothing, whatever its output holds.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"'outs' has {len(outs)} parts, but 'lses' has {len(lses)}")
    first = outs[0]
    if dtype_name(first.dtype) not in (*HALF_TYPES, "float32"):
        raise TypeError(f"'outs' must be float16, bfloat16 or float32, not {first.dtype}")
    if not first.dim() or not first.shape[-1]:
        raise ValueError(f"'outs' must have shape [..., size], not {list(first.shape)}")
    _expect("outs", outs, first.dtype, first.shape, first.device)
    _expect("lses", lses, torch.float32, first.shape[:-1], first.device)
    out, lse = first.new_empty(first.shape), lses[0].new_empty(lses[0].shape)
    run = _merge_attention if torch_operators.is_traced(first) else _run
    run(out, lse, outs, lses)
    return out, lse


def _parts(name: str, given: Any) -> list[torch.Tensor]:
    if isinstance(given, torch.Tensor) and given.dim():
        given = given.unbind()
    if not isinstance(given, (list, tuple)):  # PyTorch 2.6 cannot trace a union of types
        raise TypeError(f"'{name}' must be a list of tensors, not {type(given).__name__}")
    if not 0 < len(given) <= MOST_PARTS:
        raise ValueError(f"'{name}' must have 1 to {MOST_PARTS} parts, not {len(given)}")
    for part in given:
        require_tensor(name, part)
    return list(given)


def _expect(
    name: str,
    parts: Sequence[torch.Tensor],
    dtype: torch.dtype,
    shape: torch.Size,
    device: torch.device,
) -> None:
    for part in parts:
        if part.dtype != dtype:
            raise TypeError(f"all of '{name}' must be {dtype}, not {part.dtype}")
        if part.shape != shape or part.device != device:
            raise ValueError(
                f"all of '{name}' must have shape {list(shape)} on {device}, "
                f"not {list(part.shape)} on {part.device}"
            )


def _run(
    out: torch.Tensor, lse: torch.Tensor, outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> None:
    size = out.shape[-1]
    merge = _program(mh.current_arch(out, "outs"), out.dtype, size, len(outs), program.generation)
    rows = [part.contiguous().view(-1, size) for part in outs]
    rows = [part.clone() if part.data_ptr() % 16 else part for part in rows]
    merge(out.view(-1, size), lse.view(-1), *rows, *(x.contiguous().view(-1) for x in lses))


_merge_attention = mh.operator(
    "memhammer::merge_attention"
    "(Tensor(a!) out, Tensor(b!) lse, Tensor[] outs, Tensor[] lses) -> ()",
    writes=["out", "lse"],
)(_run)
