"""The parts of a copy that can run ahead of it: its table lookups and its data."""

from __future__ import annotations

from memhammer.frontend import Nest
from memhammer.ir import ops
from memhammer.ir.expr import Expr
from memhammer.ir.rewrite import loads
from memhammer.ir.stmt import For, If, Stmt
from memhammer.plan.steps import Ahead, Work


def data_loads(nest: Nest, index: Expr | None) -> frozenset[Expr]:
    """The global loads whose values are copied, as opposed to those that index or guard."""
    found = [e for e in loads(nest.value) if e.value.scope == "global"]
    steering = loads(nest.guard, *(arg for element in found for arg in element.args))
    moving = (e for e in found if index is None or index in e.vars)
    return frozenset(e for e in moving if e not in steering and not e.vars.isdisjoint(nest.axes))


def _lookups(works: list[Work], index: Expr) -> frozenset[Expr]:
    indices = [
        arg for work in works for element in data_loads(work.nest, index) for arg in element.args
    ]
    return frozenset(e for e in loads(*indices) if e.value.scope == "global" and index in e.vars)


def ahead(
    kind: str,
    works: list[Work],
    loop: For,
    position: Expr,
    ordered: bool = False,
    checked: bool = True,
) -> list[Stmt]:
    """The step for iteration `position`. If `checked`, only where the loop has that iteration."""
    lookups = _lookups(works, loop.var)
    exists = ops.lt(position, loop.extent) if checked else ops.TRUE
    if exists is ops.FALSE or (kind == "lookup" and not lookups):
        return []
    step = Ahead(kind, tuple(works), loop.var, position, lookups, ordered, site=loop.site)
    if exists is ops.TRUE:
        return [step]
    return [If(exists, body=(step,), divergent=loop.divergent, site=loop.site)]
