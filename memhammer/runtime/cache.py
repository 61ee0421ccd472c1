"""Compiled kernels on disk, one to a file. Any fault of the disk costs only a recompile."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from memhammer._files import write_atomically
from memhammer._lazy import IMPORTED
from memhammer.runtime.image import FORMAT, StoredImage, decode, encode

_DEFAULT_MEGABYTES = 1024
_OURS = re.compile(r"[0-9a-f]{64}\.kernel|\.[0-9a-f]{32}\.partial")
_POLL_SECONDS = 0.05
_ABANDONED = 3600  # seconds after which a partly written file has no writer


def folder() -> Path:
    """Where memhammer keeps what it can make again. It may not exist yet."""
    if chosen := os.environ.get("MEMHAMMER_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    shared = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(shared):  # or each working folder would get a cache of its own
        home = os.path.expanduser("~")  # unchanged for a container's user, who may have none
        shared = os.path.join(home if os.path.isabs(home) else os.sep, ".cache")
    return Path(shared, "memhammer")


def _limit() -> float:
    text = os.environ.get("MEMHAMMER_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 2**20
    raise ValueError(f"MEMHAMMER_CACHE_MB must be a number of megabytes, not '{text}'")


def _sources() -> Iterator[tuple[str, str]]:
    """Each of the package's modules: its name within the package, and its file."""
    root = str(Path(__file__).parents[1])
    for parent, children, names in os.walk(root, followlinks=True):
        children[:] = [child for child in children if child.isidentifier() and child[:2] != "__"]
        files = (os.path.join(parent, name) for name in names if re.fullmatch(r"\w+\.py", name))
        yield from ((file.removeprefix(root), file) for file in files)


@functools.cache
def source_digest() -> str:
    """Changes with any line of the compiler, the schedules or the kernels."""
    digest = hashlib.sha256()
    for name, file in sorted(_sources()):
        with open(file, "rb") as source:
            digest.update(b"%s\0%s\0" % (name.encode(), source.read()))
    return digest.hexdigest()


def _edited_since_import() -> bool:
    """Then the digest may not describe the code that is running."""
    return any(IMPORTED < os.stat(file).st_mtime <= time.time() for _, file in _sources())


def _path(key: str) -> Path:
    name = hashlib.sha256(f"{FORMAT} {source_digest()} {key}".encode()).hexdigest()
    return folder() / "kernels" / f"{name}.kernel"


def load(key: str, tools: Mapping[str, str]) -> StoredImage | None:
    """The stored image, unless one of the tools at hand differs from the one that built it."""
    if not _limit():
        return None
    try:
        path = _path(key)
        built_with, images = decode(path.read_bytes())
    except (OSError, ValueError):
        return None
    if any(built_with.get(name) != identity for name, identity in tools.items()):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return images.get(path.stem)


def store(key: str, tools: Mapping[str, str], image: StoredImage) -> None:
    limit = _limit()
    with contextlib.suppress(OSError):
        if limit and not _edited_since_import():
            path = _path(key)
            data = encode(tools, {path.stem: image})
            if len(data) <= limit:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, data)
            _trim(path.parent, limit)


@contextlib.contextmanager
def building(key: str, patience: float) -> Iterator[None]:
    """Wait while another process builds this entry, so that its result can be loaded.

    Each key locks one byte of a single file. The system frees it if the holder dies.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # then each process builds for itself
            if _limit():
                folder().mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(folder() / "building.lock", "ab"))
                byte, end = int(_path(key).stem[:12], 16), time.monotonic() + patience
                while not _locked(file.fileno(), byte) and time.monotonic() < end:
                    time.sleep(_POLL_SECONDS)
        yield


def _locked(file: int, byte: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _trim(entries: Path, limit: float) -> None:
    """Other processes may be doing the same. Files that we did not write are left alone."""
    found = []
    for name in filter(_OURS.fullmatch, os.listdir(entries)):
        with contextlib.suppress(OSError):
            status = (entries / name).stat()
            found.append((status.st_mtime, status.st_size, entries / name))
    total = 0
    for used, size, path in sorted(found, reverse=True):
        abandoned = path.suffix == ".partial" and used < time.time() - _ABANDONED
        total += 0 if abandoned else size
        if abandoned or total > limit:
            with contextlib.suppress(OSError):
                path.unlink()
