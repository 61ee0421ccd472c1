"""One view of PyTorch tensors, NumPy arrays and other DLPack tensors."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import ml_dtypes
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


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _as_array(value: Any, name: str) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    raise TypeError(
        f"'{name}' must be a PyTorch tensor or a NumPy array, not {type(value).__name__}"
    )


def describe(value: Any, name: str) -> tuple[TensorType, int]:
    """The tensor's type and address."""
    if _is_torch(value):
        if not (value.is_cuda or value.is_cpu):
            raise ValueError(
                f"'{name}' is on the device '{value.device}', which cannot run kernels"
            )
        kind = TensorType(
            str(value.dtype)[6:], tuple(value.shape), value.stride(), value.get_device()
        )
        return kind, value.data_ptr()
    array = _as_array(value, name)
    if (
        any(stride < 0 or stride % array.itemsize for stride in array.strides)
        or not array.dtype.isnative
    ):
        raise ValueError(
            f"'{name}' has negative or fractional strides, or foreign byte order; pass a copy"
        )
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return TensorType(array.dtype.name, array.shape, strides, CPU), array.ctypes.data


def is_read_only(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


def flat_view(value: Any, kind: TensorType) -> NDArray[Any]:
    """A CPU tensor's memory from its first element to its last, without a copy."""
    if not kind.span:
        return np.empty(0, numpy_type(kind.dtype))
    if _is_torch(value):
        raw = value.detach().as_strided((kind.span,), (1,)).view(sys.modules["torch"].uint8)
        return raw.numpy().view(numpy_type(kind.dtype))  # type: ignore[no-any-return]
    array = _as_array(value, "")
    bits = array.view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, (kind.span,), (array.itemsize,)).view(array.dtype)
