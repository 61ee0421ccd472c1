"""Repeat a function's launches without running the Python that chose them.

A model makes the same call in every layer. The second call of a kind is watched, and later ones
only allocate the same temporaries and launch the same kernels at the new addresses.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memhammer.runtime import tensors
from memhammer.runtime.gpu import Kernel
from memhammer.runtime.image import Dim3
from memhammer.runtime.program import EXECUTOR, WATCHED, Program

TENSOR_CLASSES = {torch.Tensor, torch.nn.Parameter}
_ALIGNMENT = 16  # a call may depend on its addresses only modulo this
_MOST_KINDS = 1024
_SEEN, _UNREPEATABLE = "seen", "unrepeatable"


@dataclass(frozen=True)
class _Recording:
    """Tensors are numbered: first those given, then the temporaries."""

    device: torch.device
    temporaries: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    apart: list[tuple[int, int, int, int]]  # as in `Geometry`, for the given tensors
    same: list[tuple[int, int]]  # given tensors that had one address, and so cannot be told apart
    # Each with its values, and (position among those, tensor) for the addresses.
    launches: list[tuple[Kernel, Dim3, tuple[Any, ...], list[tuple[int, int]]]]
    result: int | None

    def suits(self, addresses: Sequence[int]) -> bool:
        for i, j, low, high in self.apart:
            if low < addresses[j] - addresses[i] < high:
                return False
        for i, j in self.same:
            if addresses[i] != addresses[j]:
                return False
        return 0 not in addresses

    def play(self, held: list[torch.Tensor], addresses: list[int]) -> torch.Tensor | None:
        for shape, strides, dtype in self.temporaries:
            held.append(torch.empty_strided(shape, strides, dtype=dtype, device=self.device))
            addresses.append(held[-1].data_ptr())
        for kernel, grid, recorded, places in self.launches:
            values = [*recorded]
            for position, tensor in places:
                values[position] = addresses[tensor]
            kernel.launch(grid, values)
        return None if self.result is None else held[self.result]


class Replayer:
    """For a function whose only work on the GPU is to make empty tensors and to call programs.

    That work must follow from the tensors' types, shapes and strides, the other arguments' values
    and the `setting`. Where a call gives any sign of more, the function is simply run.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._known: dict[Hashable, _Recording | str] = {}

    def __call__(self, setting: Hashable, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if EXECUTOR.get() or WATCHED.get() is not None:
            return self._function(*args, **options)
        kind, given, addresses = [setting, *options], [], []
        try:
            for arg in (*args, *options.values()):
                if type(arg) in TENSOR_CLASSES:
                    given.append(arg)
                    addresses.append(address := arg.data_ptr())
                    kind += arg.dtype, arg.shape, arg.stride(), arg.get_device()
                    kind += address % _ALIGNMENT, arg.is_neg(), arg.requires_grad
                else:
                    kind += type(arg), tuple(arg) if type(arg) is list else arg
            key = (*kind, len(set(addresses)))
            known = self._known.get(key)
        except (RuntimeError, TypeError):  # a tensor without memory, or a value without a hash
            known = _UNREPEATABLE
        if isinstance(known, _Recording) and known.suits(addresses):
            return known.play(given, addresses)
        if known is _SEEN:
            return self._watch(key, given, args, options)
        if known is None and all(map(_is_plain, (*args, *options.values()))):
            if len(self._known) >= _MOST_KINDS:
                self._known.clear()
            self._known[key] = _SEEN
        return self._function(*args, **options)

    def _watch(
        self, key: Hashable, given: list[Any], args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        calls: list[tuple[Program, Sequence[Any]]] = []
        token = WATCHED.set(calls)
        try:
            result = self._function(*args, **options)
        finally:
            WATCHED.reset(token)
        self._known[key] = _record(given, calls, result) or _UNREPEATABLE
        return result


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(type(part) is int for part in value)
    plain = (int, float, str, enum.Enum, torch.dtype)
    return value is None or type(value) in TENSOR_CLASSES or isinstance(value, plain)


def _extent(tensor: torch.Tensor) -> int:
    return tensors.describe(tensor, "")[0].span * tensor.element_size()


def _record(
    given: Sequence[torch.Tensor], calls: Sequence[tuple[Program, Sequence[Any]]], result: Any
) -> _Recording | None:
    held, written, launches = list(given), set(), []
    numbers = {tensor.data_ptr(): number for number, tensor in enumerate(given)}
    storages = {tensor.untyped_storage().data_ptr() for tensor in given}
    if not calls or not all(tensor.is_cuda and tensor.numel() for tensor in given):
        return None
    for program, args in calls:
        if not (launch := program._prepare(args)):
            return None
        places = []
        for position, param in enumerate(program._image.signature.params):
            if param.shape is None:
                continue
            tensor = args[position]
            if tensor.data_ptr() not in numbers:
                storage = tensor.untyped_storage().data_ptr()
                if not param.written or storage in storages:  # not a new, empty tensor
                    return None
                numbers[tensor.data_ptr()] = len(held)
                held.append(tensor)
                storages.add(storage)
            number = numbers[tensor.data_ptr()]
            if param.align > _ALIGNMENT or _extent(tensor) > _extent(held[number]):
                return None
            places.append((position, number))
            written |= {number} if param.written else set()
        launches.append((*launch, places))
    returned = numbers.get(result.data_ptr()) if type(result) in TENSOR_CLASSES else None
    if result is not None:
        if returned is None or result.requires_grad or _extent(result) != _extent(held[returned]):
            return None
        if returned < len(given) and result is not given[returned]:
            return None
        held[returned] = result
    extents = list(map(_extent, given))
    return _Recording(
        held[0].device,
        [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in held[len(given) :]],
        [
            (i, j, -extents[j], extents[i])
            for j in range(len(given))
            for i in range(j)
            if i in written or j in written
        ],
        [(i, j) for i, tensor in enumerate(given) if (j := numbers[tensor.data_ptr()]) != i],
        launches,
        returned,
    )
