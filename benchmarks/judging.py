"""What every trial is made of: inputs, contenders, and a judge of their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from memhammer.benchmarks.workloads import Workload

Call = Callable[[int], torch.Tensor]  # runs on the input set of this number, and gives the output
Judge = Callable[[torch.Tensor], str | None]  # says why an output is wrong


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
