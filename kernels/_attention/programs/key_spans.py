"""For each query, the run of keys that it sees under chunks and ranges of bidirectional tokens.

Every range that holds a query holds its own key, as its window and its chunk do, so together they
make one run. Both ends of that run never fall from one query to the next.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.lengths import AnyLengths, clamp, scalar

_TOKENS, _MOST_WORKGROUPS = 256, 32  # at once, and for each sequence


def key_spans(range_dtype: str | None) -> Any:
    """If `chunk` is not 0, the chunks from `lookback` before a query's own replace its window."""

    def declare_ranges() -> Any:
        shape = [tirx.Var(name, "int32") for name in ("range_rows", "range_count")]
        strides = [tirx.Var(f"ranges_stride{axis}", "int64") for axis in range(3)]
        return T.arg(
            "mm_prefix_range", T.Buffer((*shape, 2), range_dtype, strides=strides, align=1)
        )

    @T.prim_func(s_tir=True)
    def find_key_spans():
        T.func_attr({"early_launch": True})
        batch = T.meta_var(AnyLengths(is_ragged=True))
        chunk, lookback, reach = T.meta_var(
            tuple(map(scalar, ("chunk", "lookback", "range_reach")))
        )
        spans = T.meta_var(T.arg("key_spans", T.Buffer((tirx.Var("rows", "int32"), 2), "int32")))
        ranges = T.meta_var(None if range_dtype is None else declare_ranges())
        width = T.meta_var(
            T.min(T.ceildiv(batch.tokens, T.max(batch.sequences, 1) * _TOKENS), _MOST_WORKGROUPS)
        )
        for seq in T.thread_binding(batch.sequences, thread="blockIdx.x"):
            for by in T.thread_binding(width, thread="blockIdx.y"):
                for _wave in T.thread_binding(1, thread="threadIdx.y"):
                    begins = T.alloc_buffer((_TOKENS,), "int32", scope="local")
                    ends = T.alloc_buffer((_TOKENS,), "int32", scope="local")
                    first_token, queries = batch.first_token(seq), batch.queries(seq)
                    past, length = batch.past(seq), batch.length(seq)
                    for n in range(T.ceildiv(T.ceildiv(queries, _TOKENS) - by, width)):
                        token = T.meta_var(lambda i: (n * width + by) * _TOKENS + i)
                        query = T.meta_var(lambda i: past + T.min(token(i), queries - 1))
                        for i in range(_TOKENS):
                            chunked = T.meta_var((query(i) // T.max(chunk, 1) - lookback) * chunk)
                            begins[i] = T.Select(chunk > 0, chunked, batch.key_begin(query(i)))
                            ends[i] = batch.key_end(query(i), length)
                        if range_dtype is not None:
                            for r in range(ranges.shape[1]):
                                first = T.cast(clamp(ranges[seq, r, 0], length), "int32")
                                last = T.cast(clamp(ranges[seq, r, 1], length), "int32")
                                is_range = (
                                    ranges[seq, r, 0] < ranges[seq, r, 1] and ranges[seq, r, 1] >= 0
                                )
                                for i in range(_TOKENS):
                                    if is_range and first <= query(i) and query(i) <= last:
                                        begins[i] = T.min(begins[i], T.max(first, query(i) - reach))
                                        ends[i] = T.max(ends[i], T.min(last, length - 1) + 1)
                        for i in range(_TOKENS):
                            if token(i) < queries:
                                spans[first_token + token(i), 0] = begins[i]
                                spans[first_token + token(i), 1] = ends[i]

    return find_key_spans
