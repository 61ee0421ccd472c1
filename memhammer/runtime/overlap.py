"""Whether strided tensors share memory, by NumPy's exact solver. No element is touched."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memhammer.runtime.tensors import TensorType, item_size

_ORIGIN = 1 << 61
_EFFORT = 100_000  # layouts that defeat the solver count as overlapping


def _outline(kind: TensorType, start: int) -> NDArray[Any]:
    size = item_size(kind.dtype)
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (_ORIGIN + start, True),
        "shape": kind.shape,
        "strides": tuple(stride * size for stride in kind.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: NDArray[Any], second: NDArray[Any]) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@functools.lru_cache(maxsize=1024)
def overlap(first: TensorType, second: TensorType, distance: int) -> bool:
    """The second starts `distance` bytes after the first."""
    return _share(_outline(first, 0), _outline(second, distance))


def overlaps_itself(kind: TensorType) -> bool:
    """Two indices first differ in some dimension, and can be shifted until one has 0 there."""
    rest = _outline(kind, 0)
    while rest.ndim and rest.size:
        if _share(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False
