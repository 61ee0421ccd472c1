"""Bundles: the kernels that a model needs, in one file, for machines that cannot compile.

A bundle serves later releases too. So a shipped program whose parameters change their meaning needs
a new key, and its callers must still be able to launch the old one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memhammer import _version
from memhammer._files import write_atomically
from memhammer._lock import compiler_lock
from memhammer.runtime import cache, gpu
from memhammer.runtime.image import StoredImage, decode, encode
from memhammer.runtime.program import EXECUTOR

LOADED: dict[str, StoredImage] = {}  # by the key that `jit` gives each program
Tiles = dict[str, dict[str, dict[str, Any]]]  # by architecture, then by problem key
TILES: list[Tiles] = []  # for each loaded bundle, the sizes that its kernels were built with


def save_bundle(path: Path, images: Mapping[str, StoredImage], tiles: Tiles) -> None:
    about = {"memhammer": _version.VERSION, "sources": cache.source_digest(), "tiles": tiles}
    write_atomically(path, encode(about, dict(sorted(images.items()))))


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
    with compiler_lock():
        LOADED.update(images)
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
    with compiler_lock():
        return sorted({image.arch for image in LOADED.values()})


def _present() -> list[str]:
    if executor := EXECUTOR.get():
        return [executor.arch]
    import torch

    return sorted({gpu.arch_of(device) for device in range(torch.cuda.device_count())})
