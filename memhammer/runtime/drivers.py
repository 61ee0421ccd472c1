"""CUDA's driver and HIP's runtime behind one interface. Only what differs is written twice."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any, ClassVar

# The grid's three sizes, the workgroup's three, and the bytes of dynamic shared memory.
Shape = tuple[int, ...]
Launch = Callable[[], int]  # gives a status

BUFFER_POINTER, BUFFER_SIZE = 1, 2  # {CU,HIP}_LAUNCH_PARAM_BUFFER_{POINTER,SIZE}
_CAPTURE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed
_MAX_DYNAMIC_SHARED_SIZE = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_CONFIG = struct.Struct("<7I4xQQI4x")  # CUlaunchConfig
# A CUlaunchAttribute that turns on CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_EARLY = ctypes.create_string_buffer(struct.pack("<i4xi60x", 6, 1))


class Driver:
    """A thread's calls go to its current context. On HIP, a context is a device's number."""

    NAME: ClassVar[str]
    PREFIX: ClassVar[str]  # of the functions that are otherwise named alike
    END: ClassVar[int]  # closes the list of launch parameters
    MOST_THREADS: ClassVar[int]  # along one axis of a grid
    Context: ClassVar[type[c_void_p] | type[c_int]]

    def __init__(self, library: ctypes.CDLL, get: str, put: str, launch: str) -> None:
        self.library = library
        self.get_context, self.set_context, self.launch = (library[n] for n in (get, put, launch))

    def arch(self, properties: Any) -> str:
        """The architecture of a device that PyTorch describes."""
        raise NotImplementedError

    def context(self, device: int) -> int | None:
        """The context that PyTorch uses on this device."""
        raise NotImplementedError

    def explain(self, status: int) -> bytes | None:
        raise NotImplementedError

    def allow_shared(self, function: c_void_p, size: int) -> None:
        """Let launches of the function ask for this much shared memory."""

    def bind(self, function: Any, shape: Shape, stream: int, extra: Any, early: bool) -> Launch:
        """`extra` leads to the arguments."""
        return functools.partial(self.launch, function, *shape, c_void_p(stream), None, extra)

    def check(self, status: int, action: str) -> None:
        if status:
            text = (self.explain(status) or b"unknown error").decode(errors="replace")
            raise RuntimeError(f"{self.NAME} error {status} in {action}: {text}")

    def call(self, name: str, *args: Any) -> None:
        self.check(self.library[self.PREFIX + name](*args), self.PREFIX + name)

    @contextlib.contextmanager
    def inside(self, context: int | None) -> Iterator[None]:
        before = self.Context()
        self.check(self.get_context(byref(before)), self.get_context.__name__)
        self.check(self.set_context(self.Context(context or 0)), self.set_context.__name__)
        try:
            yield
        finally:
            self.set_context(before)

    def load(self, binary: bytes, name: str, shared: int) -> c_void_p:
        """A kernel's handle in the current context. A graph capture under way is not disturbed."""
        module, function, mode = c_void_p(), c_void_p(), c_int(_CAPTURE_RELAXED)
        self.call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            self.call("ModuleLoadData", byref(module), binary)
            self.call("ModuleGetFunction", byref(function), module, name.encode())
            self.allow_shared(function, shared)
        finally:
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))
        return function


class Cuda(Driver):
    NAME, PREFIX, END, MOST_THREADS, Context = "CUDA", "cu", 0, 1 << 41, c_void_p

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library, "cuCtxGetCurrent", "cuCtxSetCurrent", "cuLaunchKernel")

    def arch(self, properties: Any) -> str:
        major, minor = properties.major, properties.minor
        return {8: "sm_80", 9: "sm_90a"}.get(major, f"sm_{major}{minor}")

    def context(self, device: int) -> int | None:
        handle, context = c_int(), c_void_p()
        self.call("DeviceGet", byref(handle), device)
        self.call("DevicePrimaryCtxRetain", byref(context), handle)
        return context.value

    def explain(self, status: int) -> bytes | None:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return text.value

    def allow_shared(self, function: c_void_p, size: int) -> None:
        status = self.library.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE, size)
        self.check(status, f"asking for {size} bytes of shared memory")

    def bind(self, function: Any, shape: Shape, stream: int, extra: Any, early: bool) -> Launch:
        if not early:
            return super().bind(function, shape, stream, extra, early)
        config = _CONFIG.pack(*shape, stream, ctypes.addressof(_EARLY), 1)
        return functools.partial(self.library.cuLaunchKernelEx, config, function, None, extra)


class Hip(Driver):
    """Code objects declare their LDS, so there is nothing to allow."""

    NAME, PREFIX, END, MOST_THREADS, Context = "HIP", "hip", 3, (1 << 32) - 1, c_int

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library, "hipGetDevice", "hipSetDevice", "hipModuleLaunchKernel")
        library.hipGetErrorString.restype = c_char_p

    def arch(self, properties: Any) -> str:
        # Our code objects suit any setting of the features in "gfx942:sramecc+:xnack-".
        return str(properties.gcnArchName).partition(":")[0]

    def context(self, device: int) -> int | None:
        return device

    def explain(self, status: int) -> bytes | None:
        self.library.hipGetLastError()  # or PyTorch would blame its own next kernel
        text: bytes | None = self.library.hipGetErrorString(status)
        return text


def _loaded_hip(torch_folder: Path) -> str:
    """A second copy of HIP would know nothing of PyTorch's memory and streams, so load none."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    files = dict.fromkeys(Path(line.split(maxsplit=5)[-1]) for line in lines)
    found = [file for file in files if file.name.startswith("libamdhip64")]
    if not found:
        raise RuntimeError("this PyTorch is built for ROCm, but it has not loaded libamdhip64")
    return str(min(found, key=lambda file: not file.is_relative_to(torch_folder)))


@functools.cache
def driver() -> Driver:
    """The one that this build of PyTorch runs on."""
    import torch

    if torch.version.hip:
        return Hip(ctypes.CDLL(_loaded_hip(Path(torch.__file__).resolve().parent)))
    return Cuda(ctypes.CDLL("libcuda.so.1"))
