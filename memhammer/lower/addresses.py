"""Offsets in shared memory, arranged so that most of each is a constant."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from memhammer.ir import ops
from memhammer.ir.expr import Expr, const, from_terms, terms
from memhammer.ir.rewrite import substitute
from memhammer.layout import Swizzle
from memhammer.plan.steps import SharedTile


def slot_offset(tile: SharedTile, bindings: Mapping[Expr, Expr]) -> Expr:
    if tile.index is None:
        return const(0)
    return ops.cast(substitute(tile.index, bindings) % tile.slots, "int32") * tile.count


def shared_offset(tile: SharedTile, indices: Sequence[Expr]) -> Expr:
    """A swizzle is linear, so the lane's part and the register's constant are swizzled apart."""
    offset: Expr = const(0) + tile.layout.offset(indices or [const(0)])
    swizzle = tile.swizzle
    parts, constant = terms(offset)
    low = {atom: c for atom, c in parts.items() if c * atom.multiple % swizzle.period}
    whole: Expr = offset - from_terms(low, constant % swizzle.period)
    varying, constant = from_terms(low), constant % swizzle.period
    if constant & _possible_bits(varying):
        return whole + _swizzled(swizzle, varying + constant)[0]
    moved, touched = _swizzled(swizzle, varying)
    constant = int(swizzle(constant))
    return whole + ops.binary("xor", moved, constant & touched) + int(constant & ~touched)


def _possible_bits(index: Expr) -> int:
    if index.lo < 0 or index.is_const:
        return -1 if index.lo < 0 else index.lo
    found = 0
    for term in (atom * c for atom, c in terms(index)[0].items()):
        bits = (1 << term.hi.bit_length()) - ops.low_bit(term)
        if term.lo < 0 or bits & found or terms(index)[1]:
            return (1 << index.hi.bit_length()) - ops.low_bit(index)
        found |= bits
    return found


def _carries(index: Expr) -> bool:
    """Whether two of its varying terms can have the same bit set."""
    found = 0
    for bits in (_possible_bits(atom * c) for atom, c in terms(index)[0].items()):
        if bits & found:
            return True
        found |= bits
    return False


@functools.lru_cache(maxsize=256)
def _swizzled(swizzle: Swizzle, index: Expr) -> tuple[Expr, int]:
    """The swizzled index, and the bits that it can have set."""
    if _carries(index):  # its bits are not known apart, so flips that move alike go together
        masks: dict[int, int] = {}
        for position, mask in swizzle.flips:
            for bit in (bit for bit in range(position) if mask >> bit & 1):
                masks[position - bit] = masks.get(position - bit, 0) | 1 << bit
        flips = (ops.binary("bitand", index // (1 << down), mask) for down, mask in masks.items())
        return ops.fold("xor", [index, *flips]), _possible_bits(index) | swizzle.flipped
    layers: list[tuple[int, Expr]] = []  # flips of distinct bits add up; others need an XOR
    for position, mask in swizzle.flips:
        flip = index // (1 << position) % 2 * mask
        free = next((i for i, (used, _) in enumerate(layers) if not used & mask), None)
        if flip.hi and free is None:
            layers.append((mask, flip))
        elif flip.hi and free is not None:
            layers[free] = layers[free][0] | mask, layers[free][1] + flip
    touched = functools.reduce(lambda bits, layer: bits | layer[0], layers, _possible_bits(index))
    return ops.fold("xor", [index, *(flip for _, flip in layers)]), touched
