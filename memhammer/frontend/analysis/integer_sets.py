"""The values of integer variables for which some conditions hold, decided by isl.

Sums, comparisons, `min`, `max`, selects and division by constants are exact. Anything else, such as
a load, is an unknown of which only the range is known. Such a set, like one that drops a condition
with too many cases, is larger than the true one, so "empty" is still a proof.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Container, Iterable, Sequence, Set
from dataclasses import dataclass

import islpy as isl

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, remembered, terms, total

_MOST_CASES = 64  # convex pieces of a set
_MOST_DIMENSIONS = 56  # of a formula; isl takes seconds just to read a larger one
_MOST_OPERATIONS = 500_000  # of isl's for one step, so that giving up does not depend on a clock
_CONTEXT = isl.Context()
_CONTEXT.set_max_operations(_MOST_OPERATIONS)
_RELATIONS = {"lt": ("<", ">="), "le": ("<=", ">"), "eq": ("=", "!=")}


@dataclass(frozen=True)
class _Formula:
    text: str
    atoms: frozenset[Expr]  # each is a dimension of the set
    cases: int = 1


_ANYTHING, _NOTHING = _Formula("0 = 0", frozenset()), _Formula("0 = 1", frozenset())


def _name(atom: Expr) -> str:
    return f"x{atom.serial}"


def _linear(index: Expr) -> _Formula:
    parts, constant = terms(index)
    pairs = [(x.args[0] if _only_widens(x) else x, c) for x, c in parts.items()]
    text = " + ".join([*(f"{c}{_name(atom)}" for atom, c in pairs), str(constant)])
    return _Formula(f"({text})", frozenset(atom for atom, _ in pairs))


def _only_widens(atom: Expr) -> bool:
    return atom.op == "cast" and (atom.args[0].dtype, atom.dtype) == ("int32", "int64")


def _relate(template: str, *indices: Expr, cases: int = 1) -> _Formula:
    sides = [_linear(index) for index in indices]
    atoms = frozenset[Expr]().union(*(side.atoms for side in sides))
    return _Formula(template.format(*(side.text for side in sides)), atoms, cases)


def _joined(word: str, parts: Sequence[_Formula]) -> _Formula:
    counts = [part.cases for part in parts]
    cases = math.prod(counts) if word == "and" else sum(counts)
    atoms = frozenset[Expr]().union(*(part.atoms for part in parts))
    text = f" {word} ".join(f"({part.text})" for part in parts) if cases <= _MOST_CASES else ""
    return _Formula(text, atoms, min(cases, _MOST_CASES + 1))


@remembered
def _formula(condition: Expr, holds: bool = True) -> _Formula:
    if condition.is_const:
        return _ANYTHING if bool(condition.value) == holds else _NOTHING
    if condition.op == "not":
        return _formula(condition.args[0], not holds)
    if condition.op in ("and", "or"):
        word = "and" if (condition.op == "and") == holds else "or"
        return _joined(word, [_formula(arg, holds) for arg in condition.args])
    if condition.op in _RELATIONS and condition.args[0].dtype in dtypes.INDEX_TYPES:
        relation = _RELATIONS[condition.op][not holds]
        return _relate(f"{{}} {relation} {{}}", *condition.args, cases=1 + (relation == "!="))
    return _Formula(f"{_name(condition)} = {int(holds)}", frozenset([condition]))


@remembered
def _definition(atom: Expr) -> _Formula | None:
    """What fixes the atom's value, unless it is a variable or an unknown."""
    if atom.dtype not in dtypes.INDEX_TYPES:
        return None
    if atom.op in ("floordiv", "floormod") and atom.args[1].is_const and atom.args[1].value > 0:
        dividend, by = atom.args[0], atom.args[1].value
        if atom.op == "floordiv":
            return _relate(f"0 <= {{}} - {by}*{{}} < {by}", dividend, atom)
        return _relate(f"{{}} = {{}} mod {by}", atom, dividend)
    if atom.op in ("min", "max"):
        a, b = atom.args if atom.op == "min" else atom.args[::-1]
        return _relate("({1} <= {2} and {0} = {3}) or ({1} > {2} and {0} = {4})",
                       atom, a, b, *atom.args, cases=2)  # fmt: skip
    if atom.op == "select":
        condition, *sides = atom.args
        arms = [
            _joined("and", [_formula(condition, holds), _relate("{} = {}", atom, side)])
            for holds, side in zip((True, False), sides, strict=True)
        ]
        return _joined("or", arms)
    if atom.op == "cast" and atom.args[0].dtype == "bool":
        arms = [
            _joined("and", [_formula(atom.args[0], holds), _relate(f"{{}} = {int(holds)}", atom)])
            for holds in (True, False)
        ]
        return _joined("or", arms)
    if atom.op == "cast" and atom.args[0].dtype == "int64":
        if (atom.lo, atom.hi) == (atom.args[0].lo, atom.args[0].hi):
            return _relate("{} = {}", atom, atom.args[0])
    return None


