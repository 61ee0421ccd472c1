"""Read a naive program as formulas, so that its names, loops and temporaries no longer matter.

Elementwise work is substituted into whatever reads it. What remains is a few reductions, and the
parameters' final values in terms of those.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx

from memhammer.schedules._accesses import find, is_load, most, variables
from memhammer.schedules.softmax import algebra
from memhammer.schedules.softmax.algebra import Axes, Expr
from memhammer.schedules.softmax.indices import same_count, simplified, solve

_IDENTITIES = {tirx.Add: 0.0, tirx.Max: -math.inf}


class NotAttentionError(ValueError):
    """The program is not one whose softmax can be computed online. The message says why."""


@dataclass(frozen=True, eq=False)
class Definition:
    """`buffer[indices] = value` at every point of `axes`."""

    block: str
    axes: Axes
    buffer: Any
    indices: list[Expr]
    value: Expr
    start: Expr | None = None  # what T.init stores
    guard: Expr | None = None


@dataclass(frozen=True, eq=False)
class Reduction:
    """`result[axes]` is the sum or the maximum of `start` and of `term` for each `over`."""

    block: str
    result: Any  # a buffer that stands for it in formulas
    axes: Axes
    is_sum: bool
    over: Expr
    length: Expr
    start: Expr
    term: Expr

    def at(self, part: Expr, load: Expr, over: Expr) -> Expr:
        """Its `term` or `start` for the element that `load` reads."""
        values = dict(zip(self.axes, load.indices, strict=True))
        return algebra.substitute(part, {**values, self.over: over})


@dataclass
class Formulas:
    header: list[Any] = field(default_factory=list)  # the assumptions and assertions
    reductions: dict[Any, Reduction] = field(default_factory=dict)  # by their results
    outputs: list[Definition] = field(default_factory=list)
    # Whether each block has loops of its own, a buffer of its own, and T.init if it reduces.
    is_regular: bool = True

    def loads(self, value: Expr) -> list[Expr]:
        """Of reductions' results."""
        found = (load for load in find(value, "TensorLoad") if load.source in self.reductions)
        return algebra.distinct(found)


def read_formulas(func: Any, tiled: Any = None) -> Formulas:
    """The block `tiled` is read by its own axes, whatever has become of its loops."""
    formulas = Formulas()
    reader = _Reader(formulas, tiled)
    latest: dict[Any, Definition] = {}

    def expanded(value: Expr, store: Definition) -> Expr:
        def held(load: Expr) -> Expr | None:
            is_parameter = any(map(load.source.same_as, func.params))
            if load.source in latest:
                if is_parameter:  # its other elements would be inputs
                    _check_whole(latest[load.source])
                return _element(latest[load.source], load.indices)
            if not is_parameter:
                raise NotAttentionError(
                    f"block '{store.block}' reads '{load.source.name}' before it is set"
                )
            return None

        return simplified(algebra.replace_loads(simplified(value, store.axes), held), store.axes)

    for store in reader.stores(func.body, {}, {}, "root"):
        own = store.buffer[tuple(store.indices)]
        loads = find([store.value, store.guard], "TensorLoad")
        if not all(algebra.same(x, own) for x in loads if is_load(x, store.buffer)):
            cause = f"reads other elements of '{store.buffer.name}' than it writes"
            raise NotAttentionError(f"block '{store.block}' {cause}")
        if store.buffer in latest:
            formulas.is_regular = False
            box = _box(store)
            if len(box) < len(store.indices) or not algebra.same(box, _box(latest[store.buffer])):
                _check_whole(store)
        indices = [expanded(index, store) for index in store.indices]
        spatial = {axis: n for axis, n in store.axes.items() if axis in variables(*store.indices)}
        if len(spatial) < len(store.axes):
            reduction = _reduction(store, spatial, own)
            start, term = (expanded(x, store) for x in (reduction.start, reduction.term))
            formulas.reductions[reduction.result] = replace(reduction, start=start, term=term)
            formulas.is_regular &= store.start is not None
            value = reduction.result[tuple(spatial)]
        else:
            value = store.value
            if store.start is not None:  # it reduces over one element
                value = algebra.replace_loads(value, functools.partial(_started, store))
            if store.guard is not None:
                value = tirx.if_then_else(store.guard, value, own)
            value = expanded(value, store)
        latest[store.buffer] = Definition(store.block, spatial, store.buffer, indices, value)

    formulas.outputs = [latest[param] for param in func.params if param in latest]
    parts = [[r.start, r.term] for r in formulas.reductions.values()]
    parts += [[output.value, *output.indices] for output in formulas.outputs]
    for load in find(parts, "TensorLoad"):
        if load.source in latest:
            raise NotAttentionError(f"'{load.source.name}' is both an input and an output")
    return formulas


