"""Time a transformer block from `torch.export` on a CUDA card, beside TVM's default pipeline.

python -m memhammer.benchmarks.transformer_block
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import tvm
from torch import nn
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

import memhammer as mh

_ROUNDS, _CALLS = 15, 10
_SHAPES = ((1, 16, 64, 4), (1, 128, 512, 8), (8, 512, 768, 12))


class Case(NamedTuple):
    batch: int  # above 1, the model is compiled for any batch
    tokens: int
    width: int
    heads: int
    half: bool  # products in float16


CASES = [Case(*shape, half) for half in (False, True) for shape in _SHAPES]


class Block(nn.Module):
    """Attention and an MLP, each after a norm and beside a skip."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> Any:
        batch, tokens, width = x.shape
        parts = self.qkv(self.norm(x)).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        x = x + self.project(mixed.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.mlp(x)


def exported(model: nn.Module, example: torch.Tensor, dynamic: bool, half: bool) -> tvm.IRModule:
    shapes = ({0: torch.export.Dim("batch", max=64)},) if dynamic else None
    with torch.no_grad():
        program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    module = from_exported_program(program)
    return relax.transform.ToMixedPrecision()(module) if half else module


def contenders(case: Case) -> dict[str, Callable[[], Any]]:
    """A call of each pipeline's model, once its result has been compared with PyTorch's."""
    torch.manual_seed(0)
    model = Block(case.width, case.heads).eval()
    x = torch.randn(case.batch, case.tokens, case.width)
    module = exported(model, x, case.batch > 1, case.half)
    ours = mh.target(mh.current_arch(x.cuda()))
    executables = {
        "memhammer": tvm.compile(module, ours, tir_pipeline="memhammer"),
        "TVM": tvm.compile(module, tvm.target.Target.from_device(tvm.cuda())),
    }
    given, want = tvm.runtime.tensor(x.numpy(), tvm.cuda()), model(x).detach()
    calls: dict[str, Callable[[], Any]] = {}
    for name, executable in executables.items():
        calls[name] = functools.partial(relax.VirtualMachine(executable, tvm.cuda())["main"], given)
        got = torch.from_numpy(calls[name]()[0].numpy()).float()
        torch.testing.assert_close(got, want, rtol=0, atol=5e-3 if case.half else 5e-5)
    return calls


def microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The median time of a call, the host's work included. Contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in list(calls.items()) * _ROUNDS:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
        times[name].append((time.perf_counter() - start) / _CALLS * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


if __name__ == "__main__":
    for case in CASES:
        times = microseconds(contenders(case))
        print(case, *(f"{name}: {taken:.0f} us" for name, taken in times.items()), flush=True)
