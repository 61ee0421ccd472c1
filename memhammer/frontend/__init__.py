"""Read a program as tile statements: copies, products, elementwise work and reductions."""

from __future__ import annotations

import dataclasses

from memhammer.frontend.atomics import with_atomics_between_workgroups
from memhammer.frontend.chunking import gather_loops
from memhammer.frontend.chunking.alignment import with_known_multiples
from memhammer.frontend.compact import compact_tiles
from memhammer.frontend.counters import with_counted_loops
from memhammer.frontend.grid import find_grid
from memhammer.frontend.holding import hold_rows
from memhammer.frontend.kernel import Kernel, Nest, Phase, Team
from memhammer.frontend.normalize import normalize
from memhammer.frontend.padding import pad_edges
from memhammer.frontend.row_split import with_waves_for_products
from memhammer.frontend.scalars import inline_scalars
from memhammer.frontend.teams import assign_teams
from memhammer.frontend.unroll import unroll_register_loops
from memhammer.frontend.wide_sums import with_wide_sums
from memhammer.frontend.workgroup import choose_threads
from memhammer.ir.stmt import Function

__all__ = ["Kernel", "Nest", "Phase", "Team", "read_kernel"]


def read_kernel(function: Function) -> Kernel:
    body = with_wide_sums(inline_scalars(with_counted_loops(function.body), keep_barriers=False))
    kernel = find_grid(dataclasses.replace(function, body=body))
    body, slow = gather_loops(compact_tiles(kernel), kernel)
    body = unroll_register_loops(pad_edges(body, kernel))
    kernel = dataclasses.replace(kernel, body=body, warnings=(*kernel.warnings, *slow))
    kernel = with_atomics_between_workgroups(kernel)
    body = hold_rows(kernel.body, kernel)
    kernel = dataclasses.replace(kernel, threads=choose_threads(body, kernel))
    kernel = assign_teams(dataclasses.replace(kernel, body=normalize(body, kernel)))
    kernel = with_waves_for_products(kernel)
    return dataclasses.replace(kernel, body=with_known_multiples(kernel.body))
