"""The gradients of k and v. A workgroup takes BLOCK keys, and walks over the rows that see them.

Its tiles are those of `queries.py` transposed, with a key in each row. The rows of all heads that
share a kv head add to one accumulator, so nothing is atomic and the order of the sums is fixed.
"""

from functools import partial
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.backward.operands import DELTA, LOG_SUM, OFFSET
from memhammer.kernels._attention.programs.backward.sequences import over_tiles
from memhammer.kernels._attention.programs.backward.tiles import (
    accumulate,
    clear,
    load,
    multiply_rows,
    score,
    store,
)
from memhammer.kernels._attention.programs.backward.walks import check_tiles, walk
from memhammer.schedules.tiles.backward import GradientTiles


def key_gradients(config: Config, tiles: GradientTiles) -> Any:
    KEYS, ROWS, BLOCK = tiles.rows, tiles.step, tiles.block
    SIZE, VALUE_SIZE = tiles.padded(config.size), tiles.padded(config.value_size)
    PARTS, dtype = tiles.column_parts, config.dtype
    check_tiles(config, tiles)

    def scored(s, first_row, first_key, product, j, i, masked):
        return s.score(product, first_row + i, first_key + j, s.length, masked)

    @T.inline
    def one_wave(s, first_key, row_begin, row_end, part, wave, wanted):
        args, wave_key = T.meta_var((s.args, first_key + wave * KEYS))
        K = T.alloc_buffer((tiles.held_rows, SIZE), dtype, scope=tiles.held_scope)
        V = T.alloc_buffer((tiles.held_rows, VALUE_SIZE), dtype, scope=tiles.held_scope)
        Q = T.alloc_buffer((ROWS, SIZE), dtype, scope="shared")
        dO = T.alloc_buffer((ROWS, VALUE_SIZE), dtype, scope="shared")
        known = T.alloc_buffer((2 + args.renormalizes, ROWS), "float32", scope="shared")
        S = T.alloc_buffer((KEYS, ROWS), "float32", scope="wmma.accumulator")
        dP = T.alloc_buffer((KEYS, ROWS), "float32", scope="wmma.accumulator")
        slope = T.alloc_buffer((KEYS, ROWS), "float32", scope="wmma.accumulator")
        P = T.alloc_buffer((KEYS, ROWS), dtype, scope="wmma.matrix_a")
        dS = T.alloc_buffer((KEYS, ROWS), dtype, scope="wmma.matrix_a")
        dK = T.alloc_buffer((KEYS, SIZE // PARTS), "float32", scope="wmma.accumulator")
        dV = T.alloc_buffer((KEYS, VALUE_SIZE // PARTS), "float32", scope="wmma.accumulator")
        own, for_k, for_v = T.meta_var((tiles.first_held_row(wave), "k" in wanted, "v" in wanted))

        load(K, s.by_key(args.K, 0, s.length), wave_key - own)
        if for_k:
            load(V, s.by_key(args.V, 0, s.length), wave_key - own)
            clear(dK)
        if for_v:
            clear(dV)

        rows = T.meta_var(walk(s, "rows", first_key, row_begin, row_end, ROWS))
        for n in T.serial(rows.steps, annotations={"num_stages": tiles.stages}):
            first_row = rows.first(n)
            load(Q, s.by_row(args.Q), first_row)
            load(dO, s.by_row(args.dO), first_row)
            with T.sblock("load_statistics"):
                T.sblock_attr({"auto_copy": 1})
                for which, i in T.grid(*known.shape):
                    known[which, i] = s.statistic(which, first_row + i)
            multiply_rows(S, K, own, Q)
            if for_k:
                multiply_rows(dP, V, own, dO)
            if for_k and args.has_slope:
                for j, i in T.grid(KEYS, ROWS):
                    slope[j, i] = s.slope(S[j, i], first_row + i, wave_key + j)
            score(S, partial(scored, s, first_row, wave_key), rows.needs_mask(n))
            for j, i in T.grid(KEYS, ROWS):
                log_sum = T.meta_var(known[LOG_SUM, i] if args.renormalizes else 0)
                S[j, i] = args.weight_again(S[j, i], known[OFFSET, i], log_sum)
                if for_k:
                    kept = T.meta_var(s.dropped(dP[j, i], first_row + i, wave_key + j))
                    dS[j, i] = args.score_gradient(S[j, i], kept, known[DELTA, i], slope[j, i])
                if for_v:
                    P[j, i] = T.cast(s.dropped(S[j, i], first_row + i, wave_key + j), dtype)
            if for_v:
                accumulate(dV, P, dO, part)
            if for_k:
                accumulate(dK, dS, Q, part, keep_subnormals=True)

        index = T.meta_var(lambda j, d: s.key_index(first_key + j, d))
        if for_v:
            for j, d in T.grid(*dV.shape):
                dV[j, d] *= args.value_gain
            store(args.dV, index, s.length - first_key, dV, part, wave, tiles)
        if for_k:
            for j, d in T.grid(*dK.shape):
                dK[j, d] *= args.scale
            store(args.dK, index, s.length - first_key, dK, part, wave, tiles)

    @T.inline
    def workgroup(s, first_key, part):
        last_key = T.min(first_key + BLOCK, s.length) - 1
        row_begin = s.args.token_begin(first_key, s.past) * config.group
        row_end = s.args.token_end(last_key, s.past, s.queries) * config.group
        for wave in T.thread_binding(tiles.waves, thread="threadIdx.y"):
            if not tiles.apart:
                one_wave(s, first_key, row_begin, row_end, part % PARTS, wave, "kv")
            elif part < PARTS:
                one_wave(s, first_key, row_begin, row_end, part % PARTS, wave, "k")
            else:
                one_wave(s, first_key, row_begin, row_end, part % PARTS, wave, "v")

    return over_tiles(
        "attention_key_gradients", config, "keys", BLOCK, workgroup, PARTS * (1 + tiles.apart)
    )