def _bounds(atom: Expr) -> list[_Formula]:
    name, (least, greatest) = _name(atom), dtypes.limits(atom.dtype)
    unbounded = atom.dtype in dtypes.INDEX_TYPES
    known = [
        (f"{name} >= {atom.lo}", atom.lo > least or not unbounded),
        (f"{name} <= {atom.hi}", atom.hi < greatest or not unbounded),
        (f"{name} mod {atom.multiple} = 0", atom.multiple > 1),
    ]
    return [_Formula(text, frozenset([atom])) for text, useful in known if useful]


def _described(atoms: Iterable[Expr], known: Container[Expr]) -> tuple[list[_Formula], list[Expr]]:
    """What holds of these atoms and of those they are made of, and a list of them all."""
    facts: list[_Formula] = []
    found: dict[Expr, None] = {}
    pending = sorted(atoms, key=lambda atom: atom.serial)
    while pending:
        if (atom := pending.pop()) not in known and atom not in found:
            found[atom] = None
            definition = _definition(atom)
            if definition:
                facts.append(definition)
                pending += sorted(definition.atoms, key=lambda atom: atom.serial)
            if not definition or definition.cases > 1:
                facts += _bounds(atom)
    return facts, list(found)


def _is_unknown(atom: Expr) -> bool:
    return atom.op != "var" and not _definition(atom)


def _parsed(formula: _Formula) -> isl.Set:
    if len(formula.atoms) > _MOST_DIMENSIONS:
        raise isl.Error("too many dimensions")
    names = ", ".join(map(_name, sorted(formula.atoms, key=lambda atom: atom.serial)))
    _CONTEXT.reset_operations()
    return isl.Set(f"[{names}] -> {{ : {formula.text} }}", _CONTEXT)


def _pruned(points: isl.Set) -> isl.Set:
    pieces = [piece.to_set() for piece in points.get_basic_sets() if not piece.is_empty()]
    return functools.reduce(isl.Set.union, pieces, isl.Set.empty(points.get_space()))


def _without_dimensions(points: isl.Set, names: Iterable[str]) -> isl.Set:
    for name in names:
        if (position := points.find_dim_by_name(isl.dim_type.param, name)) >= 0:
            points = points.project_out(isl.dim_type.param, position, 1)
    return points


