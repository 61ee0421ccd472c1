"""Load a binary on a GPU and launch it on PyTorch's current stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from memhammer.runtime import drivers, resident, tensor_maps
from memhammer.runtime.image import Dim3, Image
from memhammer.runtime.signature import GRID_LIMITS, Param
from memhammer.runtime.tensors import item_size

# `struct` packs these from Python numbers. Scalars of other types are given as bytes.
CODES = {
    "bool": "?",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}
Bound = tuple[str, drivers.Launch]  # a kernel's name, and a launch that lacks nothing


@functools.cache
def arch_of(device: int) -> str:
    import torch

    return drivers.driver().arch(torch.cuda.get_device_properties(device))


def _stream_getter() -> Callable[[int], int]:
    """The public way builds an object for each call, which takes longer than a launch."""
    import torch

    def public(device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    return getattr(torch._C, "_cuda_getCurrentRawStream", public)


def argument_layout(params: Sequence[Param]) -> struct.Struct:
    """Each argument lies at the next multiple of its own size."""
    layout = "<"
    for param in params:
        dtype = param.dtype if param.shape is None else "uint64"
        size = item_size(dtype)
        layout += "x" * (-struct.calcsize(layout) % size) + CODES.get(dtype, f"{size}s")
    return struct.Struct(layout)


@functools.cache
def _load(binary: bytes, name: str, shared: int, device: int) -> tuple[int | None, ctypes.c_void_p]:
    """Nothing is ever unloaded, as a captured graph may outlive the program."""
    driver = drivers.driver()
    context = driver.context(device)
    with driver.inside(context):
        return context, driver.load(binary, name, shared)


def _arguments(size: int) -> tuple[Any, Any]:
    """A buffer for a launch's arguments, and the list that leads the driver to it and owns it."""
    buffer, length = ctypes.create_string_buffer(size), ctypes.c_size_t(size)
    extra: Any = (ctypes.c_void_p * 5)(
        drivers.BUFFER_POINTER,
        ctypes.addressof(buffer),
        drivers.BUFFER_SIZE,
        ctypes.addressof(length),
        drivers.driver().END,
    )
    extra.owned = buffer, length
    return buffer, extra


class _Scratch(threading.local):
    """What a launch hands to the driver by address. Each thread has its own."""

    def __init__(self, size: int) -> None:
        self.arguments = _arguments(size)
        context = drivers.driver().Context()
        self.context = context, ctypes.byref(context)


class Kernel:
    """An image on one device."""

    def __init__(self, image: Image, device: int) -> None:
        if arch_of(device) not in (image.arch, f"{image.arch}a"):
            raise ValueError(
                f"'{image.name}' was compiled for {image.arch}, but the GPU is {arch_of(device)}"
            )
        self.name, self.block = image.name, image.block
        self.tail, self.early = (*image.block, image.dynamic_lds), image.signature.early
        self.driver, self.device, self.stream_of = drivers.driver(), device, _stream_getter()
        self.context, self.function = _load(image.binary, self.name, image.dynamic_lds, device)
        params = (*image.signature.params, *image.signature.symbols)
        self.counters = None
        if image.signature.resident:
            import torch

            self.units = torch.cuda.get_device_properties(device).multi_processor_count
            self.counters = resident.counters_of(self.function.value)
            params += (Param("counter", "int32"),)
        self.layout, self.maps_for = argument_layout(params), None
        if image.signature.tensor_maps:
            self.maps_for = tensor_maps.tensor_maps_of(image.signature)
            with self.driver.inside(self.context):
                self.layout = tensor_maps.with_maps(self.layout, self.function, len(params))
        self.scratch = _Scratch(self.layout.size)
        most = (self.driver.MOST_THREADS // threads for threads in self.block)
        x, y, z = map(min, GRID_LIMITS, most)
        self.grid_limits = x, y, z

    def check(self, grid: Dim3) -> None:
        if any(size > most for size, most in zip(grid, self.grid_limits, strict=True)):
            raise ValueError(
                f"these arguments need a grid of {grid} workgroups of {self.block} threads, and "
                f"{self.driver.NAME} allows {self.driver.MOST_THREADS} threads along an axis"
            )

    def launch(self, grid: Dim3, values: Sequence[Any], stream: int = 0) -> None:
        stream = stream or self.stream_of(self.device)
        self.run([self.bind(grid, values, stream, self.scratch.arguments)])

    def bind(self, grid: Dim3, values: Sequence[Any], stream: int, memory: Any = None) -> Bound:
        """With no `memory` lent, the launch has its own, and any thread may run it at any time."""
        if not (counters := self.counters):
            return self.name, self._bind(grid, values, stream, memory)

        def with_counter(number: int, memory: Any = None) -> drivers.Launch:
            size = grid[0] if number == resident.NONE else min(grid[0], self.units)
            return self._bind((size, 1, 1), (*values, number), stream, memory)

        eager = with_counter(counters.of_stream(stream), memory)
        return self.name, lambda: (
            with_counter(counters.unused()) if resident.is_capturing(stream) else eager
        )()

    def _bind(self, grid: Dim3, values: Sequence[Any], stream: int, memory: Any) -> drivers.Launch:
        buffer, extra = memory or _arguments(self.layout.size)
        if self.maps_for:
            values = (*values, self.maps_for(values))
        self.layout.pack_into(buffer, 0, *values)
        return self.driver.bind(self.function, grid + self.tail, stream, extra, self.early)

    def run(self, launches: Sequence[Bound]) -> None:
        """Launches of any kernels on this one's device."""
        driver, (context, address) = self.driver, self.scratch.context
        if driver.get_context(address) or context.value != self.context:
            with driver.inside(self.context):
                return self._run(launches)
        self._run(launches)

    def _run(self, launches: Sequence[Bound]) -> None:
        for name, launch in launches:
            if status := launch():
                self.driver.check(status, f"the launch of '{name}'")
