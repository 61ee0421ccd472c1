"""The tensor maps through which a kernel copies boxes on Hopper.

Each map spans the whole address space as bytes: a box's coordinates are the low bits of its
address, row 0, and the high bits. So a map depends on no pointer, and one serves all launches with
its stride.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from memhammer.runtime import drivers
from memhammer.runtime.formulas import evaluate, names_in
from memhammer.runtime.signature import Signature

_SIZE, _ALIGN = 128, 64  # of a CUtensorMap
_LOW_BITS = 30  # as in backend/nvptx.py
_STRIDE_LIMIT = 1 << 40
_UINT8, _NO_INTERLEAVE, _L2_PROMOTION_128B, _ZERO_FILL = 0, 0, 2, 0
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by a box's width in bytes


@functools.lru_cache(maxsize=1024)
def _encode(stride: int, rows: int, width: int) -> bytes:
    if not 0 < stride < _STRIDE_LIMIT:  # the kernel makes the same test, and does without the map
        return bytes(_SIZE)
    memory = ctypes.create_string_buffer(_SIZE + _ALIGN)
    address = ctypes.addressof(memory) + -ctypes.addressof(memory) % _ALIGN
    sizes = (ctypes.c_uint64 * 3)(2 << _LOW_BITS, rows, 1 << 57 - _LOW_BITS)
    strides = (ctypes.c_uint64 * 2)(stride, 1 << _LOW_BITS)
    box, steps = (ctypes.c_uint32 * 3)(width, rows, 1), (ctypes.c_uint32 * 3)(1, 1, 1)
    options = _NO_INTERLEAVE, _SWIZZLES[width], _L2_PROMOTION_128B, _ZERO_FILL
    geometry = 3, None, sizes, strides, box, steps
    drivers.driver().call(
        "TensorMapEncodeTiled", ctypes.c_void_p(address), _UINT8, *geometry, *options
    )
    return ctypes.string_at(address, _SIZE)


def with_maps(layout: struct.Struct, function: ctypes.c_void_p, position: int) -> struct.Struct:
    """The arguments, and then the maps. ptxas aligns those in a space that starts elsewhere."""
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    found = ctypes.byref(offset), ctypes.byref(size)
    drivers.driver().call("FuncGetParamInfo", function, ctypes.c_size_t(position), *found)
    return struct.Struct(f"{layout.format}{offset.value - layout.size}x{size.value}s")


def tensor_maps_of(signature: Signature) -> Callable[[Sequence[Any]], bytes]:
    """From a launch's values to the maps that follow them."""
    names = [param.name for param in (*signature.params, *signature.symbols)]
    read = [*{name for stride, *_ in signature.tensor_maps for name in names_in(stride)}]
    positions = [names.index(name) for name in read]

    @functools.lru_cache(maxsize=256)
    def encoded(*scalars: int) -> bytes:
        known = dict(zip(read, map(int, scalars), strict=True))
        return b"".join(_encode(evaluate(s, known), *box) for s, *box in signature.tensor_maps)

    return lambda values: encoded(*[values[position] for position in positions])
