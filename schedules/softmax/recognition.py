"""Find attention in a program's formulas.

The product and the sums must each be linear in one exponential, whose argument is a logit plus
something that no key changes. That something, which is usually minus the row's maximum, factors
out of every sum. So the online form may subtract a running maximum, and put the rest right at the
end. Nothing here asks that the weights add up to 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from memhammer.schedules._accesses import conjuncts, find, variables
from memhammer.schedules.softmax import algebra
from memhammer.schedules.softmax.algebra import Axes, Expr, Sum
from memhammer.schedules.softmax.definitions import (
    Definition,
    Formulas,
    NotAttentionError,
    Reduction,
)
from memhammer.schedules.softmax.indices import is_within, same_count, simplified, solve

_LOG2_OF_BASE = {"exp": math.log2(math.e), "exp2": 1.0, "exp10": math.log2(10)}
_MATRIX_TYPES = ("float16", "bfloat16")
_EXACT_IN_THEM = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int8", "uint8")

# What stands in an `Attention`'s expressions for the values that the online form computes.
DOT = tirx.Var("dot", "float32")  # the sum of Q * K
WEIGHT = tirx.Var("weight", "float32")  # exp2(unit * (logit - MAXIMUM))
MAXIMUM = tirx.Var("maximum", "float32")  # of a row's logits
TOTAL = tirx.Var("total", "float32")  # the sum of a `Summand`'s `term` over a row's keys


@dataclass(frozen=True)
class Summand:
    """One sum over the keys."""

    load: Expr  # of its result, in the other expressions
    term: Expr  # in terms of WEIGHT
    masks: list[Expr]  # those in the term, which the logits don't have
    result: Expr  # in terms of TOTAL, MAXIMUM and other sums
    values: list[Expr]  # further factors of each term, which move with the channel


@dataclass(frozen=True)
class Attention:
    """Its expressions are in terms of the product's axes."""

    product: Reduction
    scores: Reduction
    channels: list[Expr]  # the axes that no weight depends on
    queries: list[Expr]  # the axes that neither K nor V depends on
    q: Expr  # these two also depend on `scores.over`
    k: Expr
    v: Expr
    logit: Expr  # in terms of DOT
    unit: float
    least_maximum: Expr  # what a row's maximum starts from
    weighted: Summand  # the product
    sums: list[Summand]  # each after those that its result needs
    outputs: list[Definition]

    @property
    def key(self) -> Expr:
        return self.product.over

    @property
    def suits_matrix_units(self) -> bool:
        return _is_narrow(self.k) and _is_narrow(self.v)


def find_product(formulas: Formulas) -> Reduction:
    """Of the sums of exponentials, that with the most results."""
    sums = [r for r in formulas.reductions.values() if r.is_sum and _exponentials(formulas, r)]
    if not sums:
        raise NotAttentionError("no block sums exponentials of the scores, so there is no softmax")
    return max(reversed(sums), key=lambda reduction: len(reduction.axes))


def _exponentials(formulas: Formulas, reduction: Reduction) -> list[Expr]:
    calls = (c for c in find(reduction.term, "Call") if algebra.function_of(c) in _LOG2_OF_BASE)
    return [c for c in calls if algebra.depends(formulas.loads(c), [reduction.over])]


def recognise(formulas: Formulas, product: Reduction) -> Attention:
    return _Recogniser(formulas, product).attention()


