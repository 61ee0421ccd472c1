"""Run a TVM module's functions by our own launcher or the simulator.

A module describes itself in the file format of `runtime/image.py`, so it needs nothing from the
process that built it.
"""

from __future__ import annotations

import base64
import ctypes
import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from memhammer._tvm_runtime import rocm_memory_is_the_hosts
from memhammer.arch import lookup
from memhammer.compiler import Build
from memhammer.definition.images import CachedImage
from memhammer.runtime import image, tensors
from memhammer.runtime.image import StoredImage
from memhammer.runtime.program import EXECUTOR, Program
from memhammer.runtime.sequence import Host, ProgramSequence
from memhammer.tvm_pipeline.hosts import symbol_of

_FORMAT = 1
_CODE = "(code)"  # the image that holds the one code object; the kernels' own hold none
_DEVICES = tvm_ffi.DLDeviceType

_built_here: dict[str, Mapping[str, Sequence[Build]]] = {}  # by digest, till they are first called
_functions: dict[str, dict[str, Any]] = {}


def digest_of(description: bytes) -> str:
    return hashlib.sha256(description).hexdigest()[:32]


def describe(builds: Mapping[str, Sequence[Build]], code: bytes | None) -> bytes:
    """The source is for the simulator. Without `code`, a launch compiles it."""
    functions, images = {}, {}
    for name, each in builds.items():
        first, symbols = each[0], list(map(symbol_of, each))
        source = tvm.ir.save_json(first.source.without_attr("target")).encode()
        functions[name] = {
            "source": base64.b64encode(zlib.compress(source)).decode(),
            "host": None if first.part is None else first.host,
            "kernels": symbols,
        }
        for symbol, build in zip(symbols, each, strict=True):
            launch = build.block, build.dynamic_lds, build.signature
            images[symbol] = StoredImage(symbol, build.arch, *launch, (b"", b""))
    if code:
        parts = zlib.compress(code), zlib.compress(b"")
        images[_CODE] = dataclasses.replace(images[symbols[0]], parts=parts)
    description = image.encode({"format": _FORMAT, "functions": functions}, images)
    _built_here.clear()  # only the latest module's, so that plans do not pile up
    _built_here[digest_of(description)] = builds
    return description


def function_of(digest: str, description: ctypes.c_void_p, name: str) -> Any:
    """What runs the function `name` of the module that has this description."""
    if digest not in _functions:
        text = ctypes.string_at(description)
        _functions[digest] = _load(base64.b64decode(text), _built_here.pop(digest, {}))
    return _functions[digest][name]


def _load(description: bytes, built: Mapping[str, Sequence[Build]]) -> dict[str, Any]:
    try:
        about, images = image.decode(description)
        if about["format"] != _FORMAT:
            raise ValueError(f"has format {about['format']}, and this memhammer reads {_FORMAT}")
    except ValueError as error:
        raise ValueError(f"this module's description {error}: build it again") from None

    def start(name: str, part: int | None, arch: str) -> Build:
        if name in built:
            return built[name][part or 0]
        source = zlib.decompress(base64.b64decode(about["functions"][name]["source"]))
        return Build(tvm.ir.load_json(source.decode()), name, lookup(arch), part)

    functions = {}
    for name, entry in about["functions"].items():
        kernels = []
        for part, stored in enumerate(images[symbol] for symbol in entry["kernels"]):
            build = functools.partial(start, name, part if entry["host"] else None, stored.arch)
            code = images.get(_CODE)
            whole = code and dataclasses.replace(stored, parts=code.parts)
            kernels.append(_Kernel(stored.arch, build, bundled=whole))
        host = entry["host"] and Host(*entry["host"])
        program = ProgramSequence(name, host, kernels) if host else Program(kernels[0])
        functions[name] = tvm_ffi.convert(functools.partial(_call, program))
    return functions


class _Kernel(CachedImage):
    @property
    def assembly(self) -> str:
        """The description holds none."""
        return self.build.assembly


def _call(program: Callable[..., None], *args: Any) -> None:
    program(*(_tensor(arg) if isinstance(arg, tvm_ffi.Tensor) else arg for arg in args))


def _tensor(tensor: Any) -> Any:
    device, dtype = tensor.device, str(tensor.dtype)
    kind = tensors.TensorType(dtype, tuple(tensor.shape), tuple(tensor.strides), device.index)
    if min(kind.strides, default=0) < 0:
        raise ValueError("a tensor has negative strides; pass a copy")
    where = device.dlpack_device_type()
    simulated = where == _DEVICES.kDLROCM and EXECUTOR.get() and rocm_memory_is_the_hosts()
    if where in (_DEVICES.kDLROCM, _DEVICES.kDLCUDA) and not simulated:
        return tensors.DeviceMemory(kind, tensor.data_ptr(), tvm_ffi.get_raw_stream(device))
    if where != _DEVICES.kDLCPU and not simulated:
        raise ValueError(f"a tensor is on the device {device}, which cannot run kernels")
    size, element = tensors.item_size(dtype), tensors.numpy_type(dtype)
    if not kind.span:
        return np.empty(kind.shape, element)
    memory = memoryview((ctypes.c_char * (kind.span * size)).from_address(tensor.data_ptr()))
    return np.ndarray(kind.shape, element, memory, strides=[step * size for step in kind.strides])
