"""Which tiles a problem gets: the tuner's candidate, a bundle's, the winner, or the default."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from memhammer.errors import issue
from memhammer.runtime import bundle
from memhammer.tuning import tuned
from memhammer.tuning.tiles import Tiles, checked, like


def chosen_tiles(kernel: str, arch: str, key: str, known: Sequence[Any]) -> Any:
    """None stands for the default, which is the first of the `known` tiles."""
    found = bundled_tiles(arch, key, known[0]) or _winner(arch, key, known)
    if trial := tuned.TRIAL.get():
        in_use, default = Tiles.of(found or known[0]), Tiles.of(known[0])
        more = known[0].candidates(arch) if hasattr(known[0], "candidates") else ()
        candidates = tuple(dict.fromkeys([in_use, *map(Tiles.of, (*known, *more))]))
        trial.asked.append(tuned.Question(kernel, key, arch, default, candidates))
        if trial.tiles is not None and trial.kernel == kernel:
            return like(known[0], vars(trial.tiles))
    return found


def bundled_tiles(arch: str, key: str, example: Any) -> Any:
    for recorded in reversed(bundle.TILES):
        if key in recorded.get(arch, ()):
            return from_values(example, list(recorded[arch][key].values()))
    return None


def from_values(example: Any, values: Sequence[Any]) -> Any:
    """A bundle's tiles in the example's class, or None if that class no longer has their shape."""
    names = vars(Tiles.of(example))
    try:
        return like(example, dict(zip(list(names)[: len(values)], values, strict=True)))
    except (TypeError, ValueError):
        return None


def _winner(arch: str, key: str, known: Sequence[Any]) -> Any:
    entry = tuned.winners().get(arch, {}).get(key)
    try:
        return entry and checked(entry["tiles"], known)
    except ValueError as error:
        text = (
            f"{tuned.path()}: the tiles for '{key}' on {arch} do not fit this version's kernel "
            f"({error}), so the default is used. Run `memhammer tune` again"
        )
        issue([UserWarning(text)])
        return None
