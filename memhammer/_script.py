"""Run a user's script, to see which kernels it calls."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def beside(script: Path | None) -> Iterator[None]:
    """Its neighbours can be imported, as a kernel's function may do long after the script ran."""
    folders = [str(script.resolve().parent)] if script else []
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)


def run_script(path: Path) -> None:
    """As `python` would. Its neighbours run again each time, since they may call kernels too."""
    folder, imported = path.resolve().parent, set(sys.modules)
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with beside(path), contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise ValueError(f"{path} exited with {stop.code}") from None
    finally:
        sys.argv = arguments
        for name in sys.modules.keys() - imported:
            if _is_neighbour(name, folder):
                del sys.modules[name]


def _is_neighbour(module: str, folder: Path) -> bool:
    top = module.partition(".")[0]
    file = Path(str(getattr(sys.modules[module], "__file__", None)))
    return top != "memhammer" and (file == folder / f"{top}.py" or folder / top in file.parents)
