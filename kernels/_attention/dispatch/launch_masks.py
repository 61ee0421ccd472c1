"""Launch the small kernels that tell attention which keys its masks leave."""

from __future__ import annotations

from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import ENDLESS_WINDOW, Call, Spans
from memhammer.kernels._attention.scores import masks, modifiers
from memhammer.kernels._attention.scores.modifiers import BLOCK
from memhammer.kernels._attention.scores.tracing import dtype_name


@mh.define("memhammer.attention.summarize_mask", stable=True)
def _summarize(arch: str, mask: masks.Mask, is_ragged: bool) -> Any:
    from memhammer.kernels._attention.programs.summarize_mask import summarize

    return summarize(mask, is_ragged)


@mh.define("memhammer.attention.list_chunks", stable=True)
def _list_chunks(arch: str, is_ragged: bool) -> Any:
    from memhammer.kernels._attention.programs.list_chunks import list_chunks

    return list_chunks(is_ragged)


@mh.define("memhammer.attention.key_spans", stable=True)
def _key_spans(arch: str, range_dtype: str | None) -> Any:
    from memhammer.kernels._attention.programs.key_spans import key_spans

    return key_spans(range_dtype)


def summary_shape(call: Call, mask: masks.Mask) -> tuple[int, ...]:
    varies = modifiers.inputs_of(call.config.custom.mask)
    if (given := call.tensors.get("attn_mask")) is not None:
        axes = zip(("sequence", "head", "query"), given.shape, given.stride(), strict=False)
        varies |= {name for name, size, stride in axes if size > 1 and stride}
    if call.config.page_size:
        sequences, rows = 1, call.tokens // BLOCK + call.sequences
    else:
        sequences = call.sequences if "sequence" in varies else 1
        rows = -(-call.tokens // BLOCK) if "query" in varies else 1
    heads = call.tensors["q"].shape[1] if "head" in varies else 1
    return sequences, heads, rows, max(-(-call.capacity // BLOCK), 1), 1 + BLOCK * mask.has_bits


def summary(call: Call) -> torch.Tensor | None:
    """The caller's, or a new one, which may leave out the blocks that causal or window hide."""
    mask, kept = masks.mask_of(call.config), call.mask_summary
    if mask is None:
        if kept is not None:
            raise ValueError(
                "'mask_summary' needs the 'attn_mask' or 'mask_mod' that it was made from"
            )
        return None
    shape = summary_shape(call, mask)
    if kept is not None:
        if kept.shape != shape or kept.dtype != torch.int32 or not kept.is_contiguous():
            raise ValueError(
                f"'mask_summary' was made for another mask or other sizes: this call needs "
                f"contiguous int32 {list(shape)}, not {dtype_name(kept.dtype)} {list(kept.shape)}"
            )
        return kept
    made = call.tensors["q"].new_empty(shape, dtype=torch.int32)
    if call.sequences and call.tokens:
        is_ragged = bool(call.config.page_size)
        lengths = call.lengths(bounded=is_ragged or shape[2] * BLOCK >= call.tokens)
        tables = (call.tensors[table.name] for table in mask.tables)
        _summarize(call.arch, mask, is_ragged)(*lengths, *tables, made)
    return made


def with_bits(call: Call, summary: torch.Tensor | None) -> tuple[Any, ...]:
    """The call's arguments, with a summary's bits in the place of the boolean mask."""
    if summary is None or summary.shape[-1] == 1:
        return call.arguments
    at = [*call.tensors].index("attn_mask")
    return *call.arguments[:at], summary, *call.arguments[at + 1 :]


def chunk_lists(
    call: Call, summary: torch.Tensor, block: int, chunk: int, kv_heads: int
) -> torch.Tensor:
    """For a kernel whose workgroups take `kv_heads` each, and have these tiles and chunks."""
    group, is_ragged = call.config.group, bool(call.config.page_size)
    if is_ragged:
        tiles = call.tokens * group // block + call.sequences
    else:
        tiles = summary.shape[0] * -(-call.tokens * group // block)
    head_sets = max(summary.shape[1] // (group * kv_heads), 1)
    lists = summary.new_empty((head_sets, tiles, 1 + -(-call.capacity // chunk)))
    _list_chunks(call.arch, is_ragged)(
        *call.lengths(), summary, block, chunk, group * kv_heads, lists
    )
    return lists


def token_lists(call: Call, summary: torch.Tensor, block: int, chunk: int) -> torch.Tensor:
    """The other way round, for dense tensors: the chunks of tokens that see each block of keys."""
    sequences, tokens, keys, group, behind, ahead = call.lengths()
    tiles, head_sets = summary.shape[0] * -(-keys // block), max(summary.shape[1] // group, 1)
    lists = summary.new_empty((head_sets, tiles, 1 + -(-tokens // chunk)))
    flags = summary[..., :1].transpose(2, 3).contiguous()
    _list_chunks(call.arch, False)(
        sequences, keys, tokens, 1, ahead, behind, flags, block, chunk, group, lists
    )
    return lists


def find_key_spans(call: Call, spans: Spans) -> None:
    """Fill the call's `key_spans`."""
    *lengths, behind, ahead = call.lengths()
    chunk = call.window // (spans.lookback + 1) if spans.lookback >= 0 else 0
    if chunk and not call.config.causal:
        ahead = ENDLESS_WINDOW
    reach = behind if spans.ranges_keep_window else ENDLESS_WINDOW
    ranges = () if spans.ranges is None else (spans.ranges,)
    program = _key_spans(call.arch, dtype_name(ranges[0].dtype) if ranges else None)
    program(
        *lengths, behind, ahead, chunk, spans.lookback, reach, call.tensors["key_spans"], *ranges
    )
