"""What the attention programs share: their parameters, and the meaning of every option."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.arch import lookup
from memhammer.kernels._attention.checked_call import FP8_TYPES, Config, stride_limits
from memhammer.kernels._attention.programs import dropout
from memhammer.kernels._attention.programs.lengths import Lengths, clamp
from memhammer.kernels._attention.programs.terms import Terms
from memhammer.kernels._attention.scores import modifiers

LOG2_E = math.log2(math.e)
Expr = Any
# Weights are 2 ** _FLOAT16_GAIN times too large, so that small ones are still normal in float16:
# some chips' products take subnormals for 0. With the maximum's lag they stay below 2 ** 16.
_FLOAT16_GAIN, _LAG = 7, 7
_COARSE = 2.0**25  # from here on, neighbours in float32 are more than 2 apart
_EXPONENT_BITS = 0x7F800000

_LARGEST_FP8 = {"float8_e4m3fn": 448.0, "float8_e4m3fnuz": 240.0, "float8_e5m2": 57344.0}


def alignment(dtype: str, step: int) -> int:
    """In bytes, of a tensor whose strides are multiples of `step`."""
    return step if dtype in FP8_TYPES else min(2 * step, 16)


def power_of_two(x: Expr) -> Expr:
    """The largest that is not above a positive float32."""
    return T.reinterpret("float32", T.reinterpret("int32", x) & _EXPONENT_BITS)


def narrowed(result: Expr, dtype: str) -> Expr:
    """A float32 in the output's type. fp8 saturates."""
    if largest := _LARGEST_FP8.get(dtype):
        result = T.Select(T.fabs(result) > largest, T.copysign(T.float32(largest), result), result)
    return T.cast(result, dtype)


