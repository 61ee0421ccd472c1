"""Attention for tall tiles of rows: flash attention, with the pages gathered on the way in.

A workgroup takes one segment (`segments.py`). Its waves share out the rows, and walk together over
the keys, KEYS at a time.
"""

import functools
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.operands import Operands
from memhammer.kernels._attention.programs.results import store_rows
from memhammer.kernels._attention.programs.segments import apply_scores, for_each_segment
from memhammer.kernels._attention.programs.softmax import softmax_step, start_softmax
from memhammer.kernels._attention.programs.workspace import Work
from memhammer.schedules.dies import head_and_tile
from memhammer.schedules.tiles.prefill import AttentionTiles, padded


def attention(arch: str, config: Config, tiles: AttentionTiles) -> Any:
    WAVES, ROWS, KEYS, BLOCK = tiles.waves, tiles.rows, tiles.keys, tiles.waves * tiles.rows
    SIZE, PARTS = padded(config.size), tiles.value_parts
    COLUMNS = padded(-(-config.value_size // PARTS))
    dtype, order = config.dtype, functools.partial(head_and_tile, arch)

    @T.inline
    def attend(args, segment, first_column, wave):
        q_dtype, k_dtype = T.meta_var(args.factor_dtypes(arch))
        # One for the workgroup:
        Qs = T.alloc_buffer((BLOCK, SIZE), q_dtype, scope="shared")
        Ks = T.alloc_buffer((KEYS, SIZE), k_dtype, scope="shared")
        Vs = T.alloc_buffer((KEYS, COLUMNS), dtype, scope="shared")
        Os = T.alloc_buffer((BLOCK, COLUMNS), args.out_dtype, scope="shared")
        # One for each wave, in its registers:
        Qf = T.alloc_buffer((ROWS, SIZE), q_dtype, scope="wmma.matrix_a")
        P = T.alloc_buffer((ROWS, KEYS), dtype, scope="wmma.matrix_a")
        S = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
        acc = T.alloc_buffer((ROWS, COLUMNS), "float32", scope="wmma.accumulator")
        row_max = T.alloc_buffer((ROWS,), "float32", scope="local")
        row_sum = T.alloc_buffer((ROWS,), "float32", scope="local")
        wave_row = T.meta_var(wave * ROWS)

        with T.sblock("load_q"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(BLOCK if tiles.shared_queries else ROWS, SIZE):
                r = T.meta_var(i if tiles.shared_queries else wave_row + i)
                (Qs if tiles.shared_queries else Qf)[i, d] = segment.query(0, r, d, q_dtype)
        start_softmax(args, row_max=row_max, row_sum=row_sum, acc=acc)

        for n in T.serial(segment.steps(KEYS), annotations={"num_stages": tiles.stages}):
            first_key = segment.first_key(n, KEYS)
            with T.sblock("load_kv"):
                T.sblock_attr({"auto_copy": 1})
                for j, d in T.grid(KEYS, SIZE):
                    Ks[j, d] = segment.key(0, first_key + j, d, k_dtype)
                for j, d in T.grid(KEYS, COLUMNS):
                    Vs[j, d] = segment.value(0, first_key + j, first_column + d)
            if tiles.shared_queries:
                for i, d in T.grid(ROWS, SIZE):
                    Qf[i, d] = Qs[wave_row + i, d]

            for i, j in T.grid(ROWS, KEYS):
                S[i, j] = T.float32(0)
            for i, j, d in T.grid(ROWS, KEYS, SIZE):
                S[i, j] += T.float32(Qf[i, d]) * T.float32(Ks[j, d])
            apply_scores(segment, S, segment.needs_mask(n, KEYS), wave_row, first_key)
            softmax_step(args, S, P, row_max, row_sum, acc, lazy_max=tiles.lazy_maximum)
            if args.drops:
                for i, j in T.grid(ROWS, KEYS):
                    r = T.meta_var(wave_row + i)
                    head, token = T.meta_var((segment.head(0, r), segment.token(r)))
                    P[i, j] = args.dropped(P[i, j], segment.seq, head, token, first_key + j)
            for i, d, j in T.grid(ROWS, COLUMNS, KEYS):
                acc[i, d] += T.float32(P[i, j]) * T.float32(Vs[j, d])

        staging = T.meta_var(Os if tiles.shared_output else None)
        store_rows(segment, wave_row, first_column, row_max, row_sum, acc, staging)

    @T.inline
    def run(segment, part):
        own = T.meta_var(segment.from_row(part // PARTS * BLOCK))
        if own.rows > 0:
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                attend(segment.args, own, part % PARTS * COLUMNS, wave)

    @T.prim_func(s_tir=True)
    def unified_attention():
        T.func_attr({"early_launch": tiles.early_launch})
        work = T.meta_var(Work(Operands(config), tiles.block, tiles.chunk))
        for_each_segment(
            work,
            kv_heads=1,
            parts=PARTS * tiles.row_parts,
            attend=run,
            order=order,
        )

    return unified_attention
