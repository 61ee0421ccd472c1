"""The keys in bundles of release 0.1, which named Python modules, classes and fields.

    memhammer.kernels.prefill.program(Config(dtype='float16', ...), AttentionTiles(...)) for gfx942

Each kernel of that release is version 1 of its interface.
"""

from __future__ import annotations

import ast
import re
from typing import Any

# Each function's name today, and the place of its tiles among the nested arguments.
_KERNELS: dict[str, tuple[str, tuple[int, ...]]] = {
    "prefill.program": ("memhammer.attention.prefill", (1,)),
    "split._segments": ("memhammer.attention.decode", (1,)),
    "split._merge": ("memhammer.attention.merge_segments", ()),
    "merge.program": ("memhammer.attention.merge_outputs", ()),
    "_product._program": ("memhammer.gemm", (1,)),
    "permutation._program": ("memhammer.permute", (0, 5)),
}
_KEY = re.compile(r"memhammer\.kernels\.([\w.]+)(\(.*\)) for (\w+)")
_TOKEN = re.compile(r"('[^']*')|\w+=|\w*(\()|(\))")


def migrated(key: str) -> list[Any]:
    """The name, version, architecture, configuration and tiles that the key means today."""
    found = _KEY.fullmatch(key)
    if not found or found[1] not in _KERNELS:
        raise ValueError(f"'{key}' names no kernel")
    name, place = _KERNELS[found[1]]
    config = ast.literal_eval(_TOKEN.sub(_without_names, found[2]))
    holder = config[place[0]] if len(place) > 1 else config
    tiles = holder.pop(place[-1]) if place else None
    return [name, 1, found[3], config, tiles, []]


def _without_names(token: re.Match[str]) -> str:
    """Every parenthesis opens a tuple or a record, even round a single value."""
    return token[1] or ("[" if token[2] else "]" if token[3] else "")
