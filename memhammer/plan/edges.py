"""Find when a whole tile is clear of its guards and masks, so that only edge tiles pay for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Set

from memhammer.frontend import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr
from memhammer.ir.rewrite import extreme, guarded_loads, loads, transform, walk
from memhammer.ir.stmt import with_exprs


def interior(nest: Nest, counters: Set[Expr] = frozenset()) -> tuple[Expr, Nest] | None:
    """A condition that no axis changes, and the simpler nest that is equal where it holds.

    Given `counters`, only the guards that change with them are dropped.
    """
    expected = list(ops.conjuncts(nest.guard))
    for part in walk(nest.value):
        if part.op == "select" and part.args[1].is_const != part.args[2].is_const:
            usual = part.args[0] if part.args[2].is_const else ops.negate(part.args[0])
            expected += ops.conjuncts(usual)
    conditions: list[Expr] = []
    settled: dict[Expr, Expr] = {}
    for comparison in dict.fromkeys(c for c in expected if not counters or c.vars & counters):
        always = throughout(comparison, nest)
        if always and always is not ops.FALSE:
            conditions.append(always)
            settled |= {comparison: ops.TRUE, ops.negate(comparison): ops.FALSE}
    if not conditions:
        return None
    simpler = with_exprs(nest, lambda expr: transform(expr, lambda e: settled.get(e, e)))
    return ops.all_of(conditions), dataclasses.replace(simpler, indices=nest.indices)


def _is_surely_there(access: Expr, nest: Nest) -> bool:
    """A fixed element, or one that every point of the nest reads anyway, as a step's list entry."""
    if not access.vars:
        return bool(access.value.scope != "shared")
    guards = guarded_loads(nest.guard, (*nest.indices, nest.value))
    is_common = access.value.scope == "global" and access.vars.isdisjoint(nest.axes)
    return is_common and guards.get(access) is ops.TRUE


def throughout(comparison: Expr, nest: Nest) -> Expr | None:
    if comparison.op not in ("lt", "le") or comparison.args[0].dtype not in dtypes.INDEX_TYPES:
        return None
    # The test runs outside every guard, so it may only read what is surely there.
    if not all(_is_surely_there(access, nest) for access in loads(comparison)):
        return None
    left = extreme(comparison.args[0], nest.axes, greatest=True)
    right = extreme(comparison.args[1], nest.axes, greatest=False)
    return ops.binary(comparison.op, left, right) if left and right else None
