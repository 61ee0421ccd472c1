"""Repeat a function's launches without running the Python that chose them.

A model makes the same call in every layer. The second call of a kind is watched, and later ones
only allocate the same temporaries and launch the same kernels at the new addresses.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from typing import Any

import torch

from memhammer.runtime import tensors
from memhammer.runtime.autograd import increment_version
from memhammer.runtime.gpu import Bound, Kernel
from memhammer.runtime.image import Dim3
from memhammer.runtime.program import EXECUTOR, WATCHED, Picker, Program, picker
from memhammer.runtime.watching import Watcher, storage_of

TENSOR_CLASSES = {torch.Tensor, torch.nn.Parameter}
_ALIGNMENT = 16  # of every tensor in a replayed call, and all that its programs may need
_SPACING = 512  # between temporaries, as PyTorch's allocator would leave
_MOST_KEYS, _MOST_LAYOUTS, _MOST_BOUND = 1024, 8, 4096
_BOUND: dict[Hashable, list[Bound]] = {}  # by recording, stream and addresses
_UNSUITED = object()
# What torch.compile guards its graphs with. It compares class, type, device, shape, strides and
# flags in one call, where reading them from Python would take longer than the launches.
_Guard: Any = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None
)
_address, _has_memory = torch.Tensor.data_ptr, torch._C._has_storage


@dataclass(frozen=True, slots=True, eq=False)
class _Recording:
    """Tensors are numbered: those given, then any new result, then the temporaries."""

    apart: list[tuple[int, int, int, int]]  # as in `Geometry`, for the given tensors
    same: list[tuple[int, int]]  # given tensors that had one address, and so cannot be told apart
    written: Picker  # of the given tensors
    result: int | None
    makers: list[Callable[[], torch.Tensor]]  # of any new result, and of the temporaries together
    offsets: list[int]  # of each temporary in one allocation, and of its end
    # Each with its recorded values, and what picks the new ones from those and the addresses.
    launches: list[tuple[Kernel, Dim3, list[Any], Picker]]

    def suits(self, addresses: Sequence[int]) -> bool:
        for i, j, low, high in self.apart:
            if low < addresses[j] - addresses[i] < high:
                return False
        for i, j in self.same:
            if addresses[i] != addresses[j]:
                return False
        return _are_aligned(addresses)

    def play(self, held: tuple[torch.Tensor, ...]) -> Any:
        """Gives `_UNSUITED`, having launched nothing, if the addresses need a full check."""
        for make in self.makers:
            held += (make(),)
        first = self.launches[0][0]
        key: tuple[Any, ...] = (self, first.stream_of(first.device), *map(_address, held))
        if bound := _BOUND.get(key):
            first.run(bound)
        elif self.suits(key[2:]):
            self._launch(key)
        else:
            return _UNSUITED
        if written := self.written(held):
            increment_version(written)
        return None if self.result is None else held[self.result]

    def _launch(self, key: tuple[Any, ...]) -> None:
        """Addresses that come a second time, as a layer's do in each step, get launches to keep."""
        _, stream, *addresses = key
        if self.offsets[-1]:
            addresses += map(addresses.pop().__add__, self.offsets)
        steps = [(k, grid, pick(recorded + addresses)) for k, grid, recorded, pick in self.launches]
        if len(_BOUND) >= _MOST_BOUND:
            _BOUND.clear()
        if key in _BOUND:
            bound = _BOUND[key] = [k.bind(grid, values, stream) for k, grid, values in steps]
            self.launches[0][0].run(bound)
        else:
            _BOUND[key] = []
            for kernel, grid, values in steps:
                kernel.launch(grid, values)


@dataclass(slots=True)
class _Kind:
    """Calls whose tensors differ only in their addresses."""

    matches: Callable[..., bool]
    zeros: list[tuple[int, float]]  # the place and sign of each 0.0, which a key takes for -0.0
    watched: bool = False
    recording: _Recording | None = None

    def has_signs_of(self, others: Sequence[Any]) -> bool:
        for place, sign in self.zeros:  # noqa: SIM110 (a generator takes longer)
            if math.copysign(1, others[place]) != sign:
                return False
        return True


class Replayer:
    """For a function whose only work on the GPU is to make empty tensors and to call programs.

    That work must follow from the tensors' types, shapes and strides, the other arguments' values
    and the `setting`. Where a call gives any sign of more, the function is simply run.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._kinds: dict[Hashable, list[_Kind]] = {}

    def __call__(self, setting: Hashable, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if EXECUTOR.get() or WATCHED.get() is not None:
            return self._function(*args, **options)
        every = (*args, *options.values()) if options else args
        pick_tensors, pick_others = _sort(*options, *map(type, every))
        given, others = pick_tensors(every), pick_others(every)
        try:
            key = (setting, pick_tensors, given[0].shape, others)
            kinds = self._kinds.get(key, [])
        except (IndexError, RuntimeError, TypeError):  # no tensor, no shape, or no hash
            key = None
        if key is None:
            return self._function(*args, **options)
        for kind in kinds:
            if kind.matches(*given) and (not kind.zeros or kind.has_signs_of(others)):
                if kind.recording and (result := kind.recording.play(given)) is not _UNSUITED:
                    return result
                if not kind.watched and _are_aligned([*map(_address, given)]):
                    return self._watch(kind, given, args, options)
                return self._function(*args, **options)
        result = self._function(*args, **options)
        if given[0].is_cuda and all(map(_is_plain, others)) and all(map(_has_memory, given)):
            if len(self._kinds) >= _MOST_KEYS:
                self._kinds.clear()
            floats = ((i, x) for i, x in enumerate(others) if isinstance(x, float))
            zeros = [(i, math.copysign(1, x)) for i, x in floats if not x]
            self._kinds[key] = [_Kind(_matcher(given), zeros), *kinds][:_MOST_LAYOUTS]
        return result

    def _watch(
        self, kind: _Kind, given: Sequence[Any], args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        calls: list[tuple[Program, Sequence[Any]]] = []
        token = WATCHED.set(calls)
        try:
            with Watcher() as watcher:
                result = self._function(*args, **options)
        finally:
            WATCHED.reset(token)
        made = {*map(storage_of, watcher.made)}
        kind.watched = True
        kind.recording = None if watcher.saw_work else _record(given, calls, result, made)
        return result


@functools.lru_cache(maxsize=256)
def _sort(*form: str | type) -> tuple[Picker, Picker]:
    """For a call's keywords and classes: new pickers of its tensors, and of its other arguments."""
    is_tensor = [part in TENSOR_CLASSES for part in form if not isinstance(part, str)]
    tensors, others = ([i for i, x in enumerate(is_tensor) if x is side] for side in (True, False))
    return picker(tensors), picker(others)


