"""Add barriers where one thread's access could meet another's, if all threads can reach them.

Where they take different paths, only the lanes of a wave are kept in order. The rest is up to the
program, as in TVM.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from memhammer.frontend import Kernel
from memhammer.ir import intrinsics, ops, sample
from memhammer.ir.expr import Buffer, Expr, terms
from memhammer.ir.probes import ProbeBuffer
from memhammer.ir.rewrite import loads
from memhammer.ir.stmt import (
    Body,
    Control,
    Effect,
    For,
    If,
    Stmt,
    Store,
    leaves,
    rewrite,
    statements,
)
from memhammer.lockstep.divergence import is_barrier, lets_threads_exit
from memhammer.lockstep.storage import Storage

_BARRIER, _GLOBAL_BARRIER, _WAVE_SYNC, _ACTIVE_SYNC = (
    ops.call(name, "void")
    for name in (
        intrinsics.BARRIER,
        intrinsics.GLOBAL_BARRIER,
        intrinsics.WAVE_SYNC,
        intrinsics.ACTIVE_SYNC,
    )
)


class _Touch(NamedTuple):
    buffer: Buffer
    store: Stmt | None
    owner: Hashable  # two accesses with the same one, unless None, meet only within a thread


_Touches = frozenset[_Touch]
_NONE: _Touches = frozenset()


class _Summary(NamedTuple):
    first: _Touches  # the accesses that can come before any barrier
    last: _Touches  # those that can come after all
    is_open: bool  # there is a way through without a barrier


def place_barriers(body: Body, kernel: Kernel, storage: Storage) -> Body:
    barriers = _Barriers(kernel, storage, apart=_Barriers(kernel, storage, apart=None))
    placed, _ = barriers.block(body)
    in_memory = frozenset(
        t for t in barriers.touches(statements(body)) if t.buffer.scope == "global"
    )
    if not barriers.meet(in_memory, in_memory):
        return placed
    return rewrite(placed, lambda stmt: [Effect(_GLOBAL_BARRIER) if is_barrier(stmt) else stmt])


class _Barriers:
    """`apart` does the same where threads take different paths, and is None in that one."""

    def __init__(self, kernel: Kernel, storage: Storage, apart: _Barriers | None) -> None:
        self.storage, self.apart = storage, apart
        self.barrier = Effect(_BARRIER if apart else _ACTIVE_SYNC)
        self.threads = tuple(index for index in kernel.units.values() if index.hi)

    def touches(self, stmts: Iterable[Stmt]) -> _Touches:
        def accesses() -> Iterator[tuple[Buffer, tuple[Expr, ...], Stmt | None]]:
            for stmt in stmts:
                yield from ((load.value, load.args, None) for load in loads(*stmt.exprs()))
                if isinstance(stmt, Store) and not isinstance(stmt.buffer, ProbeBuffer):
                    yield stmt.buffer, stmt.indices, stmt

        return frozenset(
            _Touch(buffer, store, self._owner(buffer, indices))
            for buffer, indices, store in accesses()
            if buffer in self.storage.written and not buffer.in_registers
        )

    def _owner(self, buffer: Buffer, indices: Sequence[Expr]) -> Hashable:
        """How an element gives away its thread: by index digits that only threads decide."""
        offset = self.storage.element(buffer, indices).args[0]
        if buffer.scope == "global" and offset.vars.issuperset(self.threads):
            return offset  # TVM orders no global memory, so its programs keep their threads apart
        for given in (indices, [offset]):
            digits = frozenset(
                (len(given), dim, step, atom)
                for dim, index in enumerate(map(ops.as_index, given))
                for atom, step in terms(index)[0].items()
                if atom.vars.issubset(self.threads) and sample.is_exact(atom)
                if step > 0 and index // step % max(atom.hi + 1, 1) is atom
            )
            if _tell_apart(frozenset(atom for *_, atom in digits), self.threads):
                return digits
        return None

    def meet(self, earlier: _Touches, later: _Touches) -> bool:
        return any(self._may_meet(a, b) for a in earlier for b in later)

    def _may_meet(self, a: _Touch, b: _Touch) -> bool:
        if not (a.store or b.store) or not self.storage.overlap(a.buffer, b.buffer):
            return False
        if a.store is b.store:  # as in TVM, or every step of a shared copy would get a barrier
            return False
        return a.buffer is not b.buffer or a.owner is None or a.owner != b.owner

    def block(self, body: Body) -> tuple[Body, _Summary]:
        result: list[Stmt] = []
        first, last, is_open = _NONE, _NONE, True
        for stmts, summary in self._steps(body):
            if self.meet(last, summary.first):
                result.append(self.barrier)
                last, is_open = _NONE, False
            result += stmts
            first |= summary.first if is_open else _NONE
            last = summary.last | (last if summary.is_open else _NONE)
            is_open &= summary.is_open
        return tuple(result), _Summary(first, last, is_open)

    def _steps(self, body: Body) -> Iterator[tuple[Body, _Summary]]:
        for position, stmt in enumerate(body):
            if isinstance(stmt, Effect):
                is_partial = stmt.value is _WAVE_SYNC and not self.apart
                is_weaker = stmt.value is _WAVE_SYNC and bool(self.apart)
                yield (self.barrier if is_partial else stmt,), _Summary(_NONE, _NONE, is_weaker)
            elif not isinstance(stmt, Control):
                yield self._whole((stmt,))
            elif self.apart and lets_threads_exit(stmt):
                yield self._whole(self.apart.block(body[position:])[0])
                return
            elif self.apart and stmt.divergent and not any(map(is_barrier, statements([stmt]))):
                yield self._whole(self.apart.block((stmt,))[0])
            else:
                changed, summary = self._control(stmt)
                yield (changed,), summary

    def _whole(self, body: Body) -> tuple[Body, _Summary]:
        touches = self.touches(statements(body))
        return body, _Summary(touches, touches, is_open=True)

    def _control(self, stmt: Control) -> tuple[Stmt, _Summary]:
        test = self.touches([stmt])

        def after_test(body: Body) -> tuple[Body, _Summary]:
            placed, inner = self.block(body)
            if self.meet(test, inner.first):
                return (self.barrier, *placed), _Summary(test, inner.last, False)
            carried = test if inner.is_open else _NONE
            return placed, _Summary(test | inner.first, inner.last | carried, inner.is_open)

        body, inner = after_test(stmt.body)
        if isinstance(stmt, If):
            otherwise, other = after_test(stmt.otherwise)
            is_open = inner.is_open or other.is_open
            summary = _Summary(inner.first | other.first, inner.last | other.last, is_open)
            return dataclasses.replace(stmt, body=body, otherwise=otherwise), summary
        jumps = leaves(body, ("break", "continue"))
        last = self.touches(statements([stmt])) if jumps else inner.last
        if self.meet(last, inner.first):
            body, inner = (self.barrier, *body), _Summary(test, last, False)
        runs = isinstance(stmt, For) and stmt.extent.lo > 0 and not jumps
        summary = _Summary(inner.first, last if runs else last | test, inner.is_open or not runs)
        return dataclasses.replace(stmt, body=body), summary


@functools.lru_cache(maxsize=256)
def _tell_apart(digits: frozenset[Expr], threads: tuple[Expr, ...]) -> bool:
    """Whether no two threads agree on all these, by trying every thread."""
    if not digits:
        return not threads
    everyone = sample.grid(threads)
    values = np.stack([sample.evaluate(digit, everyone) for digit in digits], 1)
    return len(np.unique(values, axis=0)) == len(everyone[threads[0]])
