"""What differs from one wave, thread or workgroup to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from memhammer.ir.expr import Buffer, Expr
from memhammer.ir.stmt import (
    Body,
    Control,
    For,
    Jump,
    Let,
    Stmt,
    Store,
    While,
    statements,
    with_bodies,
)

Causes = frozenset[Expr]
_NONE: Causes = frozenset()


class Variance:
    """For each statement, the expressions in `indices`, such as `ty // 2`, that it depends on.

    Dependence runs through variables, buffers and control flow. `known` carries what earlier code
    left in register tiles.
    """

    def __init__(
        self,
        body: Body,
        indices: Iterable[Expr],
        known: dict[Expr | Buffer, Causes],
    ) -> None:
        self.indices = frozenset(indices)
        self.names = dict(known)
        self.control: dict[Stmt, Causes] = {}  # what decides whether a statement runs
        self.jumps: dict[Stmt | None, Causes] = {}  # what decides whether a loop is left early
        self._direct: dict[Expr, Causes] = {}
        before = None
        while before != (before := (dict(self.names), dict(self.jumps))):
            self._visit(body, _NONE, None)

    def of(self, *exprs: Expr) -> Causes:
        names: list[Expr | Buffer] = [name for expr in exprs for name in expr.vars]
        names += [buffer for expr in exprs for buffer in expr.buffers]
        return _NONE.union(*map(self._atoms, exprs), *(self.names.get(n, _NONE) for n in names))

    def of_statement(self, stmt: Stmt) -> Causes:
        return self.control[stmt] | self.of(*stmt.exprs()) | self.jumps.get(stmt, _NONE)

    def marked(self, stmt: Stmt) -> Stmt:
        """The statement with `divergent` set on the control flow in it."""
        changed = with_bodies(stmt, lambda body: map(self.marked, body))
        if isinstance(changed, Control):
            return dataclasses.replace(changed, divergent=bool(self.of_statement(stmt)))
        return changed

    def _atoms(self, expr: Expr) -> Causes:
        if expr.vars.isdisjoint(self.indices):
            return _NONE
        if expr.vars <= self.indices and not expr.buffers:
            return frozenset([expr])
        if expr not in self._direct:
            self._direct[expr] = _NONE.union(*map(self._atoms, expr.args))
        return self._direct[expr]

    def _visit(self, body: Body, control: Causes, loop: Stmt | None) -> None:
        for stmt in body:
            self.control[stmt] = control
            causes = self.of_statement(stmt)
            if isinstance(stmt, Store | Let):
                name = stmt.buffer if isinstance(stmt, Store) else stmt.var
                self.names[name] = self.names.get(name, _NONE) | causes
            elif isinstance(stmt, Jump):
                owner = None if stmt.kind == "exit" else loop
                self.jumps[owner] = self.jumps.get(owner, _NONE) | causes
                if loop:
                    self.jumps[loop] = self.jumps.get(loop, _NONE) | causes
            for inner in stmt.bodies():
                self._visit(inner, causes, stmt if isinstance(stmt, For | While) else loop)
            if any(isinstance(s, Jump) and s.kind == "exit" for s in statements([stmt])):
                control |= self.jumps.get(None, _NONE)
