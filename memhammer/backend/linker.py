"""Link an AMD object file into a code object. This is the only tool that an AMD build needs."""

from __future__ import annotations

import subprocess
from pathlib import Path

from memhammer._files import scratch_folder
from memhammer._toolchain import INSTALL_LINKER, find_linker
from memhammer.errors import CompileError


def link(code: bytes) -> bytes:
    with scratch_folder() as folder:
        source, target = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(code)
        command = [find_linker(), "-shared", "--gc-sections", str(source), "-o", str(target)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(f"{command[0]} failed: {done.stderr.strip()}", INSTALL_LINKER)
        return target.read_bytes()
