"""Long pipelined loops of products, whose middle iterations AMD's back end takes apart."""

import numpy as np


def steady(w):
    """Two products with vector work between them, or only the first, with edges at either end."""
    dtype, waves, stages = w.pick("float16", "bfloat16"), w.pick(1, 2, 2), w.pick(2, 2, 3)
    rows, keys, size = w.pick((16, 16, 16), (16, 16, 32), (16, 32, 16), (32, 32, 16))
    most = w.pick(6, 7) if rows == 16 else 5
    steps, count = w.pick(most, most, most, most - 1, 1, 0), most * keys
    queries = w.tensor(w.values((waves * rows, size), dtype, 1), "queries")[0]
    sources = [w.tensor(w.values((count, size), dtype, 1), name)[0] for name in ("keys", "values")]
    out = w.tensor(np.zeros((waves * rows, size + keys + most), "float32"), "out")[0]
    key, row = f"(step * {keys} + j)", f"(wave * {rows} + i)"
    place = w.pick(key, key, f"({count - 1} - {key})")
    if w.chance(0.4):
        page = w.pick(4, 16)
        table = w.tensor(w.data.permutation(count // page).astype("int32"), "table")[0]
        place = f"{table}[{key} // {page}] * {page} + {key} % {page}"
    bounds = [f"{key} < {w.scalar(max(steps, 3) * keys - w.pick(0, 5, 20))}"] * w.chance(0.7)
    bounds += [f"{w.scalar(w.pick(0, 3, keys + 1))} <= {key}"] * w.chance(0.3)

    def nest(names, extents, statement):
        with w.under(f"for {names} in T.grid{extents}"):
            w.line(statement)

    def product(*factors):
        return " * ".join(f'T.Cast("float32", {factor})' for factor in factors)

    def copy(tile, source):
        element = f"{source}[{place}, d]"
        if bounds:
            element = f'T.if_then_else({" and ".join(bounds)}, {element}, T.Cast("{dtype}", 0))'
        with w.under("with T.sblock()"):
            w.line('T.sblock_attr({"auto_copy": 1})')
            nest("j, d", (keys, size), f"{tile}[j, d] = {element}")

    def vector_work():
        if w.chance(0.5):
            seen = f"{key} <= {row} + {w.scalar(w.pick(count, count - 2 * keys))}"
            nest("i, j", (rows, keys), f"S[i, j] = T.if_then_else({seen}, S[i, j], T.float32(-3))")
        if w.chance(0.4):
            with w.under(f"if {w.pick('step % 3 == 1', 'step > 1', 'step < 2', 'wave == 0')}"):
                nest("i, j", (rows, keys), "S[i, j] = S[i, j] + T.float32(1)")
        nest("i, j", (rows, keys), "Top[i] = T.max(Top[i], S[i, j])")
        if w.chance(0.2):
            with w.under(f"for i in range({rows})"):
                w.line(f"{out}[{row}, {size + keys} + step] = Top[i]")
        nest("i, j", (rows, keys), f'P[i, j] = T.Cast("{dtype}", S[i, j] - Top[i])')

    with w.under(
        'for group in T.thread_binding(1, thread="blockIdx.x")',
        f'for wave in T.thread_binding({waves}, thread="threadIdx.y")',
        "with T.sblock()",
    ):
        tiles = {
            "Keys": ((keys, size), dtype, w.pick("shared", "shared", "shared", "wmma.matrix_b")),
            "Values": ((keys, size), dtype, "shared"),
            "Q": ((rows, size), dtype, "wmma.matrix_a"),
            "S": ((rows, keys), "float32", "wmma.accumulator"),
            "P": ((rows, keys), dtype, "wmma.matrix_a"),
            "Sum": ((rows, size), "float32", "wmma.accumulator"),
            "Top": ((rows,), "float32", "local"),
        }
        for name, (shape, kind, scope) in tiles.items():
            w.line(f'{name} = T.sblock_alloc_buffer({shape}, "{kind}", scope="{scope}")')
        nest("i, d", (rows, size), f"Q[i, d] = {queries}[{row}, d]")
        nest("i, d", (rows, size), "Sum[i, d] = T.float32(0)")
        nest("i, j", (rows, keys), "S[i, j] = T.float32(0)")
        with w.under(f"for i in range({rows})"):
            w.line("Top[i] = T.float32(-9)")
        is_chain, extent = w.chance(0.8), w.scalar(steps) if steps > 1 else w.parameter(steps)
        with w.under(f'for step in T.serial({extent}, annotations={{"num_stages": {stages}}})'):
            copy("Keys", sources[0])
            if is_chain:
                copy("Values", sources[1])
                nest("i, j", (rows, keys), "S[i, j] = T.float32(0)")
            nest("i, j, d", (rows, keys, size), f"S[i, j] += {product('Q[i, d]', 'Keys[j, d]')}")
            if is_chain:
                vector_work()
                term = product("P[i, j]", "Values[j, d]")
                nest("i, d, j", (rows, size, keys), f"Sum[i, d] += {term}")
        nest("i, d", (rows, size), f"{out}[{row}, d] = Sum[i, d]")
        nest("i, j", (rows, keys), f"{out}[{row}, {size} + j] = S[i, j]")