def _started(store: Definition, load: Expr) -> Expr | None:
    return store.start if is_load(load, store.buffer) else None


def _reduction(store: Definition, spatial: Axes, own: Expr) -> Reduction:
    over, *others = (axis for axis in store.axes if axis not in spatial)
    update = algebra.unrounded(store.value)
    sides = (update.a, update.b) if type(update) in _IDENTITIES else ()
    terms = [side for side in sides if not algebra.same(algebra.unrounded(side), own)]
    if others or len(terms) != 1 or algebra.depends([terms[0], store.guard], [store.buffer]):
        cause = "is neither elementwise nor a sum or a maximum along one loop"
        raise NotAttentionError(f"block '{store.block}' {cause}")
    term, dtype = terms[0], algebra.dtype_of(own)
    if dtype not in ("float16", "bfloat16", "float32"):
        raise NotAttentionError(f"block '{store.block}' reduces in {dtype}, and not in float32")
    if store.guard is not None:
        term = tirx.if_then_else(
            store.guard, term, tirx.const(_IDENTITIES[type(update)], algebra.dtype_of(term))
        )
    return Reduction(
        block=store.block,
        result=tirx.decl_buffer(list(spatial.values()), dtype, store.buffer.name),
        axes=spatial,
        is_sum=isinstance(update, tirx.Add),
        over=over,
        length=store.axes[over],
        start=own if store.start is None else store.start,
        term=term,
    )


def _element(definition: Definition, indices: Sequence[Expr]) -> Expr:
    point = solve(definition.axes, definition.indices, indices)
    if point is None:
        cause = f"does not write each element of '{definition.buffer.name}' once"
        raise NotAttentionError(f"block '{definition.block}' {cause}")
    return algebra.substitute(definition.value, point)


def _box(store: Definition) -> list[Expr]:
    """The extent of each index, if each is an axis."""
    return [store.axes[index] for index in store.indices if index in store.axes]


def _check_whole(store: Definition) -> None:
    used = [extent for axis, extent in store.axes.items() if axis in variables(*store.indices)]
    if not same_count(used, store.buffer.shape):
        raise NotAttentionError(f"block '{store.block}' sets only part of '{store.buffer.name}'")


