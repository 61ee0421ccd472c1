"""Launch the kernel that takes queries a tile at a time."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Hashable
from typing import Any

import memhammer as mh
from memhammer.kernels._attention.checked_call import Call, Config
from memhammer.kernels._attention.scores import modifiers
from memhammer.schedules.tiles.prefill import AttentionTiles, attention_tiles


@mh.define("memhammer.attention.prefill", version=1, stable=True)
def program(arch: str, config: Config, tiles: AttentionTiles) -> Any:
    from memhammer.kernels._attention.programs.prefill import attention

    return attention(config, tiles)


def prefill(call: Call, skip: int = 0) -> None:
    """Attend for the sequences that have more than `skip` queries."""
    tuned_program(call.arch, call.config, program.generation)(skip, *call.arguments)


@functools.lru_cache(maxsize=1024)
def tuned_program(arch: str, config: Config, generation: Hashable) -> Any:
    default = default_tiles(arch, config)
    return program.choose(arch, lambda _: (config,), key=problem_key(config), default=default)[0]


def default_tiles(arch: str, config: Config) -> AttentionTiles:
    loads = {table.name for table in config.tables} - {"sinks"}
    converts = config.cache_dtype != config.dtype or 1 in (config.cache_step, config.query_step)
    heavy = bool(loads) or converts or config.custom != modifiers.NO_CUSTOM
    plain = config.plain and not config.windowed and not config.tables
    return attention_tiles(arch, config.size, config.value_size, heavy, plain)


def problem_key(config: Config) -> str:
    """What tuned tiles are stored under. Configurations that need the same resources share it."""
    c = config
    words = [f"attention -t {c.dtype} -head_dim_qk {c.size} -head_dim_v {c.value_size}"]
    words += [f"-group {c.group}", f"-block_size {c.page_size}" if c.page_size else "-dense"]
    optional = {
        f"-cache_type {c.cache_dtype}": c.cache_dtype != c.dtype,
        "-any_strides": 1 in (c.cache_step, c.query_step),
        "-packed": c.packed,
        "-causal": c.causal,
        "-window": c.windowed,
        **{f"-{table.name}": True for table in c.tables},
        f"-scores {zlib.crc32(repr((c.score, c.custom)).encode()):08x}": not c.plain,
    }
    return " ".join(words + [word for word, applies in optional.items() if applies])
