"""Split a function into launches: one for each grid, and one for what stands between two."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from memhammer.frontend.checks import is_known_at_launch
from memhammer.frontend.grid import is_grid, is_one_grid
from memhammer.frontend.scalars import inline_scalars
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, var_like
from memhammer.ir.lowered import symbols_of
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Control,
    For,
    Function,
    If,
    Let,
    Stmt,
    Store,
    buffers_read,
    buffers_written,
    leaves,
    reindexed,
    statements,
    substituted,
    with_bodies,
)


@dataclass(frozen=True, eq=False)
class Launch(Stmt):
    kernel: int


@dataclass(frozen=True)
class Launches:
    """Each kernel takes the function's parameters, then all the temporaries, then the counters of
    the loops round its launch."""

    function: Function  # whose body is the host's: launches, in loops and branches
    kernels: tuple[Function, ...]
    temporaries: tuple[Buffer, ...] = ()

    @property
    def is_single(self) -> bool:
        only_launches = all(isinstance(stmt, Launch) for stmt in self.function.body)
        return len(self.kernels) == 1 and only_launches and not self.temporaries

    def steps(self, formula: Callable[[Expr], Any]) -> list[Any]:
        """The host's statements, as `memhammer.runtime.sequence` reads them."""

        def step(stmt: Stmt) -> Any:
            if isinstance(stmt, Launch):
                return stmt.kernel
            head = ["for", stmt.var.value] if isinstance(stmt, For) else ["if"]
            bodies = ([step(inner) for inner in body] for body in stmt.bodies())
            return [*head, *map(formula, stmt.exprs()), *bodies]

        return [step(stmt) for stmt in self.function.body]


def split_launches(function: Function, keep_barriers: bool) -> Launches:
    if _is_one_launch(function.body):
        return Launches(dataclasses.replace(function, body=(Launch(0),)), (function,))
    return _Splitter(function, inline_scalars(function.body, keep_barriers)).launches()


def _has_grid(stmt: Stmt) -> bool:
    return any(map(is_grid, statements([stmt])))


def _is_one_launch(body: Body) -> bool:
    def has_temporary(block: Body) -> bool:
        return any(
            has_temporary(stmt.body)
            if isinstance(stmt, If) and _has_grid(stmt)
            else isinstance(stmt, Alloc) and stmt.buffer.scope == "global"
            for stmt in block
        )

    return is_one_grid(body) and not has_temporary(body)


