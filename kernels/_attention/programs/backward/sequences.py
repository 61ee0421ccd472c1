"""One sequence and kv head as the backward programs see it, and the grid over all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.backward.operands import GradientOperands
from memhammer.kernels._attention.programs.lengths import find_sequence, first_tile
from memhammer.kernels._attention.programs.operands import Expr

GRID_ROWS = 65535  # the most that blockIdx.y may count


@dataclass(frozen=True)
class Sequence:
    """It has a `row` for each of its tokens and each query head that shares the kv head.

    Elements outside the sequence or the head size read as 0.
    """

    args: GradientOperands
    seq: Expr
    kv_head: Expr
    first_token: Expr  # in the batch
    queries: Expr
    length: Expr  # its keys
    past: Expr  # the position of its first query

    @property
    def rows(self) -> Expr:
        return self.queries * self.args.config.group

    def head(self, row: Expr) -> Expr:
        return self.kv_head * self.args.config.group + row % self.args.config.group

    def token(self, row: Expr) -> Expr:
        return row // self.args.config.group

    def index(self, row: Expr, *d: Expr) -> tuple[Expr, ...]:
        """Into a tensor that has the shape of Q, or without `d` that of the log-sum-exp."""
        return self.args.index(self.seq, self.first_token, self.token(row), self.head(row), *d)

    def key_index(self, key: Expr, d: Expr) -> tuple[Expr, ...]:
        return self.args.key_index(self.seq, key, self.kv_head, d)

    def by_row(self, tensor: Any) -> Callable[[Expr, Expr], Expr]:
        return lambda row, d: self._element(tensor, self.index(row, d), row < self.rows)

    def by_key(self, tensor: Any, begin: Expr, end: Expr) -> Callable[[Expr, Expr], Expr]:
        return lambda key, d: self._element(
            tensor, self.key_index(key, d), T.And(begin <= key, key < end)
        )

    def _element(self, tensor: Any, index: tuple[Expr, ...], inside: Expr) -> Expr:
        inside = T.And(inside, index[-1] < tensor.ty.shape[-1])
        return T.if_then_else(inside, tensor[index], T.cast(0, self.args.dtype))

    def statistic(self, which: Expr, row: Expr) -> Expr:
        element = self.args.Statistics[(which, *self.index(row))]
        return T.if_then_else(row < self.rows, element, T.float32(0))

    def score(self, product: Expr, row: Expr, key: Expr, key_end: Expr, masked: bool) -> Expr:
        where = {"seq": self.seq, "head": self.head(row), "token": self.token(row), "key": key}
        score = self.args.score(product, **where, past=self.past, key_end=key_end, masked=masked)
        if self.args.config.plain:  # a row of zeros then has finite weights, which meet dO = 0
            return score
        return T.if_then_else(row < self.rows, score, T.float32("-inf"))

    def slope(self, product: Expr, row: Expr, key: Expr) -> Expr:
        where = {"sequence": self.seq, "head": self.head(row), "past": self.past, "key": key}
        return self.args.slope(product, **where, query=self.past + self.token(row))

    def dropped(self, x: Expr, row: Expr, key: Expr) -> Expr:
        return self.args.dropped(x, self.seq, self.head(row), self.token(row), key)


def over_tiles(
    name: str, config: Config, along: str, block: int, work: Callable[..., None], parts: int = 1
) -> Any:
    """A program that runs `work(sequence, first, part)` for each `block` of "rows" or "keys".

    A sequence's tiles are neighbours, so that they share the cache, and under a causal mask those
    with the most work start first.
    """

    def first_tile_of(args: GradientOperands, seq: Expr) -> Expr:
        before = args.keys_before(seq) if along == "keys" else args.first_token(seq) * config.group
        return first_tile(seq, before, block)

    @T.inline
    def run(args, index, bx, seq):
        first_token = args.first_token(seq)
        queries = T.max(args.queries(seq), 0)
        length = args.length(seq)
        past = args.past(seq)
        sequence = T.meta_var(Sequence(args, seq, bx // parts, first_token, queries, length, past))
        tile = T.max(index - first_tile_of(args, seq), 0)
        if index >= first_tile_of(args, seq):
            if tile * block < (length if along == "keys" else sequence.rows):
                work(sequence, tile * block, bx % parts)

    @T.prim_func(s_tir=True)
    def program():
        args = T.meta_var(GradientOperands(config))
        total = T.meta_var(args.all_keys if along == "keys" else args.tokens * config.group)
        count = T.meta_var(first_tile(args.sequences, total, block))
        for bx in T.thread_binding(args.kv_heads * parts, thread="blockIdx.x"):
            for by in T.thread_binding(T.min(count, GRID_ROWS), thread="blockIdx.y"):
                for bz in T.thread_binding(T.ceildiv(count, GRID_ROWS), thread="blockIdx.z"):
                    order = T.meta_var(by + bz * GRID_ROWS)
                    if order >= count or args.sequences == 0:
                        continue
                    index = order if along == "keys" else count - 1 - order
                    tiles_before = T.meta_var(partial(first_tile_of, args))
                    find_sequence(
                        args.sequences, index, tiles_before, partial(run, args, index, bx)
                    )

    return program.with_attr("global_symbol", name)
