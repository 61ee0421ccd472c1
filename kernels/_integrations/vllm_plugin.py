"""The entry point that vLLM loads in each of its processes. It only adds a name to the registry."""

from __future__ import annotations

from typing import Any

NAME = "MEMHAMMER"
_BACKEND = "memhammer.kernels._integrations.vllm_backend.MemhammerBackend"


def register() -> Any:
    """Returns the back end's member of vLLM's enumeration."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

        add = Backends.register
    except (AttributeError, ImportError):  # a vLLM that takes no new names must still start
        return None
    if NAME not in Backends.__members__:
        # A spawned worker unpickles vLLM's configuration before it loads any plugin.
        add(NAME, _BACKEND).__reduce_ex__ = lambda protocol: (register, ())
    return Backends[NAME]