@dataclass
class _Reader:
    formulas: Formulas
    tiled: Any

    def stores(self, stmt: Any, axes: Axes, names: Axes, block: str) -> Iterator[Definition]:
        """In an order that keeps the result if each runs over all its axes before the next."""
        match kind := type(stmt).__name__:
            case "SeqStmt":
                names = dict(names)
                for child in stmt.seq:
                    yield from self.stores(child, axes, names, block)
            case "Bind" if not find(stmt.value, "TensorLoad") or block != "root":
                names[stmt.var] = algebra.substitute(stmt.value, names)
            case "AllocBuffer":
                self.formulas.is_regular = False
            case "Evaluate" | "AssertStmt" if not axes:
                self.formulas.header.append(algebra.substitute(stmt, names))
            case "For":
                yield from self._loop(stmt, axes, names, block)
            case "SBlockRealize" if not stmt.block.match_buffers:
                yield from self._block(stmt, axes, names)
            case "IfThenElse":
                yield self._branch(stmt, axes, names, block)
            case "BufferStore":
                self.formulas.is_regular &= block != "root"
                value, *indices = algebra.substitute([stmt.value, *stmt.indices], names)
                name = stmt.buffer.name if block == "root" else block
                yield Definition(name, axes, stmt.buffer, indices, value)
            case _:
                raise NotAttentionError(f"block '{block}' holds more than loops and stores: {kind}")

    def _loop(self, loop: Any, axes: Axes, names: Axes, block: str) -> Iterator[Definition]:
        extent, index = algebra.substitute(loop.extent, names), loop.loop_var
        is_plain = algebra.constant(loop.min) == 0 and loop.step is None
        if not is_plain or algebra.depends(extent, axes) or find(extent, "TensorLoad"):
            cause = "must count from 0 to a size; hide keys with a select and -inf"
            raise NotAttentionError(f"loop '{index.name}' {cause}")
        axes, names = _with_axis(axes, names, index, extent)
        stores = list(self.stores(loop.body, axes, names, block))
        if len(stores) > 1:
            self.formulas.is_regular = False
            if index in axes:
                _check_separable(stores, index)
        yield from stores

    def _block(self, realize: Any, axes: Axes, names: Axes) -> Iterator[Definition]:
        block, name = realize.block, str(realize.block.name_hint)
        guard = None
        if block.same_as(self.tiled):
            axes = {}
            for axis in block.iter_vars:
                axes, names = _with_axis(axes, names, axis.var, axis.dom.extent)
        else:
            own = (axis.var for axis in block.iter_vars)
            values = algebra.substitute(list(realize.iter_values), names)
            names = {**names, **dict(zip(own, values, strict=True))}
            if algebra.constant(realize.predicate) != 1:
                guard = algebra.substitute(realize.predicate, names)
        stores = list(self.stores(block.body, axes, names, name))
        if block.init is not None:
            starts = list(self.stores(block.init, axes, names, name))
            targets = [[store.buffer, store.indices] for store in (*starts, *stores)]
            reduced = [
                names.get(a.var, a.var) for a in block.iter_vars if a.iter_type == a.CommReduce
            ]
            from_zero = all(index in axes or algebra.constant(index) == 0 for index in reduced)
            if (
                len(targets) != 2
                or not algebra.same(*targets)
                or guard is not None
                or not from_zero
            ):
                raise NotAttentionError(
                    f"block '{name}' must reduce into one buffer, under no T.where"
                )
            stores = [replace(stores[0], start=starts[0].value)]
        if len(stores) > 1 and axes:
            self.formulas.is_regular = False
        yield from (store if guard is None else _guarded(store, guard) for store in stores)

    def _branch(self, branch: Any, axes: Axes, names: Axes, block: str) -> Definition:
        condition = algebra.substitute(branch.condition, names)
        cases = (case for case in (branch.then_case, branch.else_case) if case is not None)
        then, *others = itertools.chain(*(self.stores(case, axes, names, block) for case in cases))
        if not others and then.start is None:
            return _guarded(then, condition)
        targets = [[store.buffer, store.indices] for store in (then, *others)]
        is_plain = all(
            x.guard is None and x.start is None and x.axes == axes for x in (then, *others)
        )
        if (
            branch.else_case is None
            or len(others) > 1
            or not is_plain
            or not algebra.same(*targets)
        ):
            raise NotAttentionError(f"an 'if' of block '{block}' must set one element either way")
        return replace(then, value=tirx.if_then_else(condition, then.value, others[0].value))


def _with_axis(axes: Axes, names: Axes, index: Expr, extent: Expr) -> tuple[Axes, Axes]:
    """An axis of one element is no axis, so that `top[i, 0]` reads as `top[i]` does."""
    if most(extent) == 1 and isinstance(extent, tirx.IntImm):
        return axes, {**names, index: tirx.const(0, "int32")}
    return {**axes, index: extent}, names


def _guarded(store: Definition, condition: Expr) -> Definition:
    return replace(
        store, guard=condition if store.guard is None else tirx.And(condition, store.guard)
    )


def _check_separable(stores: list[Definition], index: Expr) -> None:
    """Stores that share a loop may part if each iteration keeps to its own part of each buffer."""
    for buffer in {store.buffer for store in stores}:
        uses = [
            [store.indices] * store.buffer.same_as(buffer)
            + [
                x.indices
                for x in find([store.value, store.guard], "TensorLoad")
                if is_load(x, buffer)
            ]
            for store in stores
        ]
        dimensions = zip(*itertools.chain(*uses), strict=True)
        if sum(map(bool, uses)) > 1 and not any(all(map(index.same_as, d)) for d in dimensions):
            cause = f"passes '{buffer.name}' from one iteration to another"
            raise NotAttentionError(f"loop '{index.name}' {cause}; give each block its own loops")
