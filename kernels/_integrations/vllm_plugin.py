"""The entry point that vLLM loads in each of its processes. It only adds names to the registry."""

from __future__ import annotations

import functools
from typing import Any

NAME, MLA_NAME = "MEMHAMMER", "MEMHAMMER_MLA"
_BACKENDS = {
    NAME: "memhammer.kernels._integrations.vllm_backend.MemhammerBackend",
    MLA_NAME: "memhammer.kernels._integrations.vllm_mla_backend.MemhammerMlaBackend",
}


def register() -> None:
    for name in _BACKENDS:
        _member(name)


def _member(name: str) -> Any:
    """The back end's member of vLLM's enumeration."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

        add = Backends.register
    except (AttributeError, ImportError):  # a vLLM that takes no new names must still start
        return None
    if name not in Backends.__members__:
        # A spawned worker unpickles vLLM's configuration before it loads any plugin.
        add(name, _BACKENDS[name]).__reduce_ex__ = functools.partial(_pickled, name)
    return Backends[name]


def _pickled(name: str, protocol: int) -> tuple[Any, tuple[str]]:
    return _member, (name,)
