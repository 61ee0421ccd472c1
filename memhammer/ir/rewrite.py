"""Walking and rewriting expressions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, terms, total

_Path = tuple[Expr, ...]  # the conditions on the way to a part of an expression
_MOST_PATHS = 8


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct node, arguments before their users."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, finished = stack.pop()
        if finished:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))


def loads(*roots: Expr) -> list[Expr]:
    return [expr for expr in walk(*(root for root in roots if root.buffers)) if expr.op == "load"]


def is_inside(load: Expr) -> bool:
    """Whether the indices' ranges alone keep a load within its buffer."""
    pairs = zip(load.args, load.value.shape, strict=True)
    return all(index.lo >= 0 and index.hi < size.lo for index, size in pairs)


def guarded_loads(guard: Expr, exprs: Iterable[Expr]) -> dict[Expr, Expr]:
    """Each load with the condition under which it is made, inner loads first.

    `exprs` are evaluated where `guard` holds. Selects, "and" and "or" are lazy.
    """
    roots = [(guard, ()), *((expr, ops.conjuncts(guard)) for expr in exprs)]
    paths: dict[Expr, list[_Path]] = {}
    for root, path in reversed(roots):
        paths.setdefault(root, []).append(path)
    order = [part for part in walk(*(root for root, _ in roots if root.buffers)) if part.buffers]
    for part in reversed(order):
        paths[part] = _merged(paths[part][::-1])
        for position, arg in reversed(list(enumerate(part.args))):
            if arg.buffers:
                further = _reached(part, position)
                paths.setdefault(arg, []).extend(path + further for path in paths[part][::-1])
    return {e: ops.any_of(map(ops.all_of, paths[e])) for e in order if e.op == "load"}


def _reached(expr: Expr, position: int) -> _Path:
    """What holds wherever a lazy operation evaluates its argument at this position."""
    if expr.op == "select" and position:
        return ops.conjuncts(expr.args[0] if position == 1 else ops.negate(expr.args[0]))
    if expr.op in ("and", "or"):
        earlier = expr.args[:position]
        return ops.conjuncts(ops.all_of(earlier if expr.op == "and" else map(ops.negate, earlier)))
    return ()


def _merged(paths: list[_Path]) -> list[_Path]:
    """Without the paths that others include. Many become one, or selects would multiply them."""
    if len(paths) == 1:
        return paths
    needed = [p for i, p in enumerate(paths) if not any(set(q) <= set(p) for q in paths[:i])]
    needed = [p for p in needed if not any(set(q) < set(p) for q in needed)]
    return needed if len(needed) <= _MOST_PATHS else [(ops.any_of(map(ops.all_of, needed)),)]


def transform(
    expr: Expr, change: Callable[[Expr], Expr], wanted: Callable[[Expr], object] = lambda _: True
) -> Expr:
    """Apply `change` from the leaves up, in the subtrees that are `wanted`."""
    done: dict[Expr, Expr] = {}

    def visit(old: Expr) -> Expr:
        if old not in done:
            if not wanted(old):
                return old
            args = tuple(map(visit, old.args))
            done[old] = change(old if args == old.args else ops.rebuild(old, args))
        return done[old]

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace variables, all at once."""
    done = dict(values)

    def visit(old: Expr) -> Expr:
        if old not in done:
            if old.vars.isdisjoint(values):
                return old
            done[old] = ops.rebuild(old, [visit(arg) for arg in old.args])
        return done[old]

    return visit(expr)


def replace_loads(expr: Expr, buffer: Buffer, make: Callable[[tuple[Expr, ...]], Expr]) -> Expr:
    """Replace each load of `buffer` by `make(indices)`."""
    return transform(
        expr,
        lambda e: make(e.args) if e.op == "load" and e.value is buffer else e,
        lambda e: buffer in e.buffers,
    )


def replace_load(expr: Expr, load: Expr, new: Expr) -> Expr:
    return transform(expr, lambda e: new if e is load else e, lambda e: load.value in e.buffers)


def _digits(atom: Expr) -> tuple[Expr, int, int] | None:
    """An atom as (source, low, size): `source // low % size`, where size 0 is no limit."""
    size = 0
    if atom.op == "floormod" and atom.args[1].is_const and atom.args[1].value > 0:
        atom, size = atom.args[0], atom.args[1].value
    if atom.op == "floordiv" and atom.args[1].is_const and atom.args[1].value > 0:
        return atom.args[0], atom.args[1].value, size
    return (atom, 1, size) if size else None


def join_digits(expr: Expr, deep: bool = True) -> Expr:
    """Merge adjacent digits of one number in every sum: `x // 8 * 8 + x % 8` becomes `x`."""

    def join(part: Expr) -> Expr:
        parts, constant = terms(part) if part.op == "sum" else ({}, 0)
        digits = [(d, atom) for atom in parts if (d := _digits(atom))]
        starts = {(source, low): (size, atom) for (source, low, size), atom in digits}
        for (source, low, size), atom in digits:
            more, upper = starts.get((source, low * size), (0, None))
            if size and upper and parts[upper] == parts[atom] * size and size * more < 1 << 31:
                joined = source // low % (size * more) if more else source // low
                rest = [(x, c) for x, c in parts.items() if x not in (atom, upper)]
                return join(total([*rest, (joined, parts[atom])], part.dtype, constant))
        return part

    return transform(expr, join) if deep else join(expr)


def extreme(expr: Expr, variables: Iterable[Expr], greatest: bool) -> Expr | None:
    """A bound on an index over all values of `variables`, in terms of its other variables."""
    varying = frozenset(variables)

    @functools.cache
    def bound(part: Expr, upper: bool) -> Expr | None:
        if part.vars.isdisjoint(varying):
            return part
        if part.op == "sum":
            parts, constant = terms(part)
            ends = [(bound(atom, upper == (c > 0)), c) for atom, c in parts.items()]
            known = [(end, c) for end, c in ends if end]
            return total(known, part.dtype, constant) if len(known) == len(ends) else None
        rising = part.op in ("min", "max") or (part.op == "floordiv" and part.args[1].is_const)
        widening = part.op == "cast" and (part.args[0].dtype, part.dtype) == ("int32", "int64")
        if (rising and (part.op != "floordiv" or part.args[1].value > 0)) or widening:
            args = [end for arg in part.args if (end := bound(arg, upper))]
            return ops.rebuild(part, args) if len(args) == len(part.args) else None
        return const(part.hi if upper else part.lo, part.dtype) if part.extent < 1 << 24 else None

    return bound(expr, greatest)
