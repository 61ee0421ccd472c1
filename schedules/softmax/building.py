"""Make loops and blocks out of TVM's nodes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any

import tvm
from tvm import s_tir, tirx

from memhammer.schedules._accesses import find
from memhammer.schedules.softmax import algebra
from memhammer.schedules.softmax.algebra import Axes, Expr
from memhammer.schedules.softmax.definitions import Formulas


def store(element: Expr, value: Expr) -> Any:
    value = algebra.cast(value, algebra.dtype_of(element))
    return tirx.BufferStore(element.source, value, element.indices)


def sequence(stmts: Iterable[Any]) -> Any:
    parts = [part for stmt in stmts for part in getattr(stmt, "seq", [stmt])]
    return tirx.SeqStmt(parts) if len(parts) > 1 else parts[0]


def nest(axes: Axes, *body: Any) -> Any:
    """Loops over the axes, with variables of their own."""
    own = {axis: tirx.Var(axis.name, axis.ty) for axis in axes}
    stmt = algebra.substitute(sequence(body), own)
    for axis, extent in reversed(axes.items()):
        start, count = (
            algebra.cast(tirx.const(0) + n, algebra.dtype_of(axis)) for n in (0, extent)
        )
        stmt = tirx.For(own[axis], start, count, tirx.ForKind.SERIAL, stmt)
    return stmt


def block(
    name: str,
    axes: Axes,
    body: Any,
    *,
    init: Any = None,
    reduced: Container[Expr] = (),
    values: Mapping[Expr, Expr] | None = None,
    notes: Mapping[str, int] | None = None,
) -> Any:
    """A block with an axis for each of `axes`, bound to it or to its entry in `values`."""
    own = {axis: tirx.Var("v" + axis.name.removeprefix("v"), axis.ty) for axis in axes}
    iter_vars = [
        tirx.IterVar(
            tvm.ir.Range(algebra.cast(tirx.const(0) + extent, algebra.dtype_of(axis))),
            own[axis],
            tirx.IterVar.CommReduce if axis in reduced else tirx.IterVar.DataPar,
        )
        for axis, extent in axes.items()
    ]
    body, init = (part and algebra.substitute(part, own) for part in (body, init))
    buffers = [load.source for load in find(body, "TensorLoad")]
    buffers += [stmt.buffer for stmt in find(body, "BufferStore")]
    draft = s_tir.SBlock(iter_vars, [], [], name, body, init)
    reads, writes, _ = s_tir.analysis.get_sblock_access_region(draft, {b: b for b in buffers})
    finished = s_tir.SBlock(iter_vars, reads, writes, name, body, init, annotations=notes)
    bound = [algebra.cast((values or {}).get(a, a), algebra.dtype_of(a)) for a in axes]
    return s_tir.SBlockRealize(bound, True, finished)


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = [part for part in conditions if algebra.constant(part) != 1]
    return tirx.all(*parts) if parts else tirx.const(True)


def where_else(conditions: Iterable[Expr], value: Expr, otherwise: float) -> Expr:
    """The value is evaluated only if all conditions hold."""
    filler = tirx.const(otherwise, algebra.dtype_of(value))
    return tirx.if_then_else(all_of(conditions), value, filler)


def regular_function(func: Any, formulas: Formulas) -> Any:
    """The same program with one block, one buffer and one nest for each reduction and output."""
    nests = []
    for reduction in formulas.reductions.values():
        element = reduction.result[tuple(reduction.axes)]
        old = algebra.cast(element, algebra.dtype_of(reduction.term))
        update = (tirx.Add if reduction.is_sum else tirx.Max)(old, reduction.term)
        axes = reduction.axes | {reduction.over: reduction.length}
        body, init = store(element, update), store(element, reduction.start)
        nests.append(
            nest(axes, block(reduction.block, axes, body, init=init, reduced={reduction.over}))
        )
    for output in formulas.outputs:
        write = store(output.buffer[tuple(output.indices)], output.value)
        nests.append(nest(output.axes, block(output.buffer.name, output.axes, write)))
    body, buffers = sequence([*formulas.header, *nests]), list(formulas.reductions)
    root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=buffers)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def replace_root(sch: Any, body: Any, buffers: list[Any]) -> None:
    """Handles stay valid for loops that keep their variables."""
    old = sch.mod[sch.func_working_on].body.block
    new = s_tir.SBlock([], [], [], old.name_hint, body, None, buffers, [], old.annotations)
    sch.state.replace(sch.state.get_sref(old), new, {old: new})
