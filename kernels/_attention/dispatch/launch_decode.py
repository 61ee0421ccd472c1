"""The kernel for short tiles of rows, and its tile sizes."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import memhammer as mh
from memhammer.kernels._attention.checked_call import FP8_TYPES, Call, Config
from memhammer.kernels._attention.dispatch import launch_prefill
from memhammer.kernels._attention.dispatch.launch_segments import Kernel
from memhammer.kernels._attention.scores import masks
from memhammer.schedules.tiles import decode as schedule
from memhammer.schedules.tiles.decode import DecodeTiles


@mh.define("memhammer.attention.decode", version=3, stable=True)
def program(arch: str, config: Config, tiles: DecodeTiles) -> Any:
    from memhammer.kernels._attention.programs.decode import decode

    return decode(arch, config, tiles)


def kernel(call: Call) -> Kernel:
    return _kernel(call.arch, call.config, has_even_kv_heads(call), program.generation)


@functools.lru_cache(maxsize=1024)
def _kernel(arch: str, config: Config, even_kv_heads: bool, generation: Hashable) -> Kernel:
    chosen, tiles = program.choose(
        arch, **problem(arch, config, masks.serving(config), even_kv_heads)
    )
    return Kernel(chosen, tiles, tiles.heads)


def has_even_kv_heads(call: Call) -> bool:
    return call.tensors["q"].shape[1] // call.config.group % 2 == 0


@functools.lru_cache(maxsize=1024)
def default_tiles(arch: str, c: Config, even_kv_heads: bool) -> DecodeTiles:
    odd_pages = 0 < c.page_size < 16 or c.page_size.bit_count() > 1
    converts = c.cache_dtype != c.dtype or 1 in (c.cache_step, c.query_step)
    heavy = odd_pages or converts or c.windowed or not c.plain
    return schedule.decode_tiles(
        arch, max(c.size, c.value_size), c.group, even_kv_heads, heavy, c.cache_dtype in FP8_TYPES
    )


def problem(arch: str, config: Config, serving: Config, even_kv_heads: bool) -> dict[str, Any]:
    """The arguments with which a definition chooses tiles, for the program of `serving`."""
    default = default_tiles(arch, config, even_kv_heads)

    def configure(tiles: DecodeTiles) -> tuple[Config] | None:
        return (serving,) if tiles.heads == 1 or (tiles.heads == 2 and even_kv_heads) else None

    key = f"{launch_prefill.problem_key(config)} -decode -kv_heads_per_wave {default.heads}"
    return {"configure": configure, "key": key, "default": default}
