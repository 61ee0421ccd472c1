"""What to do where the waves of one loop may meet in a buffer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from memhammer.errors import CompileWarning
from memhammer.frontend.analysis import Region, meetings, unset_read
from memhammer.frontend.atomics import as_atomic_updates
from memhammer.frontend.kernel import Kernel, Nest, Phase
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, var_like
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Let,
    Stmt,
    buffers_read,
    buffers_written,
    copied,
    leaves,
    moved,
    rewrite,
    statements,
    with_bodies,
)

_LARGE = 1 << 20  # a typical run-time stride


@dataclass(frozen=True)
class Clash:
    phase: Phase
    region: Region
    buffer: Buffer
    confined: bool  # a shared tile that only this loop uses
    fresh: bool  # allocated inside the loop
    repeated: bool  # every wave makes the same writes
    may_be_atomic: bool  # no write is one that all waves make alike, which is done once
    private: bool = False  # a copy of the tile for each wave is proven to keep the result


def resolve(clashes: Sequence[Clash], kernel: Kernel) -> Kernel:
    """One clash's cure can change the others, so private copies, which don't, come first."""
    if private := [clash.buffer for clash in clashes if clash.private]:
        return _with_private_copies(private, kernel)
    clash = clashes[0]
    phase, buffer, units = clash.phase, clash.buffer, tuple(kernel.units.values())
    if split := _with_common_tail_outside(phase, buffer, kernel):
        return dataclasses.replace(kernel, body=_replaced(kernel.body, phase, split))
    who = "threads" if kernel.per_thread else "waves"
    if clash.confined and (read := unset_read(Region(kernel.body, [buffer]), buffer, units)):
        raise read.stmt.site.error(
            f"{who} read what later {who} of the same threadIdx loop have yet to write",
            "allocate the tile outside the loop, and read it in a second threadIdx loop",
            buffer,
        )
    if clash.fresh:
        # It is written before it is read, so a wave reads only where it has itself written.
        writes = [access for access in clash.region.accesses[buffer] if access.writes]
        if next(meetings(clash.region, writes, units, False), None):
            return _with_private_copies([buffer], kernel)
        owned = dataclasses.replace(phase, owned=phase.owned | {buffer})
        return dataclasses.replace(kernel, body=_replaced(kernel.body, phase, (owned,)))
    if risk := _risk(clash, kernel):
        apart = copied((dataclasses.replace(phase, versioned=True),), {})
        choice = If(risk, apart, body=_one_at_a_time(phase), site=phase.site)
        note = f"{who} meet in '{buffer.name}', and so run one at a time, if {risk}"
        notes = (*kernel.notes, f"block '{phase.site.block}': {note}")
        return dataclasses.replace(
            kernel, body=_replaced(kernel.body, phase, (choice,)), notes=notes
        )
    users = [access.stmt for access in clash.region.accesses[buffer]]
    if clash.may_be_atomic and (atomic := as_atomic_updates(users, buffer)):
        body = rewrite(phase.body, lambda stmt: [atomic.get(stmt, stmt)])
        owned = dataclasses.replace(phase, body=body, owned=phase.owned | {buffer})
        return dataclasses.replace(kernel, body=_replaced(kernel.body, phase, (owned,)))
    body = _replaced(kernel.body, phase, _one_at_a_time(phase))
    return dataclasses.replace(kernel, body=body, warnings=(*kernel.warnings, _warning(clash, who)))


def _warning(clash: Clash, who: str) -> CompileWarning:
    writers = [a.stmt for a in clash.region.accesses[clash.buffer] if a.writes]
    stmt = next((s for s in writers if clash.buffer in buffers_read(s)), writers[0])
    if clash.repeated:
        cause = f"all {who} make the same update, so it is applied once for each, one at a time"
        fix = "to apply it once, move it out of the threadIdx loop"
    else:
        cause = f"{who} may touch the same elements, so they run one at a time"
        fix = "give each its own elements, or mark a scatter that never repeats one as auto_copy"
    return stmt.site.warning(cause, fix, clash.buffer)


def _risk(clash: Clash, kernel: Kernel) -> Expr | None:
    """A condition on the launch's scalars without which waves keep apart, if that is the rule."""
    if clash.phase.versioned:
        return None
    region, buffer = clash.region, clash.buffer
    units, trusts = tuple(kernel.units.values()), buffer.scope == "global"
    found = meetings(region, region.accesses[buffer], units, trusts)
    risk = ops.any_of(points.condition_on(kernel.launch_scalars) for points in found)
    # Whether a second version is worth its code is only a matter of speed, so samples may tell.
    samples = [
        {x: const(min(_LARGE if x is large else 64, x.hi), x.dtype) for x in risk.vars}
        for large in risk.vars
    ]
    return risk if any(substitute(risk, sample) is ops.FALSE for sample in samples) else None


