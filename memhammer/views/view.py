"""A buffer, a place in it and a layout."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from memhammer.layout import Layout
from memhammer.runtime.tensors import is_read_only
from memhammer.views import buffers


class View:
    """Elements of a buffer under nested sizes and strides. No method copies.

    Make one with `interpret_memory` or `as_view`.
    """

    def __init__(self, buffer: Any, layout: Layout, lowest: int = 0) -> None:
        span, held = layout.span, buffer.shape[0]
        if span and not 0 <= lowest <= held - span:
            raise ValueError(
                f"the view reaches outside its buffer: it covers elements {lowest} to "
                f"{lowest + span - 1}, and the buffer holds {held}"
            )
        self._layout = layout
        self._memory = buffer if span == held else buffer[lowest : lowest + span]

    @property
    def layout(self) -> Layout:
        """`layout.offset(indices)` is an element's place in `memory`."""
        return self._layout

    @property
    def memory(self) -> Any:
        """A 1-D tensor or array, from the view's lowest element to its highest."""
        return self._memory

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.sizes)

    @property
    def dtype(self) -> str:
        return buffers.dtype_name(self._memory.dtype)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address of `memory`."""
        return math.gcd(16, buffers.address(self._memory))

    def __repr__(self) -> str:
        sizes, strides = self.sizes_and_strides()
        return f"View({self.dtype}, sizes={sizes}, strides={strides})"

    def sizes_and_strides(self) -> tuple[list[list[int]], list[list[int]]]:
        """Each dimension's components, outermost first. Strides count elements."""
        return list(map(list, self._layout.sizes)), list(map(list, self._layout.strides))

    def tensor(self) -> Any:
        """The same memory as a tensor or array, with one dimension for each component."""
        return buffers.join(self.memory, self._layout)

    def reshape(self, *shape: int | Sequence[int]) -> View:
        """One size may be -1."""
        sizes = _integers(_unpacked(shape), "shape")
        if sizes.count(-1) == 1:
            known, count = -math.prod(sizes), math.prod(self.shape)
            if known <= 0 or count % known:
                raise ValueError(f"cannot reshape {self.shape} to {tuple(sizes)}")
            sizes[sizes.index(-1)] = count // known
        return self._with(self._layout.reshape(_sizes(sizes, "shape")))

    def permute(self, *order: int | Sequence[int]) -> View:
        return self._with(_permuted(self._layout, *_integers(_unpacked(order), "order")))

    def collapse(self, groups: Sequence[Sequence[int]]) -> View:
        """One dimension for each group. A group's members need not be neighbours, or in order."""
        lists = [_integers(group, "groups") for group in groups]
        dims = iter(_each_once([dim for group in lists for dim in group], self.ndim, "groups"))
        return self._with(self._layout.collapse([[next(dims) for _ in group] for group in lists]))

    def broadcast(self, *shape: int | Sequence[int]) -> View:
        return self._with(self._layout.broadcast(_sizes(_unpacked(shape), "shape")))

    broadcast_to = broadcast

    def __getitem__(self, key: Any) -> View:
        """NumPy's basic indexing: integers, slices, `...` and None."""
        layout, lowest, dim = self._layout, 0, 0
        groups: list[list[int]] = []
        for item in _spelled_out(key, self.ndim):
            if item is None:
                groups.append([])
                continue
            size = self.shape[dim]
            if isinstance(item, slice):
                indices = range(size)[item]
                groups.append([dim])
            elif -size <= item < size:
                indices = range(item % size, item % size + 1)
            else:
                raise IndexError(f"index {item} is outside dimension {dim}, of size {size}")
            layout, moved = layout.select(dim, indices)
            lowest, dim = lowest + moved, dim + 1
        return View(self._memory, layout.collapse(groups), lowest)

    def check_writable(self, name: str = "out") -> None:
        """Refuse a view that cannot be a kernel's output."""
        if is_read_only(self._memory):
            raise ValueError(f"'{name}' is read-only")
        if self._layout.overlaps_itself():
            sizes, strides = self.sizes_and_strides()
            raise ValueError(
                f"'{name}' overlaps itself: with sizes {sizes} and strides {strides}, "
                "two of its elements have the same address"
            )

    def new_empty(self, layout: Layout, dtype: Any = None) -> View:
        """A view of new memory, in the same library and on the same device."""
        name = self.dtype if dtype is None else buffers.dtype_name(dtype)
        return View(buffers.empty(self._memory, layout.span, name), layout)

    def _as_argument(self, name: str, rank: int, written: bool) -> Any:
        """For a program's buffer, which has a dimension for each component, or is `memory`."""
        if written:
            self.check_writable(name)
        if rank == len(self._layout.components):
            return self.tensor()
        if rank == 1:
            return self.memory
        raise ValueError(
            f"'{name}' has {rank} dimensions, but is given {self}: declare a dimension for each "
            "component, or a 1-D buffer that is indexed with view.layout.offset(...)"
        )

    def _with(self, layout: Layout) -> View:
        return View(self._memory, layout)


