"""Decode attention by name: up to eight queries for each sequence, at the speed of memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from memhammer.kernels._attention.dispatch import choose_kernel
from memhammer.kernels._integrations import vllm


class Verdict(NamedTuple):
    """True if the decode kernel applies. Otherwise `reason` says why not."""

    applies: bool
    reason: str

    def __bool__(self) -> bool:
        return self.applies


def decode_attention(*args: Any, **kwargs: Any) -> None:
    """`unified_attention` by the decode kernel alone, or a ValueError that says why it can't be."""
    if (choice := kwargs.pop("decode", True)) not in (True, None):
        raise ValueError(
            f"'decode' is {choice!r}; to do without this kernel, call unified_attention"
        )
    vllm.unified_attention(*args, **kwargs, decode=True)


def can_decode(*args: Any, **kwargs: Any) -> Verdict:
    """Whether `unified_attention` serves these arguments by the decode kernel alone.

    Nothing is launched. Arguments that no kernel accepts raise the same errors as there.
    """
    reason = choose_kernel.why_not_decode(vllm.checked(*args, **kwargs))
    choice = kwargs.get("decode")
    if not reason and choice is False:
        reason = "'decode' is False"
    if not reason and choice is None and choose_kernel.is_turned_off():
        reason = "MEMHAMMER_DECODE is 0"
    return Verdict(not reason, reason)
