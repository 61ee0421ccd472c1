"""One view of PyTorch tensors, NumPy arrays and other DLPack tensors."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CPU = -1


class TensorType(NamedTuple):
    """All that a launch depends on, the address aside."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: int  # a GPU's number, or CPU

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in pairs)


class DeviceMemory(NamedTuple):
    """A tensor on a GPU that PyTorch need not know of, as TVM hands one over."""

    kind: TensorType
    address: int
    stream: int  # to launch on; 0 for PyTorch's current one


@functools.cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype == "bool" or hasattr(np, dtype):
        return np.dtype(dtype)
    import ml_dtypes  # takes up to a second, so a launch on a GPU does without it

    return np.dtype(getattr(ml_dtypes, dtype, dtype))


@functools.cache
def item_size(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def outside_graph(function: Callable[..., Any]) -> Any:
    """`torch.compile` ends its graph at the function, and does not follow it into the compiler."""
    return sys.modules["torch"].compiler.disable(function)


def adopt(value: Any, name: str) -> Any:
    """The same memory as a PyTorch tensor or a NumPy array."""
    if is_torch(value) or isinstance(value, np.ndarray | DeviceMemory):
        return value
    if hasattr(value, "_as_argument"):  # a view
        return value.memory
    if not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"'{name}' must be a PyTorch tensor or a NumPy array, not {type(value).__name__}"
        )
    import torch

    try:
        return torch.utils.dlpack.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"'{name}' cannot be shared through DLPack: {error}") from error


def describe(value: Any, name: str) -> tuple[TensorType, int]:
    """The type and address of what `adopt` returned."""
    if is_torch(value):
        return _describe_tensor(value, name)
    if isinstance(value, DeviceMemory):
        return value.kind, value.address
    steps = [
        stride if size > 1 and value.size else abs(stride)
        for size, stride in zip(value.shape, value.strides, strict=True)
    ]
    if not value.itemsize or not value.dtype.isnative:
        raise TypeError(f"'{name}' has the type {value.dtype.str}, which no kernel takes")
    if any(step < 0 or step % value.itemsize for step in steps):
        raise ValueError(f"'{name}' has negative or fractional strides; pass a copy")
    strides = tuple(step // value.itemsize for step in steps)
    return TensorType(value.dtype.name, value.shape, strides, CPU), value.ctypes.data


def _describe_tensor(value: Any, name: str) -> tuple[TensorType, int]:
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"'{name}' is on the device '{value.device}', which cannot run kernels")
    if value.is_nested or value.layout is not sys.modules["torch"].strided:
        raise TypeError(f"'{name}' must be an ordinary strided tensor, not a sparse or nested one")
    if value.is_neg():
        raise ValueError(f"'{name}' is a lazily negated view; pass its .resolve_neg()")
    kind = TensorType(str(value.dtype)[6:], tuple(value.shape), value.stride(), value.get_device())
    try:
        address, held = value.data_ptr(), value.untyped_storage().nbytes()
    except RuntimeError as error:
        raise TypeError(f"'{name}' has no memory of its own: {error}") from error
    if kind.span and held < (value.storage_offset() + kind.span) * value.element_size():
        raise ValueError(f"'{name}' reaches beyond its storage of {held} bytes")
    return kind, address


def is_read_only(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


def flat_view(value: Any, kind: TensorType) -> NDArray[Any]:
    """A CPU tensor's memory from its first element to its last, without a copy."""
    if not kind.span:
        return np.empty(0, numpy_type(kind.dtype))
    if is_torch(value):
        raw = value.detach().as_strided((kind.span,), (1,)).view(sys.modules["torch"].uint8)
        return raw.numpy().view(numpy_type(kind.dtype))  # type: ignore[no-any-return]
    bits = np.asarray(value).view(f"u{value.itemsize}")
    flat = np.lib.stride_tricks.as_strided(bits, (kind.span,), (value.itemsize,))
    return np.asarray(flat.view(value.dtype))
