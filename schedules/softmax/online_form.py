"""Write attention in the online form. Tutorial 4 derives it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from memhammer.schedules._accesses import find
from memhammer.schedules.softmax import algebra, masks
from memhammer.schedules.softmax.algebra import Axes, Expr
from memhammer.schedules.softmax.building import all_of, block, nest, sequence, store, where_else
from memhammer.schedules.softmax.definitions import Definition
from memhammer.schedules.softmax.recognition import DOT, MAXIMUM, TOTAL, WEIGHT, Attention
from memhammer.schedules.softmax.tiling import Tiling, axes_of
from memhammer.schedules.tiles.prefill import padded

_LOWEST = float(np.finfo(np.float32).min)
_COARSE = 2.0**25  # from here on, neighbours in float32 are more than 2 apart


def _float(number: float) -> Expr:
    return tirx.const(number, "float32")


class OnlineForm:
    """Its blocks work on whole tiles. Only those that gather and store know of the edges."""

    def __init__(self, attention: Attention, tiling: Tiling) -> None:
        self.attention, self.tiling = attention, tiling
        self.buffers: list[Any] = []
        self.first_step, self.steps = self._visible_steps()
        for loop in tiling.outer:
            # Under a causal mask the last queries have most to do, so they should start first.
            if loop.thread_binding is not None and loop.loop_var in tiling.grid:
                if algebra.depends(self.steps, [loop.loop_var]):
                    self.tiling = self.tiling.backwards(loop)
        self.first_step, self.steps = self._visible_steps()

        self.logit, self.scale = _without_scale(attention.logit)
        self.unit = attention.unit * self.scale
        # A sequence's length is read once, so that the compiler can tell which tiles it cuts.
        self.lookups: dict[Expr, Expr] = {}
        for load in algebra.distinct(find(self.logit, "TensorLoad")):
            if not algebra.depends(self._in_loops(load), axes_of(tiling.step) | tiling.rows):
                name = tirx.Var(f"{load.source.name}_entry", load.ty)
                self.lookups[name] = algebra.replace_loads(self._in_loops(load), _if_inside)
                self.logit = algebra.replace_part(self.logit, load, name)
        self.row, self.channel, self.key = map(axes_of, (tiling.row, tiling.channel, tiling.key))
        # One index for all of a workgroup's rows, so that its waves can share a tile of them.
        query, wave = tirx.Var("query", tiling.row.loop_var.ty), tiling.wave
        first_row = wave.loop_var * tiling.row.extent if wave else 0
        self.query = {query: math.prod(tiling.rows.values())}
        self.query_value = {query: first_row + tiling.row.loop_var}
        self.depth = {attention.scores.over: padded(attention.scores.length.value)}
        on_matrix_units = attention.suits_matrix_units
        self.sum_scope = "wmma.accumulator" if on_matrix_units else "local"
        self.factor_scope = "wmma.matrix_a" if on_matrix_units else "local"
        name, scores = attention.product.result.name, attention.scores.result.name
        self.scores = self._tile(scores, self.row | self.key, self.sum_scope)
        self.weighted = self._tile(f"{name}_sum", self.row | self.channel, self.sum_scope)
        self.row_max = self._tile("row_max", self.row)
        self.row_sums = [self._tile("row_sum", self.row) for _ in attention.sums]

    def _tile(self, name: str, axes: Axes, scope: str = "local", dtype: str = "float32") -> Expr:
        """A new buffer's element at the axes' variables."""
        self.buffers.append(tirx.decl_buffer(list(axes.values()), dtype, name, scope=scope))
        return self.buffers[-1][tuple(axes)]

    def _visible_steps(self) -> tuple[Expr, Expr]:
        """The first step in which a workgroup may see a key, and how many do."""
        tiling, total = self.tiling, algebra.cast(self.tiling.step.extent, "int64")
        logit = algebra.substitute(self.attention.logit, tiling.values)
        span = masks.key_span(logit, self.attention.key, self.attention.product.length, tiling.rows)
        keys, zero = tiling.key.extent.value, tirx.const(0, "int64")
        first = zero if span.first is None else tirx.min(tirx.max(span.first // keys, 0), total)
        end = total if span.last is None else tirx.min(tirx.max(span.last // keys + 1, 0), total)
        dtype, analyzer = algebra.dtype_of(tiling.step.loop_var), tvm.sym.Analyzer()
        first, end = (analyzer.simplify(algebra.cast(x, dtype)) for x in (first, end))
        first, end = (algebra.replace_loads(x, _if_inside) for x in (first, end))
        if span.first is None and span.last is None:
            return first, tiling.step.extent
        # The minimum changes nothing, but lets TVM see that no step lies past the last.
        return first, tirx.Min(tirx.max(end - first, 0), tiling.step.extent)

    def _in_loops(self, value: Any) -> Any:
        tiling = self.tiling
        key = (self.first_step + tiling.step.loop_var) * tiling.key.extent + tiling.key.loop_var
        return algebra.substitute(value, {**tiling.values, self.attention.key: key})

    @property
    def _has_key(self) -> list[Expr]:
        length = self.attention.product.length
        if tvm.sym.Analyzer().can_prove(length % self.tiling.key.extent == 0):
            return []
        return [self._in_loops(self.attention.key < length)]

    def body(self) -> Any:
        attention, tiling = self.attention, self.tiling
        outer, step = axes_of(*tiling.outer), axes_of(tiling.step)
        size = attention.scores.length
        has_depth = [d < size for d, padded_size in self.depth.items() if padded_size != size.value]
        queries, q = self._queries(has_depth)
        keys, k = self._operand("keys", attention.k, self.depth, has_depth)
        values, v = self._operand("values", attention.v, self.channel, [])

        dot = self.scores + algebra.cast(q, "float32") * algebra.cast(k, "float32")
        inner = self.row | self.key | self.depth
        multiply = block(
            attention.scores.block,
            outer | step | inner | self.query,
            store(self.scores, dot),
            init=store(self.scores, _float(0)),
            reduced=self.depth,
            values=self.query_value,
        )
        update = block(
            attention.product.block,
            outer | step,
            sequence(self._step(v)),
            reduced=step,
            notes={"keep_subnormals": 1},  # a softmax has many weights that small
        )
        walk = _with_body(tiling.step, sequence([nest(inner, multiply), update]), self.steps)
        start = nest(self.row, block("start_softmax", outer | self.row, sequence(self._start())))
        lookups = (tirx.Bind(name, value) for name, value in self.lookups.items())
        body = sequence([start, *lookups, walk, *map(self._output, attention.outputs)])
        for loop in reversed(tiling.outer):
            body = _with_body(loop, body, loop.extent)
        return sequence([queries, keys, values, body])

    def _queries(self, has_depth: list[Expr]) -> tuple[Any, Expr]:
        """A block that gathers each workgroup's queries, with zeros past their edges."""
        tiling, row, (query,) = self.tiling, self.tiling.row, self.query
        axes = tiling.grid | self.query | self.depth
        inside = [*tiling.guards_within(tiling.grid | tiling.rows), *has_depth]
        value = where_else(inside, self._in_loops(self.attention.q), 0)
        parts = {row.loop_var: query % row.extent}
        if tiling.wave:
            parts[tiling.wave.loop_var] = query // row.extent
        element = self._tile("queries", axes, "global", algebra.dtype_of(value))
        gather = block("queries", axes, store(element, algebra.substitute(value, parts)))
        return nest(axes, gather), element

    def _operand(self, name: str, value: Expr, last: Axes, inside: list[Expr]) -> tuple[Any, Expr]:
        """A block that gathers each step's tile, with zeros past its edges, and its element."""
        tiling = self.tiling
        axes = tiling.grid | axes_of(tiling.step) | self.key | last
        inside = [*self._has_key, *tiling.guards_within(axes), *inside]
        element = self._tile(name, axes, "global", algebra.dtype_of(value))
        gather = block(name, axes, store(element, where_else(inside, self._in_loops(value), 0)))
        return nest(axes, gather), element

    def _start(self) -> list[Any]:
        # A finite maximum keeps -inf - -inf out of the rows that have seen no key yet.
        least = self.attention.least_maximum
        if (known := algebra.constant(least)) is not None:
            least = _float(max(known / self.scale, _LOWEST))
        else:
            least = tirx.max(self._guarded(least, [], 0) / self.scale, _float(_LOWEST))
        zeros = (store(row_sum, _float(0)) for row_sum in self.row_sums)
        return [
            store(self.row_max, least),
            *zeros,
            nest(self.channel, store(self.weighted, _float(0))),
        ]

    def _guarded(self, value: Expr, inside: list[Expr], otherwise: float) -> Expr:
        """Rows past the last query may compute anything, but must not load or divide for it."""
        divisors = [x.b for kind in ("FloorDiv", "FloorMod") for x in find(value, kind)]
        risky = find(value, "TensorLoad") or not all(map(algebra.constant, divisors))
        tiling = self.tiling
        rows = tiling.guards_within(tiling.grid | tiling.rows) if risky else []
        return where_else([*inside, *rows], self._in_loops(value), otherwise)

    def _step(self, v: Expr) -> list[Any]:
        attention, row_max = self.attention, self.row_max
        tile, sums = self.row | self.key, self.row | self.channel
        scores = self._tile("logits", tile, self.sum_scope)
        new_max, rescale = self._tile("new_max", self.row), self._tile("rescale", self.row)
        weights = self._tile("weights", tile, self.factor_scope, algebra.dtype_of(v))
        logit = self._guarded(algebra.cast(self.logit, "float32"), self._has_key, -math.inf)
        logit = algebra.substitute(logit, {DOT: self.scores})

        def term(of_weight: Expr) -> Expr:
            if not of_weight.same_as(WEIGHT):
                of_weight = self._guarded(of_weight, self._has_key, 0)
            return algebra.substitute(of_weight, {WEIGHT: scores})

        pairs = list(zip(self.row_sums, attention.sums, strict=True))
        product = algebra.cast(weights, "float32") * algebra.cast(v, "float32")
        return [
            nest(tile, store(scores, logit)),
            nest(self.row, store(new_max, row_max)),
            nest(tile, store(new_max, tirx.max(new_max, scores))),
            nest(
                self.row,
                store(rescale, tirx.exp2((row_max - new_max) * _float(self.unit))),
                store(row_max, new_max),
                *(store(row_sum, row_sum * rescale) for row_sum in self.row_sums),
            ),
            nest(tile, store(scores, self._weight(scores))),
            *(nest(tile, store(total, total + term(summand.term))) for total, summand in pairs),
            nest(tile, store(weights, term(attention.weighted.term))),
            nest(sums, store(self.weighted, self.weighted * rescale)),
            nest(sums | self.key, store(self.weighted, self.weighted + product)),
        ]

    def _weight(self, logit: Expr) -> Expr:
        """exp2(unit * (logit - row_max)), with one instruction before the exponential."""
        if self.unit >= 2:  # `row_max * unit` could overflow
            return tirx.exp2((logit - self.row_max) * _float(self.unit))
        # The rounding of `row_max * unit` scales a row's weights alike, but for a huge maximum it
        # would take them out of range. A power of two makes it exact, and there changes a weight
        # by no more than a few roundings of its logit do.
        power = 2.0 ** math.floor(math.log2(self.unit))
        is_fine = tirx.abs(self.row_max) < _float(_COARSE / self.unit)
        unit = tirx.Select(is_fine, _float(self.unit), _float(power))
        fused = tvm.ir.Call("tirx.fma", [logit, unit, self.row_max * -unit], ret_ty="float32")
        return tirx.exp2(fused)

    def _output(self, output: Definition) -> Any:
        attention, tiling = self.attention, self.tiling
        value = output.value
        # Each sum's result may need the earlier ones.
        totals = zip(
            [*attention.sums, attention.weighted], [*self.row_sums, self.weighted], strict=True
        )
        for summand, total in reversed(list(totals)):
            result = algebra.substitute(summand.result, {TOTAL: total})
            value = algebra.replace_part(value, summand.load, result)
        has_seen = self.row_max > _float(_LOWEST)
        least = algebra.cast(attention.least_maximum, "float32")
        maximum = tirx.Select(has_seen, self.row_max * _float(self.scale), least)
        value = algebra.substitute(value, {MAXIMUM: maximum})

        columns = self.channel if algebra.depends(value, [self.weighted.source]) else {}
        outer, inner, name = axes_of(*tiling.outer), self.row | columns, output.buffer.name
        inside = tiling.guards_within(outer | inner)
        is_risky = any(load.source.scope() == "global" for load in find(value, "TensorLoad"))
        value = where_else(inside if is_risky else [], self._in_loops(value), 0)
        result = self._tile(f"{name}_tile", self.query | columns, "local", str(output.buffer.dtype))
        element = self._in_loops(output.buffer[tuple(output.indices)])
        axes, values = outer | inner | self.query, self.query_value
        finish = block(f"finish_{name}", axes, store(result, value), values=values)
        is_set = all_of([*inside, attention.product.length > 0])  # an empty sum sets nothing
        write = tirx.IfThenElse(is_set, store(element, result), None)
        copy = block(f"store_{name}", axes, write, values=values, notes={"auto_copy": 1})
        return sequence([nest(inner, finish), nest(inner, copy)])


