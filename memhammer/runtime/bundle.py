"""Bundles: the kernels that a model needs, in one file, for machines that cannot compile."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from memhammer import _version
from memhammer._files import write_atomically
from memhammer._lock import compiler_lock
from memhammer.runtime import cache, gpu, release_0_1
from memhammer.runtime.image import StoredImage, decode, encode
from memhammer.runtime.program import EXECUTOR


class Key(NamedTuple):
    """One program of a defined kernel. The last three are JSON data."""

    name: str
    version: int  # of the kernel's launch interface
    arch: str
    config: Any
    tiles: Any
    facts: Any  # the divisibility that it is specialized on

    @property
    def text(self) -> str:
        return json.dumps(self)

    def __str__(self) -> str:
        tiles = f" and tiles {self.tiles}" if self.tiles else ""
        return f"'{self.name}' (version {self.version}) with {self.config}{tiles} for {self.arch}"


@dataclass(frozen=True, eq=False)
class Entry:
    key: Key
    image: StoredImage
    source: str | None  # a digest of what it was written from


LOADED: list[Entry] = []  # the latest bundle's first
Tiles = dict[str, dict[str, dict[str, Any]]]  # by architecture, then by problem key
TILES: list[Tiles] = []  # for each loaded bundle, the sizes that its kernels were built with


def holding(name: str, version: int, arch: str) -> list[Entry]:
    return [entry for entry in LOADED if entry.key[:3] == (name, version, arch)]


def save_bundle(path: Path, entries: Sequence[Entry], tiles: Tiles) -> None:
    about = {
        "memhammer": _version.VERSION,
        "sources": cache.source_digest(),
        "tiles": tiles,
        "written_from": {entry.key.text: entry.source for entry in entries},
    }
    images = {entry.key.text: entry.image for entry in entries}
    write_atomically(path, encode(about, dict(sorted(images.items()))))


def _entries(about: Mapping[str, Any], images: Mapping[str, StoredImage]) -> Iterator[Entry]:
    for text, image in images.items():
        fields = json.loads(text) if text.startswith("[") else release_0_1.migrated(text)
        yield Entry(Key(*fields), image, about.get("written_from", {}).get(text))


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Serve kernels from a file that `memhammer precompile` wrote. Call it before the first kernel.

    Raises ValueError if the file is damaged, comes from a newer memhammer, or holds
    nothing for this machine's GPUs.
    """
    try:
        about, images = decode(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"the bundle '{path}' {error}") from None
    _check_origin(path, about)
    held, present = sorted({image.arch for image in images.values()}), _present()
    if present and not set(present).intersection(held):
        raise ValueError(
            f"the bundle '{path}' is for {', '.join(held)}, but the GPU is {', '.join(present)}: "
            f"run `memhammer precompile --arch {present[0]}`"
        )
    try:
        entries = list(_entries(about, images))
    except (AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"the bundle '{path}' is damaged: {error}") from None
    with compiler_lock():
        LOADED[:0] = entries
        TILES.append(about["tiles"])


def _check_origin(path: str | os.PathLike[str], about: Mapping[str, Any]) -> None:
    theirs, ours = str(about.get("memhammer")), _version.VERSION
    if _release(theirs) > _release(ours):
        cause = f"was built by memhammer {theirs}, which is newer than this {ours}: upgrade, or"
    elif not isinstance(about.get("tiles"), dict):
        cause = "does not say which tile sizes its kernels have:"
    else:
        return
    raise ValueError(f"the bundle '{path}' {cause} run `memhammer precompile` again")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def loaded_archs() -> list[str]:
    return sorted({entry.key.arch for entry in LOADED})


def _present() -> list[str]:
    if executor := EXECUTOR.get():
        return [executor.arch]
    import torch

    return sorted({gpu.arch_of(device) for device in range(torch.cuda.device_count())})
