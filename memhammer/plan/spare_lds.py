"""The ways to spend shared memory that a program leaves free, the best first."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from memhammer.arch import Arch
from memhammer.frontend import Kernel
from memhammer.ir import dtypes
from memhammer.ir.expr import Buffer
from memhammer.ir.stmt import Body, For, While, buffers_read, statements
from memhammer.plan import pressure, twins
from memhammer.plan.threads import Threads


def improved_kernels(kernel: Kernel, arch: Arch) -> Iterator[Kernel]:
    """Kernels that mean the same and should run faster, if their tiles fit.

    Room for fragments comes before twins, since a spill costs more than a transposition.
    """
    if kernel.per_thread:
        return
    threads = Threads.of(kernel, arch)
    crowding = pressure.crowding_fragments(kernel.body, arch, threads)
    for parked in reversed(range(len(crowding) + 1)):
        relieved, notes = _relieved(kernel.body, crowding, parked, threads)
        doubled, more = twins.with_twins(relieved, arch)
        for body, said in ((doubled, more and notes + more), (relieved, notes)):
            if said and _least_lds(body) <= arch.lds_bytes:
                yield dataclasses.replace(kernel, body=body, notes=(*kernel.notes, *said))


def _relieved(
    body: Body, crowding: Sequence[Buffer], parked: int, threads: Threads
) -> tuple[Body, list[str]]:
    """The first `parked` fragments may take shared memory."""
    notes = []
    for position, tile in enumerate(crowding):
        scopes = ["shared"] if position < parked else ["shared", "global"]
        if again := pressure.read_again(body, tile, scopes):
            body = again
            notes.append(f"'{tile.name}' is read from its source at each use, to save registers")
        elif position < parked:
            body = pressure.in_shared_memory(body, tile, threads)
            notes.append(f"'{tile.name}' is kept in shared memory, to save registers")
    return body, notes


def _least_lds(body: Body) -> int:
    """The tiles that one loop reads are alive together. This bound saves hopeless plans."""
    loops = (stmt for stmt in statements(body) if isinstance(stmt, For | While))
    read = (buffers_read(*loop.body) for loop in loops)
    sizes = (
        [t.count * dtypes.size(t.dtype) for t in tiles if t.scope == "shared"] for tiles in read
    )
    return max(map(sum, sizes), default=0)
