"""Find a loop's steady iterations, which meet no edge, mask or end of a pipeline.

Without their branches, those iterations are straight-line code that can be put in any order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from memhammer.backend.amd_loops.uniformity import Uniformity
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, terms
from memhammer.ir.rewrite import substitute, walk
from memhammer.ir.stmt import Body, For, If, Let, Stmt, buffers_read, buffers_written, statements


def is_formula(value: Expr) -> bool:
    """Whether it is index arithmetic that reads nothing, and so can be worked out anywhere."""
    indexes = value.dtype in (*dtypes.INDEX_TYPES, "uint32", "bool")
    return indexes and not value.buffers and all(part.op != "call" for part in walk(value))


def written_by(*body: Stmt) -> set[Buffer]:
    """With all that a call is handed the address of, unless it is known only to read there."""
    inner = list(statements(body))
    exprs = (expr for stmt in inner for expr in stmt.exprs() if expr.op == "call" and expr.buffers)
    calls = (call for call in exprs if call.value != intrinsics.COPY_IN_ORDER)
    handed = {arg.value for call in calls for arg in call.args if arg.op == "address"}
    return buffers_written(*inner) | handed


@dataclass(frozen=True)
class Steady:
    body: Body
    first: Expr  # in int64, as is `end`, which may lie before it
    end: Expr
    conditions: tuple[Expr, ...]  # that are the same in all iterations
    resolved: int  # branches


def find_steady(loop: For, uniformity: Uniformity) -> Steady:
    finder = _Finder(loop, uniformity)
    body = tuple(finder.resolve(loop.body))
    first, end = ops.fold("max", finder.firsts), ops.fold("min", finder.ends)
    return Steady(body, first, end, tuple(finder.conditions), finder.resolved)


class _Finder:
    def __init__(self, loop: For, uniformity: Uniformity) -> None:
        self.index, self.uniformity = loop.var, uniformity
        self.written = written_by(loop)
        self.inner = {stmt.var for stmt in statements(loop.body) if isinstance(stmt, Let)}
        self.formulas: dict[Expr, Expr] = {}
        self.firsts = {const(0, "int64"): None}
        self.ends = {ops.cast(loop.extent, "int64"): None}
        self.conditions: dict[Expr, None] = {}
        self.resolved = 0

    def resolve(self, body: Body) -> Iterator[Stmt]:
        for stmt in body:
            if isinstance(stmt, Let) and self._is_foreseeable(stmt.value):
                self.formulas[stmt.var] = substitute(stmt.value, self.formulas)
            if isinstance(stmt, If):
                taken = _is_usually_taken(stmt)
                if self._assume(stmt.condition if taken else ops.negate(stmt.condition)):
                    self.resolved += 1
                    yield from self.resolve(stmt.body if taken else stmt.otherwise)
                    continue
            yield stmt

    def _is_foreseeable(self, value: Expr) -> bool:
        steady = all(b.in_registers and b not in self.written for b in value.buffers)
        named = all(name in self.formulas for name in value.vars & self.inner)
        calls = (part for part in walk(value) if part.op == "call")
        return steady and named and all(call.value in intrinsics.MATH for call in calls)

    def _assume(self, condition: Expr) -> bool:
        """Narrow the steady iterations to where it holds, if that is a range of them."""
        if not self._is_foreseeable(condition) or self.uniformity.varies(condition):
            return False
        parts = ops.conjuncts(substitute(condition, self.formulas))
        limits = [_limit(part, self.index) for part in parts if self.index in part.vars]
        fixed = [part for part in parts if self.index not in part.vars]
        # An equality singles out some waves or workgroups, and the others would never be steady.
        if None in limits or any(part.op not in ("lt", "le") for part in fixed):
            return False
        for is_end, bound in filter(None, limits):
            (self.ends if is_end else self.firsts)[bound] = None
        self.conditions |= dict.fromkeys(fixed)
        return True


def _is_usually_taken(branch: If) -> bool:
    """Of two ways the one for edges is the longer. A lone one may mask, or drain a ring."""
    then, otherwise = (list(statements(body)) for body in branch.bodies())
    parts, others = (
        list(walk(*(expr for stmt in stmts for expr in stmt.exprs())))
        for stmts in (then, otherwise)
    )
    if otherwise:
        return len(parts) <= len(others)
    calls = {part.value for part in parts if part.op == "call"} - {intrinsics.COPY_WAIT}
    buffers = buffers_read(*then) | buffers_written(*then)
    return bool(calls) or not all(buffer.in_registers for buffer in buffers)


def _limit(comparison: Expr, index: Expr) -> tuple[bool, Expr] | None:
    """(True, end) if it holds exactly for `index < end`; (False, first) for `index >= first`."""
    if comparison.op not in ("lt", "le") or comparison.args[0].dtype not in dtypes.INDEX_TYPES:
        return None
    left, right, wide = (ops.cast(x, "int64") for x in (*comparison.args, index))
    excess = left - right - int(comparison.op == "le")  # holds where this is negative
    slope = terms(excess)[0].get(wide, 0)
    rest = excess - wide * slope
    if not slope or index in rest.vars:
        return None
    return (True, (slope - 1 - rest) // slope) if slope > 0 else (False, rest // -slope + 1)


def formulas_of(body: Body) -> Mapping[Expr, Expr]:
    """Each name for index arithmetic or zeros, in terms of the names for anything else."""
    found: dict[Expr, Expr] = {}
    for stmt in statements(body):
        if isinstance(stmt, Let) and (is_formula(stmt.value) or _is_zeros(stmt.value)):
            found[stmt.var] = substitute(stmt.value, found)
    return found


def _is_zeros(value: Expr) -> bool:
    value = plain(value)
    return value.op == "pack" and value is ops.zeros(value.dtype)


def plain(value: Expr) -> Expr:
    """Names for vectors of bfloat16 or fp8 hold their bits as integers."""
    return value.args[0] if value.op == "reinterpret" else value
