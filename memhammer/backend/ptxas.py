"""Assemble PTX into a cubin."""

from __future__ import annotations

import subprocess
from pathlib import Path

from memhammer._files import scratch_folder
from memhammer._toolchain import find_ptxas
from memhammer.errors import CompileError


def assemble(ptx: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report of registers and spills."""
    ptxas = find_ptxas()
    if ptxas is None:
        raise CompileError(
            "no ptxas found, which CUDA code needs", "install it with: pip install nvidia-cuda-nvcc"
        )
    with scratch_folder() as folder:
        source, target = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        command = [ptxas, "-v", f"-arch={arch}", str(source), "-o", str(target)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(
                f"{ptxas} failed: {done.stderr.strip()}", "use ptxas from CUDA 12.4 or newer"
            )
        return target.read_bytes(), done.stderr
