"""Statements, and walking and rewriting them. Later packages add kinds of their own."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from memhammer.errors import CompileError, CompileWarning
from memhammer.ir.expr import Buffer, Expr, var_like
from memhammer.ir.ops import load
from memhammer.ir.rewrite import loads, replace_loads, substitute

STAGES = "num_stages"  # the annotation that pipelines a loop


@dataclass(frozen=True)
class Site:
    """Where a statement stands in the user's program, and the hints of the block round it."""

    block: str = "root"
    file: str = ""
    line: int = 0
    auto_copy: bool = False
    vector_bytes: int = 16
    local_stage: bool = False
    keep_subnormals: bool = False
    atomic: bool = False  # others may update its elements of memory at the same time
    reduces_threads: bool = False  # the block has a reduction axis that is bound to threads

    def error(self, cause: str, fix: str, buffer: Buffer | None = None) -> CompileError:
        name = buffer.name if buffer else None
        return CompileError(cause, fix, block=self.block, buffer=name, source=self._source())

    def warning(self, cause: str, fix: str, buffer: Buffer | None = None) -> CompileWarning:
        name = buffer.name if buffer else None
        return CompileWarning(cause, fix, block=self.block, buffer=name, source=self._source())

    def _source(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"  {self.file}:{self.line}: {text}" if text else ""


@dataclass(frozen=True, eq=False)
class Stmt:
    site: Site = field(default=Site(), kw_only=True)

    def exprs(self) -> tuple[Expr, ...]:
        """What the statement itself evaluates, its bodies aside."""
        return ()

    def bodies(self) -> tuple[Body, ...]:
        return ()


Body = tuple[Stmt, ...]
IndexMap = Callable[[tuple[Expr, ...]], tuple[Expr, ...]]
S = TypeVar("S", bound=Stmt)


@dataclass(frozen=True, eq=False)
class Alloc(Stmt):
    """The buffer lives from here to the end of this body."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    var: Expr
    value: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (*self.indices, self.value)


@dataclass(frozen=True, eq=False)
class Effect(Stmt):
    """A call made for what it does."""

    value: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Jump(Stmt):
    kind: str  # "break", "continue" or "exit"


@dataclass(frozen=True, eq=False)
class Control(Stmt):
    body: Body = field(kw_only=True)
    divergent: bool = field(default=False, kw_only=True)  # waves may take different paths

    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class For(Control):
    """`var` counts from 0 to `extent`."""

    var: Expr
    extent: Expr
    thread: str = ""  # "blockIdx.x", "threadIdx.y", ...
    stages: int = 1

    def exprs(self) -> tuple[Expr, ...]:
        return (self.extent,)


@dataclass(frozen=True, eq=False)
class While(Control):
    condition: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (self.condition,)


@dataclass(frozen=True, eq=False)
class If(Control):
    condition: Expr
    otherwise: Body = ()

    def exprs(self) -> tuple[Expr, ...]:
        return (self.condition,)

    def bodies(self) -> tuple[Body, ...]:
        return self.body, self.otherwise


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    params: tuple[Buffer | Expr, ...]
    body: Body
    assumptions: tuple[Expr, ...] = ()  # conditions on the arguments, checked at launch
    attrs: Mapping[str, Any] = field(default_factory=dict)


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement at any depth, in program order."""
    for stmt in body:
        yield stmt
        for inner in stmt.bodies():
            yield from statements(inner)


def leaves(body: Iterable[Stmt], kinds: Container[str] = ("break", "continue", "exit")) -> bool:
    """Whether a jump leaves the body, and not just a loop inside it."""
    return any(
        (isinstance(stmt, Jump) and stmt.kind in kinds)
        or any(leaves(b, kinds if isinstance(stmt, If) else ("exit",)) for b in stmt.bodies())
        for stmt in body
    )


def with_bodies(stmt: S, change: Callable[[Body], Iterable[Stmt]]) -> S:
    if not isinstance(stmt, Control):
        return stmt
    names = ("body", "otherwise") if isinstance(stmt, If) else ("body",)
    bodies: dict[str, Any] = {name: tuple(change(getattr(stmt, name))) for name in names}
    return dataclasses.replace(stmt, **bodies)


def rewrite(body: Iterable[Stmt], change: Callable[[Stmt], Iterable[Stmt]]) -> Body:
    """Replace each statement by any number of others, from the inside out."""
    return tuple(
        new for stmt in body for new in change(with_bodies(stmt, lambda b: rewrite(b, change)))
    )


def with_exprs(stmt: S, change: Callable[[Expr], Expr]) -> S:
    """Apply `change` to what the statement itself evaluates."""
    changed: dict[str, Any] = {}
    for name in ("value", "extent", "condition", "guard"):
        if hasattr(stmt, name):
            changed[name] = change(getattr(stmt, name))
    if isinstance(stmt, Store):
        changed["indices"] = tuple(map(change, stmt.indices))
    return dataclasses.replace(stmt, **changed) if changed else stmt


def substituted(body: Iterable[Stmt], values: Mapping[Expr, Expr]) -> Body:
    return rewrite(body, lambda stmt: [with_exprs(stmt, lambda e: substitute(e, values))])


def moved(stmt: Stmt, old: Buffer, new: Buffer, index: IndexMap) -> Stmt:
    """Move the statement's own uses of `old[indices]` to `new[index(indices)]`."""
    if isinstance(stmt, Alloc) and stmt.buffer is old:
        return dataclasses.replace(stmt, buffer=new)
    if old in buffers_read(stmt):
        stmt = with_exprs(stmt, lambda e: replace_loads(e, old, lambda i: load(new, index(i))))
    if isinstance(stmt, Store) and stmt.buffer is old:
        stmt = dataclasses.replace(stmt, buffer=new, indices=index(stmt.indices))
    return stmt


def reindexed(body: Iterable[Stmt], old: Buffer, new: Buffer, index: IndexMap) -> Body:
    return rewrite(body, lambda stmt: [moved(stmt, old, new, index)])


def copied(body: Body, values: dict[Expr, Expr]) -> Body:
    """The body with `values` put in, and with variables and buffers of its own."""
    parts = []
    for original in body:
        stmt = with_exprs(original, lambda expr: substitute(expr, values))
        if isinstance(stmt, For | Let):
            values[stmt.var] = var_like(stmt.var.value, stmt.var)
            stmt = dataclasses.replace(stmt, var=values[stmt.var])
        parts.append(with_bodies(stmt, lambda inner: copied(inner, values)))
    result = tuple(parts)
    for buffer in [stmt.buffer for stmt in body if isinstance(stmt, Alloc)]:
        result = reindexed(result, buffer, dataclasses.replace(buffer), lambda indices: indices)
    return result


def buffers_read(*stmts: Stmt) -> set[Buffer]:
    """By these statements themselves, their bodies aside."""
    return {buffer for stmt in stmts for expr in stmt.exprs() for buffer in expr.buffers}


def buffers_written(*stmts: Stmt) -> set[Buffer]:
    return {stmt.buffer for stmt in stmts if isinstance(stmt, Store)}


def touches(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether the statement, or any inside it, reads or writes the buffer."""
    return any(
        buffer in buffers_read(s) or buffer in buffers_written(s) for s in statements([stmt])
    )


def indices_used(stmt: Stmt, buffer: Buffer) -> list[tuple[tuple[Expr, ...], bool]]:
    """(indices, writes) for each of the statement's own reads of the buffer, then for its write."""
    found = [(e.args, False) for e in loads(*stmt.exprs()) if e.value is buffer]
    writes = isinstance(stmt, Store) and stmt.buffer is buffer
    return [*found, (stmt.indices, True)] if writes and isinstance(stmt, Store) else found
