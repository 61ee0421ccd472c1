"""The gradient of q. A workgroup takes BLOCK rows, and walks over the keys that they see."""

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


def query_gradient(config: Config, tiles: GradientTiles) -> Any:
    ROWS, KEYS, BLOCK = tiles.rows, tiles.step, tiles.block
    SIZE, VALUE_SIZE = tiles.padded(config.size), tiles.padded(config.value_size)
    PARTS, dtype = tiles.column_parts, config.dtype
    check_tiles(config, tiles)

    def scored(s, first_row, first_key, key_end, product, i, j, masked):
        return s.score(product, first_row + i, first_key + j, key_end, masked)

    @T.inline
    def one_wave(s, first_row, key_begin, key_end, part, wave):
        args, wave_row = T.meta_var((s.args, first_row + wave * ROWS))
        Q = T.alloc_buffer((tiles.held_rows, SIZE), dtype, scope=tiles.held_scope)
        dO = T.alloc_buffer((tiles.held_rows, VALUE_SIZE), dtype, scope=tiles.held_scope)
        K = T.alloc_buffer((KEYS, SIZE), dtype, scope="shared")
        V = T.alloc_buffer((KEYS, VALUE_SIZE), dtype, scope="shared")
        S = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
        dP = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
        slope = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
        dS = T.alloc_buffer((ROWS, KEYS), dtype, scope="wmma.matrix_a")
        dQ = T.alloc_buffer((ROWS, SIZE // PARTS), "float32", scope="wmma.accumulator")
        offset = T.alloc_buffer((ROWS,), "float32", scope="local")
        delta = T.alloc_buffer((ROWS,), "float32", scope="local")
        row_sum = T.alloc_buffer((ROWS,), "float32", scope="local")
        own = T.meta_var(tiles.first_held_row(wave))

        load(Q, s.by_row(args.Q), wave_row - own)
        load(dO, s.by_row(args.dO), wave_row - own)
        for i in range(ROWS):
            offset[i] = s.statistic(OFFSET, wave_row + i)
            delta[i] = s.statistic(DELTA, wave_row + i)
            if args.renormalizes:
                row_sum[i] = args.sink_weight(offset[i], s.head(wave_row + i))
        clear(dQ)

        keys = T.meta_var(walk(s, "keys", first_row, key_begin, key_end, KEYS))
        for n in T.serial(keys.steps, annotations={"num_stages": tiles.stages}):
            first_key = keys.first(n)
            load(K, s.by_key(args.K, key_begin, key_end), first_key)
            load(V, s.by_key(args.V, key_begin, key_end), first_key)
            multiply_rows(S, Q, own, K)
            multiply_rows(dP, dO, own, V)
            if args.has_slope:
                for i, j in T.grid(ROWS, KEYS):
                    slope[i, j] = s.slope(S[i, j], wave_row + i, first_key + j)
            score(S, partial(scored, s, wave_row, first_key, key_end), keys.needs_mask(n))
            for i, j in T.grid(ROWS, KEYS):
                S[i, j] = args.weight_again(S[i, j], offset[i])
                if args.renormalizes:
                    row_sum[i] += S[i, j]
                kept = T.meta_var(s.dropped(dP[i, j], wave_row + i, first_key + j))
                dS[i, j] = args.score_gradient(S[i, j], kept, delta[i], slope[i, j])
            accumulate(dQ, dS, K, part, keep_subnormals=True)

        if args.renormalizes:
            for i in range(ROWS):
                row_sum[i] = T.Select(row_sum[i] > 0, args.without_gain(row_sum[i]), T.float32(1))
                if wave_row + i < s.rows and part == 0:
                    args.Statistics[(LOG_SUM, *s.index(wave_row + i))] = T.log2(row_sum[i])
        for i, d in T.grid(*dQ.shape):
            dQ[i, d] *= args.scale / row_sum[i] if args.renormalizes else args.scale
        store(
            args.dQ,
            lambda r, d: s.index(first_row + r, d),
            s.rows - first_row,
            dQ,
            part,
            wave,
            tiles,
        )

    @T.inline
    def workgroup(s, first_row, part):
        last_token = T.min(s.token(first_row + BLOCK - 1), s.queries - 1)
        key_begin = s.args.key_begin(s.past + s.token(first_row))
        key_end = s.args.key_end(s.past + last_token, s.length)
        for wave in T.thread_binding(tiles.waves, thread="threadIdx.y"):
            one_wave(s, first_row, key_begin, key_end, part, wave)

    return over_tiles("attention_query_gradient", config, "rows", BLOCK, workgroup, PARTS)
