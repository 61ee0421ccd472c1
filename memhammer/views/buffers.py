"""What differs between PyTorch's memory and NumPy's. A buffer is a 1-D tensor without gaps."""

from __future__ import annotations

import functools
import mmap
import sys
from typing import Any

import numpy as np

from memhammer.layout import Layout
from memhammer.runtime.tensors import numpy_type


def _torch(tensor: Any) -> Any:
    """The module, if this is one of its tensors."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(tensor, torch.Tensor) else None


@functools.cache
def dtype_name(dtype: Any) -> str:
    """'float16', from that string or from either library's type."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        return str(dtype)


@functools.cache
def _dtype_in(torch: Any, name: str) -> Any:
    """PyTorch's type of that name, or NumPy's if `torch` is None."""
    try:
        dtype = getattr(torch, name) if torch else numpy_type(name)
    except (AttributeError, TypeError):
        dtype = None
    if not isinstance(dtype, torch.dtype if torch else np.dtype):
        raise TypeError(f"'dtype' is {name}, which {'PyTorch' if torch else 'NumPy'} does not have")
    return dtype


def address(tensor: Any) -> int:
    return int(tensor.data_ptr() if _torch(tensor) else tensor.ctypes.data)


def split(tensor: Any, name: str) -> tuple[Any, Layout]:
    """A tensor's memory from its lowest element to its highest, and its layout there."""
    if torch := _torch(tensor):
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise ValueError(f"'{name}' is sparse, nested or quantized, so it has no plain strides")
        if tensor.is_conj() or tensor.is_neg():
            raise ValueError(
                f"'{name}' has a pending conjugation or negation that its memory does not hold; "
                "call resolve_conj() and resolve_neg()"
            )
        layout = Layout.strided(tensor.shape, tensor.stride())
        return tensor.as_strided((layout.span,), (1,)), layout
    if isinstance(tensor, bytes | bytearray | memoryview | mmap.mmap):
        tensor = np.asarray(memoryview(tensor))
    elif not isinstance(tensor, np.ndarray):
        if not hasattr(tensor, "__dlpack__"):
            raise TypeError(
                f"'{name}' must be a tensor, an array or a view, not {type(tensor).__name__}"
            )
        import torch as library

        return split(library.utils.dlpack.from_dlpack(tensor), name)
    tensor, size = np.asarray(tensor), tensor.itemsize
    if tensor.dtype.kind in "OSUTMm" or tensor.dtype.names or not tensor.dtype.isnative:
        raise TypeError(f"'{name}' must hold numbers in native byte order, not {tensor.dtype}")
    if any(n > 1 and step % size for n, step in zip(tensor.shape, tensor.strides, strict=True)):
        raise ValueError(f"'{name}' has strides that are not whole elements; pass a copy")
    layout = Layout.strided(tensor.shape, [step // size for step in tensor.strides])
    ascending = tensor[(*(slice(None, None, -1 if s < 0 else 1) for s in tensor.strides), ...)]
    return _restrided(ascending, (layout.span,), (1,)), layout


def _restrided(array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    # as_strided cannot carry ml_dtypes' types, so it gets their bytes.
    size = array.itemsize
    raw = np.lib.stride_tricks.as_strided(
        array.view(f"V{size}"), shape, [s * size for s in strides]
    )
    return raw.view(array.dtype)


def join(buffer: Any, layout: Layout) -> Any:
    """The tensor with a dimension for each of the layout's components."""
    shape, strides = layout.flattened
    if not _torch(buffer):
        return _restrided(buffer[layout.origin :], shape, strides)
    if layout.origin:
        raise ValueError("a PyTorch tensor cannot have negative strides; copy with kernels.permute")
    return buffer.as_strided(shape, tuple(map(abs, strides)))


def retyped(buffer: Any, dtype: str) -> Any:
    """The same bytes as whole elements of another type."""
    wanted = _dtype_in(_torch(buffer), dtype)
    if wanted == buffer.dtype:
        return buffer
    if not buffer.shape[0]:
        return empty(buffer, 0, dtype)
    if address(buffer) % wanted.itemsize:
        raise ValueError(
            f"the buffer's address is not a multiple of {dtype}'s {wanted.itemsize} bytes"
        )
    if wanted.itemsize == buffer.itemsize:
        return buffer.view(wanted)
    raw = buffer.view(_dtype_in(_torch(buffer), "uint8"))
    return raw[: len(raw) - len(raw) % wanted.itemsize].view(wanted)


def empty(like: Any, count: int, dtype: str) -> Any:
    """A new buffer in the same library and on the same device."""
    kind = _dtype_in(torch := _torch(like), dtype)
    return like.new_empty(count, dtype=kind) if torch else np.empty(count, kind)
