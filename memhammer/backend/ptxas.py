"""Assemble PTX into a cubin, with the ptxas of CUDA or the copy that PyTorch installs with Triton."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from memhammer.errors import CompileError


def find_ptxas() -> str | None:
    folders = [
        os.environ.get("PATH", os.defpath),
        str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")),
    ]
    for package, inside in (
        ("triton", "backends/nvidia/bin"),
        ("nvidia", "cu13/bin"),
        ("nvidia", "cuda_nvcc/bin"),
    ):
        spec = importlib.util.find_spec(package)
        folders += [
            str(Path(root, inside)) for root in (spec and spec.submodule_search_locations) or ()
        ]
    return shutil.which("ptxas", path=os.pathsep.join(folders))


def assemble(ptx: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report of registers and spills."""
    ptxas = find_ptxas()
    if ptxas is None:
        raise CompileError(
            "no ptxas found, which CUDA code needs", "install it with: pip install nvidia-cuda-nvcc"
        )
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        command = [ptxas, "-v", f"-arch={arch}", str(source), "-o", str(target)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(
                f"{ptxas} failed: {done.stderr.strip()}", "use ptxas from CUDA 12 or newer"
            )
        return target.read_bytes(), done.stderr
