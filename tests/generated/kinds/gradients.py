"""Loops like a backward pass: a shared tile that products read both ways, and held fragments."""

import numpy as np


def gradients(w):
    """A crowded loop holds more than RDNA 3's registers, so a fragment must leave them."""
    is_crowded = w.chance(0.15)
    dtype, waves, steps = w.pick("float16", "bfloat16"), 1 if is_crowded else w.pick(1, 2), 2
    rows, keys, size = (96, 16, 16) if is_crowded else (16, *w.pick((16, 16), (16, 32), (32, 16)))
    held = w.tensor(w.values((waves * rows, size), dtype, 2), "held")[0]
    walked = w.tensor(w.values((steps * keys, size), dtype, 2), "walked")[0]
    out = w.tensor(np.zeros((2, waves * rows, size), "float32"), "out")[0]
    names_waves = is_crowded or w.chance(0.6)
    rows *= 1 if names_waves else waves  # the compiler shares them out
    length, stages = w.scalar(steps * keys - w.pick(0, 0, 5)), w.pick(1, 2, 3)

    def product(*factors):
        return " * ".join(f'T.Cast("float32", {factor})' for factor in factors)

    def nest(names, extents, statement, copies=False):
        with w.under(*["with T.sblock()"] * copies):
            if copies:
                w.line('T.sblock_attr({"auto_copy": 1})')
            with w.under(f"for {names} in T.grid{extents}"):
                w.line(statement)

    with w.under(
        'for group in T.thread_binding(1, thread="blockIdx.x")',
        f'for wave in T.thread_binding({waves}, thread="threadIdx.y")'
        if names_waves
        else "for wave in range(1)",
        "with T.sblock()",
    ):
        turned = w.chance(0.3)
        tiles = {
            "Both": ((size, keys) if turned else (keys, size), dtype, "shared"),
            "Piece": ((keys, size), dtype, "wmma.matrix_b"),
            "S": ((rows, keys), "float32", "wmma.accumulator"),
            "P": ((rows, keys), dtype, "wmma.matrix_a"),
            **{f"Held{n}": ((rows, size), dtype, "wmma.matrix_a") for n in range(2)},
            **{f"Sum{n}": ((rows, size), "float32", "wmma.accumulator") for n in range(2)},
        }
        for name, (shape, kind, scope) in tiles.items():
            w.line(f'{name} = T.sblock_alloc_buffer({shape}, "{kind}", scope="{scope}")')
        tile, both = "Both[d, j]" if turned else "Both[j, d]", range(1 + is_crowded)
        for n in both:
            column = w.pick("d", f"{size - 1} - d")
            nest("i, d", (rows, size), f"Held{n}[i, d] = {held}[wave * {rows} + i, {column}]", True)
            nest("i, d", (rows, size), f"Sum{n}[i, d] = T.float32(0)")
        with w.under(f'for step in T.serial({steps}, annotations={{"num_stages": {stages}}})'):
            key = f"step * {keys} + j"
            element = f'T.if_then_else({key} < {length}, {walked}[{key}, d], T.Cast("{dtype}", 0))'
            nest("j, d", (keys, size), f"{tile} = {element}", True)
            nest("i, j", (rows, keys), "S[i, j] = T.float32(0)")
            for n in both:
                term = product(f"Held{n}[i, d]", tile)
                nest("i, j, d", (rows, keys, size), f"S[i, j] += {term}")
            nest("i, j", (rows, keys), f'P[i, j] = T.Cast("{dtype}", S[i, j])')
            if w.chance(0.4):
                nest("j, d", (keys, size), f"Piece[j, d] = {tile}", True)
                tile = "Piece[j, d]"
            for n in both:
                term = product("P[i, j]", tile)
                nest("i, d, j", (rows, size, keys), f"Sum{n}[i, d] += {term}")
        for n in both:
            nest("i, d", (rows, size), f"{out}[{n}, wave * {rows} + i, d] = Sum{n}[i, d]", True)
