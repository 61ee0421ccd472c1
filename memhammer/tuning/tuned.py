"""Tile sizes that `memhammer tune` found, by architecture and problem key.

A process reads the file once, so a running server never meets new tiles, and their compile.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import fcntl
import functools
import json
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

from memhammer._files import write_atomically
from memhammer.runtime import bundle
from memhammer.runtime.cache import folder
from memhammer.tuning.tiles import Tiles

FORMAT = 1
Winners = dict[str, dict[str, dict[str, Any]]]  # by architecture, then by key


@dataclasses.dataclass(frozen=True)
class Question:
    """A kernel asked which tiles a problem should get."""

    kernel: str
    key: str
    arch: str
    default: Tiles
    candidates: tuple[Tiles, ...] = dataclasses.field(compare=False)  # first, those in use


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """Calls whose questions are listed, and in which one kernel may be given a candidate."""

    kernel: str | None
    tiles: Tiles | None
    asked: list[Question]


TRIAL: contextvars.ContextVar[Trial | None] = contextvars.ContextVar("trial", default=None)
_reloads = 0


def path() -> Path:
    chosen = os.environ.get("MEMHAMMER_TUNED_FILE")
    return Path(chosen).expanduser() if chosen else folder() / "tuned.json"


def generation() -> Hashable:
    """Changes whenever a problem's tiles may, so it belongs in the key of any cache of those."""
    return _reloads, len(bundle.TILES), TRIAL.get()


@functools.cache
def winners() -> Winners:
    return _read(path())


def answers(questions: Iterable[Question]) -> bundle.Tiles:
    """What a bundle records. A key that stands for two sets of tiles keeps to its defaults."""
    found: dict[tuple[str, str], set[Tiles]] = {}
    for question in questions:
        found.setdefault((question.arch, question.key), set()).add(question.candidates[0])
    recorded: bundle.Tiles = {}
    for (arch, key), choices in sorted(found.items()):
        if len(choices) == 1:
            recorded.setdefault(arch, {})[key] = vars(choices.pop())
    return recorded


def reload() -> None:
    global _reloads
    winners.cache_clear()
    _reloads += 1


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


def store(question: Question, tiles: Tiles, microseconds: float | None, card: str | None) -> bool:
    """Record a winner, unless that would replace a measured one by one that was only estimated."""
    with _locked() as found:
        by_key = found.setdefault(question.arch, {})
        if microseconds is None and by_key.get(question.key, {}).get("microseconds"):
            return False
        entry = {"tiles": vars(tiles), "microseconds": microseconds, "card": card}
        by_key[question.key] = entry
        text = json.dumps({"format": FORMAT, "winners": found}, indent=1)
        write_atomically(path(), f"{text}\n".encode())
    reload()
    return True


@contextlib.contextmanager
def trying(kernel: str | None = None, tiles: Tiles | None = None) -> Iterator[list[Question]]:
    """List what kernels ask for in this thread, and give `tiles` to the kernel of that name."""
    token = TRIAL.set(trial := Trial(kernel, tiles, []))
    try:
        yield trial.asked
    finally:
        TRIAL.reset(token)
