"""What the gradients need to know of each row of the output."""

from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.backward.operands import DELTA, OFFSET, SINK_GRADIENT
from memhammer.kernels._attention.programs.backward.sequences import over_tiles

WAVES, ROWS = 4, 8


def statistics(config: Config) -> Any:
    @T.inline
    def summarize(s, first_row, _):
        args, out, dO = T.meta_var((s.args, s.by_row(s.args.O), s.by_row(s.args.dO)))
        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            terms = T.alloc_buffer((ROWS, config.value_size), "float32", scope="local")
            dot = T.alloc_buffer((ROWS,), "float32", scope="local")
            for i, d in T.grid(ROWS, config.value_size):
                row = T.meta_var(first_row + wave * ROWS + i)
                terms[i, d] = T.float32(dO(row, d)) * T.float32(out(row, d))
            for i in range(ROWS):
                dot[i] = T.float32(0)
            for i, d in T.grid(ROWS, config.value_size):
                dot[i] += terms[i, d]
            for i in range(ROWS):
                row = T.meta_var(first_row + wave * ROWS + i)
                at = T.meta_var(s.index(row))
                offset = T.meta_var(args.offset(args.LSE[at]))
                delta = T.meta_var(args.without_gain(dot[i] - args.dLSE[at]))
                if row < s.rows:
                    args.Statistics[(OFFSET, *at)] = offset
                    args.Statistics[(DELTA, *at)] = delta
                    if args.has_sinks:
                        weight = T.meta_var(args.sink_weight(offset, s.head(row)))
                        args.Statistics[(SINK_GRADIENT, *at)] = -weight * delta

    return over_tiles("attention_statistics", config, "rows", WAVES * ROWS, summarize)
