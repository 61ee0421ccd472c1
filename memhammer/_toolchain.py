"""Find the outside tools that a build uses, without running or importing them."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path


def _package_folders(name: str) -> list[str]:
    spec = PathFinder.find_spec(name)
    return list((spec and spec.submodule_search_locations) or ())


def linker_places() -> tuple[str, str]:
    return os.environ.get("ROCM_PATH", "/opt/rocm"), os.environ.get("PATH", os.defpath)


def linkers(rocm: str, path: str) -> Iterator[str]:
    """Each ld.lld in ROCm's folder or on the search path, the best first."""
    places = [("", str(Path(rocm, folder))) for folder in ("llvm/bin", "lib/llvm/bin")]
    places += [(suffix, path) for suffix in ("-19", "", *(f"-{n}" for n in range(30, 6, -1)))]
    return filter(None, (shutil.which(f"ld.lld{suffix}", path=where) for suffix, where in places))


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
    tvm = (
        file
        for root in _package_folders("tvm")
        for file in (Path(root, "__init__.py"), *sorted(Path(root).glob("lib/*.so")))
    )
    finisher = linkers(*linker_places()) if platform == "rocm" else [find_ptxas()]
    found = {"tvm": _stamp(tvm), platform: _stamp(finisher)}
    return {name: stamp for name, stamp in found.items() if stamp}
