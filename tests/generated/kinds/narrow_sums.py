"""Products that add into a 16-bit tile, step after step, with other work on it in between."""

import numpy as np


def narrow_sums(w):
    dtype, steps = w.pick("float16", "bfloat16"), w.pick(1, 2, 3)
    a, b = (w.tensor(w.values((steps * 16, 16), dtype, 1), name)[0] for name in "ab")
    out = w.tensor(np.zeros((steps + 1, 16, 16), "float32"), "out")[0]

    def on_tile(statement):
        with w.under("for i, j in T.grid(16, 16)"):
            w.line(statement)

    with w.under(
        'for group in T.thread_binding(1, thread="blockIdx.x")',
        'for wave in T.thread_binding(1, thread="threadIdx.y")',
        "with T.sblock()",
    ):
        for name, scope in (("A", "wmma.matrix_a"), ("B", "shared"), ("C", "wmma.accumulator")):
            w.line(f'{name} = T.sblock_alloc_buffer((16, 16), "{dtype}", scope="{scope}")')
        on_tile("C[i, j] = " + w.pick(f'T.Cast("{dtype}", 0)', f"{a}[j, i]"))
        with w.under(f"for step in range({w.scalar(steps)})"):
            on_tile(f"A[i, j] = {a}[step * 16 + i, j]")
            on_tile(f"B[i, j] = {b}[step * 16 + i, j]")
            with w.under("for i, j, k in T.grid(16, 16, 16)"):
                c, x, y = (f'T.Cast("float32", {z})' for z in ("C[i, j]", "A[i, k]", "B[k, j]"))
                widened = f'T.Cast("{dtype}", {c} + {x} * {y})'
                w.line("C[i, j] = " + w.pick("C[i, j] + A[i, k] * B[k, j]", widened))
            if w.chance(0.4):
                on_tile(f"C[i, j] = {w.pick('T.max(C[i, j], A[i, j])', 'B[i, j] - C[i, j]')}")
            if w.chance(0.4):
                on_tile(f'{out}[step, i, j] = T.Cast("float32", C[i, j])')
        on_tile(f'{out}[{steps}, i, j] = T.Cast("float32", C[i, j])')
