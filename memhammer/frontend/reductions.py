"""Recognize updates whose order does not matter."""

from __future__ import annotations

import math
from typing import NamedTuple

from memhammer.frontend.kernel import Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, terms, var
from memhammer.ir.rewrite import replace_load
from memhammer.ir.updates import ATOMIC_OPS, COMPARING, among_contributions, identity

_COMBINERS = {op: op for op in ("add", "mul", "min", "max", "bitand", "bitor", "xor")}
_COMBINERS |= {"sub": "add", "and": "bitand", "or": "bitor"}


class Update(NamedTuple):
    op: str
    contribution: Expr


class Contest(NamedTuple):
    """`if eligible and candidate beats old: old = candidate`."""

    op: str  # "greater" or "less"
    candidate: Expr
    eligible: Expr
    takes_ties: bool


def as_reduction(nest: Nest) -> Update | None:
    """The nest as `x = x op contribution`, for an `op` of `ops.binary`."""
    if any(nest.buffer in expr.buffers for expr in (nest.guard, *nest.indices)):
        return None
    update = _of_element(nest.target, nest.value)
    return None if update and update.op in COMPARING else update


def as_atomic(nest: Nest) -> tuple[Update, Expr] | None:
    """The nest as an update that memory can apply by itself, and the guard that is left."""
    target, guard, value = nest.target, nest.guard, nest.value
    if nest.buffer.in_registers or any(nest.buffer in index.buffers for index in nest.indices):
        return None
    parts = ops.conjuncts(guard)
    own = next((i for i, part in enumerate(parts) if nest.buffer in part.buffers), len(parts))
    guard, value = ops.all_of(parts[:own]), ops.select(ops.all_of(parts[own:]), value, target)
    if (
        value.op == "cast"
        and value.args[0].dtype == "float32"
        and target.dtype in dtypes.HALF_TYPES
    ):
        old = var("old", "float32")  # `float16(float32(x) + y)`
        wide = replace_load(value.args[0], target, ops.cast(old, target.dtype))
        update = as_update(_without_round_trip(wide, old), old)
        update = update if update and update.op == "add" else None
    else:
        update = _of_element(target, value)
    known = update and update.op in ATOMIC_OPS and nest.buffer not in update.contribution.buffers
    return (update, guard) if update and known and not target.dtype.startswith("float8") else None


def _without_round_trip(expr: Expr, old: Expr) -> Expr:
    if old not in expr.vars or expr is old:
        return expr
    if expr.op == expr.args[0].op == "cast" and expr.args[0].args[0] is old:
        return ops.cast(old, expr.dtype)
    return ops.rebuild(expr, [_without_round_trip(arg, old) for arg in expr.args])


def _of_element(target: Expr, value: Expr) -> Update | None:
    if target.value not in value.buffers:
        return None
    old = var("old", target.dtype)
    update = as_update(replace_load(value, target, old), old)
    return update if update and target.value not in update.contribution.buffers else None


def as_update(new: Expr, old: Expr) -> Update | None:
    """The formula `new` as `old op contribution`, where `old` is a variable."""
    done: dict[Expr, Update | None] = {}

    def visit(value: Expr) -> Update | None:
        if value not in done:
            done[value] = read(value) if old in value.vars else None
        return done[value]

    def read(value: Expr) -> Update | None:
        if value.op == "select":
            return selection(value)
        holders = [arg for arg in value.args if old in arg.vars]
        if len(holders) != 1 or holders[0].dtype != old.dtype:
            return None
        (holder,), others = holders, [arg for arg in value.args if old not in arg.vars]
        if value.op == "sum":
            return then(holder, "add", value - holder) if terms(value)[0][holder] == 1 else None
        if value.op == "call" and value.value == "fma" and holder is value.args[2]:
            return then(holder, "add", ops.binary("mul", *others))
        if value.op == "sub":
            negated = ops.binary("mul", others[0], -1)
            return then(holder, "add", negated) if holder is value.args[0] else None
        if value.op not in _COMBINERS:
            return None
        rest = others[0] if len(others) == 1 else ops.rebuild(value, others)
        return then(holder, _COMBINERS[value.op], rest)

    def then(first: Expr, op: str, contribution: Expr) -> Update | None:
        """`first`, followed by another update."""
        if first is old:
            return Update(op, contribution)
        if (earlier := visit(first)) is None or earlier.op != op:
            return None
        return Update(op, ops.binary(among_contributions(op), earlier.contribution, contribution))

    def selection(value: Expr) -> Update | None:
        condition, *sides = value.args
        for first in (side for side in sides if old in condition.vars and old in side.vars):
            if contest := as_contest(value, first, old):
                nothing = identity(contest.op, old.dtype)
                kind = contest.op if dtypes.is_float(old.dtype) else among_contributions(contest.op)
                return then(first, kind, ops.select(contest.eligible, contest.candidate, nothing))
        updates = [visit(side) for side in sides if side is not old]
        kinds = {update and update.op for update in updates}
        if old in condition.vars or len(kinds) != 1 or not (op := kinds.pop()):
            return None
        parts = (u.contribution if (u := visit(s)) else identity(op, old.dtype) for s in sides)
        return Update(op, ops.select(condition, *parts))

    return visit(new)


def as_contest(new: Expr, holder: Expr, old: Expr) -> Contest | None:
    """`new` as a candidate that may replace `holder`, which alone depends on the variable `old`."""
    if (choice := as_choice(new, holder)) is None:
        return None
    condition, candidate = choice
    tests = [part for part in ops.conjuncts(condition) if old in part.vars]
    if len(tests) != 1 or old in candidate.vars:
        return None
    eligible = ops.all_of(part for part in ops.conjuncts(condition) if part is not tests[0])
    for op, sides in (("greater", (holder, candidate)), ("less", (candidate, holder))):
        for test in ("lt", "le"):
            if ops.binary(test, *sides) is tests[0]:
                return Contest(op, candidate, eligible, takes_ties=test == "le")
    return None


def as_choice(new: Expr, holder: Expr) -> tuple[Expr, Expr] | None:
    """(condition, value) if `new` is that value where the condition holds, and else `holder`."""
    if new.op != "select" or holder not in new.args[1:]:
        return None
    condition, value, otherwise = new.args
    if value is holder:
        condition, value = ops.negate(condition), otherwise
    further, value = as_choice(value, holder) or (ops.TRUE, value)
    return ops.all_of([condition, further]), value


def is_number(value: Expr) -> bool:
    return value.is_const and not math.isnan(value.value)
