"""Recognize scalars that end with the values of one winning iteration, as in an argmax."""

from __future__ import annotations

from dataclasses import dataclass

from memhammer.frontend.chunking.iteration import Carried, is_read
from memhammer.frontend.reductions import Contest, as_choice, as_contest, as_update
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, var
from memhammer.ir.rewrite import substitute, transform
from memhammer.ir.stmt import Body
from memhammer.ir.updates import among_contributions


@dataclass(frozen=True, eq=False)
class Best:
    """The value that a candidate must beat."""

    name: Expr  # the variable that stands for it in a search's condition
    start: Expr
    contest: Contest


@dataclass(frozen=True, eq=False)
class Search:
    """Of the iterations that meet the condition and are as good as any, the first or last wins."""

    condition: Expr
    values: dict[Carried, Expr]  # that an iteration gives the scalars
    best: Best | None = None
    takes_first: bool = False


def find_searches(
    carried: list[Carried], body: Body, index: Expr, numbers: frozenset[Expr]
) -> tuple[list[Search], list[Carried]]:
    """Each scalar that decides when it is set, with those that are set along with it; and the
    remaining scalars. `numbers` are the elements that start as no NaN."""
    searches: list[Search] = []
    olds = {scalar.old for scalar in carried}
    for leader in tuple(carried):
        followers = [c for c in carried if c is not leader and leader.old in c.new.vars]
        choices = [as_choice(c.new, c.old) for c in followers or [leader]]
        if leader not in carried or not choices[0]:
            continue
        condition = choices[0][0]
        pairs = zip(followers, choices, strict=False)
        values = {c: choice[1] for c, choice in pairs if choice and choice[0] is condition}
        search = _by_value(leader, condition, values, leader.element in numbers) if values else None
        search = search or _by_own_test(leader, condition, values, index)
        if not search or len(values) < len(followers):
            continue
        rest = [scalar for scalar in carried if scalar not in search.values]
        used = search.condition.vars.union(*(value.vars for value in search.values.values()))
        if used.isdisjoint(olds) and not any(is_read(c, rest, body) for c in search.values):
            searches.append(search)
            carried = rest
    return searches, carried


def _against(
    condition: Expr, holder: Expr, candidate: Expr, start: Expr
) -> tuple[Expr, Best] | None:
    """The condition with a name for `holder`, if it asks whether the candidate beats that."""
    name = var("best", holder.dtype)
    named = transform(condition, lambda part: name if part is holder else part)
    contest = as_contest(ops.select(named, candidate, name), name, name)
    return contest and (named, Best(name, start, contest))


def _tests(condition: Expr, old: Expr) -> list[Expr]:
    return [part for part in ops.conjuncts(condition) if old in part.vars]


def _by_value(
    leader: Carried, condition: Expr, values: dict[Carried, Expr], starts_as_number: bool
) -> Search | None:
    """`if x > best: best = x; where = j`. With `best = max(best, x)`, a NaN start would differ."""
    old, update = leader.old, as_update(leader.new, leader.old)
    exact = starts_as_number or not dtypes.is_float(old.dtype)
    sides = (side for test in _tests(condition, old) for side in test.args)
    for candidate in (side for side in sides if side.dtype == old.dtype and side is not old):
        same = as_update(ops.select(condition, candidate, old), old)
        if not (update and same and same.contribution is update.contribution):
            continue
        alike = update.op == same.op or (exact and update.op == among_contributions(same.op))
        if alike and (found := _against(condition, old, candidate, leader.element)):
            named, best = found
            return Search(named, values | {leader: candidate}, best, not best.contest.takes_ties)
    return None


def _by_own_test(
    leader: Carried, condition: Expr, values: dict[Carried, Expr], index: Expr
) -> Search | None:
    """`if where < 0 and ...: where = j`, or `if X[j] > X[where]: where = j`."""
    choice, tests = as_choice(leader.new, leader.old), _tests(condition, leader.old)
    if not choice or choice[0] is not condition or len(tests) != 1:
        return None
    (test,), values = tests, values | {leader: choice[1]}
    at_start, once_set = {leader.old: leader.element}, {leader.old: choice[1]}
    if test.vars == {leader.old} and not test.buffers and substitute(test, once_set) is ops.FALSE:
        return Search(substitute(condition, at_start), values, takes_first=True)
    # The first iteration reads what the start must, unless another test stands before this one.
    if test.op in ("lt", "le") and test is ops.conjuncts(condition)[0]:
        for holder, candidate in (test.args, test.args[::-1]):
            steady = index not in holder.vars and not any(b.in_registers for b in holder.buffers)
            if holder.buffers and steady and substitute(holder, once_set) is candidate:
                if found := _against(condition, holder, candidate, substitute(holder, at_start)):
                    return Search(found[0], values, found[1], not found[1].contest.takes_ties)
    return None
