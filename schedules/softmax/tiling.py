"""Read from the loops round the product how a schedule has tiled it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from memhammer.schedules._accesses import conjuncts, variables
from memhammer.schedules.softmax import algebra
from memhammer.schedules.softmax.algebra import Axes, Expr
from memhammer.schedules.softmax.recognition import Attention

_SIDE = 16  # of a matrix instruction


@dataclass(frozen=True)
class Tiling:
    outer: list[Any]  # the loops round the step, the one over waves too
    wave: Any | None
    step: Any
    row: Any
    channel: Any
    key: Any
    values: dict[Expr, Expr]  # of the product's axes but the key's
    guards: list[Expr]  # which keep those within their extents

    @property
    def grid(self) -> Axes:
        return axes_of(*(loop for loop in self.outer if loop is not self.wave))

    @property
    def rows(self) -> Axes:
        """A workgroup's."""
        return axes_of(self.wave, self.row) if self.wave else axes_of(self.row)

    def guards_within(self, axes: Axes) -> list[Expr]:
        """Those that no other loop changes."""
        others = axes_of(*self.outer, self.row, self.channel).keys() - axes.keys()
        return [guard for guard in self.guards if not algebra.depends(guard, others)]

    def backwards(self, loop: Any) -> Tiling:
        turned = {loop.loop_var: loop.extent - 1 - loop.loop_var}
        values = {axis: algebra.substitute(value, turned) for axis, value in self.values.items()}
        return replace(self, values=values, guards=list(algebra.substitute(self.guards, turned)))


def axes_of(*loops: Any) -> Axes:
    return {loop.loop_var: loop.extent for loop in loops}


def read_tiling(loops: list[Any], depth: int, realize: Any, attention: Attention) -> Tiling:
    """`loops[depth]` steps along the keys."""
    own = (axis.var for axis in realize.block.iter_vars)
    values = dict(zip(own, realize.iter_values, strict=True))
    key_value = values.pop(attention.key)
    outer, step, inner = loops[:depth], loops[depth], loops[depth + 1 :]
    of_channels = variables(*(values[axis] for axis in attention.channels))
    keys = [loop for loop in inner if loop.loop_var in variables(key_value)]
    channels = [loop for loop in inner if loop.loop_var in of_channels]
    rows = [loop for loop in inner if loop not in keys and loop not in channels]
    if [len(part) for part in (rows, channels, keys)] != [1, 1, 1] or len(inner) != 3:
        raise ValueError("the loop must hold three more: over queries, over channels and over keys")
    for loop in inner:
        if not isinstance(loop.extent, tirx.IntImm) or loop.extent.value % _SIDE:
            cause = f"loop '{loop.loop_var.name}' has the extent {loop.extent}"
            raise ValueError(f"{cause}; split it by a multiple of {_SIDE}")
    waves = [x for x in outer if "thread" in getattr(x.thread_binding, "thread_tag", "")]
    if len(waves) > 1 or (waves and waves[0] is not outer[-1]):
        raise ValueError("only the loop just outside it may be bound to waves")

    analyzer, length, count = tvm.sym.Analyzer(), attention.product.length, keys[0].extent
    in_order = analyzer.can_prove_equal(key_value, step.loop_var * count + keys[0].loop_var)
    if not in_order or not analyzer.can_prove_equal(step.extent, (length + count - 1) // count):
        raise ValueError("the loop must be the outer one of a split of the keys in two")
    guards = []
    for guard in conjuncts(realize.predicate):
        if algebra.depends(guard, axes_of(step, *keys)):
            if not algebra.same(analyzer.simplify(guard), analyzer.simplify(key_value < length)):
                raise ValueError("the block's T.where depends on the key; mask the logits instead")
        elif not isinstance(guard, tirx.IntImm):
            guards.append(guard)

    wave = waves[0] if waves else None
    tiling = Tiling(outer, wave, step, rows[0], channels[0], keys[0], values, guards)
    if algebra.depends(algebra.substitute([attention.k, attention.v], values), tiling.rows):
        raise ValueError("the rows and the waves of a workgroup must all read the same K and V")
    if algebra.depends(algebra.substitute([attention.q, attention.k], values), axes_of(*channels)):
        raise ValueError("the loop over channels must not also run over heads or queries")
    return tiling
