"""Find the rescalings of an online softmax, which most iterations don't need."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from memhammer.frontend import Nest
from memhammer.ir.expr import Buffer
from memhammer.plan.partial_sums import is_rescaling
from memhammer.plan.steps import RegisterTile, Work

_WORTH_A_TEST = 8  # multiplications for each factor, at least


def with_skip(work: Work, nests: Iterable[Nest], tiles: Mapping[Buffer, RegisterTile]) -> Work:
    """A factor that is an exponential is exactly 1 whenever the running maximum stays."""
    nest = work.nest
    if nest.buffer not in tiles or len(work.variants) > 1 or not is_rescaling(nest):
        return work
    factor = next(arg for arg in nest.value.args if arg is not nest.target)
    if factor.op != "load" or factor.value not in tiles or not any(tiles[nest.buffer].layout.bits):
        return work
    count = tiles[factor.value].layout.count(factor.value.extents)
    sources = (other.value for other in nests if other.buffer is factor.value)
    exponential = any(value.op == "call" and value.value in ("exp", "exp2") for value in sources)
    if exponential and work.map.count >= _WORTH_A_TEST * count:
        return dataclasses.replace(work, skipped_if_one=factor)
    return work
