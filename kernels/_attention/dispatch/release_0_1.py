"""Launch the kernels in a bundle of release 0.1, as that release did.

Its prefill kernel never cuts keys. Its decode kernel takes sequences of up to eight queries, finds
its own segments, and leaves results that only its own merge can read.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from memhammer.kernels._attention.checked_call import Call, Config
from memhammer.kernels._attention.dispatch import launch_decode, launch_prefill, launch_segments
from memhammer.schedules.tiles.decode import DecodeTiles

_MOST_QUERIES, _TAIL, _RECORD, _MERGE_COLUMNS = 8, 8, 4, 128
_MOST_WORKGROUPS, _ANY_COUNT = 60_000, (1 << 31) - 1


class _Held(NamedTuple):
    """Each with its tiles, or None if no loaded bundle has it."""

    prefill: Any
    decode: Any
    merge: Any


def attend(call: Call, decode: bool | None) -> bool:
    """False, with nothing launched, unless the loaded bundles hold all that this call needs."""
    if call.config.is_latent:
        return False
    even = launch_decode.has_even_kv_heads(call)
    held = _held(call.arch, call.config, even, launch_prefill.program.generation)
    if not any(held):
        return False
    count, queries, tokens = call.sequences, call.max_queries, call.tensors["q"].shape[0]
    is_mixed = call.config.page_size and count > 1 and tokens != count * queries
    decodes = decode is not False and count + tokens // queries <= _MOST_WORKGROUPS
    decodes = decodes and bool(queries <= _MOST_QUERIES or is_mixed)
    prefills = not decodes or queries > _MOST_QUERIES
    if (prefills and not held.prefill) or (decodes and not held.decode):
        return False
    if decodes and _most_segments(call, held.decode[1]) > 1 and not held.merge:
        return False
    if prefills:
        held.prefill[0](_MOST_QUERIES if decodes else 0, *call.arguments)
    if decodes:
        _decode(call, held, min(queries, _MOST_QUERIES), is_mixed=prefills)
    return True


@functools.lru_cache(maxsize=1024)
def _held(arch: str, config: Config, even_kv_heads: bool, generation: Hashable) -> _Held:
    c = replace(config, plain_but_for_mask=False)
    key, default = launch_prefill.problem_key(c), launch_prefill.default_tiles(arch, c)
    merging = c.dtype, c.value_size, c.query_step, not c.page_size, c.lse
    return _Held(
        launch_prefill.program.bundled(arch, 1, lambda _: (c,), key=key, default=default),
        launch_decode.program.bundled(arch, 1, **launch_decode.problem(arch, c, c, even_kv_heads)),
        launch_segments.merge.bundled(arch, 1, lambda _: merging),
    )


def _slots(call: Call, tiles: DecodeTiles) -> int:
    return max(int(launch_segments.Kernel(None, tiles).grain(call).resident), 1)


def _most_segments(call: Call, tiles: DecodeTiles) -> int:
    longest, hint = call.capacity, call.max_seqlen_k
    if call.window:
        longest = min(longest, call.window + _MOST_QUERIES + tiles.chunk)
    if hint is not None and hint <= tiles.shortest and not launch_segments.is_capturing(call):
        return 1
    shortest = max(-(-tiles.shortest // tiles.chunk), 1) * tiles.chunk
    return max(min(longest // shortest, _slots(call, tiles)), 1)


def _decode(call: Call, held: _Held, queries: int, is_mixed: bool) -> None:
    config, tensors, (program, tiles) = call.config, call.tensors, held.decode
    q, count = tensors["q"], call.sequences
    slots, most = _slots(call, tiles), _most_segments(call, tiles)
    workgroups = min(count * most, count + slots - 1)
    if config.page_size and not is_mixed:  # for sequences with more queries than the caller said
        rows = -(-queries * config.group // tiles.block) * tiles.block
        workgroups += max(q.shape[0] * config.group - 1, 0) // rows
    shape = queries, q.shape[1], slots, config.value_size + _TAIL
    partials = q.new_empty(shape, dtype=torch.float32)
    records = q.new_empty((count, _RECORD), dtype=torch.int32)
    limit = queries if is_mixed else _ANY_COUNT
    program(limit, workgroups, most, *call.arguments, partials, records)
    if most > 1:
        parts = count * queries * q.shape[1] * -(-config.value_size // _MERGE_COLUMNS)
        whole_rows = most * launch_segments.compute_units(call.arch, q.device) < 4 * parts
        outputs = (tensors["out"], tensors["lse"]) if config.lse else (tensors["out"],)
        held.merge[0](int(whole_rows), partials, records, *outputs)
