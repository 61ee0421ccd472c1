"""Which weights dropout keeps: a hash of a 64-bit seed and the weight's place.

The passes hold a tile of weights in different layouts, so no two weights share a draw, as they do
with Philox. That leaves about a dozen instructions for each weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm.script import tirx as T

Expr = Any
# The fractional bits of the square roots of the first primes, made odd. Each word of the counter is
# linear in the place, so a tile's weights differ from its corner by constants.
_KEY_STEP, _TOKEN_STEP, _OTHER_TOKEN_STEP, _HEAD_STEP = (
    0x6A09E667,
    0xBB67AE85,
    0x3C6EF373,
    0xA54FF53B,
)
_MIXERS = (0x510E527F, 0x9B05688D, 0x5BE0CD19)
_LARGEST_THRESHOLD = 2.0**32 - 256  # that float32 holds


def _word(x: Expr) -> Expr:
    return T.uint32(x) if isinstance(x, int) else T.cast(x, "uint32")


def _mixed(x: Expr, multiplier: int) -> Expr:
    return (x ^ (x >> _word(16))) * _word(multiplier)


def is_kept(seed: Sequence[Expr], p: Expr, head: Expr, token: Expr, key: Expr) -> Expr:
    """True with probability 1 - p. `head` counts through the whole batch."""
    low = _word(seed[0]) + _word(token) * _word(_TOKEN_STEP) + _word(key) * _word(_KEY_STEP)
    high = (
        _word(seed[1]) + _word(token) * _word(_OTHER_TOKEN_STEP) + _word(head) * _word(_HEAD_STEP)
    )
    bits = _mixed(_mixed(_mixed(low, _MIXERS[0]) + high, _MIXERS[1]), _MIXERS[2])
    return bits >= _word(T.min(p * 2.0**32, _LARGEST_THRESHOLD))


def gain(p: Expr) -> Expr:
    return T.Select(p < 1, 1 / (1 - p), T.float32(0))