class Operands(Lengths, Terms):
    """Made at the top of a program, this declares the parameters for `Call.arguments`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.is_ragged = bool(c.page_size)
        self._assumptions: list[Expr] = []
        self.sequences, self.heads, self.kv_heads = map(self._size, ("seqs", "heads", "kv_heads"))
        if c.page_size:
            self.tokens, self._pages = self._size("tokens"), self._size("pages")
            rows, slots = (self.tokens, self.heads), (self._pages, c.page_size, self.kv_heads)
        else:
            self._queries, self._keys = self._size("queries"), self._size("keys")
            self.tokens = self.sequences * self._queries
            rows = (self.sequences, self.heads, self._queries)  # type: ignore[assignment]
            slots = (self.sequences, self.kv_heads, self._keys)
        self.Q = self._tensor("q", c.query_dtype or c.dtype, (*rows, c.size), c.query_step)
        self.K = self._tensor("k", c.cache_dtype, (*slots, c.size), c.cache_step)
        self.V = self._tensor("v", c.cache_dtype, (*slots, c.value_size), c.cache_step)
        for cache in (self.K, self.V) if c.cache_step > 1 else ():
            for axis, limit in stride_limits(bool(c.page_size)).items():
                self._assumptions += [cache.ty.strides[axis] >= 0, cache.ty.strides[axis] < limit]
        self.O = self._tensor("out", self.out_dtype, (*rows, c.value_size), c.query_step)
        if c.page_size:
            self._starts = self._indices("cu_seqlens_q", self._size("starts"))
            self._lengths = self._indices("seqused_k", self.sequences)
        if c.packed:
            self._key_starts = self._indices("cu_seqlens_k", self._size("key_starts"))
        elif c.page_size:
            self._width = self._size("width")
            self._table = self._indices("block_table", self._size("table_rows"), self._width)
            self._keys = self._width * c.page_size * T.min(self._pages, 1)
        if c.lse:
            self.LSE = T.arg("lse", T.Buffer(rows, "float32", align=4))
        self._declare_tables((*c.tables, *c.custom.tables))
        for name, dtype in (("scale", "float32"), ("softcap", "float32"), ("window", "int32")):
            self._inputs[name] = T.arg(name, tirx.Var(name, dtype))
        for condition in self._assumptions:
            T.evaluate(T.assume(condition))
        # The start of a running maximum. It is finite, so that a row without keys gives no NaN.
        self.lowest_score = T.min_value("float32") / (T.max(self._unit, 1) if c.plain else 1)
        self._gain = _FLOAT16_GAIN if c.dtype == "float16" else 0

    def _tensor(self, name: str, dtype: str, shape: Sequence[Expr], step: int) -> Any:
        strides = self._strides(name, len(shape))
        if step > 1:
            strides[-1] = 1
            self._assumptions += [stride % step == 0 for stride in strides[:-1]]
        return T.arg(name, T.Buffer(shape, dtype, strides=strides, align=alignment(dtype, step)))

    def _indices(self, name: str, *shape: Expr) -> Any:
        strides = [*self._strides(name, len(shape) - 1), 1]
        return T.arg(name, T.Buffer(shape, "int32", strides=strides, align=4))

    # Where things are. Whatever the lengths and the table hold, every access stays in its tensor.

    def first_slot(self, seq: Expr) -> Expr:
        """Where the keys of a packed sequence start."""
        return clamp(self._key_starts[seq], self._pages)

    def length(self, seq: Expr) -> Expr:
        if self.config.packed:
            return clamp(self._lengths[seq], self._pages - self.first_slot(seq))
        return super().length(seq)

    def key_begin(self, first: Expr) -> Expr:
        return T.max(first - self._inputs["window"] + 1, 0) if self.config.windowed else T.int32(0)

    def key_end(self, last: Expr, length: Expr) -> Expr:
        if self.config.causal:
            return T.min(last + 1, length)
        return T.min(last + self._inputs["window"], length) if self.config.windowed else length

    def keys_seen(
        self, first_token: Expr, past: Expr, length: Expr, first: Expr, last: Expr
    ) -> tuple[Expr, Expr]:
        """From the first key that token `first` sees, to one past the last that `last` does."""
        if not self.config.spanned:
            return self.key_begin(past + first), self.key_end(past + last, length)
        begin = self._read("key_spans", [first_token + first, 0], "int32")
        end = self._read("key_spans", [first_token + last, 1], "int32")
        return T.max(begin, 0), T.min(end, length)

    def index(
        self, seq: Expr, first_token: Expr, token: Expr, head: Expr, *d: Expr
    ) -> tuple[Expr, ...]:
        """Indices into Q and O, or without `d` into LSE."""
        return (first_token + token, head, *d) if self.config.page_size else (seq, head, token, *d)

    def _cached(self, cache: Any, seq: Expr, key: Expr, kv_head: Expr, d: Expr) -> Expr:
        if not (size := self.config.page_size):
            return cache[seq, kv_head, key, d]
        if self.config.packed:
            return cache[self.first_slot(seq) + key, 0, kv_head, d]
        # Unsigned, one minimum also catches the -1 of an unused entry.
        entry, last = self._table[seq, key // size], self._pages - 1
        page = T.cast(T.min(T.cast(entry, "uint32"), T.cast(last, "uint32")), "int64")
        return cache[page, key % size, kv_head, d]

    def key(self, seq: Expr, key: Expr, kv_head: Expr, d: Expr, dtype: str = "") -> Expr:
        """An element of K in the products' type. Read it from `key_begin` to `key_end` only."""
        element = T.cast(self._cached(self.K, seq, key, kv_head, d), dtype or self.dtype)
        if not self._hides_values or self.config.is_latent:
            return element
        for offset in range(0, self.config.value_size, self.config.size):
            value = self._cached(self.V, seq, key, kv_head, (offset + d) % self.config.value_size)
            element = T.if_then_else(self._is_finite(value), element, T.cast(math.nan, self.dtype))
        return element

    def value(self, seq: Expr, key: Expr, kv_head: Expr, d: Expr, dtype: str = "") -> Expr:
        return self.harmless(
            T.cast(self._cached(self.V, seq, key, kv_head, d), dtype or self.dtype)
        )

    def harmless(self, element: Expr) -> Expr:
        """An element of V, such that a weight of 0 hides it."""
        if not self._hides_values:
            return element
        return T.if_then_else(self._is_finite(element), element, T.cast(0, self.dtype))

    def output(self, result: Expr) -> Expr:
        return narrowed(result, self.out_dtype)

    @property
    def dtype(self) -> str:
        return self.config.dtype

    @property
    def out_dtype(self) -> str:
        return self.config.out_dtype or self.dtype

    @property
    def stored_dtype(self) -> str:
        """The narrowest that `key` and `value` can give."""
        return self.dtype if self._hides_values else self.config.cache_dtype

    def factor_dtypes(self, arch: str) -> tuple[str, str]:
        """Of Q and K in their product. They stay fp8 if the chip has an instruction for that."""
        given, size = (self.config.query_dtype, self.stored_dtype), self.config.size
        fits = (x.dtypes == given and size % x.size("k") == 0 for x in lookup(arch).matrix)
        return given if any(fits) else (self.dtype, self.dtype)

    @property
    def _hides_values(self) -> bool:
        """A custom mask may hide any slot, and a weight of 0 does not hide a NaN in V.

        So such a NaN moves to K, where it spoils only the scores of the queries that see it.
        """
        return bool(self.config.page_size and self.config.custom.mask and not self.config.packed)

    def _is_finite(self, element: Expr) -> Expr:
        return T.fabs(T.cast(element, "float32")) < T.float32("inf")

    # The softmax. Scores and their maxima are in a unit that only these methods know.

    def score(
        self,
        product: Expr,
        *,
        seq: Expr,
        head: Expr,
        token: Expr,
        key: Expr,
        past: Expr,
        key_end: Expr,
        first_token: Expr = 0,
        masked: bool = True,
    ) -> Expr:
        """The score for q . k, with every option applied; -inf if hidden or from `key_end` on.

        Without `masked`, the spans, `attn_mask` and `mask_mod` are known to change nothing.
        """
        c = self.config
        where = {"sequence": seq, "head": head, "query": past + token, "key": key}
        inputs = {**self._inputs, **where, "past": past, "end": key_end, "score": product}
        inputs["token"] = first_token + token
        mask = c.mask
        if not masked:
            inputs["attn_mask"] = T.float32(0)
            mask = modifiers.builtin_mask(c.causal > c.spanned, c.windowed > c.spanned, None)
        if not c.plain:
            descale = self._scalar("q_descale") * self._scalar("k_descale")
            inputs["score"] = product * (self._inputs["scale"] * descale)
            inputs["score"] = self._evaluate(c.score, inputs)
        seen = self._evaluate(mask, inputs)
        if c.custom.mask and masked:
            seen = tirx.And(self._evaluate(c.custom.mask, inputs), seen)  # reads go unguarded
        score = self._evaluate(c.custom.score or modifiers.SCORE.term, inputs)
        return T.if_then_else(seen, score, T.float32("-inf"))

    @property
    def _unit(self) -> Expr:
        # A plain scale is positive. Saying so lets the compiler prove that `decay` is at most 1.
        scale = T.fabs(self._inputs["scale"])
        return scale * T.float32(LOG2_E) if self.config.plain else T.float32(LOG2_E)

    def lagging_max(self, old_max: Expr, new_max: Expr) -> Expr:
        """The new maximum. It may lag a little, so that most steps rescale nothing."""
        return T.if_then_else(new_max - old_max > _LAG / self._unit, new_max, old_max)

    def rescale(self, old_max: Expr, new_max: Expr) -> Expr:
        """exp(old_max - new_max), which is exactly 1 if they are equal."""
        return T.exp2((old_max - new_max) * self._unit)

    def weight(self, score: Expr, row_max: Expr) -> Expr:
        """exp(score - row_max), times the gain."""
        if not self.config.plain:
            return T.exp2(self._scaled(score - row_max, self._unit, self._gain))
        # One instruction for each score. The rounding of `row_max * unit` scales a row's weights
        # alike, but for a huge maximum it would take them out of range. A power of two makes it
        # exact, and there changes a weight by no more than a few roundings of its score do.
        power = power_of_two(self._unit)
        unit = T.Select(T.fabs(row_max) < _COARSE / self._unit, self._unit, power)
        return T.exp2(self._scaled(score, unit, self._scaled(row_max, -unit, self._gain)))

    def _scaled(self, x: Expr, factor: Expr, offset: Expr) -> Expr:
        if isinstance(offset, int) and offset == 0:
            return x * factor
        return T.fma(x, factor, T.cast(offset, "float32"))

    def _logit(self, row_max: Expr) -> Expr:
        return row_max * self._inputs["scale"] if self.config.plain else row_max

    def normalizer(self, row_max: Expr, row_sum: Expr, head: Expr, with_sink: Expr = True) -> Expr:
        """What turns a row's weighted sum into its output."""
        denominator = row_sum
        if "sinks" in self._tables:
            sink_weight = T.exp(self._sink(head, with_sink) - self._logit(row_max))
            denominator = row_sum + sink_weight * 2.0**self._gain
        gain = self._scalar("v_descale") * self.dropout_gain / self._scalar("output_scale")
        return T.if_then_else(row_sum > 0, gain / denominator, T.float32(0))

    @property
    def drops(self) -> bool:
        return "dropout_p" in self._tables

    @property
    def dropout_gain(self) -> Expr:
        """What the weights that are kept are multiplied by."""
        return dropout.gain(self._scalar("dropout_p")) if self.drops else T.float32(1)

    def dropped(self, weight: Expr, seq: Expr, head: Expr, token: Expr, key: Expr) -> Expr:
        """The weight, or 0 where dropout takes it."""
        if not self.drops:
            return weight
        seed = [self._tables["dropout_seed"][i] for i in range(2)]
        kept = dropout.is_kept(seed, self._scalar("dropout_p"), seq * self.heads + head, token, key)
        return T.Select(kept, weight, tirx.const(0, weight.ty.dtype))

    def sum_exp(
        self, row_max: Expr, row_sum: Expr, head: Expr, with_sink: Expr = True
    ) -> tuple[Expr, Expr]:
        """The softmax's sum is exp(the first) * the second. A large logarithm would lose that."""
        logit, row_sum = self._logit(row_max), row_sum * 2.0**-self._gain
        if "sinks" not in self._tables:
            return logit, row_sum
        sink = self._sink(head, with_sink)
        larger = T.max(T.max(logit, sink), T.min_value("float32"))
        return larger, row_sum * T.exp(logit - larger) + T.exp(sink - larger)

    def _sink(self, head: Expr, with_sink: Expr) -> Expr:
        return T.if_then_else(with_sink, self._read("sinks", [head], "float32"), T.float32("-inf"))
