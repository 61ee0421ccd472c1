"""Read a program as tile statements: copies, products, elementwise work and reductions."""

from __future__ import annotations

import dataclasses

from memhammer.frontend.compact import compact_tiles
from memhammer.frontend.grid import find_grid
from memhammer.frontend.kernel import Kernel, Nest, Phase, Team
from memhammer.frontend.nests import collect_nests
from memhammer.frontend.normalize import normalize
from memhammer.frontend.padding import pad_edges
from memhammer.frontend.scalars import inline_scalars
from memhammer.frontend.teams import assign_teams
from memhammer.frontend.unroll import unroll_register_loops
from memhammer.ir.stmt import Function

__all__ = ["Kernel", "Nest", "Phase", "Team", "read_kernel"]


def read_kernel(function: Function) -> Kernel:
    body = inline_scalars(function.body, keep_barriers=False)
    kernel = find_grid(dataclasses.replace(function, body=body))
    body = pad_edges(collect_nests(compact_tiles(kernel), kernel), kernel)
    body = normalize(unroll_register_loops(body), kernel)
    return assign_teams(dataclasses.replace(kernel, body=body))
