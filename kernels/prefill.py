"""Launch the kernel that takes queries a tile at a time."""

from __future__ import annotations

from typing import Any

import memhammer as mh
from memhammer.kernels.call import Call, Config
from memhammer.schedules.tiles import AttentionTiles, attention_tiles


@mh.jit
def program(arch: str, config: Config, tiles: AttentionTiles) -> Any:
    from memhammer.kernels.programs.attention import attention

    return attention(config, tiles)


def prefill(call: Call, skip: int = 0) -> None:
    """Attend for the sequences that have more than `skip` queries."""
    tiles = attention_tiles(call.arch, call.config.size)
    program(call.arch, call.config, tiles)(skip, *call.arguments)
