"""Whether the iterations of a loop may run in any order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from memhammer.frontend.kernel import Nest
from memhammer.ir import dtypes, ops, sample
from memhammer.ir.expr import Buffer, Expr, from_terms, terms
from memhammer.ir.rewrite import walk
from memhammer.ir.stmt import indices_used

MOST_POINTS = 1 << 21  # that a question may enumerate
_Access = tuple[Nest, tuple[Expr, ...], bool]  # by whom, where, and whether it writes
_COMBINERS = ("add", "mul", "min", "max", "bitand", "bitor", "xor", "and", "or")


def as_reduction(nest: Nest) -> tuple[str, Expr] | None:
    """(operation, contribution) if the nest is `x = x op contribution`."""
    target, value = nest.target, nest.value
    if value.op == "sum":
        found = ("add", value - target) if terms(value)[0].get(target) == 1 else None
    else:
        op = "add" if value.op == "sub" else value.op
        rest = _without(value, target, op) if op in _COMBINERS else None
        found = ({"and": "bitand", "or": "bitor"}.get(op, op), rest) if rest else None
    others = [nest.guard, *nest.indices, found[1]] if found else []
    return None if any(nest.buffer in expr.buffers for expr in others) else found


def _without(value: Expr, target: Expr, op: str) -> Expr | None:
    """`rest`, such that `value` is `target op rest`."""
    if value.op == "sub" and op == "add":
        if value.args[0] is target:
            return ops.binary("mul", value.args[1], -1)
        rest = _without(value.args[0], target, op)
        return rest and ops.binary("sub", rest, value.args[1])
    for position, arg in enumerate(value.args if value.op == op else ()):
        others = value.args[:position] + value.args[position + 1 :]
        if arg is target:
            return others[0] if len(others) == 1 else ops.rebuild(value, others)
        if rest := _without(arg, target, op):
            return ops.rebuild(value, (rest, *others))
    return None


def keeps_apart(index: Expr, nests: Sequence[Nest], buffer: Buffer) -> bool:
    """Whether an element that is written for one value of `index` is used for no other."""
    accesses = [(nest, *use) for nest in nests for use in indices_used(nest, buffer)]
    accesses = list({(nest, where): (nest, where, w) for nest, where, w in accesses}.values())
    if any(_strides_apart(index, accesses, dim) for dim in range(len(buffer.shape))):
        return True
    exprs = [expr for _, where, _ in accesses for expr in where]
    moving = frozenset([index, *(axis for nest in nests for axis in nest.axes)])
    if any(buffer in expr.buffers for expr in exprs):
        return False
    # Only dimensions that all accesses shift by the same unknown amount can tell them apart.
    dims = [
        dim
        for dim in range(len(buffer.shape))
        if len({_unknown_terms(where[dim], moving) for _, where, _ in accesses}) == 1
    ]
    promised = all(nest.site.auto_copy for nest, *_ in accesses)
    dims = [d for d in dims if all(_is_predictable(a[1][d], moving, promised) for a in accesses)]
    accesses = [(nest, tuple(where[d] for d in dims), writes) for nest, where, writes in accesses]
    if sum(nest.points for nest, *_ in accesses) * index.extent > MOST_POINTS:
        return False
    factors = {x for e in walk(*exprs) if e.op == "mul" for x in e.vars if x.extent > 1 << 24}
    inner = {v for e in walk(*exprs) if e.op != "sum" and e.vars & moving for v in e.vars}
    seeds = (0, 3, 4099) if inner - moving else (0,)
    return all(_apart(index, accesses, factors, seed) for seed in seeds)


def _unknown_terms(index: Expr, moving: frozenset[Expr]) -> frozenset[tuple[Expr, int]]:
    parts = terms(ops.cast(index, "int64"))[0].items()
    return frozenset((atom, c) for atom, c in parts if atom.buffers or not atom.vars <= moving)


def _is_predictable(index: Expr, moving: frozenset[Expr], promised: bool) -> bool:
    """Whether samples show if the index repeats.

    A table or a run-time stride could repeat an element. auto_copy is the promise that it doesn't.
    """
    if index.vars.isdisjoint(moving) or (index.vars <= moving and sample.is_exact(index)):
        return True
    if index.op in ("load", "mul"):
        return promised and all(_is_predictable(arg, moving, promised) for arg in index.args)
    digits = index.op in ("floordiv", "floormod") and (promised or index.args[1].is_const)
    whole = index.op == "cast" and not dtypes.is_float(index.args[0].dtype)
    if index.op == "sum" or digits or (whole and index.dtype in dtypes.INDEX_TYPES):
        return all(_is_predictable(arg, moving, promised) for arg in index.args)
    return False


def _strides_apart(index: Expr, accesses: list[_Access], dim: int) -> bool:
    forms, lows, highs = set(), [], []
    for nest, where, _ in accesses:
        parts, constant = terms(ops.cast(where[dim], "int64"))
        step = parts.pop(ops.cast(index, "int64"), 0)
        inner = {atom: c for atom, c in parts.items() if not atom.vars.isdisjoint(nest.axes)}
        if not step or any(index in atom.vars or nest.buffer in atom.buffers for atom in parts):
            return False
        forms.add((step, frozenset(parts.items() - inner.items())))
        rest = from_terms(inner, constant, "int64")
        lows.append(rest.lo)
        highs.append(rest.hi)
    return len(forms) == 1 and max(highs) - min(lows) < abs(step)


def sample_value(variable: Expr, seed: int) -> int:
    """A value near `seed` that the variable can take."""
    if variable.dtype not in dtypes.INDEX_TYPES:
        return 1
    return max(min(seed * variable.multiple, variable.hi), variable.lo)


def _apart(index: Expr, accesses: list[_Access], factors: set[Expr], seed: int) -> bool:
    wide = dict(zip(sorted(factors, key=lambda v: v.serial), itertools.count(100_003, 7_919_013)))

    def unknown(variable: Expr) -> int:
        return sample_value(variable, wide.get(variable, seed))

    keys, owners, written = [], [], []
    for nest, where, writes in accesses:
        points = sample.grid([index, *nest.axes])
        live = np.ones(len(points[index]), bool)
        for part in ops.conjuncts(nest.guard):
            if part.vars <= points.keys() and sample.is_exact(part):
                live &= sample.evaluate(part, points) != 0
        key = sample.fingerprint(sample.evaluate(i, points, unknown) for i in where)
        keys.append(np.broadcast_to(key, live.shape)[live])
        owners.append(points[index][live])
        written.append(np.full(live.sum(), writes))
    return not shared_elements(*map(np.concatenate, (keys, owners, written)))


def shared_elements(keys: sample.Points, owners: sample.Points, written: sample.Points) -> bool:
    """Whether some key is written and has two owners."""
    order = np.argsort(keys, kind="stable")
    keys, owners = keys[order], owners[order]
    contested = keys[1:][(keys[1:] == keys[:-1]) & (owners[1:] != owners[:-1])]
    return bool(np.isin(contested, keys[written[order] != 0]).any())
