"""One iteration of a loop, with its branches as guards and its scalars as formulas.

However the author wrote them, with `if`, selects or temporaries, each scalar that outlives the
iteration ends as one formula of the values that the scalars had at its start.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from memhammer.frontend.kernel import Nest
from memhammer.frontend.nests import merged_branches
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.rewrite import guarded_loads, loads, replace_load, substitute, transform, walk
from memhammer.ir.stmt import (
    Alloc,
    Body,
    For,
    If,
    Jump,
    Let,
    Site,
    Stmt,
    buffers_read,
    buffers_written,
    rewrite,
    statements,
    with_exprs,
)


class InOrder(Exception):
    """Why a loop's iterations cannot run side by side."""

    def __init__(self, cause: str, fix: str, buffer: Buffer | None = None) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.buffer = cause, fix, buffer


@dataclass(frozen=True, eq=False)
class Carried:
    """An element of a register tile that outlives the iteration."""

    element: Expr
    old: Expr  # a variable that stands for its value at the start
    new: Expr  # its value at the end
    site: Site


@dataclass(frozen=True, eq=False)
class Iteration:
    loop: For  # its body is only allocations, nests and loops of those
    carried: tuple[Carried, ...]


def mentions(stmt: Stmt, name: Expr) -> bool:
    return any(name in expr.vars for inner in statements([stmt]) for expr in inner.exprs())


def is_read(scalar: Carried, carried: Iterable[Carried], body: Body) -> bool:
    """Whether the body or another scalar needs its running value."""
    by_others = any(scalar.old in other.new.vars for other in carried if other is not scalar)
    return by_others or any(mentions(stmt, scalar.old) for stmt in body)


def temporary(name: str, dtype: str) -> Expr:
    """A new scalar, as a load."""
    return ops.load(Buffer(name, dtype, (const(1),), "local"), [const(0)])


def assign(element: Expr, value: Expr, site: Site, guard: Expr = ops.TRUE) -> Nest:
    return Nest(element.value, element.args, value, guard=guard, site=site)


def define(element: Expr, value: Expr, site: Site, guard: Expr = ops.TRUE) -> Body:
    return Alloc(element.value, site=site), assign(element, value, site, guard)


def read_iteration(loop: For) -> Iteration:
    reader = _Reader(loop)
    body = tuple(reader.block(loop.body, ops.TRUE))
    carried = tuple(
        Carried(element, reader.start(element), reader.values[element], site)
        for element, site in reader.assigned.items()
        if element.value not in reader.own
    )
    read = buffers_read(*statements(body)).union(*(scalar.new.buffers for scalar in carried))
    unused = reader.copies - read
    body = rewrite(body, lambda s: [] if getattr(s, "buffer", None) in unused else [s])
    return Iteration(dataclasses.replace(loop, body=body), carried)


def _scalars(body: Body) -> set[Buffer]:
    """The register tiles that only single stores set, outside inner loops, at constant indices."""
    inner = list(statements(body))
    nests = [stmt for stmt in inner if isinstance(stmt, Nest)]
    looped = set(statements(stmt for stmt in inner if isinstance(stmt, For)))
    accesses = loads(*(nest.target for nest in nests), *(e for s in inner for e in s.exprs()))
    return (
        {nest.buffer for nest in nests if nest.buffer.in_registers}
        - {nest.buffer for nest in nests if nest.axes or nest in looped}
        - {access.value for access in accesses if not all(i.is_const for i in access.args)}
    )


