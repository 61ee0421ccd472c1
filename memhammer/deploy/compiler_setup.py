"""Install the compiler's packages into a folder of their own, beside an environment's."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from memhammer._toolchain import COMPILER_MARK
from memhammer.definition import child


def requirements() -> list[str]:
    """All of memhammer's but PyTorch, which is large and works with the environment's NumPy."""
    needed = (text for text in importlib.metadata.requires("memhammer") or () if ";" not in text)
    kept = [text for text in needed if not re.match(r"(torch|numpy)\b", text)]
    return [*kept, f"numpy=={importlib.metadata.version('numpy')}"]


def set_up_compiler(folder: Path) -> str:
    """Returns TVM's version. An earlier compiler stays until the new one is known to work."""
    if folder.exists() and not (folder / COMPILER_MARK).is_file() and any(folder.iterdir()):
        raise ValueError(f"{folder} holds other files: name a new folder in MEMHAMMER_COMPILER")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent)
    except OSError as error:
        raise ValueError(
            f"cannot write to {folder.parent} ({error.strerror}): name another folder in "
            "MEMHAMMER_COMPILER, here and for the server"
        ) from None
    with staging:
        new = Path(staging.name, "new")
        _install(new)
        try:
            version = child.call(new, "the new packages", _import_compiler)
        finally:
            child.stop_children()
        (new / COMPILER_MARK).write_text("\n".join(["# format 1", *requirements(), ""]))
        if folder.exists():
            folder.rename(Path(staging.name, "old"))
        new.rename(folder)
    return version


def _install(folder: Path) -> None:
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install", "--no-warn-conflicts"]
    elif shutil.which("uv"):  # whose environments have no pip
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        raise ValueError("this needs pip in the environment, or uv on PATH")
    command = [*installer, "--quiet", "--target", str(folder), *requirements()]
    if subprocess.run(command, check=False).returncode:
        raise ValueError("the compiler's packages could not be installed, and nothing was changed")


def _import_compiler() -> str:
    importlib.import_module("memhammer.compiler")
    return str(sys.modules["tvm"].__version__)
