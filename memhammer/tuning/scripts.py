"""The calls that a script makes of its own operators, as workloads for the tuner."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from memhammer._script import run_script
from memhammer.benchmarks.judging import Inputs, Trial
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.trials import make_trial
from memhammer.benchmarks.workloads import Workload
from memhammer.definition.operators import Call, tensors_in
from memhammer.runtime.program import EXECUTOR, Idle

_ROUNDINGS, _SUMMING = (
    2,
    1e-4,
)  # a row's error, as a share of its norm: in units of eps, or at least


@dataclass(frozen=True)
class ScriptCall(Workload):
    script: Path
    arch: str
    number: int  # among the script's distinct calls

    def __post_init__(self) -> None:
        """The operator checks its own arguments."""

    @property
    def call(self) -> Call:
        return _calls(self.script, self.arch)[self.number]

    @property
    def bytes(self) -> int:
        return max(1, sum(tensor.nbytes for tensor in self.call.tensors()))

    def miniature(self) -> Workload:
        """Only the author knows which sizes may shrink."""
        return self


@dataclass
class _Listener(Idle):
    """Launches nothing. References answer the calls, so that later calls get real inputs."""

    calls: dict[Hashable, Call] = field(default_factory=dict)

    def answer(self, call: Call) -> Any:
        form = tree_map_only(torch.Tensor, _form, (call.args, call.options))
        self.calls.setdefault((call.operator, repr(form)), _moved(call, "cpu"))
        result = call.operator.function(*call.args, **call.options)
        for tensor, right in zip(call.written(result), _expected(call), strict=True):
            tensor.detach().copy_(right)
        return result


def _form(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride()


@functools.cache
def _calls(script: Path, arch: str) -> list[Call]:
    sys.path.insert(0, str(script.resolve().parent))  # a kernel may import its neighbours later
    token = EXECUTOR.set(listener := _Listener(arch))
    try:
        run_script(script)
    finally:
        EXECUTOR.reset(token)
    return list(listener.calls.values())


def workloads_of(script: Path, arch: str) -> list[Workload]:
    found: list[Workload] = []
    for number, call in enumerate(_calls(script, arch)):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in call.tensors())
        name = f"{call.operator.name}({shapes})"
        found.append(ScriptCall("script", name, "", script, arch, number))
    if not found:
        raise ValueError(f"{script} calls no memhammer.operator that has a reference")
    return found


def _moved(call: Call, device: str) -> Call:
    """With a copy of each tensor's whole storage, which keeps its strides and alignment."""

    def copied(x: torch.Tensor) -> torch.Tensor:
        count = x.untyped_storage().nbytes() // x.element_size()
        whole = x.detach().as_strided((count,), (1,), 0).to(device, copy=True)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    return Call(call.operator, *tree_map_only(torch.Tensor, copied, (call.args, call.options)))


def _expected(call: Call) -> list[torch.Tensor]:
    """What the reference returns and writes, computed in float32 where the call has less."""

    def widened(x: torch.Tensor) -> torch.Tensor:
        is_narrow = x.is_floating_point() and x.element_size() < 4
        return x.detach().to(torch.float32 if is_narrow else x.dtype, copy=True)

    wide = Call(call.operator, *tree_map_only(torch.Tensor, widened, (call.args, call.options)))
    assert call.operator.reference
    result = call.operator.reference(*wide.args, **wide.options)
    return wide.written(result) if result is None else list(tensors_in([result]))


def _mismatch(result: torch.Tensor, expected: torch.Tensor) -> str | None:
    if result.shape != expected.shape:
        return f"wrong result: its shape is {tuple(result.shape)}, not {tuple(expected.shape)}"
    if not result.is_floating_point():
        return None if (result == expected).all() else "wrong result: some elements differ"
    limit = max(_ROUNDINGS * torch.finfo(result.dtype).eps, _SUMMING)
    got, right = (torch.atleast_1d(x.double()) for x in (result, expected))
    agree = (got == right) | (got.isnan() & right.isnan())
    error = (got - right).masked_fill(agree, 0).norm(dim=-1)
    allowed = limit * right.nan_to_num(0, 0, 0).norm(dim=-1)
    return None if (error <= allowed).all() else "wrong result: a row differs from the reference"


@make_trial.register
def _trial(workload: ScriptCall, inputs: Inputs) -> Trial:
    original = _moved(workload.call, inputs.device)
    sets = [_moved(original, inputs.device) for _ in range(inputs.sets)]
    outputs: list[torch.Tensor] = []

    def run(number: int) -> torch.Tensor:
        call = sets[number]
        if number == 0:  # the set that is judged: an argument may be read before it is written
            for tensor, before in zip(call.written(None), original.written(None), strict=True):
                tensor.copy_(before)
        found = call.written(call.operator.function(*call.args, **call.options))
        outputs[:] = outputs if number else found
        return found[0]

    def make_judge() -> Any:
        expected = _expected(original)
        return lambda _: next(filter(None, map(_mismatch, outputs, expected)), None)

    return Trial({OURS: run}, make_judge)