class _Recogniser:
    def __init__(self, formulas: Formulas, product: Reduction) -> None:
        self.formulas, self.product, self.key = formulas, product, product.over
        exponentials = _exponentials(formulas, product)
        if not product.is_sum or not exponentials:
            raise NotAttentionError(f"block '{product.block}' sums no exponentials of the scores")
        self.exponential = exponentials[-1]  # the outermost
        self.channels = [axis for axis in product.axes if axis not in variables(self.exponential)]
        self.axes = product.axes | {self.key: product.length}
        self.own = product.result[tuple(product.axes)]
        self.statistics: list[Expr] = []  # the loads of each row's maximum and sums
        self._collect([product.term, product.start])

    def attention(self) -> Attention:
        outputs = self._outputs()
        maxima = [load for load in self.statistics if not self._of(load).is_sum]
        if len(maxima) > 1:
            names = " and ".join(f"'{self._of(load).block}'" for load in maxima)
            raise NotAttentionError(f"the blocks {names} take different maxima")
        self.maximum = maxima[0] if maxima else None
        self.logit, least = self.exponential.args[0], tirx.const(-math.inf, "float32")
        if maxima:
            top = self._of(self.maximum)
            self.logit, least = (top.at(x, self.maximum, self.key) for x in (top.term, top.start))
        self.unit = self._unit()
        score, *others = self.formulas.loads([self.logit, least])
        if others or not self._of(score).is_sum or not algebra.depends(score, [self.key]):
            raise NotAttentionError("the softmax's input must be elementwise in one product")
        weighted, sums = self._summands()
        if masks := self._late_masks(weighted, sums, outputs):
            hidden = tirx.const(-math.inf, algebra.dtype_of(self.logit))
            self.logit = tirx.if_then_else(tirx.all(*masks), self.logit, hidden)
            weighted, sums = self._summands()
        if not weighted.values:
            raise NotAttentionError(f"block '{self.product.block}' multiplies the weights by no V")
        q, k, scaled = self._score_factors(score)
        dtype = _factor_type(q, k)
        v = self._operand(self.product.block, weighted.values)
        queries = [a for a in self.product.axes if not algebra.depends([k, v], [a])]
        found = Attention(
            product=self.product,
            scores=self._of(score),
            channels=self.channels,
            queries=[axis for axis in queries if axis not in self.channels],
            q=algebra.cast(q, dtype),
            k=algebra.cast(k, dtype),
            v=algebra.cast(v, _factor_type(v, usual=dtype)),
            logit=algebra.replace_part(self.logit, score, scaled),
            unit=self.unit,
            least_maximum=algebra.cast(least, "float32"),
            weighted=weighted,
            sums=sums,
            outputs=outputs,
        )
        return self._with_maximum_named(found)

    def _of(self, load: Expr) -> Reduction:
        return self.formulas.reductions[load.source]

    def _collect(self, value: Any) -> None:
        """Note the reductions along the keys that a value needs, each after those that it needs."""
        for load in self.formulas.loads(value):
            known = algebra.is_among(load, [self.own, *self.statistics])
            if known or algebra.depends(load, [self.key]):
                continue
            reduction = self._of(load)
            is_row = same_count([reduction.length], [self.product.length])
            if not is_row or algebra.depends(load, self.channels):
                raise NotAttentionError(
                    f"block '{reduction.block}' does not reduce a row of scores"
                )
            self._collect(
                [reduction.at(x, load, self.key) for x in (reduction.term, reduction.start)]
            )
            self.statistics.append(load)

    def _outputs(self) -> list[Definition]:
        """Each parameter's element that belongs to a point of the product, or to a row."""
        outputs = sorted(self.formulas.outputs, key=lambda output: -len(output.axes))
        found = []
        for output in outputs:
            point = next(
                filter(None, (self._point(output, x) for x in self.formulas.loads(output.value))),
                None,
            )
            if point is None:
                raise NotAttentionError(
                    f"the parameter '{output.buffer.name}' must be elementwise in the product, "
                    "or in a row's maximum and sum: scores and weights are never stored"
                )
            axes, values = point
            value, *indices = algebra.substitute([output.value, *output.indices], values)
            value = simplified(value, self.product.axes)
            self._collect(value)
            if len(axes) < len(self.product.axes) and algebra.depends(value, [self.own.source]):
                raise NotAttentionError(f"'{output.buffer.name}' takes only a part of the product")
            found.append(replace(output, axes=axes, indices=indices, value=value))
        if not any(algebra.depends(output.value, [self.own.source]) for output in found):
            raise NotAttentionError(
                f"no parameter takes the result of block '{self.product.block}'"
            )
        return found

    def _point(self, output: Definition, load: Expr) -> tuple[Axes, dict[Expr, Expr]] | None:
        known = next(
            (x for x in (self.own, *self.statistics) if x.source.same_as(load.source)), None
        )
        if known is None:
            return None
        axes = {axis: n for axis, n in self.product.axes.items() if axis in variables(known)}
        whole = same_count(list(output.axes.values()), list(axes.values()))
        values = solve(output.axes, load.indices, known.indices) if whole else None
        return None if values is None else (axes, values)

    def _unit(self) -> float:
        """How much the base-2 exponent grows with the logit."""
        exponent = Sum().add(
            self.exponential.args[0], _LOG2_OF_BASE[algebra.function_of(self.exponential)]
        )
        for term, factor in Sum().add(self.logit).terms:
            if algebra.depends(term, [self.key]) and exponent.factor_of(term) / factor > 0:
                return exponent.factor_of(term) / factor
        raise self._other_exponent(self.product)

    def _other_exponent(self, reduction: Reduction) -> NotAttentionError:
        source = self._of(self.maximum) if self.maximum is not None else self.product
        return NotAttentionError(
            f"the exponent that block '{reduction.block}' sums is not a positive constant times "
            f"the logits of block '{source.block}', plus what is the same for a whole row"
        )

    def _summands(self) -> tuple[Summand, list[Summand]]:
        sums = [self._summand(load) for load in self.statistics if self._of(load).is_sum]
        return self._summand(self.own), sums

    def _late_masks(
        self, weighted: Summand, sums: list[Summand], outputs: list[Definition]
    ) -> list[Expr]:
        """Masks on the exponentials that may as well hide the logits, and so whole tiles.

        That changes the maximum, which must cancel in the result.
        """
        if self.maximum is not None:
            if len(sums) != 1 or not algebra.same(sums[0].result, TOTAL):
                return []
            parts = algebra.factors(weighted.result, lambda _: False)
            moving = [x for x in parts if self.formulas.loads(x) or algebra.depends(x, [TOTAL])]
            is_quotient = algebra.same(moving, [TOTAL, 1.0 / algebra.cast(sums[0].load, "float32")])
            if not is_quotient or len(self.formulas.loads([x.value for x in outputs])) > 1:
                return []
        others = [summand.masks for summand in sums]
        return [x for x in weighted.masks if all(algebra.is_among(x, masks) for masks in others)]

    def _summand(self, load: Expr) -> Summand:
        reduction = self._of(load)
        parts = _Parts(self.formulas, reduction, self.key, self.channels)
        parts.take(reduction.at(reduction.term, load, self.key))
        if parts.exponential is None:
            raise NotAttentionError(f"block '{reduction.block}' sums no exponentials of the scores")
        base = _LOG2_OF_BASE[algebra.function_of(parts.exponential)]
        exponent = Sum().add(parts.exponential.args[0], base)
        rest = exponent.add(self.logit, -self.unit)
        # A weight is 0 where the logits are masked, so this sum must have each of their masks.
        wanted = _parts_of(Sum().add(self.logit).masks)
        masks = _parts_of([*parts.masks, *exponent.masks])
        is_masked = all(algebra.is_among(mask, masks) for mask in wanted)
        if not is_masked or algebra.depends(rest.value, [self.key, *self.channels]):
            raise self._other_exponent(reduction)
        term = algebra.product([WEIGHT, *parts.of_key])
        own_masks = [
            mask for mask in masks if not algebra.is_among(mask, [*wanted, *self._is_seen()])
        ]
        if own_masks:
            term = tirx.if_then_else(tirx.all(*own_masks), term, tirx.const(0, "float32"))
        if self.formulas.loads(term):
            cause = (
                "may scale the exponentials by what depends on the key or on the softmax, not both"
            )
            raise NotAttentionError(f"block '{reduction.block}' {cause}")
        rest = rest.add(MAXIMUM if self.maximum is None else self.maximum, self.unit)
        shift = [tirx.exp2(self._at_row_maximum(rest))] if rest.terms else []
        result = algebra.product([TOTAL, *shift, *parts.of_row])
        for condition in reversed(parts.row_masks):
            result = tirx.if_then_else(condition, result, tirx.const(0, "float32"))
        start = reduction.at(reduction.start, load, self.key)
        if algebra.constant(start) != 0:
            result += algebra.cast(start, "float32")
        return Summand(load, term, own_masks, result, parts.of_channel)

    def _is_seen(self) -> list[Expr]:
        """Ways to test that the logit is not -inf, which no weight of the online form needs."""
        hidden = tirx.const(-math.inf, algebra.dtype_of(self.logit))
        tests = tirx.NE(self.logit, hidden), tirx.GT(self.logit, hidden)
        return [*tests, tirx.Not(tirx.EQ(self.logit, hidden))]

    def _at_row_maximum(self, exponent: Sum) -> Expr:
        """A row that sees no key has the maximum -inf, which must not turn its sum into NaN."""
        return tirx.if_then_else(
            tirx.GT(MAXIMUM, tirx.const(-math.inf, "float32")),
            exponent.value,
            tirx.const(0, "float32"),
        )

    def _with_maximum_named(self, found: Attention) -> Attention:
        if self.maximum is None:
            return found

        def named(value: Expr) -> Expr:
            return algebra.replace_part(value, self.maximum, MAXIMUM)

        weighted, *sums = (
            replace(s, result=named(s.result)) for s in (found.weighted, *found.sums)
        )
        outputs = [replace(output, value=named(output.value)) for output in found.outputs]
        return replace(found, weighted=weighted, sums=sums, outputs=outputs)

    def _score_factors(self, score: Expr) -> tuple[Expr, Expr, Expr]:
        """Q, K, and the score in terms of DOT."""
        scores = self._of(score)
        if not isinstance(scores.length, tirx.IntImm):
            raise NotAttentionError(f"the head size {scores.length} is not a constant")
        for index, extent in zip(score.indices, scores.axes.values(), strict=True):
            if not is_within(index, extent, self.axes):
                raise NotAttentionError(f"the index {index} may lie outside '{score.source.name}'")
        term = algebra.unrounded(scores.at(scores.term, score, scores.over))
        factors = algebra.factors(term, lambda part: part is not term and _is_narrow(part))
        summed = [factor for factor in factors if algebra.depends(factor, [scores.over])]
        of_key = [factor for factor in summed if algebra.depends(factor, [self.key])]
        of_query = [factor for factor in summed if not algebra.depends(factor, [self.key])]
        start = scores.at(scores.start, score, scores.over)
        value = algebra.product(
            [DOT, *(x for x in factors if not algebra.depends(x, [scores.over]))]
        )
        if algebra.constant(start) != 0:
            value += algebra.cast(start, "float32")
        if not (of_key and of_query) or self.formulas.loads(value):
            raise NotAttentionError(f"block '{scores.block}' is no product of queries and keys")
        return self._operand(scores.block, of_query), self._operand(scores.block, of_key), value

    def _operand(self, block: str, factors: list[Expr]) -> Expr:
        if loads := self.formulas.loads(factors):
            source = self._of(loads[0]).block
            raise NotAttentionError(
                f"a factor of block '{block}' comes from the reduction '{source}'"
            )
        return _narrowed(factors[0]) if len(factors) == 1 else algebra.product(factors)


