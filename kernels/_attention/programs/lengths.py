"""Where a batch's sequences lie. Whatever the lengths hold, the answers stay within the tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

Expr = Any


def clamp(index: Expr, last: Expr) -> Expr:
    return T.max(T.min(index, last), 0)


def scalar(name: str, dtype: str = "int32") -> Expr:
    """Declare the program's next parameter."""
    return T.arg(name, tirx.Var(name, dtype))


class Lengths:
    """A `token` counts from its sequence's first query, and a `key` from its first key.

    `first_token`, `queries`, `length` and `past` read memory, so keep what they return in scalars.
    """

    is_ragged: bool
    sequences: Expr
    tokens: Expr
    _keys: Expr  # of each sequence, or the most that a ragged one has room for
    _queries: Expr  # of each sequence, unless ragged
    _starts: Any
    _lengths: Any

    def first_token(self, seq: Expr) -> Expr:
        """The queries of all earlier sequences; `seq` may be one past the last."""
        return clamp(self._starts[seq], self.tokens) if self.is_ragged else seq * self._queries

    def queries(self, seq: Expr) -> Expr:
        if not self.is_ragged:
            return self._queries
        return self.first_token(seq + 1) - self.first_token(seq)

    def length(self, seq: Expr) -> Expr:
        """The keys that can be read."""
        return clamp(self._lengths[seq], self._keys) if self.is_ragged else self._keys

    def past(self, seq: Expr) -> Expr:
        """The position of the first query. It is negative if there are more queries than keys."""
        if not self.is_ragged:
            return T.int32(0)
        return T.max(self._lengths[seq], 0) - self.queries(seq)

    def key_begin(self, first: Expr) -> Expr:
        """The first key that a query at position `first` or later sees."""
        raise NotImplementedError

    def key_end(self, last: Expr, length: Expr) -> Expr:
        """One past the last key that a query at position `last` or earlier sees."""
        raise NotImplementedError


class AnyLengths(Lengths):
    """For the small programs that serve every configuration. Declares `Call.lengths`."""

    def __init__(self, is_ragged: bool) -> None:
        self.is_ragged = is_ragged
        if is_ragged:
            self.sequences, starts = tirx.Var("seqs", "int32"), tirx.Var("starts", "int32")
            self._starts = T.arg("cu_seqlens_q", T.Buffer((starts,), "int32", align=4))
            self._lengths = T.arg("seqused_k", T.Buffer((self.sequences,), "int32", align=4))
            self.tokens = scalar("tokens")
        else:
            self.sequences, self._queries = scalar("seqs"), scalar("queries")
            self.tokens = self.sequences * self._queries
        self._keys, self.group = scalar("keys"), scalar("group")
        self._behind, self._ahead = scalar("behind"), scalar("ahead")
        T.evaluate(T.assume(self.group > 0))

    def key_begin(self, first: Expr) -> Expr:
        return T.max(T.max(first, 0) - self._behind, 0)

    def key_end(self, last: Expr, length: Expr) -> Expr:
        return T.min(last + 1, length - self._ahead) + self._ahead


def first_tile(seq: Expr, first_row: Expr, block: Expr) -> Expr:
    """Numbers a ragged batch's tiles. Each sequence may end in a partial one, and so adds one."""
    return first_row // block + seq


@T.inline
def find_sequence(
    sequences: Expr, tile: Expr, first_tile_of: Callable[[Expr], Expr], then: Callable[..., None]
):
    # A binary search for the sequence that holds the tile.
    low = 0
    after: T.int32 = sequences
    while low + 1 < after:
        middle = (low + after) // 2
        if first_tile_of(middle) <= tile:
            low = middle
        else:
            after = middle
    seq = T.max(low, 0)
    then(seq)
