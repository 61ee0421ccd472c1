"""What GEMM and convolution share: a product of matrices that are gathered from views.

A `Product` holds only what a kernel is compiled for. Most sizes and strides are passed at launch,
and the kernel knows only a number that divides each, so that it can use wide accesses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import memhammer as mh
from memhammer.layout import Layout
from memhammer.schedules.tiles.gemm import GemmTiles, gemm_tiles

ACTIVATIONS = ("relu", "gelu", "silu")
Epilogue = str | Callable[[Any], Any] | None
_ALIGNED = 16
_VECTOR = 8  # elements in the widest access
_ROUND_PITCH = 512  # a model has few such row strides, and constants save address arithmetic
_INT32 = (1 << 31) - (1 << 12)  # with room for a tile past the edge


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
        kind = (view.dtype, view.alignment) if view else (dtype, _ALIGNED)
        return Matrix(*kind, layout, coordinates)

    @property
    def is_wide(self) -> bool:
        """Whether it is made of aligned vectors: along rows or columns, or a gather's channels."""
        inner = [dim[-1] for dim in self.layout.dims[1 : 2 if self.coordinates else 3]]
        runs = any(stride == 1 and size % _VECTOR == 0 for size, stride in inner)
        uneven = sum(stride % _VECTOR != 0 for _, stride in self.layout.components)
        return runs and uneven == 1 and self.align == _ALIGNED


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
    """c[g, m, n] = epilogue(bias[g, m, n] + sum over k of a[g, m, k] * b[g, k, n])"""

    name: str
    sizes: tuple[int | Given, ...]  # of g, m, n and k
    band: int | None  # tiles along M that run before the next along N; None is all
    a: Operand
    b: Operand
    c: Operand
    bias: Operand | None
    epilogue: str | Formula | None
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
        def number(value: int, is_pitch: bool = False) -> int | Given:
            is_round = is_pitch and value % _ROUND_PITCH == 0
            fixed = matrix.coordinates or value in (0, 1) or is_round
            return value if fixed else self.given(value, _VECTOR)

        dims = matrix.layout.dims
        strides = tuple(
            Layout.of([dim]) if dim[1:] else number(dim[0][1], is_pitch=position > 0)
            for position, dim in enumerate(dims)
        )
        origin = number(Layout.of(dim for dim in dims if not dim[1:]).origin)
        return Operand(matrix.dtype, matrix.align, strides, origin, matrix.coordinates)


@mh.define("memhammer.gemm", version=1, stable=True)
def product_program(arch: str, product: Product, tiles: GemmTiles) -> Any:
    from memhammer.kernels._gemm.program import scheduled_product

    return scheduled_product(product, tiles)


def checked_epilogue(epilogue: Epilogue) -> str | Formula | None:
    if isinstance(epilogue, str) and epilogue not in ACTIVATIONS:
        raise ValueError(f"'epilogue' is {epilogue!r}; use {', '.join(ACTIVATIONS)} or a function")
    if epilogue is None or isinstance(epilogue, str):
        return epilogue
    from memhammer.kernels._gemm.program import spell

    return Formula(spell(epilogue))


def bias_view(bias: Any, shape: Sequence[int], dtype: str) -> mh.View:
    """`bias`, broadcast to the result's shape."""
    view = mh.as_view(bias, "bias")
    if view.dtype not in (dtype, "float32"):
        raise TypeError(f"'bias' must be {dtype} or float32, not {view.dtype}")
    try:
        return view.broadcast(shape)
    except ValueError:
        raise ValueError(f"'bias' has shape {view.shape}, and the result {tuple(shape)}") from None


def prepare_product(
    name: str,
    sizes: tuple[int, int, int, int],
    matrices: Sequence[Matrix],
    epilogue: str | Formula | None,
    arch: str,
    key: str,
) -> Callable[..., None]:
    """`sizes` are those of g, m, n and k, and `matrices` are a, b, c and perhaps the bias."""
    if 0 in sizes[:3]:
        return lambda *memory: None
    if max(sizes) >= _INT32:
        raise ValueError(f"the product's G, M, N and K are {sizes}; each must be below {_INT32}")
    if not sizes[3]:  # a sum of no terms is computed as zero times zero
        zero = Matrix(matrices[0].dtype, _ALIGNED, Layout.strided((1, 1, 1), (0, 0, 0)))
        launch = prepare_product(
            name, (*sizes[:3], 1), [zero, zero, *matrices[2:]], epilogue, arch, key
        )
        return lambda a, b, *rest: launch(_zero(a), _zero(b), *rest)
    a, b = matrices[:2]
    program, tiles = product_program.choose(
        arch,
        lambda tiles: _described(name, sizes, matrices, epilogue, tiles)[:1],
        key=key,
        default=gemm_tiles(arch, a.dtype, *sizes[:3], a.is_wide and b.is_wide),
    )
    _, scalars = _described(name, sizes, matrices, epilogue, tiles)
    return lambda *memory: program(*memory, *scalars)


def _described(
    name: str,
    sizes: tuple[int, int, int, int],
    matrices: Sequence[Matrix],
    epilogue: str | Formula | None,
    tiles: GemmTiles,
) -> tuple[Product, list[int]]:
    """What is compiled in for these tiles, and the scalars that are passed at launch."""
    scalars, band = _Scalars(), _band(*sizes[1:3], tiles)
    rows, columns, depth = tiles.shape
    # A gather divides by its sizes, so only M, which holds the batch, can stay open.
    given = tuple(
        size if matrices[2].coordinates and axis != "m" else scalars.size(size, tile)
        for axis, size, tile in zip(
            "gmnk", sizes, (1, rows * (band or 1), columns, depth), strict=True
        )
    )
    left, right, result, *added = map(scalars.operand, matrices)
    offset_type = "int32" if all(x.layout.span < _INT32 for x in matrices) else "int64"
    product = Product(
        name,
        given,
        band,
        left,
        right,
        result,
        added[0] if added else None,
        epilogue,
        len(scalars),
        offset_type,
    )
    return product, scalars


def _band(m: int, n: int, tiles: GemmTiles) -> int | None:
    """Workgroups that run together should share their operands in the cache."""
    if -(-m // tiles.shape[0]) % tiles.band == 0:
        return tiles.band
    return None if m <= n else 1


def _zero(like: Any) -> Any:
    memory = mh.as_view(like).new_empty(Layout.ordered([1])).memory
    memory[:] = 0
    return memory
