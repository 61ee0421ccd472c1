"""Find the outside tools that a build uses, without importing them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from memhammer.errors import CompileError

SET_UP = "memhammer setup-compiler"
COMPILER_MARK = "memhammer-compiler.txt"  # in a folder that this command has filled
INSTALL_LINKER = "install one with: sudo apt-get install lld-19"
_OLDEST_LINKER = 16  # earlier versions refuse code object version 5
_DEFAULT_TIMEOUT, _LONGEST_TIMEOUT = 600, 1_000_000


def compiler_folder() -> Path:
    """Where the compiler's private packages belong. They may not be there."""
    chosen = os.path.expanduser(os.environ.get("MEMHAMMER_COMPILER", ""))
    return Path(chosen or Path(sys.prefix, "share", "memhammer", "compiler")).resolve()


def private_compiler() -> Path | None:
    """That folder, if it is set up and this process does not import from it."""
    folder = compiler_folder()
    return folder if str(folder) not in sys.path and (folder / COMPILER_MARK).is_file() else None


def compiler_timeout() -> float:
    text = os.environ.get("MEMHAMMER_COMPILER_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return min(float(text), _LONGEST_TIMEOUT)
    raise ValueError(f"MEMHAMMER_COMPILER_TIMEOUT must be a number of seconds, not '{text}'")


def is_vendored(spec: ModuleSpec | None) -> bool:
    """Whether another package carries it inside itself, as TileLang does its own TVM."""
    above = Path((spec and spec.origin) or "").parts[:-3]
    return not {"site-packages", "dist-packages"}.isdisjoint(above)


def tvm_spec() -> ModuleSpec | None:
    """Of what `import tvm` would give."""
    try:
        return importlib.util.find_spec("tvm")
    except (ImportError, ValueError):
        return None


def _package_folders(name: str, path: list[str] | None = None) -> list[str]:
    spec = PathFinder.find_spec(name, path)
    return [] if is_vendored(spec) else list((spec and spec.submodule_search_locations) or ())


def linkers() -> Iterator[str]:
    """Each ld.lld in ROCm's folder, in its pip wheels or on the search path, the best first."""
    roots = [os.environ.get("ROCM_PATH", "/opt/rocm"), *_package_folders("_rocm_sdk_core")]
    places = [("", str(Path(root, x))) for root in roots for x in ("llvm/bin", "lib/llvm/bin")]
    path = os.environ.get("PATH", os.defpath)
    places += [(suffix, path) for suffix in ("-19", "", *(f"-{n}" for n in range(30, 6, -1)))]
    return filter(None, (shutil.which(f"ld.lld{suffix}", path=where) for suffix, where in places))


@functools.cache
def _linker_version(linker: str) -> int | None:
    try:
        done = subprocess.run([linker, "--version"], capture_output=True, text=True, check=False)
    except OSError:
        return None
    found = re.search(r"LLD (\d+)", done.stdout)
    return int(found[1]) if found else None


def find_linker() -> str:
    needed, too_old = f"AMD code needs ld.lld {_OLDEST_LINKER} or newer", ""
    for linker in linkers():
        if version := _linker_version(linker):
            if version >= _OLDEST_LINKER:
                return linker
            too_old = too_old or f"{linker} is version {version}, and {needed}"
    raise CompileError(too_old or f"no linker found: {needed}", INSTALL_LINKER)


def describe_linker() -> str:
    try:
        return find_linker()
    except CompileError as error:
        return str(error)


def find_ptxas() -> str | None:
    """CUDA's, or the copy that PyTorch installs with Triton."""
    folders = [
        os.environ.get("PATH", os.defpath),
        str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")),
    ]
    for package, inside in (
        ("triton", "backends/nvidia/bin"),
        ("nvidia", "cu13/bin"),
        ("nvidia", "cuda_nvcc/bin"),
    ):
        folders += [str(Path(root, inside)) for root in _package_folders(package)]
    return shutil.which("ptxas", path=os.pathsep.join(folders))


def _stamp(files: Iterable[str | Path | None]) -> str:
    statuses = (os.stat(file) for file in files if file and os.path.exists(file))
    return " ".join(dict.fromkeys(f"{s.st_size}@{int(s.st_mtime)}" for s in statuses))


@functools.cache
def identities(platform: str) -> dict[str, str]:
    """For each tool that is installed, a text that changes when the tool does."""
    private = private_compiler()
    tvm = (
        file
        for root in _package_folders("tvm", [str(private), *sys.path] if private else None)
        for file in (Path(root, "__init__.py"), *sorted(Path(root).glob("lib/*.so")))
    )
    finisher = linkers() if platform == "rocm" else [find_ptxas()]
    found = {"tvm": _stamp(tvm), platform: _stamp(finisher)}
    return {name: stamp for name, stamp in found.items() if stamp}
