"""Tile sizes for each family of chips."""

from __future__ import annotations

from dataclasses import dataclass

from memhammer.arch import lookup


@dataclass(frozen=True)
class AttentionTiles:
    waves: int
    rows: int  # query rows for each wave; a row is one token of one head
    keys: int  # in each step
    stages: int
    shared_queries: bool = False  # keep Q in shared memory, not in registers
    value_parts: int = 1  # workgroups that share a tile's output columns


def padded(size: int) -> int:
    """A head size, rounded up to whole matrix instructions."""
    return -(-size // 16) * 16


_ATTENTION = {
    "cdna2": AttentionTiles(4, 32, 32, 2),
    "cdna3": AttentionTiles(4, 32, 32, 2),
    "cdna4": AttentionTiles(4, 32, 64, 2),
    "rdna3": AttentionTiles(4, 16, 32, 2),
    "rdna4": AttentionTiles(4, 16, 32, 2),
    "ampere": AttentionTiles(4, 32, 64, 2),
    "hopper": AttentionTiles(4, 32, 64, 2),
    "hopper_wgmma": AttentionTiles(4, 16, 64, 2),
}


def attention_tiles(arch: str, head_size: int) -> AttentionTiles:
    return _ATTENTION[lookup(arch).family]
