"""Read the text that people save, and write files safely: whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
import uuid
from pathlib import Path

_ROOM, _MEMORY = 1 << 26, "/dev/shm"

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def decode_text(data: bytes) -> str | None:
    """None for a binary file. Other Windows code pages differ only in what comments would hold."""
    import chardet

    encoding = chardet.detect(data, include_encodings=_ENCODINGS)["encoding"]
    return data.decode(encoding, "replace") if encoding else None


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Readers see the old content or the new. A link is followed, and a pipe is written to."""
    given = Path(path)
    if _is_special(given):
        given.write_bytes(data)
        return
    target = given.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()


def _is_special(path: Path) -> bool:
    """In one look, since another process may remove the file between two."""
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except OSError:
        return False


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """For the files that outside tools read and write. In memory, if the disk has no room."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free >= _ROOM:
            return tempfile.TemporaryDirectory()
    with contextlib.suppress(OSError):
        return tempfile.TemporaryDirectory(dir=_MEMORY)
    return tempfile.TemporaryDirectory()
