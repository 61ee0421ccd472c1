"""The online softmax that prefill and decode share. Tutorial 4 derives it.

For each row of scores, a wave keeps

    row_max   the largest score so far
    row_sum   the sum of exp(score - row_max)
    acc       the sum of exp(score - row_max) * V

A row may have several indices: decode's tiles have one for the kv head too.
"""

from typing import Any

from tvm.script import tirx as T


def _rows_of(vector: Any) -> Any:
    """The last loop runs once. It is there because `T.grid` gives no tuple for a single loop."""
    return T.grid(*vector.shape, 1)


@T.inline
def start_softmax(args, row_max, row_sum, acc):
    for *row, _ in _rows_of(row_max):
        row_max[row] = args.lowest_score
        row_sum[row] = T.float32(0)
    for *row, d in T.grid(*acc.shape):
        acc[(*row, d)] = T.float32(0)


@T.inline
def softmax_step(args, S, P, row_max, row_sum, acc, lazy_max=False):
    # Turn the scores S into the weights P, and rescale the sums so that P @ V can join `acc`.
    new_max = T.alloc_buffer(row_max.shape, "float32", scope="local")
    rescale = T.alloc_buffer(row_max.shape, "float32", scope="local")
    for *row, _ in _rows_of(row_max):
        new_max[row] = row_max[row]
    for *row, j in T.grid(*S.shape):
        new_max[row] = T.max(new_max[row], S[(*row, j)])
    for *row, _ in _rows_of(row_max):
        if lazy_max:
            new_max[row] = args.lagging_max(row_max[row], new_max[row])
        rescale[row] = args.rescale(row_max[row], new_max[row])
        row_max[row] = new_max[row]
        row_sum[row] = row_sum[row] * rescale[row]
    for *row, j in T.grid(*S.shape):
        S[(*row, j)] = args.weight(S[(*row, j)], row_max[row])
        row_sum[row] = row_sum[row] + S[(*row, j)]
        P[(*row, j)] = T.cast(S[(*row, j)], args.dtype)
    for *row, d in T.grid(*acc.shape):
        acc[(*row, d)] = acc[(*row, d)] * rescale[row]
