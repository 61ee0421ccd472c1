"""Write one thread's statements out flat: loops unrolled, and each read of memory made once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var_like
from memhammer.ir.rewrite import is_inside, loads
from memhammer.ir.stmt import (
    Body,
    Effect,
    For,
    If,
    Jump,
    Let,
    Site,
    Stmt,
    Store,
    While,
    buffers_written,
    leaves,
    statements,
)
from memhammer.lockstep.storage import Storage
from memhammer.lower import functions

_SMALL_LOOP = 64  # statements that any loop may unroll to
# The same for one that walks through registers. Past that, they go to scratch memory.
_REGISTER_LOOP = 2048
_CROSS_LANE = (intrinsics.SHUFFLE, intrinsics.SHUFFLE_XOR, intrinsics.SHUFFLE_ACTIVE)


@dataclass
class _Block:
    """Statements so far, and the names of what they have read, by flat buffer and element."""

    read: dict[Buffer, dict[Expr, Expr]] = field(default_factory=dict)
    parts: list[Stmt | _Branch] = field(default_factory=list)

    def child(self) -> _Block:
        return _Block({buffer: dict(names) for buffer, names in self.read.items()})

    def body(self) -> Body:
        return tuple(
            If(part.condition, part.otherwise.body(), body=part.then.body())
            if isinstance(part, _Branch)
            else part
            for part in self.parts
        )


@dataclass
class _Branch:
    condition: Expr
    then: _Block
    otherwise: _Block


class ThreadCode:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.site = storage, Site()
        self.blocks = [_Block()]  # the open ones, outermost first
        self.names: dict[Expr, Expr] = {}
        self._size = functools.cache(self._unrolled_size)

    def of(self, body: Body) -> Body:
        self._write(body)
        return self.blocks[0].body()

    def _emit(self, stmt: Stmt) -> None:
        self.blocks[-1].parts.append(stmt)

    def _bind(self, value: Expr, name: str = "v") -> Expr:
        if not value.args:
            return value
        self._emit(Let(named := var_like(name, value), value, site=self.site))
        return named

    def _forget(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            for block in self.blocks:
                block.read.pop(self.storage.flat[buffer], None)

    def _forget_other_threads(self) -> None:
        self._forget(buffer for buffer in self.storage.written if not buffer.in_registers)

    def _write(self, body: Body) -> None:
        for stmt in body:
            self.site = stmt.site
            match stmt:
                case Let(name, value):
                    value = self._value(value, {})
                    is_index = value.dtype in dtypes.INDEX_TYPES and not value.buffers
                    self.names[name] = value if is_index else self._bind(value, name.value)
                case Store(buffer) if buffer in self.storage.read or not buffer.in_registers:
                    self._store(stmt, stmt.value)
                case Effect():
                    self._forget_other_threads()
                    self._emit(stmt)
                case Jump():
                    self._emit(stmt)
                case If(condition, otherwise):
                    sides = (functools.partial(self._write, b) for b in (stmt.body, otherwise))
                    self._branch(self._value(condition, {}), *sides)
                case For() if self._unrolls(stmt):
                    for step in range(stmt.extent.value):
                        self.names[stmt.var] = const(step, stmt.var.dtype)
                        self._write(stmt.body)
                case For() | While():
                    self._loop(stmt)

    def _store(self, store: Store, value: Expr) -> None:
        if value.op == "select" and any(map(_needs_guard, value.args[1:])):
            sides = (functools.partial(self._store, store, side) for side in value.args[1:])
            return self._branch(self._value(value.args[0], {}), *sides)
        done: dict[Expr, Expr] = {}
        value = self._value(value, done)
        target = self.storage.element(store.buffer, [self._value(i, done) for i in store.indices])
        if value.buffers and not store.buffer.in_registers:  # it may wait for its neighbours
            value = self._bind(value)
        self._emit(Store(target.value, target.args, value, site=store.site))
        self._forget([store.buffer])

    def _branch(
        self, condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        """Joins a branch on the same condition just before, so that an unrolled loop tests once."""
        if condition.is_const:
            return then() if condition.value else otherwise()
        block = self.blocks[-1]
        last = block.parts[-1] if block.parts else None
        if not isinstance(last, _Branch) or last.condition is not condition or condition.buffers:
            block.parts.append(last := _Branch(condition, block.child(), block.child()))
        for side, write in ((last.then, then), (last.otherwise, otherwise)):
            self.blocks.append(side)
            write()
            self.blocks.pop()

    def _loop(self, loop: For | While) -> None:
        bound = self._value(loop.exprs()[0], {})
        inner = list(statements(loop.body))
        self._forget(buffers_written(*inner))
        if any(isinstance(stmt, Effect) for stmt in inner):
            self._forget_other_threads()
        if isinstance(loop, For):
            self.names[loop.var] = index = var_like(loop.var.value, loop.var)
        self.blocks.append(self.blocks[-1].child())
        self._write(loop.body)
        body = self.blocks.pop().body()
        self._emit(
            For(index, bound, body=body) if isinstance(loop, For) else While(bound, body=body)
        )

    def _unrolls(self, loop: For) -> bool:
        if not loop.extent.is_const or leaves(loop.body, ("break", "continue")):
            return False
        size = loop.extent.value * sum(map(self._size, loop.body))
        inner = list(statements(loop.body))
        accesses = loads(*(expr for stmt in inner for expr in stmt.exprs()))
        accesses += [ops.load(s.buffer, s.indices) for s in inner if isinstance(s, Store)]
        if any(access.value.in_registers and loop.var in access.vars for access in accesses):
            return bool(size <= _REGISTER_LOOP)
        rolled = (s for s in inner if isinstance(s, For | While))
        return size <= _SMALL_LOOP and all(isinstance(s, For) and self._unrolls(s) for s in rolled)

    def _unrolled_size(self, stmt: Stmt) -> int:
        size = sum(self._size(inner) for body in stmt.bodies() for inner in body)
        if isinstance(stmt, For) and self._unrolls(stmt):
            return int(size * stmt.extent.value)
        return size + 1

    def _value(self, expr: Expr, done: dict[Expr, Expr]) -> Expr:
        """`done` holds the parts of the statement that have been written."""
        if expr.op == "var":
            return self.names.get(expr, expr)
        if expr not in done:
            done[expr] = self._compute(expr, done)
        return done[expr]

    def _compute(self, expr: Expr, done: dict[Expr, Expr]) -> Expr:
        if expr.is_const:
            return expr
        if expr.op in ("and", "or") and any(map(_needs_guard, expr.args[1:])):
            rest = ops.rebuild(expr, expr.args[1:])
            sides = (rest, ops.FALSE) if expr.op == "and" else (ops.TRUE, rest)
            return self._lazy_select(done, expr.args[0], *sides)
        if expr.op == "select" and any(map(_needs_guard, expr.args[1:])):
            return self._lazy_select(done, *expr.args)
        args = [self._value(arg, done) for arg in expr.args]
        if expr.op == "load":
            return self._load(self.storage.element(expr.value, args))
        if expr.op != "call":
            return ops.rebuild(expr, args)
        if expr.value in _CROSS_LANE:
            return self._bind(ops.rebuild(expr, args), "other")
        args = [self._bind(arg) if arg.buffers else arg for arg in args]
        return functions.expand(expr.value, expr.dtype, args, self.site)

    def _load(self, element: Expr) -> Expr:
        buffer = element.value
        if buffer.in_registers and dtypes.is_float(buffer.dtype):
            return element  # no index or repeated condition depends on it, so it needs no name
        names = self.blocks[-1].read.setdefault(buffer, {})
        if element not in names or element.args[0].buffers:
            names[element] = self._bind(element, f"{buffer.name}_value")
        return names[element]

    def _lazy_select(self, done: dict[Expr, Expr], test: Expr, a: Expr, b: Expr) -> Expr:
        if (condition := self._value(test, done)).is_const:
            return self._value(a if condition.value else b, done)
        register = self.storage.register(a.dtype)

        def keep(side: Expr) -> None:
            self._emit(Store(register.value, register.args, self._value(side, dict(done))))

        self._branch(condition, lambda: keep(a), lambda: keep(b))
        return self._bind(register, "chosen")


def _needs_guard(expr: Expr) -> bool:
    """Whether it may be evaluated only where the program would."""
    return any(not (load.value.in_registers and is_inside(load)) for load in loads(expr))
