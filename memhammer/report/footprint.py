"""Which thread touches which element and address, found by enumerating an access."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memhammer.frontend import Team
from memhammer.ir import dtypes, ops, sample
from memhammer.ir.expr import Expr
from memhammer.ir.offsets import global_offset
from memhammer.ir.sample import Points
from memhammer.plan import Plan
from memhammer.plan.shared import instruction_starts
from memhammer.plan.steps import Access
from memhammer.plan.threads import Threads

_MOST_INSTRUCTIONS = 256  # that are looked at


@dataclass(frozen=True)
class Footprint:
    """Arrays are indexed [instruction, thread], with the threads padded to whole waves."""

    coordinates: Mapping[Expr, Points]  # where the vector starts, along each axis that matters
    addresses: Points  # of its lowest byte
    active: NDArray[np.bool_]
    share: float  # of all the access's instructions


def thread_values(threads: Threads, numbers: Points) -> dict[Expr, Points]:
    values = {}
    for index in threads.indices.values():
        values[index], numbers = numbers % index.extent, numbers // index.extent
    return values


def _stand_in(variable: Expr) -> int:
    """Sizes and strides that only a launch knows are taken as large, aligned and unrelated."""
    large = (zlib.crc32(variable.value.encode()) % 4096 + 1) << 12
    return large if variable.hi > 1 << 24 else sample.least(variable)


def footprint(access: Access, team: Team, plan: Plan) -> Footprint:
    """In the first workgroup and iteration. Guards that depend on the arguments count as true."""
    wave, buffer = plan.arch.wave, access.buffer
    team_threads = plan.threads_of(access.map)
    numbers = np.arange(-(-team_threads.count // wave) * wave)
    threads = thread_values(team_threads, numbers)
    working = team_threads.members(team)[1] if team is Team.FIRST else team_threads.count
    every = list(instruction_starts(access))
    starts = every[:_MOST_INSTRUCTIONS]
    shape = (len(starts), len(numbers))
    coordinates = {axis: np.empty(shape, np.int64) for axis in access.map.offsets}
    active = np.empty(shape, bool)
    for batch, rows in itertools.groupby(enumerate(starts), key=lambda row: row[1][0]):
        first = {axis: sample.evaluate(batch.start[axis], threads) for axis in coordinates}
        present = (sample.evaluate(batch.guard, threads) != 0) & (numbers < working)
        for row, (_, point) in rows:
            active[row] = present
            for axis, values in coordinates.items():
                values[row] = first[axis] + point[axis]
    known = threads | coordinates
    for axis, values in coordinates.items():
        active &= (axis.lo <= values) & (values <= axis.hi)
    for guard in ops.conjuncts(access.guard):
        if guard.vars <= known.keys() and sample.is_exact(guard):
            active &= sample.evaluate(guard, known) != 0
    size = dtypes.size(buffer.dtype)
    if tile := plan.shared.get(buffer):
        indices = [sample.evaluate(index, known) for index in access.element.args]
        indices = indices or [np.zeros(1, np.int64)]
        addresses = tile.offset + tile.swizzle(tile.layout.offset(indices)) * size
    else:
        offset = global_offset(buffer, access.element.args)
        addresses = sample.evaluate(offset, known, _stand_in) * size % (1 << 60)
    lowest = np.broadcast_to(addresses // access.size * access.size, shape)
    used = {axis: values for axis, values in coordinates.items() if axis in access.element.vars}
    return Footprint(used, lowest, active, len(starts) / len(every))
