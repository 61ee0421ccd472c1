"""Random index maps, tiles and accesses to global memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.generated.writer import LARGEST, Index, fused


@dataclass(frozen=True)
class Tile:
    """Rows and columns, however they are stored."""

    dtype: str
    scope: str
    rows: int
    columns: int
    at: Callable  # (row, column, unit) -> the element
    wide: bool = False  # it holds sums, far beyond LARGEST


def converted(text, source, target, wide=False):
    if wide or (target.startswith("u") and not source.startswith("u")):
        text, source = f'(T.Cast("int32", {text}) % {LARGEST + 1})', "int32"
    return text if source == target else f'T.Cast("{target}", {text})'


def lookup(w, values, index):
    dtype = w.pick("int32", "int32", "int64", "int16")
    table, _ = w.tensor(np.array(values, dtype), "table")
    return converted(f"{table}[{index}]", dtype, "int32")


def one_to_one(w, index, tables=True):
    """A map that repeats no value."""
    n = index.extent
    match w.pick(*["same"] * 8, "reversed", "strided", "shifted", "rotated", "table", "pages"):
        case "reversed":
            return Index(f"({n - 1} - {index})", n)
        case "strided":
            step = w.pick(2, 3)
            return Index(f"({index} * {step})", n * step)
        case "shifted":
            by = w.pick(1, 2, 4, 8)
            return Index(f"({index} + {by})", n + by)
        case "rotated":
            return Index(f"(({index} + {w.pick(1, 4, 8)}) % {n})", n)
        case "table" if tables:
            return Index(lookup(w, w.data.permutation(n + 2)[:n], index), n + 2)
        case "pages" if tables:
            size = w.pick(2, 3, 8, 16)
            count = -(-n // size) + 1
            page = lookup(w, w.data.permutation(count), f"{index} // {size}")
            return Index(f"({page} * {size} + {index} % {size})", count * size)
    return index


def any_map(w, index):
    match w.pick(*["one to one"] * 12, "broadcast", "repeated", "clamped"):
        case "broadcast":
            return Index("0", 1)
        case "repeated":
            by = w.pick(2, 3, 4)
            return Index(f"({index} // {by})", (index.extent - 1) // by + 1)
        case "clamped":
            return Index(f"T.min({index}, {index.extent // 2})", index.extent // 2 + 1)
    return one_to_one(w, index)


def within(index, size):
    return index if index.extent <= size else Index(f"({index} % {size})", size)


def stored(w, row, column):
    """The dimensions that hold a row and a column, as a function of them, and their sizes."""
    size = w.pick(2, 4, 16)
    arrange = w.pick(
        *[lambda r, c: [r, c]] * 5,
        lambda r, c: [c, r],
        lambda r, c: [c, r],
        lambda r, c: [fused(r, c)],
        lambda r, c: [r, Index("0", 1), c],
        lambda r, c: [
            Index(f"{c} // {size}", -(-c.extent // size)),
            r,
            Index(f"{c} % {size}", size),
        ],
    )
    return arrange, [index.extent for index in arrange(row, column)]


def new_tile(w, dtype, scope, rows, columns, units=None, wide=False):
    """A tile and its allocation. Given a number of `units`, each has its own part of it."""
    name, join = w.name("tile"), w.pick(fused, lambda unit, row: fused(row, unit))

    def coordinates(row, column, unit):
        row = Index(str(row), rows)
        return join(Index(str(unit), units), row) if units else row, Index(str(column), columns)

    arrange, shape = stored(w, *coordinates(0, 0, 0))
    if scope.startswith("wmma"):
        arrange, shape = w.pick(
            (lambda r, c: [r, c], [rows, columns]), (lambda r, c: [c, r], [columns, rows])
        )
    elif w.chance(0.1):
        shape[-1] += w.pick(1, 8)

    def at(*where):
        return f"{name}[{', '.join(map(str, arrange(*coordinates(*where))))}]"

    allocation = f'{name} = T.sblock_alloc_buffer({tuple(shape)}, "{dtype}", scope="{scope}")'
    return Tile(dtype, scope, rows, columns, at, wide), allocation


def mask(w, row, column):
    """A condition that no access depends on."""
    match w.pick("checks", "triangle", "rows", "columns", "either", "table"):
        case "checks":
            return f"({row} + {column}) % 3 != 0"
        case "triangle":
            return f"{column} <= {row} + {w.pick(0, 3)}"
        case "rows":
            return f"{row} >= {w.scalar(row.extent // 2)}"
        case "columns":
            return f"{column} < {w.scalar(w.rng.randint(0, column.extent))}"
        case "either":
            return f"({row} < {w.pick(1, 4)} or {column} > {w.scalar(column.extent // 2)})"
    return f"{lookup(w, w.data.integers(-1, 2, row.extent), row)} >= 0"


def in_memory(w, dtype, outer, row, column, repeats=False, tables=True):
    """An element of a new argument, and the conditions under which it exists."""
    row, column = (any_map(w, x) if repeats else one_to_one(w, x, tables) for x in (row, column))
    place = w.pick("rows", "rows", "columns", "own")
    row = fused(outer, row) if place == "rows" else row
    column = fused(outer, column) if place == "columns" else column
    indices = [outer] * (place == "own") + stored(w, row, column)[0](row, column)
    shape, conditions = [index.extent for index in indices], []
    cut = [dim for dim, size in enumerate(shape) if size > 1 and w.chance(0.25)]
    for dim in cut:
        shape[dim] -= w.rng.randint(1, min(shape[dim] // 2, 9))
    if len(shape) - 1 not in cut and w.chance(0.2):
        shape[-1] += w.pick(1, 2, 3, 8)
    name, sizes = w.tensor(w.values(shape, dtype), "data", w.chance(0.25))
    for dim in cut:
        limit = w.scalar(shape[dim]) if sizes[dim].isdigit() else sizes[dim]
        index = converted(indices[dim], "int32", "int64" if limit.startswith("long") else "int32")
        conditions.append(w.pick(f"{index} < {limit}", f"{limit} - 1 >= {index}"))
    return f"{name}[{', '.join(map(str, indices))}]", conditions