class _Splitter:
    def __init__(self, function: Function, body: Body) -> None:
        self.function, self.body = function, body
        self.written = buffers_written(*statements(body))
        scalars = (param for param in function.params if isinstance(param, Expr))
        self.scalars = {*scalars, *symbols_of(function)}
        self.allocations: list[Alloc] = []  # of the host, in any scope
        self.bodies: list[Body] = []
        self.counters: list[tuple[Expr, ...]] = []

    def launches(self) -> Launches:
        host = tuple(self._host(self.body, (), ())) or (self._launch((), ()),)
        temporaries = tuple(filter(None, map(self._place, self.allocations)))
        name, params = self.function.name, (*self.function.params, *temporaries)
        kernels = tuple(
            dataclasses.replace(
                self.function,
                name=f"{name}_launch{number}" if self.bodies[1:] else name,
                params=(*params, *counters),
                body=body,
            )
            for number, (body, counters) in enumerate(zip(self.bodies, self.counters, strict=True))
        )
        return Launches(dataclasses.replace(self.function, body=host), kernels, temporaries)

    def _host(
        self, body: Body, names: tuple[Let, ...], counters: tuple[Expr, ...]
    ) -> Iterator[Stmt]:
        """`names` read what no launch writes, so each launch reads them for itself."""
        for has_grid, run in itertools.groupby(self._with_kept_values(body), _has_grid):
            stmts = list(run)
            self.allocations += (stmt for stmt in stmts if isinstance(stmt, Alloc))
            work = tuple(stmt for stmt in stmts if not isinstance(stmt, Alloc))
            if has_grid:
                yield from (self._with_grid(stmt, names, counters) for stmt in work)
            elif leaves(work) and any(map(_has_grid, self.body)):
                cause = "a jump outside the grids would have to skip later launches"
                raise work[-1].site.error(cause, "put those under an 'if' instead")
            elif not all(isinstance(stmt, Let) for stmt in work):
                yield self._launch((*names, *work), counters)
            names += tuple(stmt for stmt in work if isinstance(stmt, Let))

    def _with_kept_values(self, body: Body) -> Iterator[Stmt]:
        """A value that a launch could change before its use waits in a temporary."""
        for position, stmt in enumerate(body):
            changes = isinstance(stmt, Let) and not stmt.value.buffers.isdisjoint(self.written)
            if isinstance(stmt, Let) and changes and any(map(_has_grid, body[position:])):
                kept, at = (
                    Buffer(stmt.var.value, stmt.var.dtype, (const(1),), "global"),
                    (const(0),),
                )
                self.written.add(kept)
                yield Alloc(kept, site=stmt.site)
                yield Store(kept, at, stmt.value, site=stmt.site)
                rest = substituted(body[position + 1 :], {stmt.var: ops.load(kept, at)})
                yield from self._with_kept_values(rest)
                return
            yield stmt

    def _with_grid(self, stmt: Stmt, names: tuple[Let, ...], counters: tuple[Expr, ...]) -> Stmt:
        assert isinstance(stmt, Control)
        (test,) = stmt.exprs()
        if isinstance(stmt, For) and stmt.thread:
            return self._launch((*names, stmt), counters)
        on_host = is_known_at_launch(test) and test.vars <= self.scalars.union(counters)
        if isinstance(stmt, If) and on_host:
            return with_bodies(stmt, lambda body: self._host(body, names, counters))
        if isinstance(stmt, For) and on_host:
            taken = {known.value for known in (*self.scalars, *counters)}
            name = next(
                n for i in itertools.count() if (n := stmt.var.value + "_" * i) not in taken
            )
            counter = var_like(name, stmt.var)
            body = substituted(stmt.body, {stmt.var: counter})
            launches = tuple(self._host(body, names, (*counters, counter)))
            return dataclasses.replace(stmt, var=counter, body=launches)
        if _is_one_launch((stmt,)) and test.buffers.isdisjoint(
            buffers_written(*statements([stmt]))
        ):
            return self._launch((*names, stmt), counters)
        cause = "the host cannot tell from sizes and scalars how often this launches its grid"
        raise stmt.site.error(cause, "launch for the worst case, and test inside the grid")

    def _launch(self, body: Body, counters: tuple[Expr, ...]) -> Launch:
        self.bodies.append(body)
        self.counters.append(counters)
        return Launch(len(self.bodies) - 1)

    def _place(self, alloc: Alloc) -> Buffer | None:
        """Give each launch its own tile, or else return the temporary that they share."""
        tile, bodies = alloc.buffer, self.bodies
        inside = [list(statements(body)) for body in bodies]
        writers = {n for n, stmts in enumerate(inside) if tile in buffers_written(*stmts)}
        users = writers | {n for n, stmts in enumerate(inside) if tile in buffers_read(*stmts)}
        grids = {n for n in users if any(map(is_grid, inside[n]))}
        repeats = any(self.counters[n] for n in users - grids)
        if not users:
            return None
        if tile.scope != "global" and (users == grids & writers or not (len(users) > 1 or repeats)):
            for number in users:
                bodies[number] = (alloc, *bodies[number])
            return None
        if tile.scope != "global" and grids & writers:
            cause = f"a {tile.scope} tile would have to outlive the grid that writes it"
            raise alloc.site.error(cause, 'give it scope="global"', tile)
        if not all(is_known_at_launch(n) and n.vars <= self.scalars for n in tile.shape):
            cause = f"its shape {tile.shape} does not follow from the arguments' sizes and scalars"
            raise alloc.site.error(cause, "allocate it for the worst case", tile)
        temporary = dataclasses.replace(tile, scope="global", strides=(), align=16)
        self.bodies = [reindexed(body, tile, temporary, lambda indices: indices) for body in bodies]
        return temporary
