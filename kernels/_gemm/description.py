"""What GEMM and convolution share: a product of matrices that are gathered from views.

A `Product` holds only what a kernel is compiled for. Most sizes and strides are passed at launch,
and the kernel knows only a number that divides each, so that it can use wide accesses.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

import memhammer as mh
from memhammer.layout import Layout
from memhammer.schedules.tiles.gemm import GemmTiles

ALIGNED = 16  # bytes in the widest access
SUMS_IN_A_VECTOR = 4
LARGEST_INDEX = (1 << 31) - (1 << 12)  # with room for a tile past the edge
_ROUND_PITCH = 512  # a model has few such row strides, and constants save address arithmetic
Sizes = tuple[int, int, int, int]  # of g, m, n and k


@dataclass(frozen=True)
class Formula:
    """A function, known by what it computes: a new lambda may be an old one, and the reverse."""

    script: str  # of a PrimFunc that evaluates it


@dataclass(frozen=True)
class Given:
    """The launch's scalar at `position`, times `unit`."""

    position: int
    unit: int


@dataclass(frozen=True)
class Coordinate:
    """One index of a tensor, from an element's batch, row and column in a matrix."""

    layout: Layout
    shift: int = 0
    size: int | None = None  # if given, indices outside it read zero


@dataclass(frozen=True)
class Matrix:
    """A tensor, and how the product's indices reach it. With no `coordinates` they are its own."""

    dtype: str
    align: int
    layout: Layout
    coordinates: tuple[Coordinate, ...] = ()

    @staticmethod
    def of(view: mh.View | None, dtype: str, layout: Layout, *coordinates: Coordinate) -> Matrix:
        """With no view, it is a new tensor of this type."""
        kind = (view.dtype, view.alignment) if view else (dtype, ALIGNED)
        return Matrix(*kind, layout, coordinates)

    @property
    def item_bytes(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    @property
    def vector(self) -> int:
        """Elements in the widest access. Wider types count as 16-bit ones, as in stored keys."""
        return ALIGNED // min(self.item_bytes, 2)

    def runs_along(self, dim: int) -> bool:
        """Whether neighbours along the matrix's rows (1) or columns (2) are adjacent in memory."""
        steps = [strides[-1] for strides in self.layout.strides]
        if not self.coordinates:
            return steps[dim] == 1
        pairs = zip(self.coordinates, steps, strict=True)
        return sum(each.layout.strides[dim][-1] * step for each, step in pairs) == 1

    @property
    def is_wide(self) -> bool:
        """Whether it is made of aligned vectors, along its rows or its columns."""
        layout = self.layout
        if self.coordinates and self._is_every_pixel:
            layout = layout.collapse([[0], [2, 3], [1]])
        inner = [dim[-1] for dim in layout.dims[1 : 2 if self.coordinates else 3]]
        runs = any(stride == 1 and size % self.vector == 0 for size, stride in inner)
        uneven = sum(stride % self.vector != 0 for _, stride in layout.components)
        return runs and uneven == 1 and self.align == ALIGNED

    @property
    def _is_every_pixel(self) -> bool:
        """Whether a gather's rows are an image's adjacent pixels, as under a window of 1 x 1."""
        pixels = self.coordinates[2:]
        is_plain = all(c.size is None and c.layout.strides[2] == (0,) for c in pixels)
        same = [c.layout.strides[1][-1] for c in pixels] == [0, 1] and 1 in pixels[
            0
        ].layout.strides[1]
        return is_plain and same and self.runs_along(1)


@dataclass(frozen=True)
class Task:
    """One call, without its memory."""

    name: str
    key: str  # of the problem, for the tuning file
    sizes: Sizes
    matrices: Mapping[str, Matrix]  # a, b, out, and then any of bias, a_scale and b_scale
    epilogue: str | Formula | None
    factor: float | None = None  # the product of the scales that are plain numbers


@dataclass(frozen=True)
class Operand:
    """What a kernel knows of a `Matrix`."""

    dtype: str
    align: int
    strides: tuple[int | Given | Layout, ...]  # a Layout for a dimension with several components
    origin: int | Given
    coordinates: tuple[Coordinate, ...]


@dataclass(frozen=True)
class Product:
    """c[g, m, n] = epilogue(bias[g, m, n] + scales * sum over k of a[g, m, k] * b[g, k, n])"""

    name: str
    sizes: tuple[int | Given, ...]  # of g, m, n and k
    band: int | None  # only version 1 has it compiled in
    a: Operand
    b: Operand
    c: Operand
    bias: Operand | None
    epilogue: str | Formula | None
    scalars: int
    offset_type: str
    a_scale: Operand | None = None
    b_scale: Operand | None = None
    has_factor: bool = False

    @property
    def operands(self) -> dict[str, Operand]:
        """In the order of the kernel's parameters."""
        names = ("a", "b", "out", "bias", "a_scale", "b_scale")
        every = (self.a, self.b, self.c, self.bias, self.a_scale, self.b_scale)
        return {name: operand for name, operand in zip(names, every, strict=True) if operand}

    @property
    def sum_type(self) -> str:
        return "int32" if self.a.dtype == "int8" else "float32"


class _Scalars(list[int]):
    def given(self, value: int, most: int) -> Given:
        unit = math.gcd(value, most)
        self.append(value // unit)
        return Given(len(self) - 1, unit)

    def size(self, value: int, tile: int, vector: int) -> Given:
        """Few classes, so that a changing size compiles few kernels."""
        return self.given(
            value,
            next(unit for unit in (tile, vector, 1) if value % unit == 0 and tile % unit == 0),
        )

    def operand(self, matrix: Matrix) -> Operand:
        def number(value: int, is_pitch: bool = False) -> int | Given:
            is_round = is_pitch and value % _ROUND_PITCH == 0
            fixed = matrix.coordinates or value in (0, 1) or is_round
            return value if fixed else self.given(value, matrix.vector)

        dims = matrix.layout.dims
        strides = tuple(
            Layout.of([dim]) if dim[1:] else number(dim[0][1], is_pitch=position > 0)
            for position, dim in enumerate(dims)
        )
        origin = number(Layout.of(dim for dim in dims if not dim[1:]).origin)
        return Operand(matrix.dtype, matrix.align, strides, origin, matrix.coordinates)


def describe(task: Task, tiles: GemmTiles | None) -> tuple[Product, list[int]]:
    """What is compiled in for these tiles, or for any, and the scalars for the launch."""
    # M changes from call to call, so nothing is known of it unless vectors run along it.
    along_m = any(task.matrices[name].runs_along(1) for name in ("a", "out"))
    m_unit = task.matrices["a"].vector if along_m else 1
    n_unit, k_unit = tiles.shape[1:] if tiles else (SUMS_IN_A_VECTOR, 1)
    return describe_with(task, (1, m_unit, n_unit, k_unit), None, _bounded_axes(task))


def _bounded_axes(task: Task) -> str:
    """The sizes that the compiler must know, since they keep the result from overlapping itself."""
    out = task.matrices["out"]
    if out.coordinates:
        images, *others = out.layout.dims
        is_outermost = not images[1:] and abs(images[0][1]) >= Layout.of(others).span
        return "" if is_outermost else "m"
    return "".join(
        axis
        for axis, dim in zip("mn", out.layout.dims[1:], strict=True)
        if dim[1:] or not dim[0][1]
    )


def describe_with(
    task: Task, units: Sizes, band: int | None, fixed: str = ""
) -> tuple[Product, list[int]]:
    scalars, vector = _Scalars(), task.matrices["a"].vector
    # A gather divides by its sizes, so only M, which holds the batch, can stay open.
    fixed += "gnk" * bool(task.matrices["out"].coordinates)
    sizes = tuple(
        size if axis in fixed else scalars.size(size, unit, vector)
        for axis, size, unit in zip("gmnk", task.sizes, units, strict=True)
    )
    operands = {name: scalars.operand(matrix) for name, matrix in task.matrices.items()}
    is_small = all(matrix.layout.span < LARGEST_INDEX for matrix in task.matrices.values())
    product = Product(
        name=task.name,
        sizes=sizes,
        band=band,
        a=operands["a"],
        b=operands["b"],
        c=operands["out"],
        bias=operands.get("bias"),
        epilogue=task.epilogue,
        scalars=len(scalars),
        offset_type="int32" if is_small else "int64",
        a_scale=operands.get("a_scale"),
        b_scale=operands.get("b_scale"),
        has_factor=task.factor is not None,
    )
    return product, scalars
