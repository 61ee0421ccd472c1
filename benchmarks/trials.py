"""A workload made concrete: random inputs, the right answer, and each contender's call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from memhammer import kernels
from memhammer.benchmarks import attention_trials
from memhammer.benchmarks.judging import Call, Inputs, Trial, matching
from memhammer.benchmarks.problem_workload import Keyed
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.workloads import (
    Attention,
    Ceiling,
    Convolution,
    DenseAttention,
    Gemm,
    Permute,
    Training,
    Workload,
)
from memhammer.kernels import _run_problem as running


@functools.singledispatch
def make_trial(workload: Workload, inputs: Inputs) -> Trial:
    raise TypeError(f"{type(workload).__name__} is no kind of workload")


make_trial.register(Attention, attention_trials.paged)
make_trial.register(DenseAttention, attention_trials.dense)
make_trial.register(Training, attention_trials.training)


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
    def random(count: int, side: int) -> torch.Tensor:
        if w.layout == "nchw":
            return inputs.random(w, count, w.channels, side, side)
        return inputs.random(w, count, side, side, w.channels).permute(0, 3, 1, 2)

    xs = [random(w.batch, w.side) for _ in range(inputs.sets)]
    weight = random(w.filters, w.filter_side)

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
