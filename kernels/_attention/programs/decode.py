"""Attention for short tiles of rows, at the speed of memory.

A workgroup takes one segment (`segments.py`). The rows are few, so its waves share out each step's
keys. A *key split* is the wave, or set of waves, that takes one share. Each runs its own softmax,
and they are joined at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from operator import add
from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import FP8_TYPES, Config
from memhammer.kernels._attention.programs.operands import Expr, Operands, power_of_two
from memhammer.kernels._attention.programs.segments import apply_scores, for_each_segment
from memhammer.kernels._attention.programs.softmax import softmax_step, start_softmax
from memhammer.kernels._attention.programs.workspace import Work
from memhammer.schedules.tiles.decode import DecodeTiles
from memhammer.schedules.tiles.prefill import padded


def decode(arch: str, config: Config, tiles: DecodeTiles) -> Any:
    if tiles.float16_products and config.dtype == "bfloat16" and config.cache_dtype in FP8_TYPES:
        out_dtype = config.out_dtype or config.dtype
        config = replace(config, dtype="float16", query_dtype="bfloat16", out_dtype=out_dtype)
    dot_tiles = tiles.for_dots(config.group)

    @T.inline
    def run(segment, part):
        by_matrix = T.meta_var(_attention(arch, segment.args, tiles, matrix=True))
        by_dots = T.meta_var(_attention(arch, segment.args, dot_tiles, matrix=False))
        if tiles.dot_keys == 0:
            by_matrix(segment)
        elif segment.queries == 1:
            by_dots(segment.of_one_tile())
        else:
            by_matrix(segment)

    @T.prim_func(s_tir=True)
    def decode_attention():
        T.func_attr({"early_launch": True})
        work = T.meta_var(Work(Operands(config), tiles.block, tiles.chunk))
        for_each_segment(work, kv_heads=tiles.heads, parts=1, attend=run, hurries=True)

    return decode_attention


def _attention(arch: str, args: Operands, tiles: DecodeTiles, matrix: bool) -> Any:
    """The macro `attend(segment)`, by matrix instructions or else by dot products."""
    config, dtype = args.config, args.dtype
    HEADS, ROWS, KEYS = tiles.heads, tiles.rows, tiles.keys
    WAVES, SPLITS, BLOCK = tiles.waves, tiles.key_splits, tiles.block
    SIZE, COLUMNS = padded(config.size), padded(-(-config.value_size // tiles.slices))
    STEP, VALUES = SPLITS * KEYS, COLUMNS * tiles.slices
    RESULT = -(-VALUES // 64) * 64  # a finished row leaves no lane idle
    operand, accumulator = ("wmma.matrix_a", "wmma.accumulator") if matrix else ("local", "local")
    q_scope, Q_ROWS = ("shared", BLOCK) if tiles.shared_queries else (operand, ROWS)
    kv_scope, KV_ROWS = ("shared", STEP) if tiles.shared_keys else (operand, KEYS)
    # An fp8 cache stays as it is in shared memory, so that the chip can copy it there by itself.
    stored = args.stored_dtype if tiles.shared_keys else dtype
    q_dtype, k_dtype = args.factor_dtypes(arch) if matrix else (dtype, dtype)
    k_stored = stored if tiles.shared_keys else k_dtype
    narrows_queries = config.query_dtype == "bfloat16"

    # Without K and V there, the join would be what limits the workgroups that LDS has room for.
    pairs_up = SPLITS % 2 == 0 and matrix and not tiles.shared_keys
    JOINED = SPLITS // 2 if pairs_up else SPLITS

    def over_splits(combine: Any, term: Callable[[int], Expr]) -> Expr:
        return functools.reduce(combine, map(term, range(SPLITS)))

    def place(wave: Expr) -> tuple[Expr, Expr, Expr]:
        """Its key split, its first row and its first column."""
        band, part = wave // SPLITS % tiles.bands, wave // (SPLITS * tiles.bands)
        return wave % SPLITS, band * ROWS, part * COLUMNS

    def rescale(split_max: Any, split: Expr, h: Expr, r: Expr) -> Expr:
        largest = over_splits(T.max, lambda s: split_max[s, h, r])
        return args.rescale(split_max[split, h, r], largest)

    def joined(split_max: Any, split_acc: Any, h: Expr, r: Expr, d: Expr) -> Expr:
        if pairs_up:
            return functools.reduce(add, (split_acc[s, h, r, d] for s in range(JOINED)))
        return over_splits(add, lambda s: split_acc[s, h, r, d] * rescale(split_max, s, h, r))

    def factor(element: Expr, kind: str = dtype) -> Expr:
        return T.float32(T.cast(element, kind))

    @T.inline
    def load_narrowed(segment, wave_row, Qt, row_scale):
        # A power of two for each row brings bfloat16 into float16's range. `row_scale` undoes it.
        wide = T.alloc_buffer((HEADS, ROWS, SIZE), "float32", scope="local")
        for h, i, d in T.grid(HEADS, ROWS, SIZE):
            wide[h, i, d] = T.float32(segment.query(h, wave_row + i, d, config.query_dtype))
        for h, i in T.grid(HEADS, ROWS):
            row_scale[h, i] = T.float32(2.0**-100)
        for h, i, d in T.grid(HEADS, ROWS, SIZE):
            row_scale[h, i] = T.max(row_scale[h, i], T.fabs(wide[h, i, d]))
        for h, i in T.grid(HEADS, ROWS):
            row_scale[h, i] = power_of_two(row_scale[h, i]) * 2.0**-14
        for h, i, d in T.grid(HEADS, ROWS, SIZE):
            Qt[h, i, d] = T.cast(wide[h, i, d] * (1 / row_scale[h, i]), dtype)

    @T.inline
    def walk_keys(segment, wave, split_max, split_sum, split_acc, kept):
        Qt = T.alloc_buffer((HEADS, Q_ROWS, SIZE), q_dtype, scope=q_scope)
        Kt = T.alloc_buffer((HEADS, KV_ROWS, SIZE), k_stored, scope=kv_scope)
        Vt = T.alloc_buffer((HEADS, KV_ROWS, VALUES), stored, scope=kv_scope)
        P = T.alloc_buffer((HEADS, ROWS, KEYS), dtype, scope=operand)
        S = T.alloc_buffer((HEADS, ROWS, KEYS), "float32", scope=accumulator)
        acc = T.alloc_buffer((HEADS, ROWS, COLUMNS), "float32", scope=accumulator)
        row_max = T.alloc_buffer((HEADS, ROWS), "float32", scope="local")
        row_sum = T.alloc_buffer((HEADS, ROWS), "float32", scope="local")
        row_scale = T.alloc_buffer((HEADS, ROWS), "float32", scope="local")
        split, wave_row, first_column = place(wave)
        # A shared tile holds every wave's part, and a register tile only this wave's.
        q_row = T.meta_var(wave_row if tiles.shared_queries else 0)
        kv_row = T.meta_var(split * KEYS if tiles.shared_keys else 0)

        if narrows_queries:
            load_narrowed(segment, wave_row, Qt, row_scale)
        else:
            with T.sblock("load_q"):
                T.sblock_attr({"auto_copy": 1})
                for h, i, d in T.grid(HEADS, Q_ROWS, SIZE):
                    Qt[h, i, d] = segment.query(h, wave_row - q_row + i, d, q_dtype)
        start_softmax(args, row_max=row_max, row_sum=row_sum, acc=acc)

        for n in T.serial(segment.steps(STEP), annotations={"num_stages": tiles.stages}):
            first_key = segment.first_key(n, STEP)
            wave_key = first_key + split * KEYS
            tile_key = T.meta_var(first_key if tiles.shared_keys else wave_key)
            with T.sblock("load_kv"):
                T.sblock_attr({"auto_copy": 1})
                for j, h, d in T.grid(KV_ROWS, HEADS, SIZE):
                    Kt[h, j, d] = segment.key(h, tile_key + j, d, k_stored)
                for j, h, d in T.grid(KV_ROWS, HEADS, VALUES):
                    Vt[h, j, d] = segment.value(h, tile_key + j, d, stored)

            for h, i, j in T.grid(HEADS, ROWS, KEYS):
                S[h, i, j] = T.float32(0)
            for h, i, j, d in T.grid(HEADS, ROWS, KEYS, SIZE):
                S[h, i, j] += T.float32(Qt[h, q_row + i, d]) * factor(Kt[h, kv_row + j, d], k_dtype)
            if narrows_queries:
                for h, i, j in T.grid(HEADS, ROWS, KEYS):
                    S[h, i, j] *= row_scale[h, i]
            apply_scores(segment, S, segment.needs_mask(n, STEP), wave_row, wave_key)
            softmax_step(args, S, P, row_max, row_sum, acc)
            for h, i, d, j in T.grid(HEADS, ROWS, COLUMNS, KEYS):
                acc[h, i, d] += factor(P[h, i, j]) * factor(Vt[h, kv_row + j, first_column + d])

        for h, i in T.grid(HEADS, ROWS):
            if first_column == 0:
                split_max[split, h, wave_row + i] = row_max[h, i]
                split_sum[split, h, wave_row + i] = row_sum[h, i]
        for h, i, d in T.grid(HEADS, ROWS, COLUMNS):
            if pairs_up:
                kept[wave, h, i, d] = acc[h, i, d]
            if split < JOINED:
                split_acc[split, h, wave_row + i, first_column + d] = acc[h, i, d]

    @T.inline
    def add_to_partner(wave, split_max, split_acc, kept):
        split, wave_row, first_column = place(wave)
        if split >= JOINED:
            for h, i, d in T.grid(HEADS, ROWS, COLUMNS):
                r, partner = T.meta_var((wave_row + i, split % JOINED))
                at = T.meta_var((partner, h, r, first_column + d))
                own = T.meta_var(kept[wave, h, i, d] * rescale(split_max, split, h, r))
                split_acc[at] = split_acc[at] * rescale(split_max, partner, h, r) + own

    @T.inline
    def join_splits(segment, h, r, split_max, split_sum, split_acc):
        result = T.alloc_buffer((RESULT,), "float32", scope="local")
        partials = T.meta_var(segment.work.partials)
        row_max = over_splits(T.max, lambda s: split_max[s, h, r])
        row_sum = over_splits(add, lambda s: split_sum[s, h, r] * rescale(split_max, s, h, r))
        head = T.meta_var(segment.head(h, r))
        normalizer = args.normalizer(row_max, row_sum, head, with_sink=segment.is_first)
        max_logit, exp_sum = args.sum_exp(row_max, row_sum, head, with_sink=segment.is_first)
        for d in range(RESULT):
            result[d] = joined(split_max, split_acc, h, r, d % VALUES) * normalizer
        if segment.is_only:
            for d in range(config.value_size):
                args.O[segment.index(h, r, d)] = args.output(result[d])
            if config.lse:
                args.LSE[segment.index(h, r)] = max_logit + T.log(exp_sum)
        else:
            for d in range(config.value_size):
                partials[segment.partial_index(h, r, d)] = result[d]
            partials[segment.partial_index(h, r, config.value_size)] = max_logit
            partials[segment.partial_index(h, r, config.value_size + 1)] = exp_sum

    @T.inline
    def attend(segment):
        split_max = T.alloc_buffer((SPLITS, HEADS, BLOCK), "float32", scope="shared")
        split_sum = T.alloc_buffer((SPLITS, HEADS, BLOCK), "float32", scope="shared")
        split_acc = T.alloc_buffer((JOINED, HEADS, BLOCK, VALUES), "float32", scope="shared")
        kept = T.alloc_buffer((WAVES, HEADS, ROWS, COLUMNS), "float32", scope=accumulator)
        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            walk_keys(segment, wave, split_max, split_sum, split_acc, kept)
        if pairs_up:
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                add_to_partner(wave, split_max, split_acc, kept)
        # The rows that are not padding are dealt out to the waves.
        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            rows = T.meta_var(T.min(segment.rows, BLOCK) * HEADS)
            for n in range(T.ceildiv(rows - wave, WAVES)):
                r, h = (n * WAVES + wave) // HEADS, (n * WAVES + wave) % HEADS
                join_splits(segment, h, r, split_max, split_sum, split_acc)

    return attend
