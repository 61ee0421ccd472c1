"""Which masks can be summarized, and what the programs then see of them.

A summary is int32 [sequence, head, block of queries, block of keys, word]. An axis along which the
mask does not change has size 1. A ragged batch has one sequence there, and its blocks of queries
are numbered as `lengths.first_tile` does. A block's first word holds the flags below. For a boolean
`attn_mask`, 32 more hold a bit for each pair, which is far cheaper to read than the mask.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.scores import modifiers
from memhammer.kernels._attention.scores.modifiers import HEAD, KEY, QUERY, SEQUENCE
from memhammer.kernels._attention.scores.tracing import Table, Term, Value, as_value

SEEN, MASKED = 1, 2  # some pair of the block is seen; some pair's score is changed or hidden
BITS = Table("mask_bits", "int32", 5)


class Mask(NamedTuple):
    seen: Term
    unchanged: Term
    tables: tuple[Table, ...]
    has_bits: bool


@functools.lru_cache(maxsize=1024)
def mask_of(config: Config) -> Mask | None:
    """None without a mask, or if what it hides depends on the scores."""
    custom = config.custom
    given = next((table for table in config.tables if table.name == "attn_mask"), None)
    if not (given or custom.mask) or "score" in modifiers.inputs_of(custom.mask):
        return None
    seen = unchanged = Value(custom.mask) if custom.mask else as_value(True)
    if not given:
        return Mask(seen.term, seen.term, custom.tables, has_bits=False)
    element, tables = given.read(SEQUENCE, HEAD, QUERY, KEY), (given, *custom.tables)
    if given.dtype == "bool":
        return Mask((seen & element).term, (seen & element).term, tables, has_bits=True)
    if not custom.score:  # which could turn -inf into anything
        seen &= element != float("-inf")
    return Mask(seen.term, (unchanged & (element == 0)).term, tables, has_bits=False)


@functools.lru_cache(maxsize=1024)
def serving(config: Config) -> Config:
    """The configuration of the programs that serve this one, with the help of a summary."""
    if not (mask := mask_of(config)):
        return config
    config = replace(config, summarized=True, plain=config.plain or config.plain_but_for_mask)
    if not mask.has_bits:
        return config
    return replace(
        config,
        mask=modifiers.builtin_mask(config.causal, config.windowed, BITS),
        custom=config.custom._replace(mask=None),
        tables=tuple(BITS if table.name == "attn_mask" else table for table in config.tables),
    )
