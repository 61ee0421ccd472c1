"""Make an update atomic where other lanes, waves or workgroups may make it too."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from memhammer.frontend.analysis import Access, Region, may_share
from memhammer.frontend.checks import check_workgroups
from memhammer.frontend.kernel import Kernel, Nest
from memhammer.frontend.reductions import as_atomic
from memhammer.ir import ops
from memhammer.ir.expr import Buffer
from memhammer.ir.stmt import For, Stmt, rewrite, statements
from memhammer.ir.updates import updated


def as_atomic_updates(users: Sequence[Stmt], buffer: Buffer) -> dict[Stmt, Nest]:
    """Each user made atomic, if all update the buffer by the same operation. Otherwise none."""
    found = {s: as_atomic(s) for s in users if isinstance(s, Nest) and s.buffer is buffer}
    kinds = {update and update[0].op for update in found.values()}
    if len(found) < len(set(users)) or len(kinds) != 1 or None in kinds:
        return {}
    return {nest: _marked(nest) for nest in found}


def _marked(nest: Nest) -> Nest:
    found = as_atomic(nest)
    assert found
    (op, contribution), guard = found
    return dataclasses.replace(
        nest,
        value=updated(op, nest.target, contribution),
        guard=guard,
        site=dataclasses.replace(nest.site, atomic=True),
    )


def with_atomics_between_workgroups(kernel: Kernel) -> Kernel:
    updates: dict[Buffer, list[Stmt]] = {}
    for nest in statements(kernel.body):
        if isinstance(nest, Nest) and nest.buffer.scope == "global" and as_atomic(nest):
            updates.setdefault(nest.buffer, []).append(nest)
    indices = [index for index, extent in kernel.grid.values() if extent.hi > 1]
    grid = kernel.body if updates else ()
    for index, extent in reversed(list(kernel.grid.values())):
        grid = (For(index, ops.as_index(extent, index.dtype), body=grid),)
    region = Region(grid, updates, facts=kernel.function.assumptions, scalars=kernel.scalars)

    def meet(first: Sequence[Access], second: Sequence[Access]) -> bool:
        return any(may_share(region, a, b, indices) for a in first for b in second)

    atomic, commuting = dict[Stmt, Nest](), set()
    for buffer, nests in updates.items():
        accesses = region.accesses[buffer]
        writes = [access for access in accesses if access.stmt in nests and access.writes]
        for nest in nests:
            own = [write for write in writes if write.stmt is nest]
            atomic |= as_atomic_updates([nest], buffer) if meet(own, writes) else {}
        shared = [write for write in writes if write.stmt in atomic]
        if not any(
            meet([write], [other])
            for write in shared
            for other in accesses
            if not as_atomic_updates([write.stmt, other.stmt], buffer)
        ):
            commuting.add(buffer)
    kernel = dataclasses.replace(kernel, body=rewrite(kernel.body, lambda s: [atomic.get(s, s)]))
    check_workgroups(kernel, commuting)
    return kernel
