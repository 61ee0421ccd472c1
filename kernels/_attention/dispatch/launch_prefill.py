"""The kernel for tall tiles of rows, and its tile sizes."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Hashable
from typing import Any, Literal

import memhammer as mh
from memhammer.kernels._attention.checked_call import Call, Config
from memhammer.kernels._attention.dispatch.launch_segments import Kernel, extent
from memhammer.kernels._attention.scores import masks, modifiers
from memhammer.schedules.tiles import segments
from memhammer.schedules.tiles.prefill import (
    AttentionTiles,
    attention_tiles,
    lower_tiles,
    short_tiles,
    summarized_tiles,
)

Height = Literal["usual", "lower", "short"]
_BOX_ROWS = 8  # the fewest that TMA copies at once


@mh.define("memhammer.attention.prefill", version=2, stable=True)
def program(arch: str, config: Config, tiles: AttentionTiles) -> Any:
    from memhammer.kernels._attention.programs.prefill import attention

    return attention(arch, config, tiles)


def kernel(call: Call, height: Height = "usual") -> Kernel:
    return _kernel(call.arch, call.config, height, program.generation)


@functools.lru_cache(maxsize=1024)
def _kernel(arch: str, config: Config, height: Height, generation: Hashable) -> Kernel:
    key, default = problem_key(config), default_tiles(arch, config)
    if other := _other_tiles(arch, config, height):
        key, default = f"{key} -{height}", other
    serving = masks.serving(config)
    return Kernel(*program.choose(arch, lambda _: (serving,), key=key, default=default))


def _other_tiles(arch: str, config: Config, height: Height) -> AttentionTiles | None:
    """None where the chip has no such tiles, and the usual ones serve."""
    size = max(config.size, config.value_size)
    if height == "lower":
        return lower_tiles(default_tiles(arch, config), size)
    return short_tiles(arch, size) if height == "short" else None


def best_height(call: Call) -> Height:
    batch, usual = extent(call), Kernel(None, default_tiles(call.arch, call.config)).grain(call)
    if segments.is_too_tall(usual, batch):
        return "short"
    # The host knows a dense batch's lengths, and so how well each height fills the chip.
    if not call.config.page_size and (tiles := _other_tiles(call.arch, call.config, "lower")):
        lower = Kernel(None, tiles).grain(call)
        if segments.whole_time(lower, batch) < segments.whole_time(usual, batch):
            return "lower"
    return "usual"


@functools.lru_cache(maxsize=1024)
def default_tiles(arch: str, config: Config) -> AttentionTiles:
    loads = {table.name for table in config.tables} - {"sinks"}
    converts = config.cache_dtype != config.dtype or 1 in (config.cache_step, config.query_step)
    if masks.mask_of(config) and not (loads - {"attn_mask"} or converts or config.custom.score):
        if not config.page_size and (
            tiles := summarized_tiles(arch, max(config.size, config.value_size))
        ):
            return tiles
    heavy = bool(loads) or converts or config.custom != modifiers.NO_CUSTOM
    plain = config.plain and not config.windowed and not config.tables
    tiles = attention_tiles(arch, config.size, config.value_size, heavy, plain)
    if config.page_size % _BOX_ROWS:  # the producers then need registers for each row's address
        return lower_tiles(tiles, max(config.size, config.value_size)) or tiles
    return tiles


def problem_key(config: Config) -> str:
    """What tuned tiles are stored under. Configurations that need the same resources share it."""
    c = config
    words = [f"attention -t {c.dtype} -head_dim_qk {c.size} -head_dim_v {c.value_size}"]
    words += [f"-group {c.group}", f"-block_size {c.page_size}" if c.page_size else "-dense"]
    optional = {
        f"-cache_type {c.cache_dtype}": c.cache_dtype != c.dtype,
        f"-query_type {c.query_dtype}": c.query_dtype,
        f"-out_type {c.out_dtype}": c.out_dtype,
        "-any_strides": 1 in (c.cache_step, c.query_step),
        "-packed": c.packed,
        "-causal": c.causal,
        "-window": c.windowed,
        **{f"-{table.name}": True for table in c.tables},
        f"-scores {zlib.crc32(repr((c.score, c.custom)).encode()):08x}": not c.plain,
    }
    return " ".join(words + [word for word, applies in optional.items() if applies])
