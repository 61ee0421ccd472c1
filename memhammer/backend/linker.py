"""Link an AMD object file into a code object. This is the only tool that an AMD build needs."""

from __future__ import annotations

import functools
import re
import subprocess
from pathlib import Path

from memhammer import _toolchain
from memhammer._files import scratch_folder
from memhammer.errors import CompileError

OLDEST = 16  # earlier versions refuse code object version 5
_INSTALL = "install one with: sudo apt-get install lld-19"


@functools.cache
def _find(rocm: str, path: str) -> str:
    too_old = ""
    for linker in _toolchain.linkers(rocm, path):
        try:
            banner = subprocess.run(
                [linker, "--version"], capture_output=True, text=True, check=False
            ).stdout
        except OSError:
            continue
        if version := re.search(r"LLD (\d+)", banner):
            if int(version[1]) >= OLDEST:
                return linker
            too_old = (
                too_old
                or f"{linker} is version {version[1]}, and AMD code needs ld.lld {OLDEST} or newer"
            )
    raise CompileError(
        too_old or f"no linker found: AMD code needs ld.lld {OLDEST} or newer", _INSTALL
    )


def find_linker() -> str:
    return _find(*_toolchain.linker_places())


def link(code: bytes) -> bytes:
    with scratch_folder() as folder:
        source, target = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(code)
        command = [find_linker(), "-shared", "--gc-sections", str(source), "-o", str(target)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(f"{command[0]} failed: {done.stderr.strip()}", _INSTALL)
        return target.read_bytes()