def _matcher(given: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A guard refuses to see one tensor twice, so it is shown the first of each."""
    if _Guard is None:
        kinds = [*map(_kind, given)]
        return lambda *now: [*map(_kind, now)] == kinds
    identities = [*map(id, given)]
    firsts = [*map(identities.index, identities)]
    pick = picker(sorted(set(firsts)))
    guard = _Guard(*pick(given), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guard.check
    if len(set(firsts)) == len(given):
        return check
    return lambda *now: (
        all(now[i] is t for i, t in zip(firsts, now, strict=True)) and check(*pick(now))
    )


def _kind(x: torch.Tensor) -> Hashable:
    """What a guard compares, for a PyTorch that lacks them."""
    if x.is_nested or not _has_memory(x):
        return None
    return type(x), x.dtype, x.device, x.shape, x.stride(), x.requires_grad, x.is_neg(), x.is_conj()


def _are_aligned(addresses: Sequence[int]) -> bool:
    return math.gcd(_ALIGNMENT, *addresses) == _ALIGNMENT and 0 not in addresses


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(type(part) is int for part in value)
    return value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype)


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensors.describe(tensor, "")[0].span * tensor.element_size()


def _record(
    given: Sequence[torch.Tensor],
    calls: Sequence[tuple[Program, Sequence[Any]]],
    result: Any,
    made: set[int],
) -> _Recording | None:
    held, written, launches = list(given), set(), []
    numbers = {tensor.data_ptr(): number for number, tensor in enumerate(given)}
    extents = [*map(_extent, given)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
        return None  # each call adds to autograd's graph
    if not calls or not all(tensor.is_cuda and tensor.numel() for tensor in given):
        return None
    for program, args in calls:
        if not (launch := program._prepare(args)):
            return None
        places = {}
        for position, param in enumerate(program._image.signature.params):
            if param.shape is None:
                continue
            tensor = args[position]
            if tensor.data_ptr() not in numbers:
                if not param.written or storage_of(tensor) not in made:  # not a new, empty tensor
                    return None
                numbers[tensor.data_ptr()] = len(held)
                held.append(tensor)
                extents.append(_extent(tensor))
                made.remove(storage_of(tensor))
            number = numbers[tensor.data_ptr()]
            if param.align > _ALIGNMENT or _extent(tensor) > extents[number]:
                return None
            places[position] = number
            written |= {number} if param.written else set()
        launches.append((launch, places))
    returned = numbers.get(result.data_ptr()) if type(result) in TENSOR_CLASSES else None
    if result is not None:
        if returned is None or result.requires_grad or _extent(result) != extents[returned]:
            return None
        if returned < len(given) and result is not given[returned]:
            return None
    temporaries = [n for n in range(len(given), len(held)) if n != returned]
    is_new = returned is not None and returned >= len(given)
    order = [n for n in range(len(held)) if n not in temporaries] + temporaries
    pairs = combinations(range(len(given)), 2)
    offsets = [0, *accumulate(-(-extents[n] // _SPACING) * _SPACING for n in temporaries)]
    makers = [_maker(result, result.dtype, result.shape, result.stride())] if is_new else []
    makers += [_maker(held[0], torch.uint8, offsets[-1:], [1])] if offsets[-1] else []
    return _Recording(
        [(i, j, -extents[j], extents[i]) for i, j in pairs if i in written or j in written],
        [(i, j) for i, tensor in enumerate(given) if (j := numbers[tensor.data_ptr()]) != i],
        picker([number for number in written if number < len(given)]),
        None if returned is None else order.index(returned),
        makers,
        offsets,
        [
            (kernel, grid, [*values], _replacing(len(values), places, order))
            for (kernel, grid, values), places in launches
        ],
    )


def _maker(
    near: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Callable[[], torch.Tensor]:
    """An example tensor gives the type and the device in half the time that keywords take."""
    example = near.new_empty(0, dtype=dtype)
    return functools.partial(example.new_empty_strided, tuple(shape), tuple(strides))


def _replacing(count: int, places: Mapping[int, int], order: Sequence[int]) -> Picker:
    """From `count` values and then addresses in this order: the values, with the new addresses."""
    return picker([count + order.index(places[i]) if i in places else i for i in range(count)])
