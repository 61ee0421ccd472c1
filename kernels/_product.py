"""What GEMM and convolution share: a product of matrices that are gathered from views.

A `Product` holds only what a kernel is compiled for. Sizes and plain strides are passed at launch,
and the kernel knows only a power of two that divides each, so that it can use wide accesses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import memhammer as mh
from memhammer.layout import Layout
from memhammer.schedules.gemm_tiles import GemmTiles

ACTIVATIONS = ("relu", "gelu", "silu")
Epilogue = str | Callable[[Any], Any] | None
_VECTOR = 8  # elements in the widest access
_INT32 = (1 << 31) - (1 << 12)  # with room for a tile past the edge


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
    """A view, and how the product's indices reach it. With no `coordinates` they are its own."""

    view: mh.View
    layout: Layout
    coordinates: tuple[Coordinate, ...] = ()


@dataclass(frozen=True)
class Operand:
    """A `Matrix` without its memory."""

    dtype: str
    align: int
    strides: tuple[int | Given | Layout, ...]  # a Layout for a dimension with several components
    origin: int | Given
    coordinates: tuple[Coordinate, ...]


@dataclass(frozen=True)
class Product:
    """c[g, m, n] = epilogue(bias[g, m, n] + sum over k of a[g, m, k] * b[g, k, n])"""

    name: str
    sizes: tuple[int | Given, ...]  # of g, m, n and k
    band: int | None  # tiles along M that run before the next along N; None is all
    a: Operand
    b: Operand
    c: Operand
    bias: Operand | None
    epilogue: Epilogue
    scalars: int
    offset_type: str


class _Scalars(list[int]):
    def given(self, value: int, most: int) -> Given:
        unit = math.gcd(value, most)
        self.append(value // unit)
        return Given(len(self) - 1, unit)

    def size(self, value: int, tile: int) -> Given:
        """Few classes, so that a changing size compiles few kernels."""
        return self.given(
            value,
            next(unit for unit in (tile, _VECTOR, 1) if value % unit == 0 and tile % unit == 0),
        )

    def operand(self, matrix: Matrix) -> Operand:
        def number(value: int) -> int | Given:
            return value if value in (0, 1) or matrix.coordinates else self.given(value, _VECTOR)

        dims = matrix.layout.dims
        strides = tuple(Layout.of([dim]) if dim[1:] else number(dim[0][1]) for dim in dims)
        origin = number(Layout.of(dim for dim in dims if not dim[1:]).origin)
        view = matrix.view
        return Operand(view.dtype, view.alignment, strides, origin, matrix.coordinates)


@mh.jit
def _program(arch: str, product: Product, tiles: GemmTiles) -> Any:
    from memhammer.kernels.programs.product import scheduled_product

    return scheduled_product(product, tiles)


def check_epilogue(epilogue: Epilogue) -> None:
    if isinstance(epilogue, str) and epilogue not in ACTIVATIONS:
        raise ValueError(f"'epilogue' is {epilogue!r}; use {', '.join(ACTIVATIONS)} or a function")
    if not (epilogue is None or isinstance(epilogue, str) or callable(epilogue)):
        raise TypeError(f"'epilogue' must be a name or a function, not {type(epilogue).__name__}")


def bias_view(bias: Any, shape: Sequence[int], dtype: str) -> mh.View:
    """`bias`, broadcast to the result's shape."""
    view = mh.as_view(bias, "bias")
    if view.dtype not in (dtype, "float32"):
        raise TypeError(f"'bias' must be {dtype} or float32, not {view.dtype}")
    try:
        return view.broadcast(shape)
    except ValueError:
        raise ValueError(f"'bias' has shape {view.shape}, and the result {tuple(shape)}") from None


def multiply(
    name: str,
    sizes: tuple[int, int, int, int],
    matrices: tuple[Matrix, Matrix, Matrix],
    bias: Matrix | None,
    epilogue: Epilogue,
    arch: str,
    tiles: GemmTiles,
) -> None:
    """Write the last of the `matrices`. `sizes` are those of g, m, n and k."""
    a, b, c = matrices
    if 0 in sizes[:3]:
        return
    if max(sizes) >= _INT32:
        raise ValueError(f"the product's G, M, N and K are {sizes}; each must be below {_INT32}")
    if not sizes[3]:
        a, b, sizes = _zeros(a), _zeros(b), (*sizes[:3], 1)
    scalars = _Scalars()
    # A gather divides by its sizes, so only M, which holds the batch, can stay open.
    given = tuple(
        size if c.coordinates and axis != "m" else scalars.size(size, tile)
        for axis, size, tile in zip("gmnk", sizes, (1, *tiles.shape), strict=True)
    )
    used = [a, b, c, *([bias] if bias else [])]
    left, right, result, *added = map(scalars.operand, used)
    offset_type = "int32" if all(x.layout.span < _INT32 for x in used) else "int64"
    product = Product(
        name,
        given,
        _band(*sizes[1:3], tiles),
        left,
        right,
        result,
        added[0] if added else None,
        epilogue,
        len(scalars),
        offset_type,
    )
    _program(arch, product, tiles)(*(matrix.view.memory for matrix in used), *scalars)


def _band(m: int, n: int, tiles: GemmTiles) -> int | None:
    """Workgroups that run together should share their operands in the cache."""
    if -(-m // tiles.shape[0]) % tiles.band == 0:
        return tiles.band
    return None if m <= n else 1


def _zeros(empty: Matrix) -> Matrix:
    """A sum of no terms is computed as zero times zero."""
    view = empty.view.new_empty(Layout.ordered([1]))
    view.memory[:] = 0
    return Matrix(view, Layout.strided((1, 1, 1), (0, 0, 0)))