class _Reader:
    def __init__(self, loop: For) -> None:
        inner = list(statements(loop.body))
        self.index, self.scalars = loop.var, _scalars(loop.body)
        self.own = {stmt.buffer for stmt in inner if isinstance(stmt, Alloc)}
        self.targets = {stmt.target for stmt in inner if isinstance(stmt, Nest)}
        self.changing = buffers_written(*inner) - self.scalars
        self.names: dict[Expr, Expr] = {}
        self.values: dict[Expr, Expr] = {}  # of the scalars, by element
        self.starts: dict[Expr, Expr] = {}
        self.assigned: dict[Expr, Site] = {}
        self.kept: dict[Expr, tuple[Expr, Expr]] = {}  # by load: (under which guard, its copy)
        self.copies: set[Buffer] = set()
        self.evaluated: set[Expr] = set()  # by every iteration

    def start(self, element: Expr) -> Expr:
        return self.starts.setdefault(element, var(element.value.name, element.dtype))

    def block(self, body: Body, guard: Expr) -> Iterator[Stmt]:
        for stmt in body:
            made: list[Stmt] = []
            match merged_branches(stmt) if isinstance(stmt, If) else stmt:
                case Alloc(buffer) if buffer.scope == "local":
                    made += [stmt] * (buffer not in self.scalars)
                case Let(name, value):
                    self.names[name] = self._lasting(value, guard, stmt.site, made)
                    if guard is ops.TRUE:
                        self.evaluated.update(walk(self.names[name]))
                case Nest() as nest if nest.buffer in self.scalars:
                    self._assign(nest, guard, made)
                case Nest() as nest:
                    nest = self._in_place(with_exprs(nest, self._resolved))
                    made.append(dataclasses.replace(nest, guard=ops.all_of([guard, nest.guard])))
                    self.kept = {e: v for e, v in self.kept.items() if nest.buffer not in e.buffers}
                case If(condition, otherwise) as branch:
                    taken = self._lasting(condition, guard, stmt.site, made)
                    made += self.block(branch.body, ops.all_of([guard, taken]))
                    made += self.block(otherwise, ops.all_of([guard, ops.negate(taken)]))
                case For() as loop:
                    made.append(self._inner_loop(loop, guard))
                case Jump():
                    raise InOrder("it can be left early", "run it to its end, under a guard")
                case _:
                    fix = "keep 'while' loops, wave loops and shared tiles outside it"
                    raise InOrder("its body is not plain loops and stores", fix)
            yield from made

    def _assign(self, nest: Nest, guard: Expr, made: list[Stmt]) -> None:
        element = nest.target
        when = ops.all_of([guard, self._lasting(nest.guard, guard, nest.site, made)])
        value = self._lasting(nest.value, when, nest.site, made)
        if element in self.values or nest.buffer not in self.own:
            value = ops.select(when, value, self._resolved(element))
        self.values[element], self.assigned[element] = value, nest.site

    def _in_place(self, nest: Nest) -> Nest:
        """`old = Y[i]; Y[i] = old + x` as one update."""
        if nest.target not in self.kept or nest.buffer.in_registers:
            return nest
        value = replace_load(nest.value, self.kept[nest.target][1], nest.target)
        return dataclasses.replace(nest, value=value)

    def _inner_loop(self, loop: For, guard: Expr) -> For:
        extent = self._resolved(loop.extent)
        moves = self.index in extent.vars or not extent.vars.isdisjoint(self.starts.values())
        moves = moves or not extent.buffers.isdisjoint(self.changing | self.copies)
        # The guard moves inside the loop, so the extent must be harmless where that fails.
        risky = guard is not ops.TRUE and any(
            part not in self.evaluated
            for part in walk(extent)
            if part.op == "load" or (part.op.endswith(("div", "mod")) and not part.args[1].is_const)
        )
        if moves or risky:
            fix = "give the inner loop an extent that the outer one does not change, and a guard"
            raise InOrder(f"the extent of '{loop.var.value}' may differ between iterations", fix)
        self.kept = {}
        body = tuple(self.block(loop.body, guard))
        self.kept = {}
        return dataclasses.replace(loop, extent=extent, body=body)

    def _resolved(self, expr: Expr) -> Expr:
        def current(part: Expr) -> Expr:
            if part.op != "load" or part.value not in self.scalars or part not in self.targets:
                return part
            if part in self.values:
                return self.values[part]
            return const(0, part.dtype) if part.value in self.own else self.start(part)

        known = transform(expr, current, lambda part: not part.buffers.isdisjoint(self.scalars))
        return substitute(known, self.names)

    def _lasting(self, expr: Expr, guard: Expr, site: Site, made: list[Stmt]) -> Expr:
        """A formula that keeps its value, because what the loop overwrites is copied aside."""
        expr = self._resolved(expr)
        while not expr.buffers.isdisjoint(self.changing):
            reads = guarded_loads(guard, [expr]).items()
            load, when = next(read for read in reads if read[0].value in self.changing)
            when = ops.TRUE if load.value.in_registers and not load.vars else when
            known, copy = self.kept.get(load, (ops.FALSE, load))
            if copy is load or not set(ops.conjuncts(known)) <= set(ops.conjuncts(when)):
                copy = temporary(load.value.name + "_value", load.dtype)
                made += define(copy, load, site, when)
                self.kept[load] = when, copy
                self.copies.add(copy.value)
            expr = replace_load(expr, load, copy)
        return expr
