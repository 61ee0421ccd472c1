"""Load and launch a binary through the CUDA driver, on PyTorch's current stream."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from memhammer.runtime.tensors import numpy_type

if TYPE_CHECKING:
    from memhammer.runtime.program import Image

_MAX_DYNAMIC_SHARED_SIZE = 8
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return driver


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def arch_of(device: int) -> str:
    import torch

    major, minor = torch.cuda.get_device_capability(device)
    return {8: "sm_80", 9: "sm_90a"}.get(major, f"sm_{major}{minor}")


class Kernel:
    def __init__(self, image: Image, device: int) -> None:
        import torch

        if image.arch.rstrip("a") != arch_of(device).rstrip("a"):
            raise ValueError(
                f"the program was compiled for {image.arch}, but the GPU is {arch_of(device)}"
            )
        self.image, self.device, self.torch = image, device, torch
        module, self.function = ctypes.c_void_p(), ctypes.c_void_p()
        with torch.cuda.device(device):
            _check(_driver().cuModuleLoadData(ctypes.byref(module), image.binary))
            _check(
                _driver().cuModuleGetFunction(
                    ctypes.byref(self.function), module, image.name.encode()
                )
            )
            _check(
                _driver().cuFuncSetAttribute(
                    self.function, _MAX_DYNAMIC_SHARED_SIZE, image.dynamic_lds
                )
            )
        params = (*image.signature.params, *image.signature.symbols)
        self.sizes = [8 if p.shape is not None else numpy_type(p.dtype).itemsize for p in params]

    def launch(self, grid: tuple[int, int, int], values: Sequence[Any]) -> None:
        packed = bytearray()
        for size, value in zip(self.sizes, values, strict=True):
            packed += bytes(-len(packed) % size)
            packed += struct.pack("<Q", value) if isinstance(value, int) else value.tobytes()
        buffer, length = ctypes.create_string_buffer(bytes(packed)), ctypes.c_size_t(len(packed))
        extra = (ctypes.c_void_p * 5)(
            _BUFFER_POINTER, ctypes.addressof(buffer), _BUFFER_SIZE, ctypes.addressof(length), _END
        )
        with self.torch.cuda.device(self.device):
            stream = self.torch.cuda.current_stream().cuda_stream
            image = self.image
            _check(
                _driver().cuLaunchKernel(
                    self.function, *grid, *image.block, image.dynamic_lds, stream, None, extra
                )
            )
