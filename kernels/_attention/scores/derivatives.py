"""How fast a traced function changes with the score, for the backward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from memhammer.kernels._attention.scores.modifiers import SCORE
from memhammer.kernels._attention.scores.tracing import Term, Value, as_value, where

ONE, _ZERO = as_value(1.0).term, as_value(0.0).term


def _share(a: Value, b: Value) -> Value:
    """The part of a maximum's gradient that goes to `a`. A tie splits it, as in PyTorch."""
    return where(a > b, 1.0, where(a == b, 0.5, 0.0))


# From an operation's result y and its operands, the partial derivative for each operand.
_PARTIALS: dict[str, Callable[..., tuple[Value | float, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "truediv": lambda y, a, b: (1 / b, -y / b),
    "pow": lambda y, a, b: (where(b == 0, 0.0, b * a ** (b - 1)), where(a == 0, 0.0, y * a.log())),
    "max": lambda y, a, b: (_share(a, b), _share(b, a)),
    "min": lambda y, a, b: (_share(b, a), _share(a, b)),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (math.log2(math.e) / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "rsqrt": lambda y, x: (-0.5 * y / x,),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y - y * y,),
    "erf": lambda y, x: ((-x * x).exp() * (2 / math.sqrt(math.pi)),),
    "sin": lambda y, x: (x.cos(),),
    "cos": lambda y, x: (-x.sin(),),
}
_STEPS = ("const", "read", "cast", "floor", "ceil")  # a cast to float32 starts from an integer


def composed(outer: Term, inner: Term) -> Term:
    """`outer`, with `inner` as its score."""
    if outer == SCORE.term:
        return inner
    return outer._replace(args=tuple(composed(arg, inner) for arg in outer.args))


@functools.lru_cache(maxsize=4096)
def derivative(term: Term) -> Term:
    """It is `ONE` itself where the term only adds something to the score."""
    if term.op == "input":
        return ONE if term == SCORE.term else _ZERO
    if term.dtype != "float32" or term.op in _STEPS:
        return _ZERO
    slopes = [derivative(arg) for arg in term.args]
    if term.op == "where":
        return (
            slopes[1] if slopes[1] == slopes[2] else term._replace(args=(term.args[0], *slopes[1:]))
        )
    partials = _PARTIALS[term.op](*map(Value, (term, *term.args)))
    pairs = zip(partials, slopes, strict=True)
    parts = [_times(as_value(partial).term, slope) for partial, slope in pairs if slope != _ZERO]
    return sum(map(Value, parts[1:]), Value(parts[0])).term if parts else _ZERO


def _times(a: Term, b: Term) -> Term:
    return b if a == ONE else a if b == ONE else (Value(a) * Value(b)).term
