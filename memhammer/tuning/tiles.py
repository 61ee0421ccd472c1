"""Tile sizes as plain data, which files hold and processes exchange."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

_LARGEST = 1 << 16  # of a size or a count in a tile


class Tiles:
    """Named sizes, as attributes. `vars` gives them all, since one may be called `keys`."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        vars(self).update({k: tuple(v) if isinstance(v, list) else v for k, v in entries.items()})

    @staticmethod
    def of(tiles: Any) -> Tiles:
        """From an author's mapping, dataclass or named tuple."""
        if isinstance(tiles, Tiles):
            return tiles
        if dataclasses.is_dataclass(tiles):
            return Tiles({x.name: getattr(tiles, x.name) for x in dataclasses.fields(tiles)})
        if not isinstance(tiles, Mapping) and not hasattr(tiles, "_asdict"):
            raise TypeError(f"tiles are a dict, a frozen dataclass or a named tuple, not {tiles!r}")
        return Tiles(tiles if isinstance(tiles, Mapping) else tiles._asdict())

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tiles) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())


def like(example: Any, entries: Mapping[str, Any]) -> Any:
    """Tiles of the example's class. Entries that are left out take that class's defaults."""
    tiles = Tiles(entries)
    return tiles if isinstance(example, Tiles) else type(example)(**vars(tiles))


def checked(stored: Mapping[str, Any], known: Sequence[Any]) -> Any:
    """The first of the `known` tiles, with a file's values. Raises ValueError for a bad one.

    A size is positive, unless a known one or its class's default is not. A class may check more.
    """
    usual = [vars(Tiles.of(tiles)) for tiles in known]
    for name, value in vars(Tiles(stored)).items():
        if name not in usual[0]:
            raise ValueError(f"it has no '{name}'")
        seen = [tiles.get(name) for tiles in usual] + [
            getattr(type(known[0]), name, usual[0][name])
        ]
        sizes = [n for n in (value if type(value) is tuple else [value]) if type(n) is int]
        in_range = value in seen or all(0 < n <= _LARGEST for n in sizes)
        if type(value) not in map(type, seen) or not in_range:
            raise ValueError(f"'{name}' is {value!r}")
    return like(known[0], {**usual[0], **stored})