class _Parts:
    """Sorts the factors of a sum's term by what they depend on."""

    def __init__(
        self, formulas: Formulas, sum_: Reduction, key: Expr, channels: list[Expr]
    ) -> None:
        self._formulas, self._sum, self._key, self._channels = formulas, sum_, key, channels
        self.exponential: Expr | None = None
        self.of_row: list[Expr] = []
        self.of_key: list[Expr] = []
        self.of_channel: list[Expr] = []
        self.row_masks: list[Expr] = []
        self.masks: list[Expr] = []

    def _is_operand(self, value: Expr) -> bool:
        return _is_narrow(value) and not self._formulas.loads(value)

    def take(self, term: Expr) -> None:
        for factor in algebra.factors(term, self._is_operand):
            masked = algebra.as_masked(factor, 0.0)
            if not algebra.depends(factor, [self._key]):
                self.of_row.append(factor)
            elif not algebra.depends(self._formulas.loads(factor), [self._key]):
                is_value = algebra.depends(factor, self._channels)
                (self.of_channel if is_value else self.of_key).append(factor)
            elif masked and not algebra.depends(masked[0], self._channels):
                of_key = algebra.depends(masked[0], [self._key])
                (self.masks if of_key else self.row_masks).append(masked[0])
                self.take(masked[1])
            elif algebra.function_of(factor) in _LOG2_OF_BASE and self.exponential is None:
                self.exponential = factor
            else:
                cause = "is not proportional to one exponential of the scores"
                raise NotAttentionError(f"what block '{self._sum.block}' sums {cause}")


def _is_narrow(value: Expr) -> bool:
    return algebra.dtype_of(value) in _MATRIX_TYPES


def _parts_of(conditions: list[Expr]) -> list[Expr]:
    return algebra.distinct(part for condition in conditions for part in conjuncts(condition))


def _factor_type(*factors: Expr, usual: str = "float16") -> str:
    """The narrowest type that holds these factors exactly, of those that a product takes."""
    types = {algebra.dtype_of(factor) for factor in factors} - set(_EXACT_IN_THEM) or {usual}
    return types.pop() if len(types) == 1 and types <= set(_MATRIX_TYPES) else "float32"


def _narrowed(factor: Expr) -> Expr:
    """Zeros that pad a factor need no wider type than it has."""
    if masked := algebra.as_masked(factor, 0.0):
        value = algebra.factors(masked[1], _is_narrow)
        if len(value) == 1:
            return tirx.if_then_else(masked[0], value[0], tirx.const(0, algebra.dtype_of(value[0])))
    return factor