@dataclass(frozen=True)
class IntegerSet:
    """`IntegerSet()` holds every value. It is `exact` if it holds no more than the true set."""

    exact: bool = True
    _points: isl.Set = dataclasses.field(default_factory=lambda: _parsed(_ANYTHING))
    _atoms: frozenset[Expr] = frozenset()

    @property
    def is_empty(self) -> bool:
        return not self._points.n_basic_set()

    def where(self, conditions: Iterable[Expr]) -> IntegerSet:
        """The part in which all conditions hold. Give those first that matter most."""
        parts = ops.conjuncts(ops.all_of(conditions))
        return self._restricted([_formula(part) for part in parts], ())

    def _restricted(self, formulas: list[_Formula], atoms: Iterable[Expr]) -> IntegerSet:
        if _NOTHING in formulas or self.is_empty:
            return IntegerSet(True, isl.Set.empty(self._points.get_space()))
        facts, new = _described(set(atoms).union(*(f.atoms for f in formulas)), self._atoms)
        convex = _joined("and", [_ANYTHING, *(f for f in formulas + facts if f.cases == 1)])
        points, exact = self._points, self.exact and not any(map(_is_unknown, new))
        for formula in [convex, *(f for f in formulas + facts if f.cases > 1)]:
            if not points.n_basic_set():
                break
            if points.n_basic_set() * formula.cases > _MOST_CASES:
                exact = False
                continue
            try:
                points = _pruned(points.intersect(_parsed(formula)))
            except isl.Error:  # too large, or out of operations
                exact = False
        return IntegerSet(exact, points, self._atoms.union(new))

    def unless(self, conditions: Iterable[Expr], free: Set[Expr]) -> IntegerSet:
        """The part in which no values of the `free` variables make all conditions hold."""
        formula = _formula(ops.all_of(conditions))
        if formula is _NOTHING:
            return self
        if formula is _ANYTHING:
            return self.where([ops.FALSE])
        atoms = _described(formula.atoms, ())[1]
        hidden = [atom for atom in atoms if not atom.vars.isdisjoint(free)]
        shared = {atom for atom in atoms if atom not in hidden}
        whole = _joined("and", [formula, *_described(hidden, shared)[0]])
        rest = self._restricted([], shared)
        if any(map(_is_unknown, hidden)) or whole.cases > _MOST_CASES:
            return dataclasses.replace(rest, exact=False)
        try:
            cover = _without_dimensions(_parsed(whole), map(_name, hidden))
            points = _pruned(rest._points.subtract(cover))
        except isl.Error:
            return dataclasses.replace(rest, exact=False)
        if points.n_basic_set() > _MOST_CASES:
            return dataclasses.replace(rest, exact=False)
        return dataclasses.replace(rest, _points=points)

    def condition_on(self, scalars: Set[Expr]) -> Expr:
        """A condition on these variables alone that holds throughout the set."""
        kept = {_name(atom): atom for atom in scalars if atom.dtype in dtypes.INDEX_TYPES}
        others = (_name(atom) for atom in self._atoms if _name(atom) not in kept)
        try:
            _CONTEXT.reset_operations()
            shadow = _without_dimensions(self._points, others).remove_divs().coalesce()
        except isl.Error:
            return ops.TRUE
        return ops.any_of(
            ops.all_of(_as_condition(bound, kept) for bound in piece.get_constraints())
            for piece in shadow.get_basic_sets()
        )


def _as_condition(constraint: isl.Constraint, variables: dict[str, Expr]) -> Expr:
    weights = {key: c.to_python() for key, c in constraint.get_coefficients_by_name().items()}
    parts = [(ops.cast(variables[key], "int64"), c) for key, c in weights.items() if key != 1]
    constant = weights.get(1, 0)
    reach = abs(constant) + sum(abs(c) * max(-x.lo, x.hi) for x, c in parts)
    if len(parts) == 1 and abs(parts[0][1]) == 1 and abs(constant) < 1 << 62:
        (scalar, sign), limit = parts[0], total([], "int64", -constant * parts[0][1])
        sides = (limit, scalar) if sign > 0 else (scalar, limit)
    elif reach < 1 << 63:
        sides = total([], "int64"), total(parts, "int64", constant)
    else:
        return ops.TRUE  # working it out could overflow
    return ops.binary("eq" if constraint.is_equality() else "le", *sides)


def implies(facts: Iterable[Expr], claim: Expr) -> bool:
    return claim is ops.TRUE or IntegerSet().where([ops.negate(claim), *facts]).is_empty
