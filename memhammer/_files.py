"""Write a file whole or not at all."""

from __future__ import annotations

import os
import stat
import uuid
from pathlib import Path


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
