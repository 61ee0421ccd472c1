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
    """Whether an element of `buffer` that is written for one value of `index` is used for no other."""
    accesses = [(nest, *use) for nest in nests for use in indices_used(nest, buffer)]
    if any(_strides_apart(index, accesses, dim) for dim in range(len(buffer.shape))):
        return True
    exprs = [expr for _, where, _ in accesses for expr in where]
    factors = {x for e in walk(*exprs) if e.op == "mul" for x in e.vars if x.extent > 1 << 24}
    # A table or a run-time stride could repeat an element. auto_copy is the promise that it doesn't.
    uncertain = factors or any(e.op == "load" and index in e.vars for e in walk(*exprs))
    if uncertain and not all(nest.site.auto_copy for nest, *_ in accesses):
        return False
    if sum(nest.points for nest, *_ in accesses) * index.extent > MOST_POINTS:
        return False
    free = {v for expr in exprs for v in expr.vars} - {index} - {a for n in nests for a in n.axes}
    return all(_apart(index, accesses, factors, seed) for seed in ((0, 3, 4099) if free else (0,)))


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
