"""A function that takes several launches, with the temporaries that they pass data through.

Its steps are data that JSON can hold. Each is a kernel's number, `["for", counter, extent, steps]`
or `["if", condition, steps, other steps]`, with the formulas of `formulas.py`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from memhammer.runtime import tensors
from memhammer.runtime.formulas import Values, evaluate
from memhammer.runtime.image import Image
from memhammer.runtime.program import EXECUTOR, Program, _bind
from memhammer.runtime.signature import Param, Signature


class Host(NamedTuple):
    """Each kernel takes the parameters, the temporaries, and the counters round its launch."""

    parameters: int
    temporaries: int
    steps: Sequence[Any]

    def signature(self, kernels: tuple[Signature, ...]) -> Signature:
        """What all the kernels together require of the caller's arguments."""
        return _merged(kernels, self.parameters)

    def temporaries_in(self, kernel: Signature) -> tuple[Param, ...]:
        return kernel.params[self.parameters :][: self.temporaries]


@functools.lru_cache(maxsize=256)
def _merged(kernels: tuple[Signature, ...], count: int) -> Signature:
    params = tuple(
        dataclasses.replace(
            uses[0], align=max(use.align for use in uses), written=any(use.written for use in uses)
        )
        for uses in zip(*(kernel.params[:count] for kernel in kernels), strict=True)
    )
    return Signature(params, kernels[0].symbols, kernels[0].assumptions, grid=(1, 1, 1))


class ProgramSequence:
    """Call it as a program. `kernels` holds a program for each of its kernels."""

    def __init__(self, name: str, host: Host, images: Sequence[Image]) -> None:
        self.name, self.arch, self._host, self._images = name, images[0].arch, host, images
        self.kernels = tuple(map(Program, images))

    def __repr__(self) -> str:
        return f"<memhammer program '{self.name}' of {len(self.kernels)} kernels for {self.arch}>"

    @property
    def assembly(self) -> str:
        return "\n".join(kernel.assembly for kernel in self.kernels)

    def __call__(self, *args: Any) -> None:
        if tensors.is_compiling():
            tensors.outside_graph(self.__call__)(*args)
            return
        executor = EXECUTOR.get()
        images = [executor.image_for(image) if executor else image for image in self._images]
        signatures = tuple(image.signature for image in images if image is not None)
        if len(signatures) < len(images):
            return
        signature = self._host.signature(signatures)
        # Every argument is checked before the first launch, so that a refusal leaves no trace.
        adopted, _, values, geometry = _bind(signature, args)
        named = zip(
            (*signature.params, *signature.symbols), (*values, *geometry.symbols), strict=True
        )
        known = {param.name: value.item() for param, value in named if param.shape is None}
        pairs = zip(signature.params, adopted, strict=True)
        first = next((arg for param, arg in pairs if param.shape is not None), None)
        temporaries = [
            _empty([max(evaluate(size, known), 0) for size in t.shape or ()], t.dtype, first)
            for t in self._host.temporaries_in(signatures[0])
        ]
        for number, counters in list(_launches(self._host.steps, known, ())):
            self.kernels[number](*args, *temporaries, *counters)


def _launches(
    steps: Sequence[Any], known: Values, counters: tuple[int, ...]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    for step in steps:
        match step:
            case ["for", name, extent, body]:
                for index in range(evaluate(extent, known)):
                    yield from _launches(body, {**known, name: index}, (*counters, index))
            case ["if", condition, then, otherwise]:
                taken = then if evaluate(condition, known) else otherwise
                yield from _launches(taken, known, counters)
            case _:
                yield step, counters


def _empty(shape: list[int], dtype: str, beside: Any) -> Any:
    """On the GPU it comes from PyTorch's allocator, which frees it in the order of the stream."""
    foreign = isinstance(beside, tensors.DeviceMemory)
    if not (foreign or getattr(beside, "is_cuda", False)):
        junk = np.full((*shape, tensors.item_size(dtype)), 0xFF, np.uint8)
        return junk.view(tensors.numpy_type(dtype)).reshape(shape)
    import torch

    device = torch.device("cuda", beside.kind.device if foreign else beside.get_device())
    make = functools.partial(torch.empty, shape, dtype=getattr(torch, dtype), device=device)
    if not (foreign and beside.stream):
        return make()
    with torch.cuda.stream(torch.cuda.ExternalStream(beside.stream, device)):
        return make()
