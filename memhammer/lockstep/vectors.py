"""Join a thread's accesses to adjacent elements of memory into vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, from_terms, terms, var
from memhammer.ir.probes import ProbeBuffer
from memhammer.ir.stmt import Body, Let, Stmt, Store, with_bodies
from memhammer.lockstep.storage import Storage


@dataclass
class _Run:
    """Loads that may all move up to the first, or stores that may all move down to the last."""

    buffer: Buffer
    base: Expr
    positions: dict[int, int] = field(default_factory=dict)  # in the body, by offset from `base`
    overwritten: set[int] = field(default_factory=set)  # offsets, since the first load


def join_accesses(body: Body, storage: Storage) -> Body:
    """`body` reads memory only in statements that do no more than name an element."""
    body = tuple(with_bodies(stmt, lambda inner: join_accesses(inner, storage)) for stmt in body)
    originals = {flat: buffer for buffer, flat in storage.flat.items()}
    for stores in (True, False):
        changes: dict[int, list[Stmt]] = {}
        for run in _runs(body, stores):
            for index, positions in _vectors(run, body):
                changes |= _joined(run.buffer, index, {p: body[p] for p in positions})
                buffer, size = originals[run.buffer], len(positions) * dtypes.size(run.buffer.dtype)
                storage.alignment[buffer] = max(storage.alignment.get(buffer, 1), size)
        body = tuple(new for at, old in enumerate(body) for new in changes.get(at, [old]))
    return body


def _runs(body: Body, stores: bool) -> list[_Run]:
    runs: list[_Run] = []
    growing: dict[Buffer, dict[Expr, _Run]] = {}
    for position, stmt in enumerate(body):
        if not isinstance(stmt, Let | Store):
            growing.clear()
            continue
        writes = isinstance(stmt, Store)
        element = ops.load(stmt.buffer, stmt.indices) if isinstance(stmt, Store) else stmt.value
        if element.op != "load" or element.value.in_registers:
            continue
        parts, offset = terms(element.args[0])
        base, others = from_terms(parts, 0, element.args[0].dtype), growing.get(element.value, {})
        run = others.get(base)
        if writes or stores:  # another base may name the same element
            others = {base: run} if run else {}
        growing[element.value] = others
        if writes == stores and not base.buffers:
            if not run or offset in run.positions or offset in run.overwritten:
                runs.append(run := _Run(element.value, base))
            others[base], run.positions[offset] = run, position
        elif run and writes:
            run.overwritten.update(range(offset, offset + dtypes.split(stmt.value.dtype)[1]))
        elif run and offset in run.positions:
            del others[base]
    return runs


def _vectors(run: _Run, body: Body) -> Iterator[tuple[Expr, list[int]]]:
    """The index and the statements of each vector, the widest first."""
    buffer, left = run.buffer, dict(run.positions)
    is_table = buffer.scope == "global" and run.base.is_const  # often a view at any offset
    if len(left) < 2 or is_table or buffer.dtype == "bool" or isinstance(buffer, ProbeBuffer):
        return
    most = min(buffer.align, *(body[position].site.vector_bytes for position in left.values()))
    for width in (16, 8, 4, 2):
        if width * dtypes.size(buffer.dtype) <= most and run.base.multiple % width == 0:
            for first in [offset for offset in left if offset % width == 0]:
                if all(first + i in left for i in range(width)):
                    yield run.base + first, [left.pop(first + i) for i in range(width)]


def _joined(buffer: Buffer, index: Expr, members: dict[int, Stmt]) -> dict[int, list[Stmt]]:
    """What takes the place of each statement."""
    if stores := [stmt for stmt in members.values() if isinstance(stmt, Store)]:
        whole = Store(buffer, (index,), ops.pack([store.value for store in stores]))
        return {position: [whole] * (position == max(members)) for position in members}
    load = ops.load(buffer, [index], len(members))
    vector = var(f"{buffer.name}_vector", load.dtype)
    changes: dict[int, list[Stmt]] = {}
    for i, (position, stmt) in enumerate(members.items()):
        assert isinstance(stmt, Let)
        changes[position] = [Let(vector, load)] * (position == min(members))
        changes[position].append(Let(stmt.var, ops.extract(vector, i)))
    return changes
