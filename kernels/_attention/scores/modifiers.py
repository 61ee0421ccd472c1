"""What happens to a score between the two products: our options and the user's, written alike."""

from __future__ import annotations

import functools
import inspect
import json
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from memhammer.kernels._attention.scores.stand_ins import StandIns
from memhammer.kernels._attention.scores.tracing import (
    Table,
    Term,
    Tracer,
    Value,
    as_value,
    converted,
    named,
    where,
)

SCORE = named("score", "float32")  # q . k, scaled
HEAD, QUERY, KEY, SEQUENCE = map(named, ("head", "query", "key", "sequence"))
_PAST = named("past")  # the position of the sequence's first query
_SOFTCAP, _WINDOW = named("softcap", "float32"), named("window")
# Up to this cap, tanh by way of a sigmoid is off by less than 1e-4, at half the instructions.
LARGEST_QUICK_SOFTCAP = 256.0
BLOCK = 32  # queries and keys in a block of a mask's summary


class Custom(NamedTuple):
    """The user's functions, traced."""

    score: Term | None = None
    mask: Term | None = None
    tables: tuple[Table, ...] = ()


NO_CUSTOM = Custom()


def spelled(custom: Custom) -> str:
    """As text, which an operator can take."""
    return "" if custom is NO_CUSTOM else _as_json(custom)


def _as_json(part: Any) -> str:
    """`torch.compile` cannot trace `json.dumps`. No name or number here needs an escape."""
    if isinstance(part, tuple):
        return "[" + ",".join([_as_json(inner) for inner in part]) + "]"
    return "null" if part is None else f'"{part}"' if isinstance(part, str) else f"{part}"


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> Custom:
    def term(op: str, dtype: str, args: list[Any], text: str) -> Term:
        return Term(op, dtype, tuple(term(*arg) for arg in args), text)

    score, mask, tables = json.loads(text) if text else NO_CUSTOM
    return Custom(score and term(*score), mask and term(*mask), tuple(Table(*t) for t in tables))


def trace(
    score_mod: Callable[..., Any] | None, mask_mod: Callable[..., Any] | None
) -> tuple[Custom, list[Any]]:
    """The functions as they are now, and the tensors that they read."""
    tracer = Tracer()
    score = None if score_mod is None else _call("score_mod", score_mod, tracer)
    mask = None if mask_mod is None else _call("mask_mod", mask_mod, tracer)
    if score and score.dtype == "bool":
        raise TypeError("'score_mod' must return a number; a condition belongs in mask_mod")
    if mask and mask.dtype != "bool":
        raise TypeError("'mask_mod' must return a condition, true where the query sees the key")
    return Custom(score and converted(score, "float32"), mask, (*tracer.tables,)), tracer.tensors


def _call(name: str, function: Callable[..., Any], tracer: Tracer) -> Term:
    if not callable(function):
        raise TypeError(f"'{name}' must be a function, not {type(function).__name__}")
    args = [tracer.input("score", "float32"), *map(tracer.input, ("head", "query", "key"))]
    names, required = _parameters(function)
    extra = {"sequence": tracer.input("sequence")} if "sequence" in names else {}
    if name == "mask_mod" and len(required) - ("sequence" in required) == 3:
        del args[0]
    if torch.compiler.is_dynamo_compiling():
        return as_value(StandIns().call(function, *args, **extra), tracer).term
    try:
        return as_value(function(*args, **extra), tracer).term
    except (TypeError, AttributeError, IndexError) as error:
        raise TypeError(f"'{name}' cannot be compiled: {error}") from error


def _parameters(function: Any) -> tuple[Sequence[str], Sequence[str]]:
    """The names of all, and of those without a default."""
    if torch.compiler.is_dynamo_compiling() and type(function) is types.FunctionType:
        code = function.__code__  # `inspect` fails on a function that the compiled code defines
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return names, names[: code.co_argcount - len(function.__defaults__ or ())]
    params = inspect.signature(function).parameters
    return list(params), [name for name, p in params.items() if p.default is p.empty]


def _softcap(score: Value) -> Value:
    return _SOFTCAP * (score * (1 / _SOFTCAP)).tanh()


def _quick_softcap(score: Value) -> Value:
    return (score * (2 / _SOFTCAP)).sigmoid() * (2 * _SOFTCAP) - _SOFTCAP


def _alibi(score: Value, slopes: Table) -> Value:
    return score + slopes.read(HEAD) * (KEY - _PAST)


def _alibi_sqrt(score: Value, slopes: Table) -> Value:
    return score - slopes.read(HEAD) * (QUERY - KEY).relu().sqrt()


def _qq_bias(score: Value, bias: Table) -> Value:
    row, column = QUERY - _PAST, KEY - _PAST
    inside = (column >= 0) & (column < bias.size(1)) & (row < bias.size(0))
    return score + where(inside, bias.read(row, column), 0.0)


def builtin_score(softcap: float, alibi_sqrt: bool, tables: Mapping[str, Table]) -> Term:
    score = SCORE
    if 0 < softcap < math.inf:
        score = _quick_softcap(score) if softcap <= LARGEST_QUICK_SOFTCAP else _softcap(score)
    if slopes := tables.get("alibi_slopes"):
        score = _alibi_sqrt(score, slopes) if alibi_sqrt else _alibi(score, slopes)
    if bias := tables.get("qq_bias"):
        score = _qq_bias(score, bias)
    if (mask := tables.get("attn_mask")) and mask.dtype != "bool":
        score += mask.read(SEQUENCE, HEAD, QUERY, KEY)
    return score.term


@functools.cache
def builtin_mask(causal: bool, windowed: bool, mask: Table | None) -> Term:
    """Each bound is one comparison, which the compiler drops in tiles that lie within it."""
    last = named("end") - 1
    if causal or windowed:
        last = (QUERY if causal else QUERY + _WINDOW - 1).minimum(last)
    seen = last >= KEY
    if windowed:
        seen &= QUERY - _WINDOW < KEY
    if mask and mask.dtype == "bool":
        seen &= mask.read(SEQUENCE, HEAD, QUERY, KEY)
    if mask and mask.name == "mask_bits":
        word = mask.read(SEQUENCE, HEAD, QUERY // BLOCK, KEY // BLOCK, 1 + QUERY % BLOCK)
        # First, so that no condition guards the read, and all of a word's bits share it.
        seen = Value(Term("bit", "bool", (word.term, (KEY % BLOCK).term))) & seen
    return seen.term


def span_mask(spans: Table) -> Term:
    token = named("token")  # in the batch
    return ((spans.read(token, 0) <= KEY) & (spans.read(token, 1).minimum(named("end")) > KEY)).term


def inputs_of(term: Term | None) -> set[str]:
    if term is None:
        return set()
    return {term.text} if term.op == "input" else set().union(*map(inputs_of, term.args))
