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


def latent_attention(config: Config, tiles: LatentTiles) -> Any:
    BANDS, SLICES, KEYS, BLOCK = tiles.bands, tiles.slices, tiles.keys, tiles.block
    WAVES, DEPTH, COLUMNS = BANDS * SLICES, LARGEST_HEAD // SLICES, LARGEST_VALUE // SLICES
    dtype = config.dtype

    def place(wave: Any) -> tuple[Any, Any]:
        """Its first row, and its slice. Neighbouring waves share a slice, as wgmma needs."""
        return wave % BANDS * ROWS, wave // BANDS

    def total(parts: Any, i: Any, j: Any) -> Any:
        return sum((parts[s, i, j] for s in range(1, SLICES)), parts[0, i, j])

    @T.inline
    def attend(segment, part):
        args = T.meta_var(segment.args)
        # One for the workgroup:
        Qs = T.alloc_buffer((BLOCK, LARGEST_HEAD), dtype, scope="shared")
        Ks = T.alloc_buffer((KEYS, LARGEST_HEAD), dtype, scope="shared")
        parts = T.alloc_buffer((SLICES, BLOCK, KEYS), "float32", scope="shared")
        # A part for each wave, in its registers:
        Qf = T.alloc_buffer((WAVES, ROWS, DEPTH), dtype, scope="wmma.matrix_a")
        acc = T.alloc_buffer((WAVES, ROWS, COLUMNS), "float32", scope="wmma.accumulator")
        row_max = T.alloc_buffer((WAVES, ROWS), "float32", scope="local")
        row_sum = T.alloc_buffer((WAVES, ROWS), "float32", scope="local")

        for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
            row, own = T.meta_var(place(wave))
            start_softmax(args, row_max, row_sum, acc, at=(wave,))
            if not tiles.shared_queries:
                for i, d in T.grid(ROWS, DEPTH):
                    Qf[wave, i, d] = segment.query(0, row + i, own * DEPTH + d)
        if tiles.shared_queries:
            with T.sblock("load_q"):
                T.sblock_attr({"auto_copy": 1})
                for i, d in T.grid(BLOCK, LARGEST_HEAD):
                    Qs[i, d] = segment.query(0, i, d)

        for n in T.serial(segment.steps(KEYS), annotations={"num_stages": tiles.stages}):
            first_key = segment.first_key(n, KEYS)
            with T.sblock("load_keys"):
                T.sblock_attr({"auto_copy": 1})
                for j, d in T.grid(KEYS, LARGEST_HEAD):
                    Ks[j, d] = segment.key(0, first_key + j, d)
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                products = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
                row, own = T.meta_var(place(wave))
                for i, j in T.grid(ROWS, KEYS):
                    products[i, j] = T.float32(0)
                for i, j, d in T.grid(ROWS, KEYS, DEPTH):
                    column = T.meta_var(own * DEPTH + d)
                    q = T.meta_var(Qs[row + i, column] if tiles.shared_queries else Qf[wave, i, d])
                    products[i, j] += T.float32(q) * T.float32(Ks[j, column])
                for i, j in T.grid(ROWS, KEYS):
                    parts[own, row + i, j] = products[i, j]
            for wave in T.thread_binding(WAVES, thread="threadIdx.y"):
                S = T.alloc_buffer((ROWS, KEYS), "float32", scope="wmma.accumulator")
                P = T.alloc_buffer((ROWS, KEYS), dtype, scope="wmma.matrix_a")
                row, own = T.meta_var(place(wave))
                for i, j in T.grid(ROWS, KEYS):
                    S[i, j] = total(parts, row + i, j)
                apply_scores(segment, S, segment.needs_mask(n, KEYS), row, first_key)
                softmax_step(args, S, P, row_max, row_sum, acc, lazy_max=True, at=(wave,))
                for i, d, j in T.grid(ROWS, COLUMNS, KEYS):
                    value = T.meta_var(args.harmless(Ks[j, own * COLUMNS + d]))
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
