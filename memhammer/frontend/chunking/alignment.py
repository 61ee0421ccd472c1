"""Cut a loop's range where vectors start, whatever its length and offsets turn out to be."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memhammer.frontend.kernel import Kernel, Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, like, var
from memhammer.ir.offsets import global_offset, is_multiple, residue
from memhammer.ir.rewrite import loads, substitute, transform
from memhammer.ir.stmt import Body, For, If, Let, Stmt, Store, statements, with_bodies, with_exprs

_VECTOR_BYTES = 16
_DEEPEST = 4  # inner loops that an outer one is spread across
_FEWEST_VECTORS = 8  # in a loop that is worth cutting


@dataclasses.dataclass(frozen=True)
class Span:
    start: Expr
    count: Expr


class _Stream(NamedTuple):
    """An access to global memory that moves by one element with each iteration."""

    start: Expr  # the offset of its lowest element in a vector that starts at iteration 0
    step: int
    size: int


def _accesses(body: Body, formulas: Sequence[Expr] = ()) -> list[Expr]:
    inner = list(statements(body))
    targets = [ops.load(s.buffer, s.indices) for s in inner if isinstance(s, Store)]
    found = loads(*targets, *(expr for stmt in inner for expr in stmt.exprs()), *formulas)
    return [access for access in found if access.value.scope == "global"]


def _stream(access: Expr, index: Expr) -> _Stream | None:
    if index not in access.vars:
        return None
    offset = global_offset(access.value, access.args)
    for step in (1, -1):
        start = offset - ops.cast(index, offset.dtype) * step
        if index not in start.vars:
            return _Stream(start + (step < 0), step, dtypes.size(access.dtype))
    return None


def _streams(loop: For, formulas: Sequence[Expr] = ()) -> tuple[list[_Stream], int]:
    """The loop's streams, those of the widest elements first, and the elements in a vector."""
    found = [s for access in _accesses(loop.body, formulas) if (s := _stream(access, loop.var))]
    found.sort(key=lambda stream: -stream.size)
    return found, _VECTOR_BYTES // found[-1].size if found else 1


def runs_along_memory(loop: For) -> bool:
    """Whether lanes should go along this loop rather than along those inside it."""
    counters = {stmt.var for stmt in statements(loop.body) if isinstance(stmt, For)}
    accesses = _accesses(loop.body)
    depth = max((len(access.vars & counters) for access in accesses), default=0)
    deepest = [access for access in accesses if len(access.vars & counters) == depth]
    return 0 < depth <= _DEEPEST and any(_stream(access, loop.var) for access in deepest)


def is_ragged(loop: For) -> bool:
    """Whether an innermost loop's length or start keeps it from moving whole vectors."""
    if any(isinstance(stmt, For) for stmt in statements(loop.body)):
        return False
    streams, width = _streams(loop)
    return any(not is_multiple(x, width) for x in (loop.extent, *(s.start for s in streams)))


def versions(loop: For, formulas: Sequence[Expr], kernel: Kernel) -> list[tuple[Expr, list[Span]]]:
    """The spans to run under each condition. The first that holds counts, and the last does."""
    zero, count = like(0, loop.extent), ops.binary("max", loop.extent, 0)
    streams, width = _streams(loop, formulas)
    if not streams or count.hi < _FEWEST_VECTORS * width:
        return [(ops.TRUE, [Span(zero, count)])]
    inner = list(statements(loop.body))
    moving = {axis for stmt in inner if isinstance(stmt, Nest) for axis in stmt.axes}
    moving |= {stmt.var for stmt in inner if isinstance(stmt, For | Let)}
    gaps = [residue(stream.start * -stream.step, width) for stream in streams]
    steady = [gap for gap in gaps if gap.vars.isdisjoint(moving) and not gap.buffers]
    gap = max(steady, key=steady.count, default=const(0, "int64"))
    head = ops.cast(gap % width, count.dtype)
    body = ops.binary("max", count - head, 0)
    spans = [
        Span(zero, ops.binary("min", head, count)),
        Span(head, body // width * width),
        Span(head + body // width * width, body % width),
    ]
    unknown = {scalar for gap in gaps for scalar in gap.vars} & kernel.launch_scalars
    unknown |= residue(loop.extent, width).vars & kernel.launch_scalars
    scalars = sorted(unknown, key=lambda scalar: scalar.value)
    lucky = {scalar: var(scalar.value, scalar.dtype, multiple=width) for scalar in scalars}
    all_fit = all(is_multiple(substitute(x, lucky), width) for x in (*gaps, loop.extent))
    if not all_fit or all(other is gap for other in gaps):
        return [(ops.TRUE, spans)]
    condition = ops.all_of(ops.eq(scalar % width, 0) for scalar in scalars)
    return [(condition, [Span(zero, count // width * width)]), (ops.TRUE, spans)]


def with_known_multiples(body: Body, remainders: Sequence[Expr] = ()) -> Body:
    """Under `if n % 8 == 0`, subtract the zero `n % 8` from offsets, so that they are aligned."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, If):
            inside = with_known_multiples(stmt.body, [*remainders, *_zeros(stmt.condition)])
            otherwise = with_known_multiples(stmt.otherwise, remainders)
            return dataclasses.replace(stmt, body=inside, otherwise=otherwise)
        if isinstance(stmt, Nest) and remainders:
            nest = with_exprs(stmt, lambda e: transform(e, shifted, lambda part: part.buffers))
            return dataclasses.replace(nest, indices=shifted(nest.target).args)
        return with_bodies(stmt, lambda inner: with_known_multiples(inner, remainders))

    def shifted(access: Expr) -> Expr:
        if access.op != "load" or (dim := _unit_dimension(access.value)) is None:
            return access
        if access.args[dim].dtype not in dtypes.INDEX_TYPES:
            return access
        offset = global_offset(access.value, access.args)
        width = _VECTOR_BYTES // dtypes.size(access.dtype)
        known = {x.args[0]: x.args[0] - x for x in remainders}
        rounded = substitute(residue(offset, width), known)
        shift = ops.cast(residue(offset, width) - rounded, access.args[dim].dtype)
        indices = [index - shift if d == dim else index for d, index in enumerate(access.args)]
        return ops.load(access.value, indices)

    return tuple(map(visit, body))


def _zeros(condition: Expr) -> Iterator[Expr]:
    for part in ops.conjuncts(condition):
        if part.op == "eq" and part.args[0].op == "floormod" and part.args[1].value == 0:
            scalar, modulus = part.args[0].args
            if scalar.op == "var" and scalar.dtype in dtypes.INDEX_TYPES and modulus.is_const:
                if scalar.hi > _VECTOR_BYTES << 20:  # no loop's counter
                    yield part.args[0]


def _unit_dimension(buffer: Buffer) -> int | None:
    if buffer.scope != "global" or not buffer.shape:
        return None
    steps = [stride.value for stride in buffer.strides] or [0] * (len(buffer.shape) - 1) + [1]
    return steps.index(1) if 1 in steps else None
