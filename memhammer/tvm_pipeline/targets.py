"""TVM's targets for our architectures."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

import tvm

from memhammer.compiler import arch_of, compiling

_NO_DEVICE = ("Unable to detect ROCm", "Cannot get maximum number")


@contextlib.contextmanager
def without_device_warnings() -> Iterator[None]:
    """TVM warns of a missing ROCm on file descriptor 2, and has no switch for it."""
    with compiling(), tempfile.TemporaryFile() as captured:  # one thread at a time may swap it
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            lines = captured.read().decode(errors="replace").splitlines(keepends=True)
            sys.stderr.writelines(
                line for line in lines if not any(text in line for text in _NO_DEVICE)
            )


def target(arch: str) -> tvm.target.Target:
    """The TVM target for an architecture, with its true wave size and limits."""
    chip = arch_of(arch)
    options = {
        "kind": chip.platform,
        "mcpu" if chip.platform == "rocm" else "arch": chip.name,
        "thread_warp_size": chip.wave,
        "max_num_threads": chip.max_threads,
        "max_threads_per_block": chip.max_threads,
        "max_shared_memory_per_block": chip.lds_bytes,
    }
    with without_device_warnings():
        return tvm.target.Target(options)
