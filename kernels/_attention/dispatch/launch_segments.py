"""Launch attention: attend to the segments, and merge those of the tiles that were cut."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

import memhammer as mh
from memhammer.arch import lookup
from memhammer.kernels._attention.checked_call import Call
from memhammer.kernels._attention.dispatch import launch_masks
from memhammer.schedules.tiles import decode, segments
from memhammer.schedules.tiles.segments import RECORD, TAIL, Budget, Extent, Grain


@mh.define("memhammer.attention.merge_segments", version=3, stable=True)
def merge(arch: str, dtype: str, size: int, group: int, step: int, dense: bool, lse: bool) -> Any:
    from memhammer.kernels._attention.programs.merge_segments import merge

    return merge(dtype, size, group, step, dense, lse)


class Kernel(NamedTuple):
    program: Any
    tiles: Any
    kv_heads: int = 1  # for each workgroup

    def grain(self, call: Call) -> Grain:
        q = call.tensors["q"]
        grain: Grain = self.tiles.grain(
            compute_units(call.arch, q.device), q.shape[1] // call.config.group
        )
        return grain


class Assignment(NamedTuple):
    """A kernel, and the sequences that it takes."""

    kernel: Kernel
    rows: range  # that those have
    fixed_cuts: int = 0  # as in `Budget`


def merger(call: Call) -> Any:
    c = call.config
    merging = c.out_dtype or c.dtype, c.value_size, c.group, c.query_step, not c.page_size, c.lse
    return _merger(call.arch, merging, merge.generation)


@functools.lru_cache(maxsize=1024)
def _merger(arch: str, merging: tuple[Any, ...], generation: Hashable) -> Any:
    return merge(arch, *merging)


def launch(call: Call, assignments: Sequence[Assignment], summary: torch.Tensor | None) -> None:
    """The kernels share the workspace and the merge."""
    config, tensors, q = call.config, call.tensors, call.tensors["q"]
    kv_heads = q.shape[1] // config.group
    budgets: list[Budget] = []
    records = partial_rows = 0
    for kernel, rows, fixed_cuts in assignments:
        grain = kernel.grain(call)
        batch = extent(call, margin=grain.chunk + grain.block)
        if not fixed_cuts and _is_hinted_short(call, grain):
            batch = batch._replace(longest=0)
        budget = segments.budget(grain, batch, rows, fixed_cuts)
        budgets.append(
            budget._replace(
                first_record=records,
                first_slot_row=partial_rows,
            )
        )
        records += budget.segments if budget.slots else 0
        partial_rows += budget.slots * budget.slot_rows

    # PyTorch's allocator gives each stream and each graph its own memory, without a wait.
    width = config.value_size + TAIL
    workspace = (
        q.new_empty((kv_heads, max(partial_rows, 1), width), dtype=torch.float32),
        q.new_empty((max(records, 1), RECORD), dtype=torch.int32),
    )
    arguments = launch_masks.with_bits(call, summary)
    for (kernel, *_), budget in zip(assignments, budgets, strict=True):
        sizes = kernel.tiles.block, kernel.tiles.chunk, kernel.kv_heads
        lists = [] if summary is None else [launch_masks.chunk_lists(call, summary, *sizes)]
        kernel.program(*arguments, *budget, *workspace, *lists)
    if records:
        elements = max(b.slot_rows for b in budgets if b.slots) * config.value_size
        units = compute_units(call.arch, q.device)
        outputs = (tensors["out"], tensors["lse"]) if config.lse else (tensors["out"],)
        merger(call)(segments.mergers(kv_heads, elements, records, units), *workspace, *outputs)


def extent(call: Call, margin: int = 0) -> Extent:
    """From the shapes alone, so it holds in any replay. Tiles see `margin` beyond a window."""
    config, is_ragged = call.config, bool(call.config.page_size)
    tokens = call.tokens if is_ragged else call.tokens * call.sequences
    longest = call.capacity
    if not is_ragged and config.causal:
        longest = min(longest, call.tokens)
    if call.window:
        longest = min(longest, call.window * (1 if config.causal else 2) + margin)
    return Extent(
        sequences=call.sequences,
        rows=tokens * config.group,
        tallest=call.max_queries * config.group,
        longest=longest,
        own_keys=min(tokens // call.sequences // 2, longest) if config.causal else 0,
        is_even=not is_ragged or call.sequences == 1,
    )


def _is_hinted_short(call: Call, grain: Grain) -> bool:
    """The caller's figure may be stale, so it is heeded only where it saves the merge."""
    hint = call.max_seqlen_k
    return hint is not None and hint <= grain.shortest and not is_capturing(call)


def is_capturing(call: Call) -> bool:
    return call.tensors["q"].is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def compute_units(arch: str, device: torch.device) -> int:
    if device.type != "cuda":
        return decode.simulated_compute_units(arch)
    reported: int = torch.cuda.get_device_properties(device).multi_processor_count
    return reported * lookup(arch).units_in_a_multiprocessor
