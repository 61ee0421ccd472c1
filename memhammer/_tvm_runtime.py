"""Stand in for the GPU runtimes that TVM's wheel lacks, and for any of them under `simulate`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memhammer.errors import CompileError, CompileWarning, SimulationError

_MODULE_KINDS = {"rocm": "hip", "cuda": "cuda"}
_ROCM_DEVICE = "device_api.rocm"
_lock = threading.Lock()
_simulations = 0  # that are under way, in any thread
_registered: set[str] = set()
_is_installed = False


def entry_name(platform: str) -> str:
    """The global function that a host function offers its call to, if it exists."""
    return f"memhammer.launcher.{platform}"


def has_runtime(platform: str) -> bool:
    return _global(f"ffi.Module.create.{platform}") is not None


def rocm_memory_is_the_hosts() -> bool:
    """A tensor does not say whose memory it is in, so only a machine without a card pretends."""
    return not Path("/dev/kfd").exists()


def install() -> None:
    """Once TVM is imported."""
    global _is_installed
    ffi = sys.modules["tvm_ffi"]
    for error in (CompileError, CompileWarning, SimulationError):  # to keep its class through C
        ffi.register_error(error.__name__, error)
    for kind in _MODULE_KINDS.values():
        if _global(loader := f"ffi.Module.load_from_bytes.{kind}") is None:
            ffi.register_global_func(loader, _empty_module)
    _is_installed = True
    _count_simulations(0)


@contextlib.contextmanager
def simulating() -> Iterator[None]:
    _count_simulations(1)
    try:
        yield
    finally:
        _count_simulations(-1)


def _global(name: str) -> Any:
    return sys.modules["tvm_ffi"].get_global_func(name, allow_missing=True)


def _empty_module(_: bytes) -> Any:
    """For a library's kernels, as our host functions carry their own. Most kinds of module answer
    a search for a function with an error, but a system library with an unused prefix does not."""
    return sys.modules["tvm_ffi"].system_lib(f"memhammer_{uuid.uuid4().hex}")


def _count_simulations(change: int) -> None:
    """Register what is wanted now and no more, so that TVM's own runtime never waits for Python."""
    global _simulations
    with _lock:
        _simulations += change
        if not _is_installed:
            return
        wanted: dict[str, Any] = {
            entry_name(platform): functools.partial(_entry, platform)
            for platform in _MODULE_KINDS
            if _simulations or not has_runtime(platform)
        }
        is_free = _ROCM_DEVICE in _registered or _global(_ROCM_DEVICE) is None
        if _simulations and is_free and rocm_memory_is_the_hosts():
            wanted[_ROCM_DEVICE] = _global("device_api.cpu")
        for name in _registered - wanted.keys():
            sys.modules["tvm_ffi"].remove_global_func(name)
        for name in wanted.keys() - _registered:
            sys.modules["tvm_ffi"].register_global_func(name, wanted[name], override=True)
        _registered.clear()
        _registered.update(wanted)


def _entry(platform: str, *question: Any) -> Any:
    from memhammer.runtime.program import EXECUTOR

    if EXECUTOR.get() is None and has_runtime(platform):
        return None
    return importlib.import_module("memhammer.tvm_pipeline.launcher").function_of(*question)
