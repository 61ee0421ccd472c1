"""Attention for a large head whose values are the first columns of its keys, as in MLA.

One tile of the cache serves both products. No wave could hold a whole row of Q and of the output,
so waves share out *bands* of rows and *slices* of the head. A band's waves add their parts of the
scores up through shared memory. Each then runs the same softmax, which costs little beside products
this deep, and keeps its slice of the output.
"""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import LARGEST_HEAD, LARGEST_VALUE, Config
from memhammer.kernels._attention.programs.operands import Operands
from memhammer.kernels._attention.programs.results import store_rows
from memhammer.kernels._attention.programs.segments import apply_scores, for_each_segment
from memhammer.kernels._attention.programs.softmax import softmax_step, start_softmax
from memhammer.kernels._attention.programs.workspace import Work
from memhammer.schedules.tiles.latent import ROWS, LatentTiles

# The head lies in two tiles, whose rows are powers of two: the values' columns, and the rest.
_LATENT, _EXTRA = LARGEST_VALUE, LARGEST_HEAD - LARGEST_VALUE


def latent_attention(arch: str, config: Config, tiles: LatentTiles) -> Any:
    BANDS, SLICES, KEYS, BLOCK = tiles.bands, tiles.slices, tiles.keys, tiles.block
    WAVES, COLUMNS, OWN_EXTRA = BANDS * SLICES, _LATENT // SLICES, _EXTRA // SLICES
    dtype = config.dtype

    def place(wave: Any) -> tuple[Any, Any]:
        """Its first row, and its slice. Neighbouring waves share a slice, as wgmma needs."""
        return wave % BANDS * ROWS, wave // BANDS

    def others(parts: Any, own: Any, i: Any, j: Any) -> Any:
        return sum(parts[(own + s) % SLICES, i, j] for s in range(1, SLICES))

    def query_tile(width: int, q_dtype: str) -> Any:
        if tiles.shared_queries:
            return T.alloc_buffer((BLOCK, width), q_dtype, scope="shared")
        return T.alloc_buffer((WAVES, ROWS, width // SLICES), q_dtype, scope="wmma.matrix_a")

    @T.inline
    def load_queries(segment, Q, first_column):
        WIDTH, q_dtype = T.meta_var((Q.shape[-1], str(Q.dtype)))
        if tiles.shared_queries:
            with T.sblock("load_q"):
                T.sblock_attr({"auto_copy": 1})
                for i, d in T.grid(BLOCK, WIDTH):
                    Q[i, d] = segment.query(0, i, first_column + d, q_dtype)
        else:
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                row, own = T.meta_var(place(wave))
                for i, d in T.grid(ROWS, WIDTH):
                    column = T.meta_var(first_column + own * WIDTH + d)
                    Q[wave, i, d] = segment.query(0, row + i, column, q_dtype)

    @T.inline
    def multiply(products, Q, K, wave, depth):
        row, own = T.meta_var(place(wave))
        for i, j, d in T.grid(ROWS, KEYS, depth):
            q = T.meta_var(Q[row + i, own * depth + d] if tiles.shared_queries else Q[wave, i, d])
            products[wave, i, j] += T.float32(q) * T.float32(K[j, own * depth + d])

    @T.inline
    def attend(segment, part):
        args = T.meta_var(segment.args)
        q_dtype, k_dtype = T.meta_var(args.factor_dtypes(arch))
        Q, Q_extra = T.meta_var((query_tile(_LATENT, q_dtype), query_tile(_EXTRA, q_dtype)))
        # One for the workgroup:
        Ks = T.alloc_buffer((KEYS, _LATENT), k_dtype, scope="shared")
        Ks_extra = T.alloc_buffer((KEYS, _EXTRA), k_dtype, scope="shared")
        parts = T.alloc_buffer((SLICES, BLOCK, KEYS), "float32", scope="shared")
        # A part for each wave, in its registers:
        acc = T.alloc_buffer((WAVES, ROWS, COLUMNS), "float32", scope="wmma.accumulator")
        products = T.alloc_buffer((WAVES, ROWS, KEYS), "float32", scope="wmma.accumulator")
        row_max = T.alloc_buffer((WAVES, ROWS), "float32", scope="local")
        row_sum = T.alloc_buffer((WAVES, ROWS), "float32", scope="local")

        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            start_softmax(args, row_max, row_sum, acc, at=(wave,))
        load_queries(segment, Q, 0)
        load_queries(segment, Q_extra, _LATENT)

        for n in T.serial(segment.steps(KEYS), annotations={"num_stages": tiles.stages}):
            first_key = segment.first_key(n, KEYS)
            with T.sblock("load_keys"):
                T.sblock_attr({"auto_copy": 1})
                for j, d in T.grid(KEYS, _LATENT):
                    Ks[j, d] = segment.key(0, first_key + j, d, k_dtype)
                for j, d in T.grid(KEYS, _EXTRA):
                    Ks_extra[j, d] = segment.key(0, first_key + j, _LATENT + d, k_dtype)
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                row, own = T.meta_var(place(wave))
                for i, j in T.grid(ROWS, KEYS):
                    products[wave, i, j] = T.float32(0)
                multiply(products, Q, Ks, wave, COLUMNS)
                multiply(products, Q_extra, Ks_extra, wave, OWN_EXTRA)
                for i, j in T.grid(ROWS, KEYS):
                    parts[own, row + i, j] = products[wave, i, j]
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                S = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
                P = T.alloc_buffer((ROWS, KEYS), dtype, scope="wmma.matrix_a")
                row, own = T.meta_var(place(wave))
                for i, j in T.grid(ROWS, KEYS):
                    S[i, j] = products[wave, i, j] + others(parts, own, row + i, j)
                apply_scores(segment, S, segment.needs_mask(n, KEYS), row, first_key)
                softmax_step(args, S, P, row_max, row_sum, acc, lazy_max=True, at=(wave,))
                for i, d, j in T.grid(ROWS, COLUMNS, KEYS):
                    value = T.meta_var(args.harmless(T.cast(Ks[j, own * COLUMNS + d], dtype)))
                    acc[wave, i, d] += T.float32(P[i, j]) * T.float32(value)

        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            row, own = T.meta_var(place(wave))
            store_rows(segment, row, own * COLUMNS, row_max, row_sum, acc, at=(wave,))

    @T.prim_func(s_tir=True)
    def latent_attention():
        T.func_attr({"early_launch": True})
        work = T.meta_var(Work(Operands(config), BLOCK, tiles.chunk))
        for_each_segment(work, kv_heads=1, parts=1, attend=attend)

    return latent_attention
