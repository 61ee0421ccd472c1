"""Launch decode attention: one pass over the segments, and one that merges them."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import Call, Config
from memhammer.kernels._attention.dispatch import launch_prefill
from memhammer.schedules.tiles import decode as schedule
from memhammer.schedules.tiles.decode import MOST_QUERIES, RECORD, TAIL, DecodeTiles

_ANY_COUNT = (1 << 31) - 1


@mh.define("memhammer.attention.decode", version=2, stable=True)
def _segments(arch: str, config: Config, tiles: DecodeTiles) -> Any:
    from memhammer.kernels._attention.programs.decode import decode

    return decode(config, tiles)


@mh.define("memhammer.attention.merge_segments", version=2, stable=True)
def _merge(arch: str, dtype: str, size: int, step: int, dense: bool, lse: bool) -> Any:
    from memhammer.kernels._attention.programs.merge_segments import merge

    return merge(dtype, size, step, dense, lse)


class Programs(NamedTuple):
    tiles: DecodeTiles
    segments: Any
    merge: Any  # None if a bundle has version 1 of `segments` alone


def programs(call: Call, must_merge: bool = False) -> Programs:
    kv_heads = call.tensors["q"].shape[1] // call.config.group
    return _programs(call.arch, call.config, kv_heads % 2 == 0, must_merge, _segments.generation)


@functools.lru_cache(maxsize=1024)
def _programs(
    arch: str, c: Config, even_kv_heads: bool, must_merge: bool, generation: Hashable
) -> Programs:
    size = max(c.size, c.value_size)
    odd_pages = 0 < c.page_size < 16 or c.page_size.bit_count() > 1
    converts = c.cache_dtype != c.dtype or 1 in (c.cache_step, c.query_step)
    heavy = odd_pages or converts or c.windowed or not c.plain
    default = schedule.decode_tiles(arch, size, c.group, even_kv_heads, heavy)
    key = f"{launch_prefill.problem_key(c)} -decode -kv_heads_per_wave {default.heads}"

    def configure(tiles: DecodeTiles) -> tuple[Config] | None:
        return (c,) if tiles.heads == 1 or (tiles.heads == 2 and even_kv_heads) else None

    merging = c.dtype, c.value_size, c.query_step, not c.page_size, c.lse
    # Version 1, in bundles of release 0.1, is launched alike. But its workspace holds a log-sum-exp
    # in place of a maximum and a sum, which only its own merge can read.
    if old := _segments.bundled(arch, 1, configure, key=key, default=default):
        old_merge = _merge.bundled(arch, 1, lambda _: merging)
        if old_merge or not must_merge:
            return Programs(old[1], old[0], old_merge and old_merge[0])
    segments, tiles = _segments.choose(arch, configure, key=key, default=default)
    return Programs(tiles, segments, _merge(arch, *merging))


def sequences(call: Call) -> int:
    return call.tensors["seqused_k" if call.config.page_size else "q"].shape[0]


def launch(call: Call, queries: int, mixed: bool = False, must_merge: bool = False) -> None:
    """Attend for sequences of up to `queries` queries. Unless `mixed`, any others run unsplit."""
    config, tensors = call.config, call.tensors
    tiles, segments, merge = programs(call, must_merge)
    device, heads, count = tensors["q"].device, tensors["q"].shape[1], sequences(call)
    compute_units = _compute_units(call.arch, device)
    slots, workgroups, max_segments = schedule.split(
        tiles, compute_units, heads // config.group, count, _max_keys(call, tiles)
    )
    if max_segments > 1 and merge is None:
        return launch(call, queries, mixed, must_merge=True)
    # PyTorch's allocator gives each stream and each graph its own memory, without a wait.
    shape = queries, heads, slots, config.value_size + TAIL
    partials = torch.empty(shape, dtype=torch.float32, device=device)
    records = torch.empty((count, RECORD), dtype=torch.int32, device=device)
    limit = queries if mixed else _ANY_COUNT
    if config.page_size and not mixed:
        workgroups += schedule.extra_passes(tiles, config.group, queries, tensors["q"].shape[0])
    segments(limit, workgroups, max_segments, *call.arguments, partials, records)
    if max_segments > 1:
        whole_rows = schedule.merges_whole_rows(
            compute_units, count * queries * heads, config.value_size, max_segments
        )
        outputs = (tensors["out"], tensors["lse"]) if config.lse else (tensors["out"],)
        merge(int(whole_rows), partials, records, *outputs)


@functools.cache
def _compute_units(arch: str, device: torch.device) -> int:
    if device.type != "cuda":
        return schedule.simulated_compute_units(arch)
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _max_keys(call: Call, tiles: DecodeTiles) -> int:
    """The most keys that a sequence is likely to read, now or in any replay of this launch."""
    config, tensors = call.config, call.tensors
    if config.page_size:
        longest = tensors["block_table"].shape[1] * config.page_size
    else:
        longest = tensors["k"].shape[2]
    if call.window:
        longest = min(longest, call.window + MOST_QUERIES + tiles.chunk)
    # The caller's figure is heeded only where it saves the merge.
    hint = call.max_seqlen_k
    if hint is not None and hint <= tiles.shortest < longest:
        if not (tensors["q"].is_cuda and torch.cuda.is_current_stream_capturing()):
            return hint
    return longest
