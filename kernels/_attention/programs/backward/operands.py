"""The parameters of the backward programs, and the arithmetic of one weight's gradient.

With the scores S, the weights P = exp(S - lse) and the output O = P V,

    dV = P^T dO        dS = P * (dO V^T - delta)        dQ = dS K        dK = dS^T Q

where a row's `delta` is dO . O, less the gradient of its log-sum-exp.
"""

from __future__ import annotations

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.operands import LOG2_E, Expr, Operands
from memhammer.kernels._attention.scores import derivatives, modifiers

# What is kept for each row, along the first axis of `Statistics`.
OFFSET, DELTA, LOG_SUM, SINK_GRADIENT = range(4)
# Weights are 2 ** _FLOAT16_GAIN times too large, so that small ones are still normal in float16.
_FLOAT16_GAIN = 14


class GradientOperands(Operands):
    """Declares the forward pass's parameters, and then those for `launch_backward`'s tensors."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        known, rows = len(self._assumptions), self.LSE.ty.shape
        self.dO, self.dQ, self.dK, self.dV = (
            self._tensor(f"grad_{name}", config.dtype, like.ty.shape, config.query_step)
            for name, like in (("out", self.O), ("q", self.Q), ("k", self.K), ("v", self.V))
        )
        self.dLSE = self._tensor("grad_lse", "float32", rows, 1)
        self.Statistics = T.arg("statistics", T.Buffer((SINK_GRADIENT + 1, *rows), "float32"))
        if config.summarized:
            self.lists = T.arg(
                "lists", T.Buffer([self._size(f"lists_size{n}") for n in range(3)], "int32")
            )
        for condition in self._assumptions[known:]:
            T.evaluate(T.assume(condition))
        self.scale = self._inputs["scale"]
        self._weight_gain = _FLOAT16_GAIN if config.dtype == "float16" else 0
        whole = derivatives.composed(config.custom.score or modifiers.SCORE.term, config.score)
        self._slope = derivatives.derivative(whole)
        self.has_slope = self._slope != derivatives.ONE
        self.has_sinks = "sinks" in self._tables
        # A mask may add so much to a whole row that its log-sum-exp loses the logarithm. Then the
        # weights are summed again on the way to dQ, and the later program divides by that sum.
        adds_mask = any(t.name == "attn_mask" and t.dtype != "bool" for t in config.tables)
        self.renormalizes = adds_mask or config.custom.score is not None

    # Where things are.

    @property
    def all_keys(self) -> Expr:
        return self._pages if self.config.packed else self.sequences * self._keys

    def keys_before(self, seq: Expr) -> Expr:
        """The keys of all earlier sequences; `seq` may be one past the last."""
        return self.first_slot(seq) if self.config.packed else seq * self._keys

    def key_index(self, seq: Expr, key: Expr, kv_head: Expr, d: Expr) -> tuple[Expr, ...]:
        """Indices into dK and dV."""
        if self.config.packed:
            return self.first_slot(seq) + key, 0, kv_head, d
        return seq, kv_head, key, d

    def token_begin(self, first: Expr, past: Expr) -> Expr:
        """The first token that sees the key `first` or a later one."""
        if self.config.causal:
            return T.max(first - past, 0)
        if self.config.windowed:
            return T.max(first - past - self._inputs["window"] + 1, 0)
        return T.int32(0)

    def token_end(self, last: Expr, past: Expr, queries: Expr) -> Expr:
        """One past the last token that sees the key `last` or an earlier one."""
        if self.config.windowed:
            return T.min(last - past + self._inputs["window"], queries)
        return queries

    # A row's statistics.

    def offset(self, lse: Expr) -> Expr:
        """What `weight_again` adds to a score. In a row without keys it makes every weight 0."""
        offset = self._weight_gain - lse * LOG2_E if self.config.plain else T.float32(0) - lse
        return T.Select(lse == T.float32("-inf"), T.float32("-inf"), offset)

    def without_gain(self, x: Expr) -> Expr:
        return x * 2.0**-self._weight_gain

    def sink_weight(self, offset: Expr, head: Expr) -> Expr:
        """The sink's share of the softmax's sum, times the gain."""
        if not self.has_sinks:
            return T.float32(0)
        sink = self._read("sinks", [head], "float32")
        if self.config.plain:
            return T.exp2(sink * LOG2_E + offset)
        return self.weight_again(sink, offset)

    # One weight.

    def weight_again(self, score: Expr, offset: Expr, log_sum: Expr = 0) -> Expr:
        """The forward pass's weight before dropout, times the gain."""
        if self.config.plain:
            return T.exp2(T.fma(score, self.scale * LOG2_E, offset))
        below = score + offset
        if self.renormalizes:  # a huge score may round up where the forward pass rounded down
            below = T.Select(below > 0, T.float32(0), below)
        return T.exp2(self._scaled(below, T.float32(LOG2_E), self._weight_gain - log_sum))

    def slope(self, product: Expr, **position: Expr) -> Expr:
        """The derivative of softcap and `score_mod`."""
        inputs = {**self._inputs, **position, "score": product * self.scale}
        return self._evaluate(self._slope, inputs)

    @property
    def value_gain(self) -> Expr:
        """Turns a weight from `weight_again` that dropout has kept into the one that V got."""
        return self.without_gain(self.dropout_gain)

    def score_gradient(self, weight: Expr, gradient: Expr, delta: Expr, slope: Expr) -> Expr:
        """dS, in the products' type, from dO . v after dropout."""
        result = weight * (gradient * self.value_gain - delta)
        if self.has_slope:  # which may be NaN at a hidden score
            result = T.Select(weight == 0, T.float32(0), result * slope)
        return T.cast(result, self.dtype)