def as_view(tensor: Any, name: str = "tensor") -> View:
    """Any strided tensor or array as a view of the same memory. Errors call it `name`."""
    return tensor if isinstance(tensor, View) else View(*buffers.split(tensor, name))


def interpret_memory(
    flat: Any,
    sizes: Sequence[int | Sequence[int]],
    strides: Sequence[int | Sequence[int]],
    dtype: Any = None,
    *,
    offset: int = 0,
) -> View:
    """A view of a 1-D buffer, whose first element is `offset` elements in.

    A dimension's size and stride are integers, or lists with an entry for each component.
    With `dtype`, the buffer's bytes are read as that type, and strides and offset count in it.
    """
    buffer, whole = buffers.split(flat, "flat")
    if len(whole.shape) != 1 or (whole.shape[0] > 1 and whole.strides != ((1,),)):
        raise ValueError(
            f"'flat' must be 1-D and contiguous, but has shape {whole.shape} and strides "
            f"{tuple(stride for _, stride in whole.components)}; as_view takes any tensor"
        )
    if dtype is not None:
        buffer = buffers.retyped(buffer, buffers.dtype_name(dtype))
    counts = [_sizes(dim, "sizes") for dim in _nested(sizes, "sizes")]
    steps = [_integers(dim, "strides") for dim in _nested(strides, "strides")]
    if list(map(len, counts)) != list(map(len, steps)):
        raise ValueError(f"'sizes' {list(sizes)} and 'strides' {list(strides)} do not pair up")
    layout = Layout.of(zip(*dim, strict=True) for dim in zip(counts, steps, strict=True))
    return View(buffer, layout, _integers([offset], "offset")[0] - layout.origin)


@functools.lru_cache(maxsize=4096)
def _permuted(layout: Layout, *order: int) -> Layout:
    return layout.collapse([dim] for dim in _each_once(order, len(layout.sizes), "order"))


def _each_once(given: Sequence[int], ndim: int, name: str) -> list[int]:
    dims = [dim + ndim if dim < 0 else dim for dim in given]
    if sorted(dims) != list(range(ndim)):
        raise ValueError(
            f"'{name}' must name each of the {ndim} dimensions once, not {list(given)}"
        )
    return dims


def _unpacked(args: tuple[Any, ...]) -> Any:
    """Both `f(2, 3)` and `f((2, 3))`."""
    return args[0] if len(args) == 1 and isinstance(args[0], Iterable) else args


def _nested(dims: Any, name: str) -> list[Any]:
    if not isinstance(dims, Iterable):
        raise TypeError(f"'{name}' must have an entry for each dimension, not {dims!r}")
    return [dim if isinstance(dim, Iterable) else [dim] for dim in dims]


def _integers(values: Any, name: str) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"'{name}' must hold integers, not {values!r}") from None


def _sizes(values: Any, name: str) -> list[int]:
    sizes = _integers(values, name)
    if any(size < 0 for size in sizes):
        raise ValueError(f"'{name}' has a negative size: {sizes}")
    return sizes


def _spelled_out(key: Any, ndim: int) -> list[int | slice | None]:
    """An index with one integer or slice for each dimension."""
    items = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if not (item is None or item is ... or isinstance(item, slice)):
            if (
                isinstance(item, bool)
                or getattr(item, "ndim", 0) > 0
                or not hasattr(item, "__index__")
            ):
                raise TypeError(f"a view takes integers, slices, ... and None, not {item!r}")
            items[place] = operator.index(item)
    missing = ndim - sum(item is not None and item is not ... for item in items)
    if missing < 0 or items.count(...) > 1:
        raise IndexError(f"too many indices for a view of {ndim} dimensions")
    place = items.index(...) if ... in items else len(items)
    return [*items[:place], *[slice(None)] * missing, *items[place + 1 :]]
