"""Tile sizes that `memhammer tune` found, by architecture and problem key.

A process reads the file once, so a running server never meets new tiles, and their compile.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import warnings
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from memhammer._files import write_atomically
from memhammer.runtime import bundle
from memhammer.runtime.cache import folder

FORMAT = 1
_LARGEST = 1 << 16  # of a size or a count in a tile
Tiles = TypeVar("Tiles")
Winners = dict[str, dict[str, dict[str, Any]]]  # by architecture, then by key


class Question(NamedTuple):
    """One call of `tuned`."""

    key: str
    arch: str
    default: Any


@dataclasses.dataclass
class _State:
    changes: int = 0
    asked: list[Question] | None = None
    forced: Any = None


_state = _State()


def path() -> Path:
    chosen = os.environ.get("MEMHAMMER_TUNED_FILE")
    return Path(chosen).expanduser() if chosen else folder() / "tuned.json"


def generation() -> Hashable:
    """Changes whenever an answer of `tuned` may, so it belongs in the key of any cache of those."""
    return _state.changes, len(bundle.TILES)


def tuned(key: str, arch: str, default: Tiles) -> Tiles:
    """The tiles of a loaded bundle for this problem, else the stored winner, else the default."""
    if _state.asked is not None:
        _state.asked.append(Question(key, arch, default))
        if type(_state.forced) is type(default):
            return _state.forced
    return cast(Tiles, _answer(key, arch, cast(Hashable, default), generation()))


@functools.cache
def winners() -> Winners:
    return _read(path())


@functools.lru_cache(maxsize=4096)
def _answer(key: str, arch: str, default: Any, generation: Hashable) -> Any:
    for tiles in reversed(bundle.TILES):
        if key in tiles.get(arch, ()):
            return _applied(
                tiles[arch][key], Question(key, arch, default), "a bundle", "precompile"
            )
    if entry := winners().get(arch, {}).get(key):
        return _applied(entry["tiles"], Question(key, arch, default), path(), "tune")
    return default


def _applied(tiles: dict[str, Any], question: Question, source: object, command: str) -> Any:
    key, arch, default = question
    chosen = {name: tuple(v) if isinstance(v, list) else v for name, v in tiles.items()}
    try:
        _check_values(chosen, default)
        return dataclasses.replace(default, **chosen)
    except ValueError as error:
        warnings.warn(
            f"{source}: the tiles for '{key}' on {arch} do not fit this version's kernel "
            f"({error}), so the default is used. Run `memhammer {command}` again",
            stacklevel=1,
        )
        return default


def _check_values(chosen: dict[str, Any], default: Any) -> None:
    """A size is positive, unless its default is 0. A class of tiles may check more itself."""
    fields = {field.name: field for field in dataclasses.fields(default)}
    for name, value in chosen.items():
        if name not in fields:
            raise ValueError(f"it has no '{name}'")
        usual = getattr(default, name)
        least = 0 if 0 in (usual, fields[name].default) else 1
        sizes = [n for n in (value if type(value) is tuple else [value]) if type(n) is int]
        if type(value) is not type(usual) or not all(least <= n <= _LARGEST for n in sizes):
            raise ValueError(f"'{name}' is {value!r}")


def answers(questions: Iterable[Question]) -> bundle.Tiles:
    """What a bundle records. A key that stands for two sets of tiles keeps to its defaults."""
    found: dict[tuple[str, str], set[Any]] = {}
    for question in set(questions):
        found.setdefault((question.arch, question.key), set()).add(tuned(*question))
    recorded: bundle.Tiles = {}
    for (arch, key), choices in sorted(found.items()):
        if len(choices) == 1:
            recorded.setdefault(arch, {})[key] = dataclasses.asdict(*choices)
    return recorded


def reload() -> None:
    winners.cache_clear()
    _state.changes += 1


def _is_entry(entry: Any) -> bool:
    return isinstance(entry["tiles"], dict) and isinstance(
        entry["microseconds"], float | int | None
    )


def _read(file: Path) -> Winners:
    try:
        content = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        if isinstance(error, PermissionError) and os.path.exists(file):
            raise
        return {}  # a home folder that is missing or closed holds no results
    if not content:
        return {}
    cause = "is damaged, or is no file of tuning results. Delete it"
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        stored = json.loads(content)
        if stored["format"] > FORMAT:
            cause = f"has format {stored['format']}, newer than our {FORMAT}. Upgrade memhammer"
        elif stored["format"] == FORMAT:
            found: Winners = stored["winners"]
            if all(_is_entry(entry) for by_key in found.values() for entry in by_key.values()):
                return found
    raise ValueError(f"{file} {cause}, or set MEMHAMMER_TUNED_FILE to another file")


@contextlib.contextmanager
def _locked() -> Iterator[Winners]:
    """What the file holds, while no other tuner can change it."""
    file = path().resolve()
    if file.exists() and not file.is_file():
        raise OSError(f"{file} is no plain file, so it cannot hold tuning results")
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{file}.lock", "a") as lock:  # the file itself is replaced, and its lock with it
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield _read(file)


def check_writable() -> None:
    """Raise now what `store` would raise after a long search."""
    with _locked():
        pass


def store(question: Question, tiles: Any, microseconds: float | None, card: str | None) -> bool:
    """Record a winner, unless that would replace a measured one by one that was only estimated."""
    with _locked() as found:
        by_key = found.setdefault(question.arch, {})
        if microseconds is None and by_key.get(question.key, {}).get("microseconds"):
            return False
        entry = {"tiles": dataclasses.asdict(tiles), "microseconds": microseconds, "card": card}
        by_key[question.key] = entry
        text = json.dumps({"format": FORMAT, "winners": found}, indent=1)
        write_atomically(path(), f"{text}\n".encode())
    reload()
    return True


@contextlib.contextmanager
def trying(tiles: Any = None) -> Iterator[list[Question]]:
    """List what kernels ask for, and answer with `tiles` wherever the default has their type."""
    asked: list[Question] = []
    _state.asked, _state.forced = asked, tiles
    _state.changes += 1
    try:
        yield asked
    finally:
        _state.asked = _state.forced = None
        _state.changes += 1
