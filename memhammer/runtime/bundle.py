"""Bundles: the kernels that a model needs, in one file, for machines that cannot compile."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from pathlib import Path

import memhammer
from memhammer._files import write_atomically
from memhammer.runtime import cache, gpu
from memhammer.runtime.image import StoredImage, decode, encode
from memhammer.runtime.program import EXECUTOR

LOADED: dict[str, StoredImage] = {}  # by the key that `jit` gives each program
_LOCK = threading.Lock()


def save_bundle(path: Path, images: Mapping[str, StoredImage]) -> None:
    about = {"memhammer": memhammer.__version__, "sources": cache.source_digest()}
    write_atomically(path, encode(about, dict(sorted(images.items()))))


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Serve kernels from a file that `memhammer precompile` wrote. Call it before the first kernel.

    Raises ValueError if the file is damaged, comes from another build of memhammer, or holds
    nothing for this machine's GPUs.
    """
    try:
        about, images = decode(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"the bundle '{path}' {error}") from None
    if about.get("sources") != cache.source_digest():
        theirs = f"{about.get('memhammer')} (sources {str(about.get('sources'))[:12]})"
        ours = f"{memhammer.__version__} (sources {cache.source_digest()[:12]})"
        raise ValueError(
            f"the bundle '{path}' was built by memhammer {theirs}, but this is {ours}: "
            "run `memhammer precompile` again"
        )
    held, present = sorted({image.arch for image in images.values()}), _present()
    if present and not set(present).intersection(held):
        raise ValueError(
            f"the bundle '{path}' is for {', '.join(held)}, but the GPU is {', '.join(present)}: "
            f"run `memhammer precompile --arch {present[0]}`"
        )
    with _LOCK:
        LOADED.update(images)


def loaded_archs() -> list[str]:
    with _LOCK:
        return sorted({image.arch for image in LOADED.values()})


def _present() -> list[str]:
    if executor := EXECUTOR.get():
        return [executor.arch]
    import torch

    return sorted({gpu.arch_of(device) for device in range(torch.cuda.device_count())})
