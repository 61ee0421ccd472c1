"""The online softmax that prefill and decode share. Tutorial 4 derives it.

For each row of scores, a wave keeps

    row_max   the largest score so far
    row_sum   the sum of exp(score - row_max)
    acc       the sum of exp(score - row_max) * V

A row may have several indices: decode's tiles have one for the kv head too. Where these three
outlive a loop over the waves, they hold every wave's part, and `at` is the index of this wave's.
"""

from typing import Any

from tvm.script import tirx as T


def _rows_of(vector: Any, at: tuple[Any, ...]) -> Any:
    """The last loop runs once. It is there because `T.grid` gives no tuple for a single loop."""
    return T.grid(*own_shape(vector, at), 1)


def own_shape(tile: Any, at: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(tile.shape)[len(at) :]


@T.inline
def start_softmax(args, row_max, row_sum, acc, at=()):
    for *row, _ in _rows_of(row_max, at):
        row_max[(*at, *row)] = args.lowest_score
        row_sum[(*at, *row)] = T.float32(0)
    for *row, d in T.grid(*own_shape(acc, at)):
        acc[(*at, *row, d)] = T.float32(0)


@T.inline
def softmax_step(args, S, P, row_max, row_sum, acc, lazy_max=False, at=()):
    # Turn the scores S into the weights P, and rescale the sums so that P @ V can join `acc`.
    new_max = T.alloc_buffer(own_shape(row_max, at), "float32", scope="local")
    rescale = T.alloc_buffer(own_shape(row_max, at), "float32", scope="local")
    for *row, _ in _rows_of(row_max, at):
        new_max[row] = row_max[(*at, *row)]
    for *row, j in T.grid(*S.shape):
        new_max[row] = T.max(new_max[row], S[(*row, j)])
    for *row, _ in _rows_of(row_max, at):
        own = T.meta_var((*at, *row))
        if lazy_max:
            new_max[row] = args.lagging_max(row_max[own], new_max[row])
        rescale[row] = args.rescale(row_max[own], new_max[row])
        row_max[own] = new_max[row]
        row_sum[own] = row_sum[own] * rescale[row]
    for *row, j in T.grid(*S.shape):
        own = T.meta_var((*at, *row))
        S[(*row, j)] = args.weight(S[(*row, j)], row_max[own])
        row_sum[own] = row_sum[own] + S[(*row, j)]
        P[(*row, j)] = T.cast(S[(*row, j)], args.dtype)
    for *row, d in T.grid(*own_shape(acc, at)):
        acc[(*at, *row, d)] = acc[(*at, *row, d)] * rescale[row]