def _with_body(loop: Any, body: Any, extent: Expr) -> Any:
    return tirx.For(
        loop.loop_var, loop.min, extent, loop.kind, body, loop.thread_binding, loop.annotations
    )


def _without_scale(logit: Expr) -> tuple[Expr, float]:
    """A constant factor moves into the exponential, where it costs nothing."""
    if (scaled := algebra.as_scaled(logit)) and 0 < scaled[1] <= 1:
        rest, factor = _without_scale(scaled[0])
        return rest, factor * scaled[1]
    if choice := algebra.as_choice(logit):
        condition, *sides = choice
        for position, side in enumerate(sides):
            if (filler := algebra.constant(sides[1 - position])) and filler <= masks.FAINT:
                rest, factor = _without_scale(side)
                overflows = math.isfinite(filler) and filler / factor < _LOWEST
                if algebra.dtype_of(rest) == "float32" and not overflows:
                    sides[position], sides[1 - position] = rest, _float(filler / factor)
                    return tirx.if_then_else(condition, *sides), factor
    return logit, 1.0


def _if_inside(load: Expr) -> Expr:
    """A table may be read ahead of its guards. Where it must not be, its value does not matter."""
    sides = zip(load.indices, load.source.shape, strict=True)
    return where_else([tirx.all(index >= 0, index < size) for index, size in sides], load, 0)
