"""Number workgroups so that those which read the same data share an L2 cache.

MI300X and MI355X have eight dies, each with an L2 of its own, and deal the workgroups of a launch
out to them in turn. These functions take a workgroup's place in that order, `blockIdx.x` fastest,
and say which work it should do. They change no result, and on a chip of one die no order.
"""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from memhammer.arch import lookup


def by_die(arch: str, workgroup: Any, count: Any) -> Any:
    """Renumber `count` workgroups so that each die has consecutive numbers.

    With 2 dies, workgroups 0 1 2 3 4 become 0 3 1 4 2.
    """
    if (dies := lookup(arch).dies) == 1:
        return workgroup
    die = workgroup % dies
    return die * (count // dies) + T.min(die, count % dies) + workgroup // dies


def head_and_tile(arch: str, x: Any, y: Any, heads: Any, tiles: Any) -> tuple[Any, Any]:
    """For a grid of `heads` by `tiles`, workgroup (x, y)'s work, so that a die meets few heads.

    Low tiles still start first, and every die gets its share of them: the tiles go in rounds of
    one for each die, and only a round's work is sorted by head.
    """
    if (dies := lookup(arch).dies) == 1:
        return x, y
    first = y // dies * dies
    in_round = T.max(T.min(tiles - first, dies), 1)
    number = T.max(by_die(arch, y % dies * heads + x, in_round * heads), 0)
    return number // in_round, first + number % in_round