def _with_private_copies(tiles: Iterable[Buffer], kernel: Kernel) -> Kernel:
    units = tuple(kernel.units.values())
    waves = tuple(const(unit.extent) for unit in units)
    copies = {tile: dataclasses.replace(tile, shape=(*waves, *tile.shape)) for tile in tiles}

    def separate(stmt: Stmt) -> Body:
        for tile in copies.keys() & {getattr(stmt, "buffer", None), *buffers_read(stmt)}:
            stmt = moved(stmt, tile, copies[tile], lambda indices: (*units, *indices))
        return (stmt,)

    return dataclasses.replace(kernel, body=rewrite(kernel.body, separate))


def _one_at_a_time(phase: Phase) -> Body:
    active = {unit: var_like("active", unit) for unit in phase.order}
    chosen = If(ops.all_of(map(ops.eq, active, active.values())), body=phase.body, site=phase.site)
    body: Body = (dataclasses.replace(phase, body=(chosen,), one_unit=True),)
    for counter in reversed(active.values()):
        body = (For(counter, const(counter.extent), body=body, site=phase.site),)
    return body


def _replaced(body: Body, old: Stmt, new: Body) -> Body:
    def change(stmt: Stmt) -> Iterable[Stmt]:
        return new if stmt is old else [with_bodies(stmt, lambda inner: _replaced(inner, old, new))]

    return tuple(part for stmt in body for part in change(stmt))


def _with_common_tail_outside(phase: Phase, buffer: Buffer, kernel: Kernel) -> Body | None:
    """Waves fill a tile, then each copies it all out. In order, the last wave's copy is whole."""
    changing = buffers_written(*statements(phase.body))

    def is_common_copy(stmt: Stmt) -> bool:
        parts = list(statements([stmt]))
        others = list(statements(other for other in phase.body if other is not stmt))
        if not all(isinstance(part, Nest | If | For) for part in parts):
            return False
        varying = {s.var for s in others if isinstance(s, For | Let)} | set(kernel.units.values())
        targets = buffers_written(*parts)
        used = buffers_read(*parts, *others) | buffers_written(*others)
        steering = [
            expr
            for part in parts
            for expr in ((part.guard, *part.indices) if isinstance(part, Nest) else part.exprs())
        ]
        return (
            all(target.scope == "global" and target not in used for target in targets)
            and all(expr.buffers.isdisjoint(changing) for expr in steering)
            and all(expr.vars.isdisjoint(varying) for part in parts for expr in part.exprs())
        )

    head = list(phase.body)
    while head and is_common_copy(head[-1]):
        head.pop()
    tail = phase.body[len(head) :]
    sources = buffers_read(*statements(tail))
    if buffer not in sources or leaves(head) or any(source.in_registers for source in sources):
        return None
    made = [stmt for stmt in head if isinstance(stmt, Alloc) and not stmt.buffer.in_registers]
    return (*made, dataclasses.replace(phase, body=tuple(s for s in head if s not in made)), *tail)
