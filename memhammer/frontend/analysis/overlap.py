"""Can two iterations touch one element?"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set

from memhammer.frontend.analysis.accesses import Access, Region
from memhammer.frontend.analysis.integer_sets import IntegerSet
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, from_terms, terms, total, var
from memhammer.ir.rewrite import substitute, walk

_ZERO = const(0, "int64")


def may_meet(
    region: Region, buffer: Buffer, counters: Sequence[Expr], trust_scatters: bool = False
) -> bool:
    """Whether an element that is written for some values of `counters` is used for others."""
    return (
        next(meetings(region, region.accesses[buffer], counters, trust_scatters), None) is not None
    )


def meetings(
    region: Region, accesses: Sequence[Access], counters: Sequence[Expr], trust_scatters: bool
) -> Iterator[IntegerSet]:
    """For each pair of the accesses that may meet, where they do."""
    # A read of the element that its statement writes meets nothing that the write does not.
    written = {(a.stmt, a.indices) for a in accesses if a.writes}
    distinct = [a for a in accesses if a.writes or (a.stmt, a.indices) not in written]
    for first, second in itertools.combinations_with_replacement(distinct, 2):
        if first.writes or second.writes:
            trusted = trust_scatters and first.scatters and second.scatters
            if conditions := meeting(region, first, second, counters, trusted):
                points = IntegerSet().where([*conditions, *first.conditions])
                if not points.is_empty:
                    yield points


def may_share(region: Region, first: Access, second: Access, counters: Sequence[Expr]) -> bool:
    """Whether the two accesses may touch one element at different values of `counters`."""
    conditions = meeting(region, first, second, counters, False)
    return bool(conditions and not IntegerSet().where([*conditions, *first.conditions]).is_empty)


def may_disagree(
    region: Region,
    write: Access,
    counters: Sequence[Expr],
    inputs: Iterable[Expr],
    fixed: Set[Expr],
) -> bool:
    """Whether two iterations that share the `fixed` counters may write one element while any of
    these indices differs between them."""
    conditions = meeting(region, write, write, counters, False)
    same = [ops.eq(counter, region.twins[counter]) for counter in fixed]
    differs = ops.any_of(ops.negate(ops.eq(x, substitute(x, region.twins))) for x in inputs)
    if conditions is None:
        return False
    return not IntegerSet().where([*same, *conditions, differs, *write.conditions]).is_empty


def meeting(
    region: Region, first: Access, second: Access, counters: Sequence[Expr], trusted: bool
) -> list[Expr] | None:
    """What holds if `second`, in its twin variables and at other values of `counters`, touches the
    element of `first`. None if that is plainly impossible."""
    twins = region.twins
    equations = _Equations(region, trusted)
    for a, b in zip(first.indices, second.indices, strict=True):
        equations.equate(a, substitute(b, twins))
    apart = [c for c in counters if c.extent > 1 and not equations.forces(c, twins[c])]
    if not apart or ops.FALSE in equations.conditions:
        return None
    differ = ops.any_of(ops.negate(ops.eq(counter, twins[counter])) for counter in apart)
    reached = [substitute(condition, twins) for condition in second.conditions]
    used = frozenset[Expr]().union(*(e.vars for e in (*equations.conditions, *reached)))
    facts = [fact for fact in region.facts if not fact.vars.isdisjoint(used)]
    return [differ, *equations.conditions, *reached, *facts]


class _Equations:
    """Equal indices as linear conditions, with what is known of their products and quotients.

    With `trusted`, tables and run-time strides are taken never to repeat an element.
    """

    def __init__(self, region: Region, trusted: bool) -> None:
        self.moving = frozenset([*region.twins, *region.twins.values()])
        self.scalars, self.trusted = region.scalars, trusted
        self.conditions: list[Expr] = []
        self._zeros: set[Expr] = set()

    def forces(self, a: Expr, b: Expr) -> bool:
        return not self._zeros.isdisjoint((_wide(a) - _wide(b), _wide(b) - _wide(a)))

    def equate(self, a: Expr, b: Expr) -> None:
        a, b = _wide(a), _wide(b)
        for x, y in self._pairs(a, b, _division):
            quotient, rest = (
                _wide(divide(*x.args)) - _wide(divide(*y.args))
                for divide in (Expr.__floordiv__, Expr.__mod__)
            )
            whole = self._product(_wide(x.args[1]), quotient) + rest
            self.conditions.append(ops.eq(_wide(x.args[0]) - _wide(y.args[0]), whole))
        if self.trusted:
            for x, y in self._pairs(a, b, self._scattering):
                self.conditions.append(ops.eq(_wide(x), _wide(y)))
                for pair in zip(x.args, y.args, strict=True):
                    self.equate(*pair)
        self._vanish(self._linear(a - b))

    def _vanish(self, difference: Expr) -> None:
        """Digits that cannot reach each other are each zero, as in `16 * (w - w') + i - i'`."""
        parts, constant = terms(difference)
        for step in sorted({abs(c) for c in parts.values()} - {1}, reverse=True):
            low = from_terms({x: c for x, c in parts.items() if c % step}, constant, "int64")
            if -step < low.lo and low.hi < step:
                self._vanish(low)
                self._vanish(
                    from_terms({x: c // step for x, c in parts.items() if not c % step}, 0, "int64")
                )
                return
        self._zeros.add(difference)
        self.conditions.append(ops.eq(difference, 0))

    def _pairs(
        self, a: Expr, b: Expr, kind: Callable[[Expr], object]
    ) -> Iterator[tuple[Expr, Expr]]:
        """The moving atoms of one kind, each of `a` with its like in `b`."""
        groups: dict[object, tuple[list[Expr], list[Expr]]] = {}
        for side, index in enumerate((a, b)):
            for atom in dict.fromkeys(f for x in terms(index)[0] for f in _factors(x)):
                widens = atom.op == "cast" and not dtypes.is_float(atom.args[0].dtype)
                atom = atom.args[0] if widens else atom
                if not atom.vars.isdisjoint(self.moving) and (key := kind(atom)):
                    groups.setdefault(key, ([], []))[side].append(atom)
        for left, right in groups.values():
            if len(left) == len(right) == 1 or kind is _division:
                yield from itertools.product(left, right)

    def _scattering(self, atom: Expr) -> object:
        """A key for a table's entry, or for a function of one or of a run-time stride."""
        hidden = (part for part in walk(atom) if not part.vars.isdisjoint(self.moving))
        folds = atom.op == "floormod"  # which repeats, whatever the stride is
        if not any(
            part.op in ("load", "call")
            or (not folds and part.op == "mul" and any(map(self._is_stride, part.args)))
            for part in hidden
        ):
            return None
        still = [arg if arg.vars.isdisjoint(self.moving) else None for arg in atom.args]
        whole = all(arg.dtype.startswith(("int", "uint")) for arg in (atom, *atom.args))
        return (atom.op, atom.value, atom.dtype, *still) if whole else None

    def _is_stride(self, factor: Expr) -> bool:
        from_memory = any(part.op in ("load", "call") for part in walk(factor))
        return from_memory or factor.vars <= self.scalars

    def _linear(self, difference: Expr) -> Expr:
        """With one unknown for all the multiples of each scalar: `n * (i - i') + j - j'`."""
        parts, constant = terms(difference)
        products = [atom for atom in parts if atom.op == "mul" and atom.vars & self.moving]
        scalars = Counter(
            f for x in products for f in dict.fromkeys(_factors(x)) if not f.vars & self.moving
        )
        if not scalars:
            return difference
        scalar = scalars.most_common(1)[0][0]
        multiples = {atom: c for atom, c in parts.items() if scalar in _factors(atom)}
        rest = from_terms({x: c for x, c in parts.items() if x not in multiples}, constant, "int64")
        count = self._linear(total(((_over(x, scalar), c) for x, c in multiples.items()), "int64"))
        if self.trusted and self._is_stride(scalar):
            self._vanish(count)
            return self._linear(rest)
        return self._product(scalar, count) + self._linear(rest)

    def _product(self, scalar: Expr, count: Expr) -> Expr:
        """An unknown that is 0 if `count` is, and else at least as far from 0 as `scalar`."""
        product = var("product", "int64")
        cases = [ops.all_of([ops.eq(count, 0), ops.eq(product, 0)])]
        for sign in (1, -1):
            moves, signed = ops.lt(_ZERO, count * sign), product * sign
            cases.append(ops.all_of([moves, ops.le(_ZERO, scalar), ops.le(scalar, signed)]))
            cases.append(ops.all_of([moves, ops.lt(scalar, 0), ops.le(signed, scalar)]))
        self.conditions.append(ops.any_of(cases))
        return product


def _wide(index: Expr) -> Expr:
    return ops.cast(index, "int64")


def _division(atom: Expr) -> Expr | None:
    """The divisor, if it is not a constant."""
    divides = atom.op in ("floordiv", "floormod") and not atom.args[1].is_const
    return atom.args[1] if divides else None


def _factors(atom: Expr) -> list[Expr]:
    return [f for arg in atom.args for f in _factors(arg)] if atom.op == "mul" else [atom]


def _over(product: Expr, factor: Expr) -> Expr:
    others = _factors(product)
    others.remove(factor)
    return functools.reduce(Expr.__mul__, others, const(1, "int64"))
